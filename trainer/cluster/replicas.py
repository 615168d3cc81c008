"""What a replica does together with the others, within `strategy.run`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

T = TypeVar("T")


def summed(values: T) -> T:
    if not tf.nest.flatten(values):
        return values
    return tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, values)


def can_sum_as_it_is(gradient: tf.Tensor | tf.IndexedSlices) -> bool:
    """A collective in a loop must have the same shape at every pass, and slices may not."""
    if not isinstance(gradient, tf.IndexedSlices) or gradient.indices.shape.is_fully_defined():
        return True
    strategy = tf.distribute.get_strategy()
    if isinstance(strategy, tf.distribute.MirroredStrategy):  # On CPUs it uses no collectives.
        return all("CPU" in device for device in strategy.extended.worker_devices)
    return strategy.num_replicas_in_sync == 1


def gathered(rows: T) -> T:
    """Every replica's rows, one replica after the other."""
    context = tf.distribute.get_replica_context()

    def one(own: tf.Tensor) -> tf.Tensor:
        placed = tf.identity(tf.cast(own, carrier(own.dtype)))  # A loop's result has no device.
        everyone = context.all_gather(placed, axis=0)
        shape = [own.shape[0] * context.num_replicas_in_sync, *own.shape[1:]]
        return tf.cast(tf.ensure_shape(everyone, shape), own.dtype)

    return tf.nest.map_structure(one if context.num_replicas_in_sync > 1 else tf.identity, rows)


def own_rows(rows: T) -> T:
    """This replica's part of what `gathered` gave."""
    context = tf.distribute.get_replica_context()
    return piece(rows, context.replica_id_in_sync_group, context.num_replicas_in_sync)


def piece(rows: T, nth: tf.Tensor | int, count: int) -> T:
    """One of `count` equal pieces, with a static shape."""

    def one(values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(values, [count, values.shape[0] // count, *values.shape[1:]])[nth]

    return tf.nest.map_structure(one, rows) if count > 1 else rows


def carrier(dtype: tf.DType) -> tf.DType:
    """A type that holds every value of `dtype`, and that workers can exchange on any device."""
    if dtype.is_integer or dtype.is_bool:
        return tf.int64
    return tf.float32 if dtype.is_floating and dtype.size < 4 else dtype


def assign(variables: Sequence[tf.Variable], values: Sequence[tf.Tensor]) -> None:
    """Each replica sets its own copy. A plain `assign` might first average over the replicas."""

    def everywhere(strategy: tf.distribute.Strategy, values: Sequence[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            strategy.extended.update(variable, lambda own, new: own.assign(new), (value,))

    if variables:
        tf.distribute.get_replica_context().merge_call(everywhere, (list(values),))


def only_if(condition: tf.Tensor | bool, function: Callable[..., Any], *args: Any) -> None:
    """For a condition that is the same on all replicas, and a function in which they may meet."""

    def everywhere(strategy: tf.distribute.Strategy, condition: Any, args: Any) -> None:
        def call() -> None:
            strategy.extended.call_for_each_replica(function, args)

        tf.cond(strategy.experimental_local_results(condition)[0], call, lambda: None)

    if condition is True:
        function(*args)
    else:
        tf.distribute.get_replica_context().merge_call(everywhere, (condition, args))
