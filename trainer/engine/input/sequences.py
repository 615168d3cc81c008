"""Training and evaluating on rows of sequences, with a step for each length of bucket.

`preprocess` always pads to the full length. A batch is cut to its bucket's length on the device.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.order import Bucketed, Order
from data_io.pipeline import PADDING, Batch
from data_io.sequences.options import Buckets
from data_io.sequences.rows import Rows, open_rows
from data_io.sources.joined import Joined
from data_io.sources.source import Source
from tasks.base import Task, row_format_of
from trainer.cluster.placement import loop_device
from trainer.model import tracing

SourceT = TypeVar("SourceT", bound=Source | None)
T = TypeVar("T")


def open_rows_for(task: Task, source: SourceT) -> SourceT | Source:
    """Returns what `preprocess` is given: the source, or its rows, which may first be written."""
    row_format = row_format_of(task)
    if source is None or row_format is None or isinstance(source, Rows):
        return source
    if isinstance(source, Joined):  # Each keeps its share, which now counts rows and not examples.
        return Joined(
            [open_rows_for(task, each) for each in source.sources], source.shares.tolist()
        )
    return open_rows(source, row_format)


def row_lengths(rows: Source) -> np.ndarray:
    """Returns the number of real tokens in each row of what `open_rows_for` gave."""
    if isinstance(rows, Joined):
        return np.concatenate([row_lengths(each) for each in rows.sources])
    assert isinstance(rows, Rows)
    return rows.lengths


def spec_for_length(task: Task, length: int) -> Batch:
    """The spec of the batches that `preprocess` would give for rows of this length."""
    row_format = row_format_of(task)
    assert row_format
    schema = dataclasses.replace(row_format, length=length).row_schema(task.schema)
    try:
        return tracing.preprocessed_spec(task, schema)
    except ValueError as error:
        raise UserError(
            f"{type(task).__name__}.preprocess fails for rows of {length} tokens. With buckets it "
            "must take their length from their shape."
        ) from error


def trimmed(batch: Batch, spec: Batch) -> Batch:
    """Cuts each tensor to the shape of its spec."""

    def trim(values: tf.Tensor, each_spec: tf.TensorSpec) -> tf.Tensor:
        return values[(slice(None), *map(slice, each_spec.shape[1:]))]  # [:, :size_1, :size_2]

    return tf.nest.map_structure(trim, batch, spec)


class TrainingRows:
    """What the training loop must know of the rows that it is fed, in the run's own order."""

    def __init__(self, task: Task, rows: Source, order: Order, global_batch_size: int) -> None:
        row_format = row_format_of(task)
        assert row_format
        self._full_length = row_format.length
        self._row_lengths = row_lengths(rows)
        self._global_batch_size = global_batch_size
        self._bucketed = order if isinstance(order, Bucketed) else None
        lengths = self._bucketed.bucket_lengths if self._bucketed else ()
        self._bucket_specs = [spec_for_length(task, length) for length in lengths]
        self._order = order

    @property
    def has_buckets(self) -> bool:
        return self._bucketed is not None

    def train_in_its_bucket(
        self, strategy: tf.distribute.Strategy, batch: Any, train_on: Callable[[Any], None]
    ) -> None:
        """Calls `train_on` with a step's distributed batch, cut to the length of its bucket.

        The choice is made outside `strategy.run`, where the branches may hold collectives.
        """
        assert self._bucketed

        def branch(spec: Batch) -> tf.Tensor:
            train_on(strategy.run(functools.partial(trimmed, spec=spec), (batch,)))
            return tf.constant(0)

        positions = strategy.experimental_local_results(batch.tags)[0]
        with tf.device(loop_device(strategy) or "CPU:0"):
            bucket = tf.cast(self._bucketed.buckets_of_batches(positions[:1])[0], tf.int32)
        tf.switch_case(bucket, [functools.partial(branch, spec) for spec in self._bucket_specs])

    def real_share(self, steps: range) -> float:
        """Returns the real tokens of these steps, counted from 0, over the tokens computed."""
        batch_size = self._global_batch_size
        positions = tf.range(steps.start * batch_size, steps.stop * batch_size, dtype=tf.int64)
        padded_lengths: Any = self._full_length
        if self._bucketed:
            buckets = self._bucketed.buckets_of_batches(positions[::batch_size])
            padded_lengths = np.take(self._bucketed.bucket_lengths, buckets)
        real_lengths = self._row_lengths[self._order.indexes(positions).numpy()]
        return float(real_lengths.mean() / np.mean(padded_lengths))


def with_trimmed_batches(
    step: Callable[[Batch], T], task: Task, rows: Source | None
) -> Callable[[Batch], T]:
    """Under `Buckets`, runs an evaluation step on half or a quarter of the length where that fits.

    What it returns for each token is padded to the full length again.
    """
    if not (isinstance(rows, Rows) and isinstance(rows.row_format, Buckets)):
        return step
    full_length = rows.row_format.length
    lengths: Sequence[int] = [full_length // n for n in (1, 2, 4) if full_length // n > 1]
    specs = [spec_for_length(task, length) for length in lengths]
    # `lengths` descends, so the last that holds a row is the shortest.
    branch_of_row = (rows.lengths[:, None] <= np.array(lengths)).sum(axis=1) - 1

    def trimming_step(batch: Batch) -> T:
        full_outputs = []  # Those of the first branch, which is traced first.

        def branch(spec: Batch) -> T:
            outputs = step(trimmed(batch, spec))
            full_outputs.append(outputs)
            return tf.nest.map_structure(_padded_like, outputs, full_outputs[0])

        by_row = tf.gather(branch_of_row.astype(np.int32), tf.maximum(batch.tags, 0))
        # The batch takes the length that its longest row needs. Padding fits any.
        chosen = tf.reduce_min(tf.where(batch.tags == PADDING, len(lengths) - 1, by_row))
        return tf.switch_case(chosen, [functools.partial(branch, spec) for spec in specs])

    return trimming_step


def _padded_like(values: tf.Tensor, full: tf.Tensor) -> tf.Tensor:
    if values.shape == full.shape:
        return values
    return tf.pad(values, [(0, b - a) for a, b in zip(values.shape, full.shape, strict=True)])
