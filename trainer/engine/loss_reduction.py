"""Reduces a microbatch's losses to its contribution to the loss of the global batch.

A mean over examples needs nothing from the rest of the batch. A `Weighted` term needs the total
weight, and a whole-batch loss needs every output. All of them take the same three stages:

1. `per_example`: what the microbatch gives, with a row for each example.
2. `exchange`: what the rows of all replicas and microbatches add up to, as constants.
3. `contribution`: the microbatch's part of each loss term and metric. The parts add up to the
   global batch's values, and so do their gradients.
"""

import abc
import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from data_io.pipeline import Batch
from tasks.base import Task
from trainer.cluster import replicas
from trainer.engine.summation import Summation
from trainer.model import graphs
from trainer.model.network import Network
from trainer.model.randomness import seeded_ops
from trainer.model.scores import Score, Scores, WeightedSum, score_batch


class GlobalBatchValues(NamedTuple):
    """What a microbatch's loss needs to know about the rest of the global batch."""

    # For a whole-batch loss: each term's gradient for this replica's rows of each model output.
    output_gradients: Any = ()
    shared: Any = ()  # What is the same for all examples, such as the total of a term's weights.


@dataclasses.dataclass
class LossReduction(abc.ABC):
    """Turns a microbatch's outputs into its contribution, in the three stages above.

    `values_to_exchange` picks the input of the second. Call each method within `strategy.run`.
    """

    task: Task
    network: Network
    global_batch_size: int
    summation: Summation

    @abc.abstractmethod
    def per_example(self, task: Task, batch: Batch, outputs: Any) -> Any:
        """Returns tensors with a row for each example of the microbatch."""

    @abc.abstractmethod
    def is_finite(self, per_example: Any) -> tf.Tensor:
        """Returns for each example whether what it brings to the loss is finite."""

    @abc.abstractmethod
    def values_to_exchange(self, per_example: Any) -> Any:
        """Returns the part of `per_example` that `exchange` takes.

        If that part does not depend on the model, TensorFlow prunes the extra forward pass.
        """

    @abc.abstractmethod
    def exchange(self, batch: Batch, values: Any) -> GlobalBatchValues:
        """Combines all replicas' values. Both arguments hold all of this replica's examples."""

    @abc.abstractmethod
    def contribution(
        self, per_example: Any, global_values: GlobalBatchValues, batch_fraction: float
    ) -> Scores:
        """Returns scalars, for a microbatch that is `batch_fraction` of the global batch."""


class PerExampleReduction(LossReduction):
    """Reduces losses in which each example's value is independent of the other examples."""

    per_example = staticmethod(score_batch)  # The task's loss terms and metrics, as they are.

    def is_finite(self, per_example: Scores) -> tf.Tensor:
        return tf.math.is_finite(tf.add_n(tf.nest.flatten(per_example.terms)))

    def values_to_exchange(self, per_example: Scores) -> dict[str, WeightedSum]:
        values = {}
        for name, (total, weight) in per_example.weighted_terms.items():
            # The global total is needed only to differentiate through the loss weights. If those
            # read no variable, zeros are sent, so that the extra forward pass can be pruned.
            if tf.is_symbolic_tensor(weight) and not graphs.reads_variables(weight):
                total = tf.zeros_like(weight)
            values[name] = WeightedSum(total, weight)
        return values

    def exchange(self, batch: Batch, values: dict[str, WeightedSum]) -> GlobalBatchValues:
        return GlobalBatchValues(shared=self.summation.sum_over_examples(values))

    def contribution(
        self, per_example: Scores, global_values: GlobalBatchValues, batch_fraction: float
    ) -> Scores:
        return _reduce_scores(per_example, global_values.shared, batch_fraction)


class _WholeBatchLoss(NamedTuple):
    scores: Scores  # Of the global batch.
    variable_gradients: dict[str, dict[str, tf.Tensor]]  # By term, then by variable.


class WholeBatchReduction(LossReduction):
    """Reduces losses that compare the examples of the global batch, as a contrastive loss does.

    Every replica computes the loss of all outputs, and its gradient with respect to each output.
    By the chain rule, a microbatch then contributes the gradient of `outputs * output_gradients`.
    """

    def per_example(self, task: Task, batch: Batch, outputs: Any) -> Any:
        return self.network.outputs_as_rows(outputs, batch.tags.shape[0])

    def is_finite(self, per_example: Any) -> tf.Tensor:
        sums = [tf.reduce_sum(rows, [*range(1, rows.shape.rank)]) for rows in _floats(per_example)]
        return tf.math.is_finite(tf.add_n([tf.cast(each, tf.float32) for each in sums]))

    def values_to_exchange(self, per_example: Any) -> Any:
        return per_example

    def exchange(self, batch: Batch, values: Any) -> GlobalBatchValues:
        network = self.network
        global_batch, all_outputs = replicas.all_gather((batch._replace(features=()), values))
        float_outputs = _floats(all_outputs)
        # In the order of the tags, the loss does not depend on which replica had which example.
        order = tf.argsort(global_batch.tags, stable=True)
        global_batch = _gather_rows(global_batch, order)

        with network.seeding(
            global_batch,
            training=True,
            global_batch_size=self.global_batch_size,
            salt=seeded_ops.WHOLE_BATCH,
        ):
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(float_outputs)
                outputs = network.outputs_from_rows(_gather_rows(all_outputs, order))
                per_example = score_batch(self.task, global_batch, outputs)
                weighted_sums = tf.nest.map_structure(tf.reduce_sum, per_example.weighted_terms)
                scores = _reduce_scores(per_example, weighted_sums, batch_fraction=1.0)

            sources = (dict(enumerate(float_outputs)), network.trainable)
            output_gradients = {}
            variable_gradients = {}
            for name, term in scores.terms.items():
                of_outputs, of_variables = tape.gradient(term, sources)
                output_gradients[name] = _without_unconnected(of_outputs)
                variable_gradients[name] = _without_unconnected(of_variables)

        return GlobalBatchValues(
            output_gradients=replicas.own_rows(output_gradients),
            shared=_WholeBatchLoss(scores, variable_gradients),
        )

    def contribution(
        self, per_example: Any, global_values: GlobalBatchValues, batch_fraction: float
    ) -> Scores:
        float_outputs = _floats(per_example)
        loss: _WholeBatchLoss = global_values.shared
        terms, metrics = tf.nest.map_structure(lambda value: value * batch_fraction, loss.scores)
        for name in terms:
            for index, gradient in global_values.output_gradients[name].items():
                terms[name] += _zero_with_gradient(float_outputs[index], gradient)
            for variable_name, gradient in loss.variable_gradients[name].items():
                variable = self.network.trainable[variable_name]
                terms[name] += _zero_with_gradient(variable, gradient * batch_fraction)
        return Scores(terms, metrics)


def _reduce_scores(
    per_example: Scores, global_sums: dict[str, WeightedSum], batch_fraction: float
) -> Scores:
    terms = {}
    for name, term in per_example.terms.items():
        if isinstance(term, WeightedSum):
            terms[name] = _weighted_contribution(term, global_sums[name])
        else:
            terms[name] = _mean_contribution(term, batch_fraction)
    metrics = {
        name: _mean_contribution(metric, batch_fraction)
        for name, metric in per_example.metrics.items()
    }
    return Scores(terms, metrics)


def _mean_contribution(score: Score, batch_fraction: float) -> Score:
    """A `WeightedSum` has its total and its weight scaled alike, which keeps their ratio."""
    return tf.nest.map_structure(lambda values: tf.reduce_mean(values) * batch_fraction, score)


def _weighted_contribution(microbatch: WeightedSum, global_batch: WeightedSum) -> tf.Tensor:
    """The contribution to total / weight. By the quotient rule, the weights have a gradient too."""
    global_total = tf.stop_gradient(global_batch.total)
    global_weight = tf.stop_gradient(global_batch.weight)
    global_mean = tf.math.divide_no_nan(global_total, global_weight)
    total = tf.reduce_sum(microbatch.total) + _zero_with_gradient(microbatch.weight, -global_mean)
    return tf.math.divide_no_nan(total, global_weight)


def _zero_with_gradient(tensor: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    """A scalar whose value is 0, and whose gradient with respect to `tensor` is `gradient`."""
    zeros = tf.math.multiply_no_nan(tensor - tf.stop_gradient(tensor), tf.stop_gradient(gradient))
    return tf.cast(tf.reduce_sum(zeros), tf.float32)


def _floats(structure: Any) -> list[tf.Tensor]:
    return [tensor for tensor in tf.nest.flatten(structure) if tensor.dtype.is_floating]


def _gather_rows(structure: Any, indices: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda tensor: tf.gather(tensor, indices), structure)


def _without_unconnected(gradients: dict[Any, Any]) -> dict[Any, tf.Tensor]:
    return {
        key: tf.convert_to_tensor(gradient)
        for key, gradient in gradients.items()
        if gradient is not None
    }
