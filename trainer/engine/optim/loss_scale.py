"""Under float16 the loss is scaled up, so that small gradients do not round to zero."""

from typing import TypeVar

import tensorflow as tf

from trainer.cluster import replicas
from trainer.model.network import FIRST_LOSS_SCALE

T = TypeVar("T")
_STEPS_TO_DOUBLE = 2000


class NoLossScale:
    def variables(self) -> dict[str, tf.Variable]:
        return {}

    def factor(self) -> tf.Tensor | float:
        return 1.0

    def undo(self, gradients: T) -> tuple[T, tf.Tensor | bool]:
        """The true gradients, and whether to apply them."""
        return gradients, True

    def skips_every_update(self, step: int, is_last: bool) -> bool:
        return False


class LossScale(NoLossScale):
    """An update whose gradients are not finite is skipped, and halves the scale."""

    def __init__(self, strategy: tf.distribute.Strategy, updates_a_step: int) -> None:
        self._strategy, self._updates_a_step = strategy, updates_a_step
        self._scale = tf.Variable(FIRST_LOSS_SCALE, trainable=False)
        self._good_steps = tf.Variable(0, trainable=False, dtype=tf.int64)

    def variables(self) -> dict[str, tf.Variable]:
        return {"loss_scale/scale": self._scale, "loss_scale/good_steps": self._good_steps}

    def factor(self) -> tf.Tensor:
        return self._scale.read_value()

    def undo(self, gradients: T) -> tuple[T, tf.Tensor]:
        scale, good_steps = self.factor(), self._good_steps.read_value() + 1
        gradients = tf.nest.map_structure(lambda x: scaled(x, 1 / scale), gradients)
        numbers = (getattr(x, "values", x) for x in tf.nest.flatten(gradients))
        is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in numbers])
        grows = good_steps >= _STEPS_TO_DOUBLE
        grown = tf.where(grows & tf.math.is_finite(2 * scale), 2 * scale, scale)
        replicas.assign(
            [self._scale, self._good_steps],
            [
                tf.where(is_finite, grown, tf.maximum(scale / 2, 1)),
                good_steps * tf.cast(is_finite & ~grows, tf.int64),
            ],
        )
        return gradients, is_finite

    def skips_every_update(self, step: int, is_last: bool) -> bool:
        """Halving cannot help once the scale is down to 1, or if the run ends before one update."""
        local = self._strategy.experimental_local_results
        scale, good_steps = (local(x)[0] for x in (self._scale, self._good_steps))
        lowest = FIRST_LOSS_SCALE * 0.5**step if is_last else 1
        return int(good_steps) < self._updates_a_step and float(scale) <= max(1, lowest)


def scaled(gradient: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """A sparse gradient stays sparse."""
    return tf.math.scalar_mul(tf.cast(factor, gradient.dtype), gradient)
