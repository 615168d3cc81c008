"""What a replica does together with the others. Call these functions within `strategy.run`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from trainer.internals import tf_runtime

T = TypeVar("T")
_SHIFTS = (0, 16, 32, 48)
# Gradients travel in packs, so that the first are exchanged while the last are being computed.
_PACKS = 8
_MIN_PACK_BYTES = 1 << 20  # Below this, a collective's time is all latency.
_MAX_PACK_BYTES = 32 << 20


def all_reduce_sum(values: T) -> T:
    """Sums a nest of tensors over all replicas. Give gradients as a list, first layer first."""
    context = tf.distribute.get_replica_context()
    tensors = tf.nest.flatten(values)
    if tensors and isinstance(context.strategy, tf.distribute.TPUStrategy):
        return _all_reduce_on_tpu(values)

    totals: dict[int, tf.Tensor] = {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):  # A pack holds one type.
        alike = {place: tensor for place, tensor in enumerate(tensors) if tensor.dtype == dtype}
        total_bytes = dtype.size * sum(map(_dense_size, alike.values()))
        pack_bytes = min(max(total_bytes // _PACKS, _MIN_PACK_BYTES), _MAX_PACK_BYTES)
        options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=pack_bytes)
        totals |= context.all_reduce(tf.distribute.ReduceOp.SUM, alike, options=options)
    return tf.nest.pack_sequence_as(values, [totals[place] for place in range(len(tensors))])


def _dense_size(tensor: tf.Tensor | tf.IndexedSlices) -> int:
    return 0 if isinstance(tensor, tf.IndexedSlices) else tensor.shape.num_elements() or 0


def _all_reduce_on_tpu(values: T) -> T:
    """A TPU sums no int64, so that travels as four int32 of 16 bits each."""
    context = tf.distribute.get_replica_context()

    def split(tensor: tf.Tensor) -> tf.Tensor:
        if tensor.dtype != tf.int64:
            return tensor
        parts = [tf.bitwise.right_shift(tensor, shift) & 0xFFFF for shift in _SHIFTS]
        return tf.cast(tf.stack(parts), tf.int32)

    def join(tensor: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        if tensor.dtype != tf.int64:
            return total
        parts = zip(tf.unstack(tf.cast(total, tf.int64), len(_SHIFTS)), _SHIFTS, strict=True)
        return sum(tf.bitwise.left_shift(part, shift) for part, shift in parts)

    totals = context.all_reduce(tf.distribute.ReduceOp.SUM, tf.nest.map_structure(split, values))
    return tf.nest.map_structure(join, values, totals)


def seconds_between(earlier: Any, later: Any) -> tf.Tensor:
    """The time from when one nest of tensors is computed to when another is. Nothing waits for it.

    It is 0 unless there are several workers, since it serves only to compare those.
    """
    if not isinstance(tf.distribute.get_strategy(), tf.distribute.MultiWorkerMirroredStrategy):
        return tf.zeros([])

    def time_of(tensors: Any) -> tf.Tensor:
        with tf.control_dependencies(tf.nest.flatten(tensors, expand_composites=True)):
            return tf.timestamp()

    with tf.device("CPU:0"):
        start = time_of(earlier)
        return tf.cast(time_of(later) - start, tf.float32)


def can_all_reduce(gradient: tf.Tensor | tf.IndexedSlices) -> bool:
    """Returns whether a gradient can be summed over the replicas without being made dense.

    A collective in a loop must have the same shape at every pass, and a sparse gradient may not.
    """
    if not isinstance(gradient, tf.IndexedSlices) or gradient.indices.shape.is_fully_defined():
        return True
    return not tf_runtime.uses_collectives(tf.distribute.get_strategy())


def all_gather(rows: T) -> T:
    """Concatenates each tensor of a nest over all replicas, along its first axis."""
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1:
        return tf.nest.map_structure(tf.identity, rows)

    def gather_tensor(tensor: tf.Tensor) -> tf.Tensor:
        widened = tf.cast(tensor, transport_dtype(tensor.dtype))
        placed = tf.identity(widened)  # The result of a loop has no device.
        gathered = context.all_gather(placed, axis=0)
        shape = [tensor.shape[0] * context.num_replicas_in_sync, *tensor.shape[1:]]
        return tf.cast(tf.ensure_shape(gathered, shape), tensor.dtype)

    return tf.nest.map_structure(gather_tensor, rows)


def own_rows(rows: T) -> T:
    """Returns this replica's part of what `all_gather` returned."""
    context = tf.distribute.get_replica_context()
    return nth_piece(rows, context.replica_id_in_sync_group, context.num_replicas_in_sync)


def nth_piece(rows: T, nth: tf.Tensor | int, count: int) -> T:
    """Cuts each tensor of a nest into `count` equal pieces, and returns one with a static shape."""
    if count <= 1:
        return rows

    def cut(tensor: tf.Tensor) -> tf.Tensor:
        pieces = tf.reshape(tensor, [count, tensor.shape[0] // count, *tensor.shape[1:]])
        return pieces[nth]

    return tf.nest.map_structure(cut, rows)


def transport_dtype(dtype: tf.DType) -> tf.DType:
    """Returns a type that holds every value of `dtype`, and that collectives take on any device."""
    if dtype != tf.string and dtype.size < tf.float32.size:
        return tf.float32
    return tf.int64 if dtype.is_integer else dtype


def assign(variables: Sequence[tf.Variable], values: Sequence[tf.Tensor]) -> None:
    """Sets each replica's own copy of the variables. `Variable.assign` might average them first."""

    def assign_copies(strategy: tf.distribute.Strategy, values: Sequence[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            strategy.extended.update(variable, lambda copy, new: copy.assign(new), (value,))

    if variables:
        tf.distribute.get_replica_context().merge_call(assign_copies, (list(values),))


def run_if(condition: tf.Tensor | bool, function: Callable[..., Any], *args: Any) -> None:
    """Calls `function(*args)` on every replica if `condition` holds.

    Args:
        condition: It must have the same value on all replicas.
        function: Unlike a branch of a plain `tf.cond`, it may synchronise the replicas.
        *args: This replica's arguments.
    """

    def run_on_all(strategy: tf.distribute.Strategy, condition: Any, args: Any) -> None:
        def call() -> None:
            strategy.extended.call_for_each_replica(function, args)

        tf.cond(strategy.experimental_local_results(condition)[0], call, lambda: None)

    if condition is True:
        function(*args)
    else:
        tf.distribute.get_replica_context().merge_call(run_on_all, (condition, args))
