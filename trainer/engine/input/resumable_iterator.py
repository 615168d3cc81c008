"""A worker's iterator over a task's own input, whose state is saved with the checkpoints.

tf.distribute's own iterators cannot be saved, so this is a plain one that feeds each local replica.
"""

import dataclasses
import hashlib
from typing import Any

import tensorflow as tf

from data_io import user_datasets
from data_io.base import internals
from data_io.base.console import say
from data_io.pipeline import Plan
from data_io.storage import files
from trainer.cluster.strategy import Cluster
from trainer.engine.input.feeding import Feed, for_host
from trainer.model import graphs
from trainer.store.iterator_states import IteratorState

MOST_STATE_BYTES = 512 << 20  # Training waits while the state is copied.
_OPS_WITH_OUTSIDE_STATE = {"PyFunc", "EagerPyFunc", "AssignVariableOp", "AssignAddVariableOp"}


class ResumableIterator:
    _iterator: tf.data.Iterator
    _start: int  # The `plan.start` that its dataset was made with.
    _can_be_saved: bool

    def __init__(
        self, feed: Feed, plan: Plan, cluster: Cluster, saved: IteratorState | None
    ) -> None:
        """Continues at `plan.start`: from the `saved` state if that fits, or else by skipping."""
        self._feed, self._plan, self._cluster = feed, plan, cluster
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
        """None if tf.data cannot save it, or if it is too large. It then never tries again."""
        if not self._can_be_saved:
            return None
        try:
            content = internals.serialize_iterator(self._iterator)
        except tf.errors.OpError:
            content = b""
        self._can_be_saved = 0 < len(content) <= MOST_STATE_BYTES
        return IteratorState(self._pipeline, self._start, content) if self._can_be_saved else None

    def _open(self, start: int) -> None:
        cluster, plan = self._cluster, dataclasses.replace(self._plan, start=start)
        context = tf.distribute.InputContext(cluster.workers, cluster.index, cluster.replicas)
        dataset = for_host(self._feed.task, context, plan)
        examples = b"".join(values.tobytes() for values in self._feed.first_examples)
        self._pipeline = files.digest(
            [
                cluster.workers,
                plan.batch_size,
                _transformations(dataset),
                hashlib.sha256(examples).hexdigest(),
                self._feed.file_stamps,  # The state holds places within them.
            ]
        )
        self._can_be_saved = not any(
            map(_has_state_of_its_own, user_datasets.with_ancestors(dataset))
        )
        self._start, self._iterator = start, iter(dataset)
        self._dataset = dataset  # Any file cache lasts only as long as this.

    def _restore(self, saved: IteratorState) -> bool:
        self._open(saved.start)
        if saved.pipeline != self._pipeline:
            return False
        try:
            internals.restore_iterator(self._iterator, saved.content)
        except tf.errors.OpError:
            return False
        return True


def _transformations(dataset: tf.data.Dataset) -> list[Any]:
    inputs = map(_transformations, internals.inputs_of(dataset))
    return [internals.transformation_of(dataset), *inputs]


def _has_state_of_its_own(dataset: tf.data.Dataset) -> bool:
    """In Python, in variables or in a cache's files. Only reading it again restores that."""
    op_types = map(graphs.op_types, internals.functions_of(dataset))
    calls_stateful_code = any(types & _OPS_WITH_OUTSIDE_STATE for types in op_types)
    return calls_stateful_code or internals.is_file_cache(dataset)
