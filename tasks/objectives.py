"""What a task can say about its losses, beyond one value for each example."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.typed import Count, Share, check_fields

_current = threading.local()  # Each replica is traced in a thread of its own.


class Weighted(NamedTuple):
    """A loss term or a metric that means `sum(values * weights) / sum(weights)`.

    Both sums run over the global batch, or over the whole evaluation set. The first axis of
    `values` is the batch. `weights` has the same axes, or the first of them.
    """

    values: tf.Tensor
    weights: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Objective:
    """Some variables, and the loss terms whose sum an optimizer of their own minimises."""

    terms: Sequence[str]
    variables: Any  # A layer, a model or a variable, or a list of those.
    every: Count = 1  # It is updated at every so many steps.

    def __post_init__(self) -> None:
        check_fields(self)


@dataclasses.dataclass(frozen=True)
class MovingAverage:
    """Variables that get no gradient. They start as a copy `of` others, and then follow those."""

    variables: Any
    of: Any
    decay: Share | Callable[[tf.Tensor], tf.Tensor] = 0.99  # What a step keeps, perhaps by step.

    def __post_init__(self) -> None:
        check_fields(self)


@dataclasses.dataclass(frozen=True)
class GardenAverage:
    """For `Optimization.ema_decay`: Model Garden's rule, by which an average starts at zero."""

    decay: Share = 0.99
    start_step: int = 0  # Until then, the average is the weights.
    is_dynamic: bool = True  # Whether it forgets faster at first.
    of_all: bool = False  # Whether BatchNorm's statistics are averaged too.

    def kept(self, done: tf.Tensor) -> tf.Tensor:
        """The share that stays, in the update that follows `done` earlier ones."""
        since = done + 1 - self.start_step
        usual = tf.minimum(self.decay, (1 + since) / (10 + since) if self.is_dynamic else 1.0)
        return tf.where(since < 0, 0.0, usual)


class CurrentStep:
    """`Task.step`. Unlike a property, it lets a task use that name for something of its own."""

    def __get__(self, task: object, kind: type | None = None) -> tf.Tensor:
        if task is None:
            raise AttributeError("step")
        if (variable := getattr(_current, "step", None)) is None:
            raise _NoStep("`self.step` is known only in `losses`, `metrics` and `observe`.")
        return tf.cast(variable, tf.float32)


class _NoStep(UserError, AttributeError):
    """So that `hasattr` and `inspect` can pass over it."""


@contextlib.contextmanager
def at_step(variable: tf.Variable) -> Iterator[None]:
    before, _current.step = getattr(_current, "step", None), variable
    try:
        yield
    finally:
        _current.step = before
