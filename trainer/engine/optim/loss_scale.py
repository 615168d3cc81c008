"""Under float16 the loss is scaled up, so that small gradients do not round to zero."""

from typing import TypeVar

import tensorflow as tf

from trainer.cluster import replicas
from trainer.engine.optim.sharding import Sharding
from trainer.model.building import INITIAL_LOSS_SCALE

Gradients = TypeVar("Gradients")
_GOOD_UPDATES_TO_DOUBLE = 2000


class LossScale:
    """A scale of 1, as float32 and bfloat16 need no other."""

    def variables(self) -> dict[str, tf.Variable]:
        """Its state, by the names in a checkpoint."""
        return {}

    def factor(self) -> tf.Tensor | float:
        """What to multiply the loss by."""
        return 1.0

    def unscale(self, gradients: Gradients) -> tuple[Gradients, tf.Tensor | bool]:
        """Returns the true gradients, and whether they are finite and so to be applied."""
        return gradients, True

    def skips_every_update(self, step: int, is_last_step: bool) -> bool:
        """Whether no smaller scale can make the gradients finite in time."""
        return False


class DynamicLossScale(LossScale):
    """Skips an update that overflows and halves the scale. Doubles it after many that do not."""

    def __init__(
        self, strategy: tf.distribute.Strategy, updates_per_step: int, sharding: Sharding
    ) -> None:
        self._strategy = strategy
        self._sharding = sharding
        self._updates_per_step = updates_per_step
        self._scale = tf.Variable(INITIAL_LOSS_SCALE, trainable=False)
        self._good_updates = tf.Variable(0, trainable=False, dtype=tf.int64)

    def variables(self) -> dict[str, tf.Variable]:
        return {"loss_scale/scale": self._scale, "loss_scale/good_steps": self._good_updates}

    def factor(self) -> tf.Tensor:
        return self._scale.read_value()

    def unscale(self, gradients: Gradients) -> tuple[Gradients, tf.Tensor]:
        scale = self.factor()
        gradients = tf.nest.map_structure(lambda gradient: scaled(gradient, 1 / scale), gradients)
        values = map(values_of, tf.nest.flatten(gradients))
        is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(tensor)) for tensor in values])
        is_finite = self._sharding.on_all_slices(is_finite)

        good_updates = self._good_updates.read_value() + 1
        is_due_to_double = good_updates >= _GOOD_UPDATES_TO_DOUBLE
        scale_if_finite = tf.where(
            is_due_to_double & tf.math.is_finite(2 * scale), 2 * scale, scale
        )
        new_scale = tf.where(is_finite, scale_if_finite, tf.maximum(scale / 2, 1))
        keeps_counting = is_finite & ~is_due_to_double
        new_good_updates = tf.where(keeps_counting, good_updates, tf.zeros_like(good_updates))
        replicas.assign([self._scale, self._good_updates], [new_scale, new_good_updates])
        return gradients, is_finite

    def skips_every_update(self, step: int, is_last_step: bool) -> bool:
        good_updates = int(self._strategy.experimental_local_results(self._good_updates)[0])
        if good_updates >= self._updates_per_step:
            return False
        scale = float(self._strategy.experimental_local_results(self._scale)[0])
        was_halved_at_every_step = scale <= INITIAL_LOSS_SCALE * 0.5**step
        return scale <= 1 or (is_last_step and was_halved_at_every_step)


def scaled(gradient: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Returns `gradient * factor`. A sparse gradient stays sparse."""
    return tf.math.scalar_mul(tf.cast(factor, gradient.dtype), gradient)


def values_of(gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    """The numbers in a dense or a sparse gradient."""
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
