"""Adds up the contributions of all microbatches and replicas: as floats, or in fixed point.

A sum of floats depends on its order, and so on the topology. `Settings.bitwise` therefore turns
each virtual batch's contribution into fixed-point integers, whose sum is the same in any order.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from data_io.virtual_batches import BatchLayout
from trainer.cluster import replicas
from trainer.engine.optim.loss_scale import LossScale, scaled
from trainer.engine.spikes import example_flags
from trainer.model import scores
from trainer.model.network import Network

T = TypeVar("T")

# A gradient has one integer for each number. Its unit is far below any optimizer's epsilon.
_GRADIENT_UNIT = 2.0**-40
MAX_BITWISE_GRADIENT = 2.0**22  # Which leaves the sum one bit to spare.
# Everything else is small, and gets digits enough for the whole range of float32.
_DIGIT_BASE = 2.0**40
_DIGIT_UNITS = _DIGIT_BASE ** np.arange(-3, 4)


class Contribution(NamedTuple):
    """A microbatch's contribution to the global batch. The sum of all has the same form."""

    gradients: dict[str, tf.Tensor]  # By the variable's name. Multiplied by the loss scale.
    metrics: dict[str, scores.Score]  # With the structure of `ModelInfo.training_metrics`.
    nonfinite_examples: tf.Tensor  # Those whose loss is not finite. See `example_flags`.
    statistics: list[tf.Tensor]  # Its share of the new value of each of `Summation.statistics`.


class Summands(NamedTuple):
    """A contribution in the form in which it is added."""

    gradients: dict[str, tf.Tensor]
    others: tf.Tensor  # All the rest, so that one op adds it.


class Summation:
    """Adds floats.

    Attributes:
        statistics: The variables, such as BatchNorm's, that a step averages over virtual batches.
    """

    def __init__(
        self,
        network: Network,
        global_batch_size: int,
        copies: int = 1,
        is_single_microbatch: bool = False,
    ) -> None:
        """Makes no variable.

        Args:
            network: The model whose contributions are added.
            global_batch_size: The number of examples in a step.
            copies: How many replicas give each example's contribution.
            is_single_microbatch: Whether one replica holds the global batch at once. Its own calls
                then leave the right statistics.
        """
        self._metric_structure = network.info.training_metrics
        self._copies = copies
        self._dtypes = {name: weight.dtype for name, weight in network.trainable.items()}
        self.statistics = [] if is_single_microbatch else list(network.statistics)
        metric_count = len(tf.nest.flatten(self._metric_structure))
        self._sizes = [metric_count, example_flags.float_count(global_batch_size)]
        self._sizes += [each.shape.num_elements() for each in self.statistics]

    def zeros(self, shapes: Mapping[str, Sequence[int]]) -> Summands:
        """An empty sum, whose gradients have these shapes."""
        gradients = {name: tf.zeros(shape, self._dtypes[name]) for name, shape in shapes.items()}
        return Summands(gradients, tf.zeros([sum(self._sizes)]))

    def encode(self, contribution: Contribution) -> Summands:
        others = [scores.pack(contribution.metrics), contribution.nonfinite_examples]
        others += [tf.cast(tf.reshape(each, [-1]), tf.float32) for each in contribution.statistics]
        return Summands(contribution.gradients, tf.concat(others, 0))

    def decode(self, total: Summands) -> Contribution:
        """Undoes `encode`, for the sum over all microbatches and replicas."""
        return self._unpack(self._without_copies(total))

    def sum_over_examples(self, rows: T) -> T:
        """Sums each vector of a nest over the global batch. Call it within `strategy.run`."""
        replica_sums = tf.nest.map_structure(tf.reduce_sum, rows)
        return self._without_copies(replicas.all_reduce_sum(replica_sums))

    def _unpack(self, total: Summands) -> Contribution:
        metrics, nonfinite_examples, *flat = tf.split(total.others, self._sizes)
        statistics = [
            tf.cast(tf.reshape(values, variable.shape), variable.dtype)
            for values, variable in zip(flat, self.statistics, strict=True)
        ]
        unpacked_metrics = scores.unpack(metrics, self._metric_structure)
        return Contribution(total.gradients, unpacked_metrics, nonfinite_examples, statistics)

    def _without_copies(self, totals: T) -> T:
        def divide(total: Any) -> Any:
            if total.dtype.is_integer:
                return total // self._copies
            return scaled(total, 1 / self._copies)

        return totals if self._copies == 1 else tf.nest.map_structure(divide, totals)


class FixedPointSummation(Summation):
    """Adds integers. A gradient that is out of their range makes all gradients NaN."""

    def __init__(self, network: Network, loss_scale: LossScale, layout: BatchLayout) -> None:
        super().__init__(network, layout.global_batch_size, layout.copies)
        self._loss_scale = loss_scale
        self._limit = MAX_BITWISE_GRADIENT / layout.count
        # Of replicas that repeat each other's gradients, only one adds them, lest the sum overflow.
        groups = [layout.group_of(replica) for replica in range(layout.replicas)]
        self._weights_by_replica = [float(groups.index(g) == n) for n, g in enumerate(groups)]

    def zeros(self, shapes: Mapping[str, Sequence[int]]) -> Summands:
        gradients = {name: tf.zeros(shape, tf.int64) for name, shape in shapes.items()}
        return Summands(gradients, _to_digits(tf.zeros([sum(self._sizes) + 1])))

    def encode(self, contribution: Contribution) -> Summands:
        gradients, others = super().encode(contribution)
        loss_scale = self._loss_scale.factor()  # A power of two, so dividing by it is exact.
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        to_units = tf.gather(self._weights_by_replica, replica) / _GRADIENT_UNIT / loss_scale
        integers = {}
        half_squares = []
        for name, gradient in gradients.items():
            gradient = tf.cast(tf.convert_to_tensor(gradient), tf.float32)
            integers[name] = tf.cast(gradient * to_units, tf.int64)
            half_squares.append(tf.nn.l2_loss(gradient))
        norm = tf.sqrt(2 * tf.reduce_sum(half_squares)) / loss_scale
        nan_if_out_of_range = tf.where(norm < self._limit, 0.0, np.nan)
        return Summands(integers, _to_digits(tf.concat([others, [nan_if_out_of_range]], 0)))

    def decode(self, total: Summands) -> Contribution:
        others = _from_digits(self._without_copies(total.others))
        nan_if_out_of_range = others[-1]  # Otherwise 0.
        unit = _GRADIENT_UNIT * self._loss_scale.factor() + nan_if_out_of_range
        gradients = {
            name: tf.cast(tf.cast(values, tf.float32) * unit, self._dtypes[name])
            for name, values in total.gradients.items()
        }
        return self._unpack(Summands(gradients, others[:-1]))

    def sum_over_examples(self, rows: T) -> T:
        digits = tf.nest.map_structure(lambda values: tf.reduce_sum(_to_digits(values), 0), rows)
        totals = self._without_copies(replicas.all_reduce_sum(digits))
        return tf.nest.map_structure(_from_digits, totals)


def _to_digits(values: tf.Tensor) -> tf.Tensor:
    """Adds a last axis, with the digits of each value, and a 1 if it is not finite."""
    is_finite = tf.math.is_finite(values)[..., None]
    wide = tf.cast(tf.where(is_finite, values[..., None], 0), tf.float64)
    whole_units = tf.floor(tf.abs(wide) / _DIGIT_UNITS)
    digits = tf.sign(wide) * (whole_units - tf.floor(whole_units / _DIGIT_BASE) * _DIGIT_BASE)
    return tf.concat([tf.cast(digits, tf.int64), tf.cast(~is_finite, tf.int64)], -1)


def _from_digits(digits: tf.Tensor) -> tf.Tensor:
    values = tf.reduce_sum(tf.cast(digits[..., :-1], tf.float64) * _DIGIT_UNITS, -1)
    return tf.where(digits[..., -1] > 0, np.nan, tf.cast(values, tf.float32))
