"""Comparing and hashing values in the form that they have when stored as JSON."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

_DIGEST_LENGTH = 20


def json_round_trip(content: Any) -> Any:
    """Returns `content` as it would be read back from JSON, with lists for tuples and arrays.

    A new run then sees the same values as a resumed one.
    """
    return json.loads(json.dumps(content, default=lambda value: value.tolist()))


def json_digest(content: object) -> str:
    """Returns 20 hexadecimal digits that identify a JSON value, whatever the order of its keys."""
    text = json.dumps(content, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


def flatten(values: Mapping[str, Any], separator: str = ".") -> Iterator[tuple[str, Any]]:
    """Yields the leaves of nested dicts, each under its keys joined into one name."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            for inner_name, leaf in flatten(value, separator):
                yield f"{name}{separator}{inner_name}", leaf
        else:
            yield name, value
