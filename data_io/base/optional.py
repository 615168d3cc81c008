"""Optional protocols: classes of default methods, which another class overrides by name alone.

`Task` and `Source` stay small this way. A subclass defines `preview`, say, and need not know which
protocol that belongs to.
"""

import inspect
import types
from collections.abc import Iterable
from typing import Any, TypeVar, cast

Protocol = TypeVar("Protocol")


def with_defaults(instance: object, protocol: type[Protocol]) -> Protocol:
    """A view of `instance` that has the protocol's default for each member that it lacks."""
    return cast(Protocol, _WithDefaults(instance, protocol))


def inherit_matching(subclass: type, protocols: Iterable[type]) -> None:
    """Adds each protocol that shares a member with `subclass` to its bases, so `super()` works."""
    for protocol in protocols:
        members = [name for name in vars(protocol) if not name.startswith("_")]
        if not issubclass(subclass, protocol) and any(hasattr(subclass, name) for name in members):
            subclass.__bases__ += (protocol,)


class _WithDefaults:
    def __init__(self, instance: object, protocol: type) -> None:
        self._instance = instance
        self._protocol = protocol

    def __getattr__(self, name: str) -> Any:
        if name in dir(self._instance):  # `hasattr` would hide an error within a property.
            return getattr(self._instance, name)
        default = getattr(self._protocol, name)
        return types.MethodType(default, self._instance) if inspect.isfunction(default) else default
