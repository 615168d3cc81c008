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
from data_io.pipeline import Plan
from trainer.cluster.coordination import Cluster
from trainer.engine.input.feeding import for_host
from trainer.engine.input.task_input import TaskInput
from trainer.model import graphs
from trainer.store.iterator_states import IteratorState

MOST_STATE_BYTES = 512 << 20  # Training waits while the state is copied.
_OPS_WITH_OUTSIDE_STATE = {"PyFunc", "EagerPyFunc", "AssignVariableOp", "AssignAddVariableOp"}


class ResumableIterator:
    """Gives batches as a distributed iterator does, and can save and restore its place."""

    _iterator: tf.data.Iterator
    _start: int  # The `plan.start` that its dataset was made with.
    _can_be_saved: bool

    def __init__(
        self, task_input: TaskInput, plan: Plan, cluster: Cluster, saved: IteratorState | None
    ) -> None:
        """Continues at `plan.start`: from the `saved` state if that fits, or else by skipping."""
        self._task_input = task_input
        self._plan = plan
        self._cluster = cluster
        if saved is not None and self._restore(saved):
            return
        self._open(plan.start)
        if plan.start:
            say(
                "No saved state fits this input, so it is read again up to its place: "
                f"{plan.start // cluster.workers:,} examples."
            )

    def __iter__(self) -> "ResumableIterator":
        return self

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


def _transformations(dataset: tf.data.Dataset) -> list[Any]:
    inputs = map(_transformations, internals.inputs_of(dataset))
    return [internals.transformation_of(dataset), *inputs]


def _has_unsaved_state(dataset: tf.data.Dataset) -> bool:
    """Whether it keeps state in Python, variables or files, which only a rereading restores."""
    op_types = map(graphs.op_types, internals.functions_of(dataset))
    calls_stateful_code = any(types & _OPS_WITH_OUTSIDE_STATE for types in op_types)
    return calls_stateful_code or internals.is_file_cache(dataset)
