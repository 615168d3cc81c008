"""From a step that speaks of whole batches to a row for each example, as the trainer needs."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from data_io.base.errors import UserError
from data_io.pipeline import PADDING, Batch
from tasks import internals
from tasks.adapter import Stepped
from tasks.adapters import recording
from tasks.adapters.recording import Recording, Update

Step = Callable[[Batch], Any]


def training(what: str, step: Step, batch: Batch, metrics: Mapping[str, Any]) -> Stepped:
    """Of the metrics, those that are means are logged. Each row has the batch's figure."""
    found = recording.of_training(what, functools.partial(step, batch), metrics)
    means = {name: mean for name in metrics if (mean := found.mean(name)) is not None}
    figures = means | _with_a_loss(what, found)
    rows = {name: tf.fill(batch.tags.shape, figures[name]) for name in sorted(figures)}
    return Stepped(rows, found.gradients or ())


def _with_a_loss(what: str, found: Recording) -> dict[str, tf.Tensor]:
    if "loss" not in (figures := found.figures()):
        raise UserError(f"{what} must return a dict with its 'loss', as one number.")
    return figures


class Nest:
    """How a structure was taken apart into rows of tensors, so that it can be rebuilt."""

    def __init__(self, structure: Any) -> None:
        leaves = tf.nest.flatten(structure)
        self._shape = tf.nest.map_structure(lambda x: None if tf.is_tensor(x) else x, structure)
        self._is_tensor = list(map(tf.is_tensor, leaves))
        self._has_mask = [internals.mask_of(leaf) is not None for leaf in leaves]
        self._varies = [tensor.shape[:1].as_list() == [None] for tensor in self.tensors(structure)]

    @staticmethod
    def tensors(structure: Any) -> list[tf.Tensor]:
        """Each is followed by its Keras mask, if it has one."""
        pairs = ((x, internals.mask_of(x)) for x in tf.nest.flatten(structure) if tf.is_tensor(x))
        return [tf.convert_to_tensor(x) for pair in pairs for x in pair if x is not None]

    def _joined(self, rows: Iterator[Any]) -> Iterator[tf.Tensor]:
        for varies in self._varies:
            values = next(rows)
            yield tf.constant(
                values[next(rows)] if varies else values.reshape(-1, *values.shape[2:])
            )

    def of(self, rows: Sequence[Any]) -> Any:
        """As the step would have given it for a batch of just these examples."""
        joined, leaves = self._joined(iter(rows)), tf.nest.flatten(self._shape)
        for nth in itertools.compress(range(len(leaves)), self._is_tensor):
            leaves[nth] = internals.with_mask(
                next(joined), next(joined) if self._has_mask[nth] else None
            )
        return tf.nest.pack_sequence_as(self._shape, leaves)


class Meter:
    """Repeats on the host, without the padding, what the step did to a metric."""

    def __init__(self, metric: Any) -> None:
        self.metric, self.updates = metric, Nest([])
        self.is_fed = False

    def reset_state(self) -> None:
        self.metric.reset_state()

    def update_state(self, *rows: Any) -> None:
        for args, kwargs in self.updates.of(rows):
            self.metric.update_state(*args, **kwargs)
            self.is_fed = True

    def result(self) -> Any:
        """None if the step leaves this metric alone. A zero would look like a score."""
        return self.metric.result() if self.is_fed else None


class Testing:
    """An evaluation step, with the meters that it feeds."""

    def __init__(self, what: str, metrics: Mapping[str, Any], keeps_logs: bool = False) -> None:
        self.what, self._keeps_logs = what, keeps_logs
        # The loss is the trainer's own figure.
        self.meters = {name: Meter(metric) for name, metric in metrics.items() if name != "loss"}
        self.logs = Nest({})  # Of what the step returns, which comes back as `observed`.

    def run(self, step: Step, batch: Batch, metrics: Mapping[str, Any]) -> Stepped:
        """A padded batch goes an example at a time, so that padding is in no mean."""
        size, whole = batch.tags.shape[0], list[Any]()

        def at_once() -> Any:
            whole.append(self._rows(step, batch, metrics))
            return whole[0]

        def one(example: Batch) -> Any:
            rows = self._rows(step, tf.nest.map_structure(lambda x: x[None], example), metrics)
            return tf.nest.map_structure(self._like, rows, whole[0])

        def one_by_one() -> Any:
            specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), whole[0])
            return tf.map_fn(one, batch, fn_output_signature=specs, parallel_iterations=1)

        is_full = tf.reduce_all(batch.tags != PADDING)
        figures, measured, logs = at_once() if size == 1 else tf.cond(is_full, at_once, one_by_one)
        return Stepped(figures, (), measured, {str(nth): rows for nth, rows in enumerate(logs)})

    def _rows(self, step: Step, batch: Batch, metrics: Mapping[str, Any]) -> Any:
        size = batch.tags.shape[0]
        found = recording.record(self.what, functools.partial(step, batch), metrics)
        figures = _with_a_loss(self.what, found)
        measured = {}
        for name in self.meters.keys() & found.updates.keys():
            updates = [self._by_example(name, metrics[name], x) for x in found.updates[name]]
            self.meters[name].updates = Nest(updates)
            measured[name] = list(self._as_rows(name, updates, batch))
        logs = {
            n: x for n, x in found.logs.items() if self._keeps_logs and id(x) not in found.results
        }
        self.logs = Nest(logs)
        return (
            {name: tf.fill([size], value) for name, value in figures.items()},
            measured,
            list(self._as_rows("what it returns", logs, batch)),
        )

    def _by_example(self, name: str, metric: Any, update: Update) -> Update:
        """A mean over the batch stands for each of its examples, and so needs no weight."""
        first = next(iter([*update.args, *update.kwargs.values()]), None)
        if tf.nest.is_nested(first) or tf.convert_to_tensor(first).shape.rank:
            return update
        if type(metric) not in recording.MEANS:
            raise UserError(
                f"{self.what} gives the metric '{name}' one number for a whole batch, and only a "
                "Mean can be shared out among the examples. Give it a value for each."
            )
        return Update((tf.convert_to_tensor(first),), {})

    def _as_rows(self, name: str, structure: Any, batch: Batch) -> Iterator[tf.Tensor]:
        """[examples, entries for each, ...] for each tensor.

        One whose length varies, as that of a batch's real tokens does, is padded, and followed by a
        mask. Its entries may lie in other examples' rows, which is harmless in a full batch.
        """
        size = batch.tags.shape[0]
        for values in Nest.tensors(structure):
            if values.dtype == tf.string or not values.shape[1:].is_fully_defined():
                raise self._not_by_example(name, values)
            if values.shape.rank == 0:
                yield tf.fill([size, 1], values)
            elif values.shape[0] is None:
                most = max(
                    x.shape[1:].num_elements()
                    for x in tf.nest.flatten(batch.targets) or tf.nest.flatten(batch)
                )
                count, rest = tf.shape(values)[0], values.shape[1:]
                padded = tf.pad(values, [[0, size * most - count]] + [[0, 0]] * rest.rank)
                yield tf.reshape(padded, [size, most, *rest])
                yield tf.reshape(tf.range(size * most) < count, [size, most])
            elif values.shape[0] % size:
                raise self._not_by_example(name, values)
            else:
                yield tf.reshape(values, [size, values.shape[0] // size, *values.shape[1:]])

    def _like(self, single: tf.Tensor, whole: tf.Tensor) -> tf.Tensor:
        if single.shape[1:] != whole.shape[1:]:
            raise self._not_by_example("a metric or a result", single[0])
        return single[0]

    def _not_by_example(self, name: str, values: tf.Tensor) -> UserError:
        return UserError(
            f"{self.what} has {values.dtype.name} {values.shape} in {name}. To count each "
            "example once, Lockstep needs numbers whose first axis is the batch. "
            "Change that, or train without validation data (--holdout=0)."
        )
