"""Times how long a device loop waits for its batches, and shows the watchdog where it stands."""

import contextlib
from typing import Any

import tensorflow as tf

from data_io.base.parallel import core_count
from data_io.pipeline import Batch
from trainer.cluster import watchdog
from trainer.cluster.placement import loop_device

_AWAITING_A_BATCH_BELOW = -1e6  # A timestamp is about 1.8e9.


class InputClock:
    """Adds up the waits of one loop."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        # On the host, where the watchdog can read it though a GPU is stuck.
        with tf.device(loop_device(strategy) or "CPU:0"):
            # The time of each request is subtracted, and that of its batch's arrival is added. So
            # the sum is far below zero while a batch is awaited, and it changes with each batch.
            self._seconds = tf.Variable(0, dtype=tf.float64, trainable=False)

    def reset(self) -> None:
        self._seconds.assign(0)

    def seconds_waited(self) -> tf.Tensor:
        return tf.maximum(self._seconds.read_value(), 0)

    def next_batch(self, iterator: Any) -> Batch:
        """Returns the next batch. Call it in a graph."""
        # A step starts when the one before has ended, so the devices are idle by now. The MLIR
        # bridge would reject a timestamp that waits for a TPU program of the same step.
        with tf.device(self._seconds.device):
            request = self._seconds.assign_sub(tf.timestamp(), read_value=False)
        with tf.control_dependencies([request]):
            batch = next(iterator)
        tags = self._strategy.experimental_local_results(batch.tags)
        with tf.control_dependencies(tags), tf.device(self._seconds.device):
            arrival = self._seconds.assign_add(tf.timestamp(), read_value=False)
        has_one_replica = isinstance(batch.tags, tf.Tensor)
        if not has_one_replica or core_count() > 1:
            return batch
        # A single thread would otherwise run the step first, and read the clock afterwards.
        with tf.control_dependencies([arrival]):
            return tf.nest.map_structure(tf.identity, batch, expand_composites=True)

    def watched(self, has_deadline: bool = True) -> contextlib.AbstractContextManager[None]:
        """Wraps the call of a loop, to say what it waits for, and to give it a deadline."""
        return watchdog.watching(self._status, has_deadline)

    def _status(self) -> watchdog.Waiting:
        seconds = float(self._seconds.numpy())
        awaits_a_batch = seconds < _AWAITING_A_BATCH_BELOW
        return watchdog.Waiting(watchdog.INPUT if awaits_a_batch else watchdog.DEVICES, seconds)
