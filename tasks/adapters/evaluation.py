"""Runs another library's evaluation step so that every example counts exactly once.

Such a step speaks of whole batches, and the trainer needs a row for each example, so that it can
drop the padding. So what the step hands to its metrics, and what it returns, is cut into rows on
the device and put together again on the host.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.pipeline import PADDING, Batch
from tasks import internals
from tasks.adapter import RecordedStep
from tasks.adapters.recording import MEAN_CLASSES, MetricUpdate, Step, record


class RowLayout:
    """Remembers a nested structure whose tensors were cut into rows, in order to rebuild it."""

    def __init__(self, structure: Any) -> None:
        leaves = tf.nest.flatten(structure)
        self._skeleton = tf.nest.map_structure(
            lambda leaf: None if tf.is_tensor(leaf) else leaf, structure
        )
        self._tensor_positions = [index for index, leaf in enumerate(leaves) if tf.is_tensor(leaf)]
        self._has_mask = [internals.keras_mask(leaf) is not None for leaf in leaves]
        self._varies_in_length = [
            tensor.shape[:1].as_list() == [None] for tensor in _tensors_and_masks(structure)
        ]

    def rebuild(self, rows: Sequence[np.ndarray]) -> Any:
        """Returns the structure as the step would have made it for just these examples."""
        tensors = self._join_rows(iter(rows))
        leaves = tf.nest.flatten(self._skeleton)
        for position in self._tensor_positions:
            tensor = next(tensors)
            mask = next(tensors) if self._has_mask[position] else None
            leaves[position] = internals.with_mask(tensor, mask)
        return tf.nest.pack_sequence_as(self._skeleton, leaves)

    def _join_rows(self, rows: Iterator[np.ndarray]) -> Iterator[tf.Tensor]:
        """Undoes `EvaluationStep._cut_into_rows`."""
        for varies_in_length in self._varies_in_length:
            values = next(rows)
            if varies_in_length:
                is_real = next(rows)
                yield tf.constant(values[is_real])
            else:
                yield tf.constant(values.reshape(-1, *values.shape[2:]))


def _tensors_and_masks(structure: Any) -> list[tf.Tensor]:
    """Returns a structure's tensors, each followed by its Keras mask if it has one."""
    tensors = []
    for leaf in filter(tf.is_tensor, tf.nest.flatten(structure)):
        tensors.append(tf.convert_to_tensor(leaf))
        mask = internals.keras_mask(leaf)
        if mask is not None:
            tensors.append(tf.convert_to_tensor(mask))
    return tensors


class ReplayedMetric:
    """Repeats on the host, without the padding, the updates that the step gave to a metric."""

    def __init__(self, metric: Any) -> None:
        self.metric = metric
        self.update_layout = RowLayout([])  # Of a list of `MetricUpdate`. Tracing the step sets it.
        self.was_updated = False

    def reset_state(self) -> None:
        self.metric.reset_state()

    def update_state(self, *rows: np.ndarray) -> None:
        for args, kwargs in self.update_layout.rebuild(rows):
            self.metric.update_state(*args, **kwargs)
            self.was_updated = True

    def result(self) -> Any:
        """Returns None if the step never updates this metric, as a zero would look like a score."""
        return self.metric.result() if self.was_updated else None


class _Rows(NamedTuple):
    """A step's results, as tensors whose first axis is the batch."""

    scalars: dict[str, tf.Tensor]
    metric_inputs: dict[str, list[tf.Tensor]]
    logs: list[tf.Tensor]


class EvaluationStep:
    """Runs a library's evaluation step, and holds the host's metrics that the step feeds.

    Args:
        step_name: How errors refer to the step.
        metrics: The metric objects to update on the host, by name.
        keeps_logs: Whether to bring what the step returns to the host too.
    """

    def __init__(
        self, step_name: str, metrics: Mapping[str, Any], *, keeps_logs: bool = False
    ) -> None:
        self._step_name = step_name
        self._keeps_logs = keeps_logs
        # The trainer averages the loss itself.
        self.host_metrics = {
            name: ReplayedMetric(metric) for name, metric in metrics.items() if name != "loss"
        }
        self.log_layout = RowLayout({})  # Of the logs, which come to the host as `observed`.

    def run(self, step: Step, batch: Batch, metrics: Mapping[str, Any]) -> RecordedStep:
        """Traces `step`, while the `metrics` that it updates only record.

        A padded batch is run one example at a time, so that its padding is in no mean.
        """
        tags = tf.get_static_value(batch.tags)
        if batch.tags.shape[0] == 1 or (tags is not None and PADDING not in tags):
            rows = self._record_rows(step, batch, metrics)
        else:
            rows = self._record_whole_or_singly(step, batch, metrics)
        observed = {str(index): log_rows for index, log_rows in enumerate(rows.logs)}
        return RecordedStep(rows.scalars, (), rows.metric_inputs, observed)

    def _record_whole_or_singly(
        self, step: Step, batch: Batch, metrics: Mapping[str, Any]
    ) -> _Rows:
        whole_rows: Any = None  # tf.cond traces `whole` first, and `singly` must match its shapes.

        def whole() -> _Rows:
            nonlocal whole_rows
            whole_rows = self._record_rows(step, batch, metrics)
            return whole_rows

        def single_example(example: Batch) -> _Rows:
            batch_of_one = tf.nest.map_structure(lambda tensor: tensor[None], example)
            rows = self._record_rows(step, batch_of_one, metrics)
            return tf.nest.map_structure(self._only_row, rows, whole_rows)

        def singly() -> _Rows:
            specs = tf.nest.map_structure(
                lambda tensor: tf.TensorSpec(tensor.shape[1:], tensor.dtype), whole_rows
            )
            return tf.map_fn(
                single_example, batch, fn_output_signature=specs, parallel_iterations=1
            )

        has_no_padding = tf.reduce_all(batch.tags != PADDING)
        return tf.cond(has_no_padding, whole, singly)

    def _only_row(self, rows_of_one: tf.Tensor, rows_of_all: tf.Tensor) -> tf.Tensor:
        if rows_of_one.shape[1:] != rows_of_all.shape[1:]:
            raise self._not_per_example_error("a metric or a result", rows_of_one[0])
        return rows_of_one[0]

    def _record_rows(self, step: Step, batch: Batch, metrics: Mapping[str, Any]) -> _Rows:
        recording = record(self._step_name, step, batch, metrics)
        scalars = recording.logged_scalars(self._step_name)

        metric_inputs = {}
        for name in self.host_metrics.keys() & recording.updates.keys():
            updates = [
                self._per_example_update(name, metrics[name], update)
                for update in recording.updates[name]
            ]
            self.host_metrics[name].update_layout = RowLayout(updates)
            metric_inputs[name] = list(self._cut_into_rows(name, updates, batch))

        logs = {
            name: value
            for name, value in recording.logs.items()
            if self._keeps_logs and recording.metric_behind(value) is None
        }
        self.log_layout = RowLayout(logs)
        return _Rows(
            {name: tf.fill([batch.tags.shape[0]], value) for name, value in scalars.items()},
            metric_inputs,
            list(self._cut_into_rows("what it returns", logs, batch)),
        )

    def _per_example_update(self, name: str, metric: Any, update: MetricUpdate) -> MetricUpdate:
        """Drops the weight of a mean over the batch, since that mean stands for each example."""
        first_argument = next(iter([*update.args, *update.kwargs.values()]), None)
        if tf.nest.is_nested(first_argument) or tf.convert_to_tensor(first_argument).shape.rank:
            return update
        if type(metric) not in MEAN_CLASSES:
            raise UserError(
                f"{self._step_name} gives the metric '{name}' one number for a whole batch, and "
                "only a Mean can be shared out among the examples. Give it a value for each."
            )
        return MetricUpdate((tf.convert_to_tensor(first_argument),), {})

    def _cut_into_rows(self, name: str, structure: Any, batch: Batch) -> Iterator[tf.Tensor]:
        """Yields each tensor of a structure as [examples, entries per example, ...]."""
        size = batch.tags.shape[0]
        for values in _tensors_and_masks(structure):
            if values.dtype == tf.string or not values.shape[1:].is_fully_defined():
                raise self._not_per_example_error(name, values)
            if values.shape.rank == 0:
                yield tf.fill([size, 1], values)
            elif values.shape[0] is None:
                yield from _padded_rows_and_mask(values, batch)
            elif values.shape[0] % size:
                raise self._not_per_example_error(name, values)
            else:
                yield tf.reshape(values, [size, values.shape[0] // size, *values.shape[1:]])

    def _not_per_example_error(self, name: str, values: tf.Tensor) -> UserError:
        return UserError(
            f"{self._step_name} has {values.dtype.name} {values.shape} in {name}. To count each "
            "example once, Lockstep needs numbers whose first axis is the batch. "
            "Change that, or train without validation data (--holdout=0)."
        )


def _padded_rows_and_mask(values: tf.Tensor, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
    """Cuts a tensor whose length varies, such as a batch's real tokens, into rows of one length.

    An entry may land in another example's row. That is harmless in a batch without padding, and
    a padded batch is run one example at a time.
    """
    size = batch.tags.shape[0]
    examples = tf.nest.flatten(batch.targets) or tf.nest.flatten(batch)
    row_length = max(tensor.shape[1:].num_elements() for tensor in examples)
    count = tf.shape(values)[0]
    entry_shape = values.shape[1:]
    padded = tf.pad(values, [[0, size * row_length - count]] + [[0, 0]] * entry_shape.rank)
    rows = tf.reshape(padded, [size, row_length, *entry_shape])
    is_real = tf.reshape(tf.range(size * row_length) < count, [size, row_length])
    return rows, is_real
