"""Model Garden's moving average of the weights, as `Optimization.ema_decay` takes it."""

import dataclasses

import tensorflow as tf

from tasks.objectives import AveragingRule


@dataclasses.dataclass(frozen=True)
class GardenAverage(AveragingRule):
    """The rule of Model Garden's `ExponentialMovingAverage`. A run stores the fields by name."""

    decay: float = 0.99
    start_step: int = 0  # Until then, the average is the weights.
    is_dynamic: bool = True  # Whether it forgets faster at first.
    of_all: bool = False  # Whether BatchNorm's statistics are averaged too.

    starts_at_zero = True

    @property
    def averages_statistics(self) -> bool:
        return self.of_all

    def decay_at(self, step: tf.Tensor) -> tf.Tensor:
        steps_since_start = step + 1 - self.start_step
        ceiling = (1 + steps_since_start) / (10 + steps_since_start) if self.is_dynamic else 1.0
        return tf.where(steps_since_start < 0, 0.0, tf.minimum(self.decay, ceiling))
