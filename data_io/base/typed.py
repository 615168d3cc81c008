"""Checking settings by their annotations, whether Lockstep or a user wrote those.

It is lenient where Python programs usually are: a list stands for a tuple, a whole number for a
float, and 0 or 1 for a bool. Annotations that it does not know admit anything.
"""

import dataclasses
import inspect
import math
import numbers
import os
import types
import typing
from collections import abc
from typing import Annotated, Any, Literal

import numpy as np

from data_io.base.errors import UserError

T = typing.TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers that a setting may be, as in `Annotated[float, Range(0, 1)]`."""

    least: float = -math.inf
    most: float = math.inf
    whole: bool = False
    open_above: bool = False  # Whether `most` itself is left out.

    def __contains__(self, value: Any) -> bool:
        kind = numbers.Integral if self.whole else numbers.Real
        if isinstance(value, bool) or not isinstance(value, kind):
            return False
        number = float(value)
        return self.least <= number <= self.most and not (self.open_above and number == self.most)

    def __str__(self) -> str:
        kind = "a whole number" if self.whole else "a number"
        if self.most < math.inf:
            return f"{kind} from {self.least} to {'below ' * self.open_above}{self.most}"
        return kind if self.least == -math.inf else f"{kind} of {self.least} or more"


@dataclasses.dataclass(frozen=True)
class Having:
    """The objects that a setting may be, known by an attribute, so that no library need load."""

    attribute: str
    wording: str

    def __contains__(self, value: Any) -> bool:
        return hasattr(value, self.attribute)

    def __str__(self) -> str:
        return self.wording


Count = Annotated[int, Range(1, whole=True)]
Whole = Annotated[int, Range(0, whole=True)]
Bytes = Annotated[int, Range(0)]  # People write these as 2e9.
Amount = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]
Fraction = Annotated[float, Range(0, 1, open_above=True)]


class _Rule(typing.NamedTuple):
    admits: abc.Callable[[Any], bool]
    wording: str


def check_fields(instance: Any) -> None:
    """Refuses the first field of a dataclass whose value does not fit. Other objects pass."""
    kind = type(instance)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if hasattr(instance, field.name):
            check_argument(kind, field.name, getattr(instance, field.name))


def unchecked(kind: type[T], values: abc.Mapping[str, Any]) -> T:
    """A dataclass with these fields, and defaults for the others."""
    vars(instance := kind()).update(values)
    return instance


def check_argument(function: Any, name: str, value: Any, called: str | None = None) -> None:
    """Refuses a value for a parameter of a function or a class. Messages say `called`."""
    try:
        parameter = inspect.signature(function, eval_str=True).parameters[name]
    except (NameError, AttributeError, KeyError, TypeError, ValueError):  # Nothing to go by.
        return
    rule, default = _rule(parameter.annotation), parameter.default
    # An annotation that its own default breaks, as in `size: int = None`, is meant loosely.
    is_like_default = type(value) is type(default) and not rule.admits(default)
    if not rule.admits(value) and not is_like_default:
        raise UserError(f"{called or name} is {value!r}. Use {rule.wording}.")


def _rule(annotation: Any) -> _Rule:
    kind, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind is Annotated:
        span = next((part for part in parts if isinstance(part, Range | Having)), None)
        return _Rule(span.__contains__, str(span)) if span else _rule(parts[0])
    if kind in (typing.Union, types.UnionType):
        rules = [_rule(part) for part in parts]
        wording = ", or ".join(dict.fromkeys(rule.wording for rule in rules))
        return _Rule(lambda value: any(rule.admits(value) for rule in rules), wording)
    if kind is Literal:
        wording = f"one of: {', '.join(map(str, parts))}" if parts[1:] else repr(parts[0])
        return _Rule(lambda value: isinstance(value, abc.Hashable) and value in parts, wording)
    if kind in (list, tuple, abc.Sequence):
        return _for_lists(parts, has_places=kind is tuple and bool(parts) and ... not in parts)
    if kind in (dict, abc.Mapping):
        return _for_dicts(*map(_rule, parts or (Any, Any)))
    return next((rule for plain, rule in _PLAIN.items() if plain is kind), _ANYTHING)


def _for_lists(parts: tuple[Any, ...], has_places: bool) -> _Rule:
    rules = [_rule(part) for part in (parts if has_places else parts[:1] or [Any])]

    def admits(value: Any) -> bool:
        if isinstance(value, str) or not isinstance(value, abc.Collection):
            return False
        if has_places:
            pairs = zip(rules, value, strict=False)
            return len(value) == len(rules) and all(rule.admits(item) for rule, item in pairs)
        return all(map(rules[0].admits, value))

    if has_places:
        return _Rule(admits, f"({', '.join(rule.wording for rule in rules)})")
    return _Rule(admits, f"a list in [brackets], with each item {rules[0].wording}")


def _for_dicts(keys: _Rule, values: _Rule) -> _Rule:
    def admits(value: Any) -> bool:
        return isinstance(value, abc.Mapping) and all(
            keys.admits(key) and values.admits(item) for key, item in value.items()
        )

    return _Rule(admits, f"a dict in {{braces}}, with each value {values.wording}")


_ANYTHING = _Rule(lambda _: True, "anything")
_PLAIN = {
    type(None): _Rule(lambda value: value is None, "None"),
    bool: _Rule(lambda x: isinstance(x, int | np.bool_) and x in (0, 1), "True or False"),
    int: _rule(Annotated[int, Range(whole=True)]),
    float: _rule(Annotated[float, Range()]),
    str: _Rule(lambda value: isinstance(value, str | os.PathLike), "text in quotes"),
    abc.Callable: _Rule(callable, "a function, which gin writes as @name"),
}
