"""A microbatch's share of the global batch's loss. The shares add up to it, as do their gradients.

A mean over examples needs nothing from the rest of the batch. A weighted term needs the total
weight, and a whole-batch loss needs every output. Both kinds of task go through three stages:

1. `rows`: what a microbatch has to show, with a row for each example.
2. `whole`: what all replicas' rows come to, as constants.
3. `shares`: each term's and metric's share, from a microbatch's rows and that whole.
"""

from typing import Any, NamedTuple

import tensorflow as tf

from data_io.base.optional import with_defaults
from data_io.pipeline import Batch
from tasks.base import Task
from tasks.protocols import (
    CustomLosses,
)
from trainer.cluster import replicas
from trainer.model import graphs
from trainer.model.network import Network
from trainer.model.randomness import seeded_ops
from trainer.model.scores import Score, Scores, Sums


class Whole(NamedTuple):
    by_row: Any  # With a row for each of this replica's examples.
    common: Any


class ByExample:
    """For losses in which no example sees another."""

    def __init__(self, task: Task, network: Network, global_batch: int) -> None:
        self.task, self.network, self.global_batch = task, network, global_batch

    def rows(self, batch: Batch, outputs: Any) -> Any:
        return Scores.of(self.task, batch, outputs)

    def needed(self, rows: Any) -> Any:
        """The part of `rows` that `whole` takes. A pass that gives no more can be far cheaper."""
        needed = {}
        for name, (total, weight) in rows.weighted_terms.items():
            is_given = tf.is_symbolic_tensor(weight) and not graphs.reads_variables(weight)
            needed[name] = Sums(tf.zeros_like(weight) if is_given else total, weight)
        return needed

    def whole(self, batch: Batch, needed: Any) -> Whole:
        return Whole({}, replicas.summed(tf.nest.map_structure(tf.reduce_sum, needed)))

    def shares(self, rows: Any, whole: Whole, share: float) -> Scores:
        terms = {
            name: _of_weighted(term, whole.common[name])
            if isinstance(term, Sums)
            else _of_mean(term, share)
            for name, term in rows.terms.items()
        }
        return Scores(terms, {name: _of_mean(x, share) for name, x in rows.metrics.items()})


class WholeBatch(ByExample):
    """Every replica works out the loss of all outputs, and its slope in each output and variable.

    By the chain rule, a microbatch's share of the gradient is then that of `outputs * slopes`.
    """

    def rows(self, batch: Batch, outputs: Any) -> Any:
        return as_rows(self.network, outputs, batch.tags.shape[0])

    def needed(self, rows: Any) -> Any:
        return rows

    def whole(self, batch: Batch, needed: Any) -> Whole:
        everyone, rows = replicas.gathered((batch._replace(features=()), needed))
        order = tf.argsort(everyone.tags, stable=True)  # Whichever replica had which examples.
        outputs = [x for x in tf.nest.flatten(rows) if x.dtype.is_floating]
        everyone = tf.nest.map_structure(lambda x: tf.gather(x, order), everyone)
        with self.network.pinned(everyone, True, self.global_batch, seeded_ops.WHOLE_BATCH):
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(outputs)
                ordered = tf.nest.map_structure(lambda x: tf.gather(x, order), rows)
                scores = Scores.of(self.task, everyone, from_rows(self.network, ordered))
                sums = tf.nest.map_structure(tf.reduce_sum, scores.weighted_terms)
                values = super().shares(scores, Whole({}, sums), 1.0)
            sources = dict(enumerate(outputs)), self.network.trainable
            slopes = {name: tape.gradient(term, sources) for name, term in values.terms.items()}
        in_outputs = {name: _connected(found) for name, (found, _) in slopes.items()}
        in_variables = {name: _connected(found) for name, (_, found) in slopes.items()}
        return Whole(replicas.own_rows(in_outputs), (values, in_variables))

    def shares(self, rows: Any, whole: Whole, share: float) -> Scores:
        outputs = [x for x in tf.nest.flatten(rows) if x.dtype.is_floating]
        values, in_variables = whole.common
        terms, metrics = tf.nest.map_structure(lambda value: value * share, values)
        for name in terms:
            pairs = [(outputs[nth], slope) for nth, slope in whole.by_row[name].items()]
            pairs += [(self.network.trainable[n], x * share) for n, x in in_variables[name].items()]
            for tensor, slope in pairs:
                terms[name] += _zero_with_gradient(tensor, slope)
        return Scores(terms, metrics)


def of(task: Task, network: Network, global_batch: int) -> ByExample:
    return (WholeBatch if with_defaults(task, CustomLosses).whole_batch else ByExample)(
        task, network, global_batch
    )


def as_rows(network: Network, outputs: Any, size: int) -> Any:
    """An output such as a temperature is repeated for each example, so that it can travel too."""
    shared, flat = network.survey(True).shared_outputs, tf.nest.flatten(outputs)
    rows = [tf.repeat(x[None], size, 0) if nth in shared else x for nth, x in enumerate(flat)]
    return tf.nest.pack_sequence_as(outputs, rows)


def from_rows(network: Network, rows: Any) -> Any:
    shared, flat = network.survey(True).shared_outputs, tf.nest.flatten(rows)
    return tf.nest.pack_sequence_as(rows, [x[0] if n in shared else x for n, x in enumerate(flat)])


def _of_mean(score: Score, share: float) -> Score:
    return tf.nest.map_structure(lambda values: tf.reduce_mean(values) * share, score)


def _of_weighted(own: Sums, whole: Sums) -> tf.Tensor:
    """Of total / weight. By the quotient rule, the weights have a gradient too."""
    total, weight = map(tf.stop_gradient, whole)
    mean = tf.math.divide_no_nan(total, weight)
    own_total = tf.reduce_sum(own.total) + _zero_with_gradient(own.weight, -mean)
    return tf.math.divide_no_nan(own_total, weight)


def _zero_with_gradient(tensor: tf.Tensor, slope: tf.Tensor) -> tf.Tensor:
    change = tf.math.multiply_no_nan(tensor - tf.stop_gradient(tensor), tf.stop_gradient(slope))
    return tf.cast(tf.reduce_sum(change), tf.float32)


def _connected(slopes: dict[Any, Any]) -> dict[Any, tf.Tensor]:
    return {key: tf.convert_to_tensor(x) for key, x in slopes.items() if x is not None}
