"""The learning rate and the weight decay of each variable at a step, by `Optimization.groups`."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import tensorflow as tf

from data_io.base.errors import UserError, abridged
from trainer.engine.optim import schedules
from trainer.settings import Group

Number: TypeAlias = tf.Tensor | float  # A Python float if it is the same at every step.


class ParameterGroups:
    """A variable belongs to the first group that matches its name and has not yet ended."""

    def __init__(self, groups: Sequence[Group], total_steps: int, step: tf.Variable) -> None:
        self._groups = groups
        self._total_steps = total_steps
        self._step = step

    def rate_factor(self, name: str) -> Number:
        """The variable's learning rate, as a multiple of the optimizer's."""
        return self._setting(name, lambda group: 0.0 if group.frozen else group.rate, 1.0)

    def weight_decay(self, name: str, default: float) -> Number:
        """The variable's weight decay, which is `default` unless its group has one."""

        def decay_of(group: Group) -> float:
            return default if group.weight_decay is None else group.weight_decay

        return self._setting(name, decay_of, default)

    def _setting(self, name: str, value_of: Callable[[Group], float], default: float) -> Number:
        matching = [group for group in self._groups if re.search(group.variables, name)]
        value: Number = float(default)
        for group in reversed(matching):  # So that an earlier group overrides a later one.
            group_value = float(value_of(group))
            if group.until is None or is_always(value, group_value):
                value = group_value
            else:
                end = schedules.in_steps(group.until, self._total_steps)
                value = tf.where(self._step < end, group_value, value)
        return value


def is_always(number: Number, value: float) -> bool:
    """Whether `number` is known, while the step is traced, to equal `value` at every step."""
    return isinstance(number, float) and number == value


def require_members(groups: Iterable[Group], variable_names: Sequence[str]) -> None:
    """Raises UserError for a group that matches none of the variables."""
    for group in groups:
        if not any(re.search(group.variables, name) for name in variable_names):
            raise UserError(
                f"The group '{group.variables}' matches no trainable variable. Their names are: "
                f"{abridged(variable_names, 12)}."
            )
