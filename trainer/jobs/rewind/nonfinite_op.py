"""Finds the op at which a step's numbers stop being finite."""

import dataclasses
from collections.abc import Mapping

import tensorflow as tf

from data_io.pipeline import Batch
from trainer.engine.optim.loss_scale import values_of
from trainer.engine.summation import Contribution, Summands, Summation
from trainer.jobs.rewind.step_parts import StepParts
from trainer.model import graphs, op_origins

# How bad a tensor is. NaN is followed first, since an attention mask may be infinite on purpose.
_FINITE, _INFINITE, _NAN = range(3)


class _Unpacked(Summation):
    """Keeps the loss apart from the metrics, which may be NaN with no harm."""

    def encode(self, contribution: Contribution) -> Summands:
        return Summands(contribution.gradients, contribution.metrics["loss"])


def describe_first(parts: StepParts) -> str | None:
    """Follows a loss or a gradient that is not finite back to an op whose inputs all are finite."""
    network = parts.assembly.network
    summation = _Unpacked(network, parts.method.global_batch_size)
    method = dataclasses.replace(parts.method, summation=summation)
    # The graph's own tensors of the loss and the gradients, from which to walk back through it.
    results: list[tf.Tensor] = []

    @tf.function(autograph=False)
    def badness_by_tensor(batch: Batch) -> dict[str, tf.Tensor]:
        gradients, loss = method.compute_gradients(network.objectives, batch)
        results[:] = [loss, *map(values_of, gradients.values())]
        tensors = (tensor for op in graphs.ancestors(results) for tensor in op.outputs)
        return {tensor.name: _badness(tensor) for tensor in tensors if tensor.dtype.is_floating}

    for batch in [parts.batch] if network.has_whole_batch_loss else parts.microbatches:
        with parts.keeping_variables():
            badness = tf.nest.map_structure(int, badness_by_tensor(batch))
        for result in results:
            if badness[result.name]:
                layer_names = {layer.name for layer in network.layers}
                return _describe(_origin(result, badness), badness, layer_names)
    return None


def _badness(tensor: tf.Tensor) -> tf.Tensor:
    if_no_nan = tf.where(tf.reduce_any(tf.math.is_inf(tensor)), _INFINITE, _FINITE)
    return tf.where(tf.reduce_any(tf.math.is_nan(tensor)), _NAN, if_no_nan)


def _origin(tensor: tf.Tensor, badness: Mapping[str, int]) -> tf.Tensor:
    while bad_inputs := [each for each in tensor.op.inputs if badness.get(each.name)]:
        tensor = max(bad_inputs, key=lambda each: badness[each.name])
    return tensor


def _describe(tensor: tf.Tensor, badness: Mapping[str, int], layer_names: set[str]) -> str:
    op = tensor.op
    value = "NaN" if badness[tensor.name] == _NAN else "an infinity"
    if op.type == "Placeholder":
        return f"The input already holds {value}, from the data or from `preprocess`."
    direction = "backward" if "gradient" in op.name else "forward"
    place = op_origins.describe(op, layer_names)
    return f"{op.type} gives {value}, in the {direction} pass of {place}. The op is {op.name}."
