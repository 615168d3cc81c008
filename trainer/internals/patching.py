"""Replaces an attribute of another library for a while."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any


@dataclasses.dataclass
class _Patch:
    original: Any
    users: int = 0


_active_patches: dict[tuple[Any, str], _Patch] = {}


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Makes the method or property `owner.name` call `replacement(original, ...)` for a while.

    Unlike `mock.patch`, it allows for replicas that enter and leave it in no nested order.
    """
    patch = _active_patches.setdefault((owner, name), _Patch(getattr(owner, name)))

    def call_replacement(*args: Any, **kwargs: Any) -> Any:
        return replacement(patch.original, *args, **kwargs)

    is_property = isinstance(patch.original, property)
    setattr(owner, name, property(call_replacement) if is_property else call_replacement)
    patch.users += 1
    try:
        yield
    finally:
        patch.users -= 1
        if patch.users == 0:
            del _active_patches[owner, name]
            setattr(owner, name, patch.original)
