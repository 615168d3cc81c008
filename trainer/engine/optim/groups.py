"""The rate and the decay that each variable has at a step, by `Optimization.groups`."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import tensorflow as tf

from data_io.base.errors import UserError, abridged
from trainer.engine.optim import schedules
from trainer.settings import Group

Number: TypeAlias = tf.Tensor | float  # A plain number if it is the same at every step.


class Groups:
    """A variable is in the first group that matches its name and has not ended."""

    def __init__(self, groups: Sequence[Group], total_steps: int, step: tf.Variable) -> None:
        self._groups, self._total_steps, self._step = groups, total_steps, step

    def rate(self, name: str) -> Number:
        """As a multiple of the optimizer's."""
        return self._setting(name, lambda group: 0.0 if group.frozen else group.rate, 1.0)

    def weight_decay(self, name: str, usual: float) -> Number:
        return self._setting(
            name, lambda x: usual if x.weight_decay is None else x.weight_decay, usual
        )

    def _setting(self, name: str, of: Callable[[Group], float], usual: float) -> Number:
        value: Number = float(usual)
        for group in reversed([x for x in self._groups if re.search(x.variables, name)]):
            own = float(of(group))
            if group.until is None or is_always(value, own):
                value = own
            else:
                end = schedules.in_steps(group.until, self._total_steps)
                value = tf.where(self._step < end, own, value)
        return value


def is_always(number: Number, value: float) -> bool:
    return isinstance(number, float) and number == value


def require_members(groups: Iterable[Group], names: Sequence[str]) -> None:
    for group in groups:
        if not any(re.search(group.variables, name) for name in names):
            raise UserError(
                f"The group '{group.variables}' matches no trainable variable. Their names are: "
                f"{abridged(names, 12)}."
            )
