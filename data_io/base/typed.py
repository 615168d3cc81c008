"""Checking settings against their type annotations, whether Lockstep or a user wrote those.

The check is lenient where Python programs usually are: a list stands for a tuple, an int for a
float, and 0 or 1 for a bool. An annotation that it does not know accepts anything.

This does not use pydantic, which would slow every start, and would still need these rules for its
leniency and to say what to write instead.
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
class NumberRange:
    """Limits a setting to a range of numbers, as in `Annotated[float, NumberRange(0, 1)]`."""

    minimum: float = -math.inf
    maximum: float = math.inf
    whole: bool = False
    excludes_maximum: bool = False

    def accepts(self, value: Any) -> bool:
        number_type = numbers.Integral if self.whole else numbers.Real
        if isinstance(value, bool) or not isinstance(value, number_type):
            return False
        if self.excludes_maximum:
            return self.minimum <= float(value) < self.maximum
        return self.minimum <= float(value) <= self.maximum

    @property
    def description(self) -> str:
        noun = "a whole number" if self.whole else "a number"
        if self.maximum < math.inf:
            end = f"below {self.maximum}" if self.excludes_maximum else self.maximum
            return f"{noun} from {self.minimum} to {end}"
        if self.minimum > -math.inf:
            return f"{noun} of {self.minimum} or more"
        return noun


@dataclasses.dataclass(frozen=True)
class HasAttribute:
    """Limits a setting to objects with an attribute, so that their library need not be imported."""

    attribute: str
    description: str

    def accepts(self, value: Any) -> bool:
        return hasattr(value, self.attribute)


PositiveInt = Annotated[int, NumberRange(1, whole=True)]
NonNegativeInt = Annotated[int, NumberRange(0, whole=True)]
NonNegativeFloat = Annotated[float, NumberRange(0)]
ByteCount = Annotated[int, NumberRange(0)]  # Floats pass, since people write these as 2e9.
Proportion = Annotated[float, NumberRange(0, 1)]
ProportionBelowOne = Annotated[float, NumberRange(0, 1, excludes_maximum=True)]


def check_fields(instance: Any) -> None:
    """Checks each field of a dataclass against its annotation. Any other object passes.

    Raises:
        UserError: For the first field whose value does not fit.
    """
    cls = type(instance)
    if not dataclasses.is_dataclass(cls):
        return
    for field in dataclasses.fields(cls):
        if hasattr(instance, field.name):
            check_argument(cls, field.name, getattr(instance, field.name))


def check_argument(function: Any, name: str, value: Any, called: str | None = None) -> None:
    """Checks a value against the annotation of the parameter `name` of a function or a class.

    The message calls the setting `called`, or else `name`.

    Raises:
        UserError: If the value does not fit. The message says what would.
    """
    try:
        parameter = inspect.signature(function, eval_str=True).parameters[name]
    except (NameError, AttributeError, KeyError, TypeError, ValueError):
        return  # There is no annotation to go by.
    rule = _rule_for(parameter.annotation)
    if rule.accepts(value):
        return
    # An annotation that its own default breaks, as in `size: int = None`, is meant loosely.
    if type(value) is type(parameter.default) and not rule.accepts(parameter.default):
        return
    raise UserError(f"{called or name} is {value!r}. Use {rule.description}.")


def build_unchecked(cls: type[T], values: abc.Mapping[str, Any]) -> T:
    """Builds a dataclass from its defaults and `values`, without checking the values."""
    instance = cls()
    vars(instance).update(values)
    return instance


class _Rule(typing.NamedTuple):
    """What an annotation allows: a test of a value, and the same in words."""

    accepts: abc.Callable[[Any], bool]
    description: str


def _rule_for(annotation: Any) -> _Rule:
    origin = typing.get_origin(annotation) or annotation
    args = typing.get_args(annotation)
    if origin is Annotated:
        return _annotated_rule(args)
    if origin in (typing.Union, types.UnionType):
        return _union_rule(args)
    if origin is Literal:
        return _literal_rule(args)
    if origin is tuple and args and ... not in args:
        return _fixed_tuple_rule(args)
    if origin in (list, tuple, abc.Sequence):
        return _list_rule(args[0] if args else Any)
    if origin in (dict, abc.Mapping):
        return _dict_rule(*(args or (Any, Any)))
    for simple_type, rule in _SIMPLE_RULES.items():
        if origin is simple_type:  # Not a look-up, since an annotation may be unhashable.
            return rule
    return _Rule(lambda _: True, "anything")


def _annotated_rule(args: tuple[Any, ...]) -> _Rule:
    for arg in args:
        if isinstance(arg, NumberRange | HasAttribute):
            return _Rule(arg.accepts, arg.description)
    return _rule_for(args[0])


def _union_rule(alternatives: tuple[Any, ...]) -> _Rule:
    rules = [_rule_for(alternative) for alternative in alternatives]
    description = ", or ".join(dict.fromkeys(rule.description for rule in rules))
    return _Rule(lambda value: any(rule.accepts(value) for rule in rules), description)


def _literal_rule(choices: tuple[Any, ...]) -> _Rule:
    def accepts(value: Any) -> bool:
        return isinstance(value, abc.Hashable) and value in choices

    if len(choices) == 1:
        return _Rule(accepts, repr(choices[0]))
    return _Rule(accepts, f"one of: {', '.join(map(str, choices))}")


def _fixed_tuple_rule(item_types: tuple[Any, ...]) -> _Rule:
    rules = [_rule_for(item_type) for item_type in item_types]

    def accepts(value: Any) -> bool:
        if not _is_list_like(value) or len(value) != len(rules):
            return False
        return all(rule.accepts(item) for rule, item in zip(rules, value, strict=False))

    return _Rule(accepts, f"({', '.join(rule.description for rule in rules)})")


def _list_rule(item_type: Any) -> _Rule:
    item_rule = _rule_for(item_type)

    def accepts(value: Any) -> bool:
        return _is_list_like(value) and all(map(item_rule.accepts, value))

    return _Rule(accepts, f"a list in [brackets], with each item {item_rule.description}")


def _dict_rule(key_type: Any, value_type: Any) -> _Rule:
    key_rule = _rule_for(key_type)
    value_rule = _rule_for(value_type)

    def accepts(value: Any) -> bool:
        if not isinstance(value, abc.Mapping):
            return False
        return all(key_rule.accepts(k) and value_rule.accepts(v) for k, v in value.items())

    return _Rule(accepts, f"a dict in {{braces}}, with each value {value_rule.description}")


def _is_list_like(value: Any) -> bool:
    return isinstance(value, abc.Collection) and not isinstance(value, str)


def _is_bool_like(value: Any) -> bool:
    return isinstance(value, int | np.bool_) and value in (0, 1)


_SIMPLE_RULES = {
    type(None): _Rule(lambda value: value is None, "None"),
    bool: _Rule(_is_bool_like, "True or False"),
    int: _rule_for(Annotated[int, NumberRange(whole=True)]),
    float: _rule_for(Annotated[float, NumberRange()]),
    str: _Rule(lambda value: isinstance(value, str | os.PathLike), "text in quotes"),
    abc.Callable: _Rule(callable, "a function, which gin writes as @name"),
}
