"""Replaces an object's attribute for a while, in a way that several replicas can share."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

_ABSENT = object()


@dataclasses.dataclass
class _Patch:
    original: Any
    users: int = 0


_patches: dict[tuple[int, str], _Patch] = {}  # By the object's id and the attribute's name.


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replaces an attribute of one object, until the last block that patches it has ended.

    `mock.patch.object` would not do: replicas' threads enter and leave in no nested order.
    """
    attributes = vars(owner)
    key = id(owner), name
    patch = _patches.setdefault(key, _Patch(attributes.get(name, _ABSENT)))
    attributes[name] = replacement
    patch.users += 1
    try:
        yield
    finally:
        patch.users -= 1
        if not patch.users:
            del _patches[key]
            if patch.original is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = patch.original
