"""Private names of gin: what is registered, and what has been read."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import gin


def configurables(selector: str | None = None) -> dict[str, Any]:
    """All that `selector` could mean, or all, by full name. Each has `name` and `wrapped`."""
    registry = gin.config._REGISTRY
    if selector is None:
        return dict(registry.items())
    return {name: registry[name] for name in registry.matching_selectors(selector)}


def is_constant(name: str) -> bool:
    return bool(gin.config._CONSTANTS.matching_selectors(name))


def arguments_read() -> dict[tuple[str, str, str], Any]:
    """Each value that a call has had, by (scope, full name, argument). Macros are not expanded."""
    return {
        (scope, name, argument): value
        for (scope, name), arguments in gin.config._OPERATIVE_CONFIG.items()
        for argument, value in arguments.items()
    }


@contextlib.contextmanager
def reading_first(reader: Callable[[str], Any], can_read: Callable[[str], bool]) -> Iterator[None]:
    """Tries a file reader before all others. `register_file_reader` would add it last, for good."""
    readers: list[Any] = gin.config._FILE_READERS
    readers.insert(0, (reader, can_read))
    try:
        yield
    finally:
        readers.remove((reader, can_read))
