"""Optional protocols: classes of default methods, which another class overrides by name alone.

`Task` and `Source` stay small this way. A subclass defines `preview`, say, and need not know which
protocol that belongs to.
"""

import types
from collections.abc import Iterable
from typing import Any, TypeVar, cast

ProtocolT = TypeVar("ProtocolT")


def with_defaults(instance: object, protocol: type[ProtocolT]) -> ProtocolT:
    """Returns a view of `instance` in which the protocol supplies each member that it lacks.

    The protocol's methods are called with `instance` as `self`.
    """
    return cast(ProtocolT, _WithDefaults(instance, protocol))


def inherit_matching(subclass: type, protocols: Iterable[type]) -> None:
    """Gives `subclass` the defaults of each protocol of which it has a member, so `super()` works.

    It inherits a copy of the protocol. If classes shared the protocols themselves, two that had
    gained them in different orders could not be the parents of a third. Call this from
    `__init_subclass__`.
    """
    inherited = {vars(base).get("_copy_of", base) for base in subclass.__mro__}
    for protocol in protocols:
        defaults = {name: value for name, value in vars(protocol).items() if name[0] != "_"}
        if protocol not in inherited and any(hasattr(subclass, name) for name in defaults):
            copy = type(protocol.__name__, (), {**defaults, "_copy_of": protocol})
            subclass.__bases__ += (copy,)


class _WithDefaults:
    def __init__(self, instance: object, protocol: type) -> None:
        self._instance = instance
        self._protocol = protocol

    def __getattr__(self, name: str) -> Any:
        if name in dir(self._instance):  # `hasattr` would hide an error within a property.
            return getattr(self._instance, name)
        default = getattr(self._protocol, name)
        if isinstance(default, types.FunctionType | property):
            return default.__get__(self._instance)
        return default
