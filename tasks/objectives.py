"""What a task can say about its losses: their weights, which variables they train, and the step."""

import abc
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.typed import PositiveInt, Proportion, check_fields

_current = threading.local()  # Each replica is traced in a thread of its own.


class Weighted(NamedTuple):
    """A loss term or a metric that means `sum(values * weights) / sum(weights)`.

    Return it from `losses` or `metrics` for a mean over tokens, pixels or weighted examples. Both
    sums run over the global batch, or in evaluation over the whole split.

    Attributes:
        values: A tensor whose first axis is the batch. It must be finite even where its weight is
            0, since a NaN would reach the gradient.
        weights: A tensor with the shape of `values`, or with its first axes.
    """

    values: tf.Tensor
    weights: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Objective:
    """Some variables, and the loss terms that train them with an optimizer of their own.

    Attributes:
        terms: Names from the task's `losses`. Their sum is minimised.
        variables: A layer, a model or a variable, or a list of those.
        every: The number of steps from one update to the next.

    Raises:
        UserError: If an attribute has the wrong type, or is out of range.
    """

    terms: Sequence[str]
    variables: Any
    every: PositiveInt = 1

    def __post_init__(self) -> None:
        check_fields(self)


@dataclasses.dataclass(frozen=True)
class MovingAverage:
    """Variables that get no gradient, and instead follow an exponential average of others.

    Attributes:
        variables: The followers: a layer, a model or a variable, or a list of those. They start as
            a copy, and are updated after each step.
        of: The variables that they follow, in the same form.
        decay: The fraction of the average that a step keeps, or a function from the step to that.

    Raises:
        UserError: If an attribute has the wrong type, or is out of range.
    """

    variables: Any
    of: Any
    decay: Proportion | Callable[[tf.Tensor], tf.Tensor] = 0.99

    def __post_init__(self) -> None:
        check_fields(self)


class AveragingRule(abc.ABC):
    """How the weights are averaged, where another library's rule stands for `ema_decay`."""

    starts_at_zero = False  # If not, each average starts as a copy of its variable.

    @property
    def averages_statistics(self) -> bool:
        """Whether variables that are not trained, as BatchNorm's statistics, are averaged too."""
        return False

    @abc.abstractmethod
    def decay_at(self, step: tf.Tensor) -> tf.Tensor:
        """The fraction of the average that stays, in the update that follows `step` others."""


class CurrentStep:
    """The descriptor behind `Task.step`. Unlike a property, it lets a task assign to that name."""

    def __get__(self, task: object, owner: type | None = None) -> tf.Tensor:
        if task is None:
            raise AttributeError("step")
        variable = getattr(_current, "step", None)
        if variable is None:
            raise _StepUnknown("`self.step` is known only in `losses`, `metrics` and `observe`.")
        return tf.cast(variable, tf.float32)


class _StepUnknown(UserError, AttributeError):
    """Raised when `Task.step` is read outside a step. `hasattr` and `inspect` pass over it."""


@contextlib.contextmanager
def at_step(variable: tf.Variable) -> Iterator[None]:
    """Makes `Task.step` read `variable` within the block, in this thread."""
    previous = getattr(_current, "step", None)
    _current.step = variable
    try:
        yield
    finally:
        _current.step = previous
