"""The host's part of an evaluation: from a row for each example to the metrics of the split."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from data_io.pipeline import PADDING, Batch
from data_io.sources.source import Source
from tasks.base import Task
from tasks.protocols import KerasMetrics, Observed
from trainer.engine.evaluation.eval_step import EvalOutput, score_examples
from trainer.metric_values import RESERVED_NAMES, prefix_reserved_names, to_strict_json
from trainer.model import scores
from trainer.model.network import Network
from trainer.model.randomness import seeded_ops


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The result of one pass over a split."""

    metrics: dict[str, Any]  # The metrics, as JSON values.
    observed: Observed  # What `Task.observe` gave, in the order of the split.
    # A row for each example, of the metrics that are means. Confidence intervals resample them.
    per_example_metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    nonfinite_count: int = 0  # Examples whose loss is NaN or infinite.
    first_nonfinite_example: str = ""

    def require_finite(self) -> "Evaluation":
        """Returns this evaluation.

        Raises:
            UserError: If the loss of any example is not finite.
        """
        if self.nonfinite_count:
            raise UserError(
                f"{self.first_nonfinite_example} has a loss that is not finite (as have "
                f"{self.nonfinite_count:,} of {self.metrics['examples']:,} examples in all). Look "
                "for a value far outside those of training, and correct or drop that example."
            )
        return self


class Aggregator:
    """Collects what `eval_step` gives during one pass, and computes the metrics from it."""

    def __init__(
        self, task: Task, network: Network, source: Source | None, global_batch_size: int
    ) -> None:
        self._task = task
        self._network = network
        self._source = source
        self._global_batch_size = global_batch_size
        self._keras_metrics = dict(with_defaults(task, KerasMetrics).keras_metrics())
        self.keras_metric_names = list(self._keras_metrics)
        self._score_in_graph = tf.function(self._score_whole_batch)

    def reset(self) -> None:
        """Begins a new pass."""
        for metric in self._keras_metrics.values():
            metric.reset_state()

    def consume(self, output: EvalOutput) -> EvalOutput:
        """Returns what is to be kept of a loop's output, as NumPy arrays without the padding.

        Keras metrics are updated at once, since their inputs may be too large to keep.
        """
        is_real = np.asarray(output.tags) != PADDING
        output = tf.nest.map_structure(lambda values: np.asarray(values)[is_real], output)
        if is_real.any():
            for name, arguments in output.keras_metric_inputs.items():
                self._keras_metrics[name].update_state(*arguments)
        return output._replace(keras_metric_inputs={})

    def summarize(self, outputs: Sequence[EvalOutput]) -> Evaluation:
        """Computes the metrics from all that `consume` returned in this pass.

        Raises:
            UserError: If there were no examples, or one did not come exactly once.
        """
        example_count = sum(len(output.tags) for output in outputs)
        if not example_count:
            raise UserError("The evaluation data is empty. Give it examples.")
        rows = _concatenate(outputs)
        if self._source is not None:
            _require_each_example_once(self._task, self._source, rows.tags)
        rows = _take_rows(rows, np.argsort(rows.tags))
        if self._network.has_whole_batch_loss:
            rows = self._score_in_whole_batches(rows)

        weighted_terms = list(rows.weighted_terms.values())
        everything_in_the_loss = sum(tf.nest.flatten(weighted_terms), rows.metrics["loss"])
        nonfinite = np.flatnonzero(~np.isfinite(everything_in_the_loss)).tolist()
        if nonfinite:
            return Evaluation(
                {"examples": example_count},
                rows.observed,
                nonfinite_count=len(nonfinite),
                first_nonfinite_example=self._describe_example(nonfinite[0]),
            )
        return Evaluation(self._metrics(rows), rows.observed, rows.metrics)

    def _metrics(self, rows: EvalOutput) -> dict[str, Any]:
        means = tf.nest.map_structure(lambda values: values.mean(dtype=np.float64), rows.metrics)
        means = scores.divide_by_weights(means)
        for total, weight in rows.weighted_terms.values():
            means["loss"] += total.sum(dtype=np.float64) / (weight.sum(dtype=np.float64) or np.inf)

        keras_results = {name: metric.result() for name, metric in self._keras_metrics.items()}
        keras_results = {name: value for name, value in keras_results.items() if value is not None}
        summary = self._task.summarize(rows.observed, self._source)
        metrics = to_strict_json(
            {
                "loss": None,  # So that it comes first.
                "examples": len(rows.tags),
                **means,
                **prefix_reserved_names(keras_results),
                **prefix_reserved_names(summary, RESERVED_NAMES - {"loss"}),
            }
        )
        # `summarize` may replace the loss by a better one, but not take it away.
        if not isinstance(metrics["loss"], float):
            metrics["loss"] = to_strict_json(means["loss"])
        return metrics

    def _describe_example(self, index: int) -> str:
        return f"example {index}" if self._source is None else self._source.where(index)

    def _score_in_whole_batches(self, rows: EvalOutput) -> EvalOutput:
        """Batches go by the examples' indexes, so any hardware has the same. The last is short."""
        outputs = []
        for start in range(0, len(rows.tags), self._global_batch_size):
            batch = _take_rows(rows.unscored_batch, slice(start, start + self._global_batch_size))
            outputs.append(self.consume(self._score_in_graph(batch)))
        scored = _concatenate(outputs)
        # The devices have given only the model's own losses.
        loss = scored.metrics["loss"] + rows.metrics["loss"]
        return scored._replace(metrics=scored.metrics | rows.metrics | {"loss": loss})

    def _score_whole_batch(self, batch: Batch) -> EvalOutput:
        """`batch` has the model's outputs in place of the features."""
        with self._network.seeding(batch, training=False, salt=seeded_ops.WHOLE_BATCH):
            outputs = self._network.outputs_from_rows(batch.features)
            return score_examples(self._task, batch, outputs, self.keras_metric_names)


def _concatenate(outputs: Sequence[EvalOutput]) -> EvalOutput:
    return tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *outputs)


def _take_rows(structure: Any, rows: np.ndarray | slice) -> Any:
    return tf.nest.map_structure(operator.itemgetter(rows), structure)


def _require_each_example_once(task: Task, source: Source, indexes: np.ndarray) -> None:
    counts = np.bincount(indexes.clip(0, len(source)), minlength=len(source))[: len(source)]
    if (counts != 1).any() or len(indexes) != len(source):
        first = int(np.argmax(counts != 1))
        raise UserError(
            f"Evaluation saw {source.where(first)} {counts[first]} times, and "
            f"{(counts == 1).sum():,} of {len(source):,} examples once. {type(task).__name__}"
            ".input_fn must pass on every example for evaluation, with its `tags`."
        )
