"""The evaluation step of one replica. It reduces nothing, and gives a row for each example."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from data_io.base.internals import with_autograph
from data_io.base.optional import with_defaults
from data_io.pipeline import PADDING, Batch
from tasks.base import Task
from tasks.protocols import KerasMetrics
from trainer.model import scores
from trainer.model.network import Network
from trainer.model.scores import Score, WeightedSum


class EvalOutput(NamedTuple):
    """Tensors with a row for each example, padding included. The host drops that by its tag."""

    tags: Any
    metrics: dict[str, Score]  # With the loss, which still lacks the weighted terms.
    weighted_terms: dict[str, WeightedSum]  # They join the loss once their total weight is known.
    observed: dict[str, Any]  # What `Task.observe` gave.
    keras_metric_inputs: dict[str, Any]
    # For a whole-batch loss, which the host computes once it has put the batches together: the
    # batch, with the model's outputs in place of its features.
    unscored_batch: Any = ()


def eval_step(
    task: Task,
    network: Network,
    batch: Batch,
    global_batch_size: int = 1,
    keras_metric_names: Sequence[str] = (),
) -> EvalOutput:
    """Runs the model in inference, and scores each example of `batch`."""
    size = batch.tags.shape[0]
    with network.seeding(batch, training=False):
        outputs = network.outputs_for_losses(batch, training=False)
        if network.has_whole_batch_loss:
            unscored_batch = batch._replace(features=network.outputs_as_rows(outputs, size))
            output = EvalOutput(batch.tags, {"loss": tf.zeros([size])}, {}, {}, {}, unscored_batch)
        else:
            output = score_examples(task, batch, outputs, keras_metric_names)

    # An adapter's loss includes the model's own already.
    if not network.adapter and network.model.losses:
        output.metrics["model_loss"] = _model_loss(network, batch, global_batch_size)
        if network.rules.validates_with_model_loss:
            output.metrics["loss"] += output.metrics["model_loss"]
    return output


def score_examples(
    task: Task, batch: Batch, outputs: Any, keras_metric_names: Sequence[str]
) -> EvalOutput:
    """Calls all of the task's functions of (targets, outputs), and checks what they return."""
    per_example = scores.score_batch(task, batch, outputs)

    metric_inputs = with_autograph(with_defaults(task, KerasMetrics).metric_inputs)
    keras_metric_inputs = {}
    for name in keras_metric_names:
        keras_metric_inputs[name] = tuple(metric_inputs(name, batch.targets, outputs))
        for argument in keras_metric_inputs[name]:
            scores.require_rows(f"{type(task).__name__}.metric_inputs", name, argument, batch)

    plain_terms = [term for term in per_example.terms.values() if not isinstance(term, WeightedSum)]
    loss = tf.add_n(plain_terms) if plain_terms else tf.zeros(tf.shape(batch.tags))
    return EvalOutput(
        tags=batch.tags,
        metrics={**per_example.logged(), "loss": loss},
        weighted_terms=per_example.weighted_terms,
        observed=dict(with_autograph(task.observe)(batch.targets, outputs)),
        keras_metric_inputs=keras_metric_inputs,
    )


def _model_loss(network: Network, batch: Batch, global_batch_size: int) -> tf.Tensor:
    """The model's own losses from its last call, with a value for each example."""
    per_example, per_batch = network.model_losses(False, global_batch_size)
    if network.inference_facts.has_batch_mean_losses:
        per_batch = _mean_without_padding(network, batch, per_batch)
    return tf.broadcast_to(per_example + per_batch, batch.tags.shape)


def _mean_without_padding(network: Network, batch: Batch, mean: tf.Tensor) -> tf.Tensor:
    """Corrects a mean over the batch for its padding, which is copies of the last example."""
    size = batch.tags.shape[0]
    padding_count = tf.reduce_sum(tf.cast(batch.tags == PADDING, tf.float32))

    def corrected_mean() -> tf.Tensor:
        copies = tf.nest.map_structure(lambda values: tf.repeat(values[-1:], size, axis=0), batch)
        with network.seeding(copies, training=False):
            network(copies.features, training=False)
        padding_loss = network.model_losses(False, 1).per_batch
        return (size * mean - padding_count * padding_loss) / (size - padding_count)

    return tf.cond((padding_count > 0) & (padding_count < size), corrected_mean, lambda: mean)
