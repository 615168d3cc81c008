"""A worker's iterator over a task's own input, whose state is saved with the checkpoints.

tf.distribute's own iterators cannot be saved, so this is a plain one that feeds each local replica.
"""

import dataclasses
import hashlib
from typing import Any

import tensorflow as tf

from data_io import user_datasets
from data_io.base import internals, json_values
from data_io.base.console import say
from data_io.pipeline import Plan, as_endless
from trainer.cluster.coordination import Cluster
from trainer.engine.input.feeding import for_host, on_the_devices
from trainer.engine.input.task_input import TaskInput
from trainer.model import graphs
from trainer.store.iterator_states import IteratorState

MOST_STATE_BYTES = 512 << 20  # Training waits while the state is copied.
_OPS_WITH_OUTSIDE_STATE = {"PyFunc", "EagerPyFunc", "AssignVariableOp", "AssignAddVariableOp"}


class ResumableIterator:
    """Gives batches as a distributed iterator does, and can save and restore its place.

    Attributes:
        may_have_to_skip: Whether the next loop is the first of a resume. Any worker that has no
            saved state then reads its input again up to its place.
    """

    _iterator: tf.data.Iterator
    _start: int  # The `plan.start` that its dataset was made with.
    _can_be_saved: bool

    def __init__(
        self,
        task_input: TaskInput,
        plan: Plan,
        cluster: Cluster,
        saved: IteratorState | None,
        batches_per_step: int,
    ) -> None:
        """Continues at `plan.start`: from the `saved` state if that fits, or else by skipping.

        `batches_per_step` counts those of one replica.
        """
        self._task_input = task_input
        self._plan = plan
        self._cluster = cluster
        self._batches_per_step = batches_per_step * cluster.replicas // cluster.workers
        if saved is None or not self._restore(saved):
            self._open(plan.start)
            if plan.start:
                say(
                    "No saved state fits this input, so it is read again up to its place: "
                    f"{plan.start // cluster.workers:,} examples."
                )
        self.may_have_to_skip = plan.start > 0
        self._allowance = None  # How many more batches the GPUs may take from the iterator.
        if cluster.device == "GPU":
            with tf.device("CPU:0"):
                self._allowance = tf.Variable(0, dtype=tf.int64, trainable=False)

    def __iter__(self) -> Any:
        if self._allowance is None:
            return self
        allowance, iterator = self._allowance, self._iterator

        def allowed_batches(_: tf.Tensor) -> tf.data.Dataset:
            count = allowance.read_value()
            allowance.assign_sub(count)
            return tf.data.Dataset.range(count).map(lambda _: iterator.get_next())

        def make_dataset(_: tf.distribute.InputContext) -> tf.data.Dataset:
            # It polls, since TensorFlow crashes if it ends an iterator that waits on a queue.
            return as_endless(_ticks().flat_map(allowed_batches))

        return iter(on_the_devices(self._cluster.strategy, make_dataset))

    def allow_steps(self, step_count: int) -> None:
        """Call it before each loop. GPUs prefetch that loop's batches and no more.

        The state after a loop is then that of its last step.
        """
        self.may_have_to_skip = False
        if self._allowance is not None:
            self._allowance.assign_add(step_count * self._batches_per_step)

    def __next__(self) -> Any:
        """The next batch for each of this worker's replicas."""
        return self._cluster.strategy.experimental_distribute_values_from_function(
            lambda _: next(self._iterator)
        )

    def state(self) -> IteratorState | None:
        """The present state. Once tf.data cannot save it, or it is too large, always None."""
        if not self._can_be_saved:
            return None
        try:
            content = internals.serialize_iterator(self._iterator)
        except tf.errors.OpError:
            content = b""
        self._can_be_saved = 0 < len(content) <= MOST_STATE_BYTES
        if not self._can_be_saved:
            return None
        return IteratorState(self._pipeline_digest, self._start, content)

    def _open(self, start: int) -> None:
        cluster = self._cluster
        plan = dataclasses.replace(self._plan, start=start)
        context = tf.distribute.InputContext(cluster.workers, cluster.index, cluster.replicas)
        dataset = for_host(self._task_input.task, context, plan)
        examples = b"".join(values.tobytes() for values in self._task_input.first_examples)
        self._pipeline_digest = json_values.json_digest(
            [
                cluster.workers,
                (plan.batch_size, repr(plan.layout)) if plan.layout else plan.batch_size,
                _transformations(dataset),
                hashlib.sha256(examples).hexdigest(),
                self._task_input.file_stamps,  # The state holds places within them.
            ]
        )
        self._can_be_saved = not any(map(_has_unsaved_state, user_datasets.with_ancestors(dataset)))
        self._start = start
        self._iterator = iter(dataset)
        self._dataset = dataset  # Any file cache lasts only as long as this.

    def _restore(self, saved: IteratorState) -> bool:
        self._open(saved.start)
        if saved.pipeline != self._pipeline_digest:
            return False
        try:
            internals.restore_iterator(self._iterator, saved.content)
        except tf.errors.OpError:
            return False
        return True


def _ticks() -> tf.data.Dataset:
    """Yields an element every millisecond."""
    variant = tf.raw_ops.SleepDataset(
        input_dataset=tf.data.experimental.to_variant(tf.data.Dataset.counter()),
        sleep_microseconds=1000,
        output_types=[tf.int64],
        output_shapes=[[]],
    )
    return tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.int64))


def _transformations(dataset: tf.data.Dataset) -> list[Any]:
    inputs = map(_transformations, internals.inputs_of(dataset))
    return [internals.transformation_of(dataset), *inputs]


def _has_unsaved_state(dataset: tf.data.Dataset) -> bool:
    """Whether it keeps state in Python, variables or files, which only a rereading restores."""
    op_types = map(graphs.op_types, internals.functions_of(dataset))
    calls_stateful_code = any(types & _OPS_WITH_OUTSIDE_STATE for types in op_types)
    return calls_stateful_code or internals.is_file_cache(dataset)
