"""The host's part of an evaluation: from a row for each example to its figures."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from data_io.pipeline import PADDING, Batch
from data_io.sources.source import Source
from tasks.base import Task
from tasks.protocols import (
    CustomLosses,
    KerasMetrics,
    Observed,
)
from trainer.engine import sharing
from trainer.metric_values import OWN_NAMES, named_apart, plain
from trainer.model import scores
from trainer.model.network import Network
from trainer.model.randomness import seeded_ops

Rows = dict[str, Any]  # What `steps.evaluate` gives, for many examples.


@dataclasses.dataclass(frozen=True)
class Evaluation:
    figures: dict[str, Any]
    observed: Observed
    not_finite: int = 0  # Examples whose loss is not finite. With any, there is no result.
    first_not_finite: str = ""
    rows: Observed = dataclasses.field(default_factory=dict)  # Of the figures that are means.

    def require_finite(self) -> "Evaluation":
        if self.not_finite:
            raise UserError(
                f"{self.first_not_finite} has a loss that is not finite (as have "
                f"{self.not_finite:,} of {self.figures['examples']:,} examples in all). Look for a "
                "value far outside those of training, and correct or drop that example."
            )
        return self


class Tally:
    def __init__(
        self, task: Task, network: Network, source: Source | None, global_batch: int
    ) -> None:
        self._task, self._network, self._source = task, network, source
        self._global_batch, self._meters = (
            global_batch,
            dict(with_defaults(task, KerasMetrics).keras_metrics()),
        )
        self.measured = list(self._meters)
        self._score = tf.function(self._score_whole_batch)

    def start(self) -> None:
        for meter in self._meters.values():
            meter.reset_state()

    def take(self, rows: Rows) -> Rows:
        """What is to be kept of a loop's rows. Keras metrics get theirs now: they may be big."""
        real = np.asarray(rows["tags"]) != PADDING
        rows = tf.nest.map_structure(lambda values: np.asarray(values)[real], rows)
        for name, arguments in rows.pop("measured", {}).items():
            if real.any():
                self._meters[name].update_state(*arguments)
        return rows

    def conclude(self, parts: Sequence[Rows]) -> Evaluation:
        task, source = self._task, self._source
        if not (seen := sum(len(part["tags"]) for part in parts)):
            raise UserError("The evaluation data is empty. Give it examples.")
        rows = _joined(parts)
        if source is not None:
            _require_each_once(task, source, rows["tags"])
        order = np.argsort(rows["tags"])
        rows = tf.nest.map_structure(lambda values: values[order], rows)
        rows = (
            self._in_whole_batches(rows) if with_defaults(task, CustomLosses).whole_batch else rows
        )
        observed, weighted = rows["observed"], rows["weighted_terms"].values()
        loss = sum(tf.nest.flatten(list(weighted)), rows["figures"]["loss"])
        if bad := np.flatnonzero(~np.isfinite(loss)).tolist():
            where = "example {}".format if source is None else source.where
            return Evaluation({"examples": seen}, observed, len(bad), where(bad[0]))
        flat = scores.in_a_row(rows["figures"])
        means = scores.divided({name: x.mean(dtype=np.float64) for name, x in flat.items()})
        for total, weight in weighted:
            means["loss"] += total.sum(dtype=np.float64) / (weight.sum(dtype=np.float64) or np.inf)
        results = {name: meter.result() for name, meter in self._meters.items()}
        measured = named_apart({name: x for name, x in results.items() if x is not None})
        summary = named_apart(task.summarize(observed, source), OWN_NAMES - {"loss"})
        figures = plain({"loss": None, "examples": seen, **means, **measured, **summary})
        if not isinstance(figures["loss"], float):  # A task may give a better one, but no less.
            figures["loss"] = plain(means["loss"])
        return Evaluation(figures, observed, rows=flat)

    def _in_whole_batches(self, rows: Rows) -> Rows:
        """By the examples' numbers, so that any hardware has the same ones. The last is short."""
        parts = []
        for start in range(0, len(rows["tags"]), self._global_batch):
            part = slice(start, start + self._global_batch)
            held = tf.nest.map_structure(lambda values, part=part: values[part], rows["held"])
            parts.append(self.take({"tags": held.tags, **self._score(held)}))
        scored = _joined(parts)
        loss = scored["figures"]["loss"] + rows["figures"]["loss"]
        return scored | {"figures": scored["figures"] | rows["figures"] | {"loss": loss}}

    def _score_whole_batch(self, held: Batch) -> Rows:
        """`held` has the model's outputs in place of the features."""
        with self._network.pinned(held, False, salt=seeded_ops.WHOLE_BATCH):
            outputs = sharing.from_rows(self._network, held.features)
            return scores.evaluated(self._task, held, outputs, self.measured)


def _joined(parts: Sequence[Rows]) -> Rows:
    return tf.nest.map_structure(lambda *pieces: np.concatenate(pieces), *parts)


def _require_each_once(task: Task, source: Source, numbers: np.ndarray) -> None:
    counts = np.bincount(numbers.clip(0, len(source)), minlength=len(source))[: len(source)]
    if (counts != 1).any() or len(numbers) != len(source):
        first = int(np.argmax(counts != 1))
        raise UserError(
            f"Evaluation saw {source.where(first)} {counts[first]} times, and "
            f"{(counts == 1).sum():,} of {len(source):,} examples once. {type(task).__name__}"
            ".input_fn must pass on every example for evaluation, with its `tags`."
        )
