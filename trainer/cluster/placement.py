"""Running a graph beside a strategy's replicas, and collecting their results."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import tensorflow as tf

from trainer.cluster import replicas

T = TypeVar("T")


def loop_device(strategy: tf.distribute.Strategy) -> str:
    """Returns the device for the loop around `strategy.run`: on a TPU, its first core's host."""
    if not isinstance(strategy, tf.distribute.TPUStrategy):
        return ""  # Wherever TensorFlow likes.
    first_core = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0])
    return first_core.replace(device_type="CPU", device_index=0).to_string()


def has_remote_input(strategy: tf.distribute.Strategy) -> bool:
    """Returns whether the strategy's datasets run in other processes than this one."""
    return tf.DeviceSpec.from_string(loop_device(strategy)).job not in (None, "localhost")


def on_devices(
    strategy: tf.distribute.Strategy, function: Callable[..., T], autograph: bool = True
) -> Callable[..., T]:
    """Makes a `tf.function` that runs beside the replicas, so no step waits for a coordinator.

    Args:
        strategy: The strategy whose `run` the function calls.
        function: It must not be a lambda. TPUStrategy names its programs after the function, and
            refuses the name `<lambda>`.
        autograph: As for `tf.function`.
    """
    return _on_loop_device(strategy)(tf.function(function, autograph=autograph))


@contextlib.contextmanager
def _on_loop_device(strategy: tf.distribute.Strategy) -> Generator[None, None, None]:
    with tf.device(loop_device(strategy)):
        yield


def widened(strategy: tf.distribute.Strategy, tensor: tf.Tensor) -> tf.Tensor:
    """Casts a replica's result to a type that `gather_from_replicas` and a loop can hold."""
    if isinstance(strategy, tf.distribute.TPUStrategy):  # Its host does both, with any type.
        return tensor
    return tf.cast(tensor, replicas.transport_dtype(tensor.dtype))


def gather_from_replicas(strategy: tf.distribute.Strategy, values: Any) -> tf.Tensor:
    """Concatenates per-replica values along their first axis, on every worker."""
    if strategy.num_replicas_in_sync == 1:
        return strategy.experimental_local_results(values)[0]
    return strategy.gather(values, axis=0)
