"""BatchNorm of either Keras over virtual batches, with the rest of the model run on all at once.

It equals calling the layer on each virtual batch, from the same moving statistics, and averaging
the statistics that those calls leave. A call that this module does not support is left to Keras. A
trace then shows it looking across examples, and the whole model runs on virtual batches in turn.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from data_io.virtual_batches import BatchLayout
from trainer.internals import keras_layers, tf_tracing

_PLAIN_CLASSES = (
    keras.layers.BatchNormalization,
    tf_keras.layers.BatchNormalization,
    tf_keras.layers.experimental.SyncBatchNormalization,
)
_UNUSUAL_OPTIONS = ("renorm", "adjustment", "virtual_batch_size")
_thread_state = threading.local()  # Each replica is traced in a thread of its own.


class NormCall(NamedTuple):
    layer: Any
    inputs: tf.Tensor
    outputs: tf.Tensor


@dataclasses.dataclass
class _Microbatch:
    size: int
    layout: BatchLayout | None
    graph: tf.Graph
    calls: list[NormCall] = dataclasses.field(default_factory=list)


class _Normalized(NamedTuple):
    outputs: tf.Tensor
    means: tf.Tensor  # [pieces, channels], as are the variances, which lack Bessel's correction.
    variances: tf.Tensor


def follow_virtual_batches(layers: Iterable[Any]) -> None:
    """Makes these BatchNorm layers heed `virtual_batch_scope`, in place of `synchronized`."""
    for layer in layers:
        if isinstance(layer, _PLAIN_CLASSES):
            layer.synchronized = False
        has_unusual_options = any(getattr(layer, name, None) for name in _UNUSUAL_OPTIONS)
        if type(layer) in _PLAIN_CLASSES and not has_unusual_options:
            layer.call = functools.partial(_call, layer, layer.call)


def synchronize_marked(layers: Iterable[Any], replica_count: int) -> None:
    """For a run without virtual batches: synchronises the layers that its task marks as 'auto'."""
    for layer in layers:
        if not getattr(layer, "synchronize_if_possible", False):
            continue
        if replica_count > 1:
            layer.synchronized = True
            layer.fused = False
        else:  # The fused kernel then gives the same numbers.
            keras_layers.drop_bessels_correction(layer)


@contextlib.contextmanager
def virtual_batch_scope(
    microbatch_size: int, layout: BatchLayout | None
) -> Iterator[list[NormCall]]:
    """Within it, BatchNorm normalises each of a microbatch's virtual batches separately.

    Args:
        microbatch_size: The examples in the model's input.
        layout: Which of them belong together. With None, they all do.

    Yields:
        A list of the calls of BatchNorm that this module supports.
    """
    before = getattr(_thread_state, "microbatch", None)
    microbatch = _Microbatch(microbatch_size, layout, tf.compat.v1.get_default_graph())
    _thread_state.microbatch = microbatch
    try:
        yield microbatch.calls
    finally:
        _thread_state.microbatch = before


def _call(
    layer: Any,
    keras_call: Callable[..., tf.Tensor],
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> tf.Tensor:
    microbatch: _Microbatch | None = getattr(_thread_state, "microbatch", None)
    is_training = not tf.is_tensor(training) and training and layer.trainable
    if not (
        microbatch and is_training and mask is None and _is_supported(layer, inputs, microbatch)
    ):
        return keras_call(inputs, training=training, mask=mask)

    layout = microbatch.layout
    if layout is None or layout.piece_size == layout.virtual_batch_size == microbatch.size:
        outputs = keras_call(inputs, training=training)
    else:
        outputs = _call_on_pieces(layer, inputs, layout)
    microbatch.calls.append(NormCall(layer, inputs, outputs))
    return outputs


def _is_supported(layer: Any, inputs: tf.Tensor, microbatch: _Microbatch) -> bool:
    """Whether there is one row for each example, with channels last, outside any loop or branch."""
    shape = inputs.shape
    return (
        shape.is_fully_defined()
        and shape[0] == microbatch.size
        and [axis % shape.rank for axis in np.ravel(layer.axis)] == [shape.rank - 1]
        and tf.compat.v1.get_default_graph() is microbatch.graph
    )


def _call_on_pieces(layer: Any, inputs: tf.Tensor, layout: BatchLayout) -> tf.Tensor:
    dtype = layer.moving_mean.dtype
    channels = inputs.shape[-1]
    scale = tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones([channels], dtype)
    offset = tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros([channels], dtype)

    has_fused_kernel = inputs.shape.rank == 4 and dtype == tf.float32
    has_whole_batches = layout.piece_size == layout.virtual_batch_size
    # XLA fuses the plain ops itself.
    is_fused = has_fused_kernel and has_whole_batches and not tf_tracing.is_being_compiled()
    normalize = _with_fused_kernel if is_fused else _with_plain_ops
    outputs, means, variances = normalize(inputs, scale, offset, layer.epsilon, layout)

    if getattr(layer, "fused", False):  # Such a layer of tf_keras applies Bessel's correction.
        count = layout.virtual_batch_size * inputs.shape[1:-1].num_elements()
        variances *= count / max(1, count - 1)
    _move_average(layer, layer.moving_mean, tf.reduce_mean(means, 0))
    _move_average(layer, layer.moving_variance, tf.reduce_mean(variances, 0))
    return tf.cast(outputs, layer.compute_dtype)


def _with_fused_kernel(
    inputs: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, epsilon: float, layout: BatchLayout
) -> _Normalized:
    pieces = tf.unstack(tf.reshape(inputs, [-1, layout.piece_size, *inputs.shape[1:]]))
    results = [
        tf.compat.v1.nn.fused_batch_norm(piece, scale, offset, epsilon=epsilon) for piece in pieces
    ]
    outputs, means, variances = zip(*results, strict=True)
    count = pieces[0].shape[:-1].num_elements()
    uncorrected = tf.stack(variances) * ((count - 1) / count)
    return _Normalized(tf.reshape(tf.stack(outputs), inputs.shape), tf.stack(means), uncorrected)


def _with_plain_ops(
    inputs: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, epsilon: float, layout: BatchLayout
) -> _Normalized:
    shape = [inputs.shape[0] // layout.piece_size, -1, inputs.shape[-1]]
    pieces = tf.reshape(tf.cast(inputs, scale.dtype), shape)
    means, variances = tf.nn.moments(pieces, [1])
    if layout.piece_size < layout.virtual_batch_size:
        means, variances = _pooled_over_replica_group(means, variances, layout)
    outputs = tf.nn.batch_normalization(
        pieces, means[:, None], variances[:, None], offset, scale, epsilon
    )
    return _Normalized(tf.reshape(outputs, inputs.shape), means, variances)


def _pooled_over_replica_group(
    means: tf.Tensor, variances: tf.Tensor, layout: BatchLayout
) -> tuple[tf.Tensor, tf.Tensor]:
    """The moments of whole virtual batches, from those of their pieces.

    They are exchanged by a sum in which each replica has a row, since that has a gradient on any
    device. Summing squares in their place would lose a small variance around a large mean.
    """
    with tf_tracing.isolating_replica(is_isolated=False):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
    own_row = tf.one_hot(replica, layout.replicas, dtype=means.dtype)[:, None, None, None]
    by_replica = _sum_over_replicas(own_row * tf.stack([means, variances]))

    groups = np.array([layout.group_of(replica) for replica in range(layout.replicas)])
    members = tf.gather([np.flatnonzero(groups == group).tolist() for group in groups], replica)
    piece_means, piece_variances = tf.unstack(tf.gather(by_replica, members), 2, axis=1)
    mean, variance_of_means = tf.nn.moments(piece_means, [0])
    return mean, tf.reduce_mean(piece_variances, 0) + variance_of_means


@tf.custom_gradient
def _sum_over_replicas(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """An adapter's step isolates its replica during the backward pass too, so both lift that."""

    def all_reduce(values: tf.Tensor) -> tf.Tensor:
        with tf_tracing.isolating_replica(is_isolated=False):
            return tf.distribute.get_replica_context().all_reduce("sum", values)

    return all_reduce(values), all_reduce


def _move_average(layer: Any, variable: Any, value: tf.Tensor) -> None:
    """Assigns as the layer's own Keras does, which is what recomputation knows to turn off."""

    def assign() -> None:
        variable.assign(variable * layer.momentum + value * (1 - layer.momentum))

    if isinstance(layer, keras.Layer):
        assign()
    else:
        layer.add_update(assign)
