"""95% confidence intervals for an evaluation's metrics, by the bootstrap."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.optional import with_defaults
from data_io.sources import protocols
from data_io.sources.source import Source
from tasks.base import Task
from tasks.exhibits import Table
from tasks.protocols import Reporting
from trainer.engine.evaluation.aggregation import Evaluation
from trainer.model import scores

_TAIL_PROBABILITY = 0.025
_RESAMPLES = 1000
_RESAMPLES_OF_A_LARGE_SPLIT = 200
_LARGE_SPLIT = 2000  # Examples.


@dataclasses.dataclass(frozen=True)
class Intervals:
    """The intervals of one evaluation. `evaluate --json` prints both fields."""

    bounds: dict[str, list[float]]  # The lower and the upper bound, by the metric's name.
    groups: int | None  # How many were resampled. None if each example stands alone.

    @property
    def basis(self) -> str:
        """What was resampled, in words."""
        return "single examples" if self.groups is None else f"{self.groups:,} groups"

    def table(self, title: str, metrics: Mapping[str, Any]) -> Table:
        """Each metric's value beside its interval."""
        header = ["metric", "value", f"95% interval, over {self.basis}"]
        rows = [[name, metrics[name], format_bounds(pair)] for name, pair in self.bounds.items()]
        return Table(title, header, rows)


def format_bounds(bounds: list[float]) -> str:
    low, high = bounds
    return f"{low:.3g} to {high:.3g}"


def bootstrap(task: Task, evaluation: Evaluation, source: Source | None) -> Intervals:
    """Resamples whole groups, since the examples of one group are not independent evidence."""
    example_count = evaluation.metrics["examples"]
    group_numbers = None if source is None else protocols.group_numbers(source)
    if group_numbers is None:
        group_of_example = np.arange(example_count)
    else:
        group_of_example = np.unique(group_numbers, return_inverse=True)[1]
    group_count = int(group_of_example.max()) + 1
    reported_groups = None if group_numbers is None else group_count
    if group_count == 1:
        return Intervals({}, reported_groups)

    resummarize = with_defaults(task, Reporting).resummarizer(evaluation.observed, source)

    def metrics_with_repeats(repeats: np.ndarray) -> dict[str, Any]:
        """The metrics, had each example come so many times."""
        means = tf.nest.map_structure(
            lambda values: repeats @ values / repeats.sum(), evaluation.per_example_metrics
        )
        return scores.divide_by_weights(means) | dict(resummarize(repeats) if resummarize else {})

    # A task's `summarize` may have replaced a mean by a value that cannot be resampled.
    names = [
        name
        for name, value in metrics_with_repeats(np.ones(example_count)).items()
        if name != "loss" and _is_same_number(evaluation.metrics.get(name), value)
    ]

    generator = np.random.default_rng(0)
    resamples = []
    for _ in range(_RESAMPLES if example_count <= _LARGE_SPLIT else _RESAMPLES_OF_A_LARGE_SPLIT):
        drawn_groups = generator.integers(group_count, size=group_count)
        group_repeats = np.bincount(drawn_groups, minlength=group_count)
        resamples.append(metrics_with_repeats(group_repeats[group_of_example].astype(float)))

    bounds = {
        name: _bounds(np.array([resample[name] for resample in resamples], float), group_count)
        for name in names
    }
    return Intervals(bounds, reported_groups)


def _is_same_number(reported: Any, recomputed: float | None) -> bool:
    if not isinstance(reported, float) or recomputed is None:
        return False
    return math.isclose(reported, recomputed, rel_tol=1e-4)


def _bounds(resampled_values: np.ndarray, group_count: int) -> list[float]:
    quantiles = [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY]
    low, high = np.nanquantile(resampled_values, quantiles).tolist()
    if low == high == 1:  # No resample can show a mistake that was not seen. This bound is exact.
        low = _TAIL_PROBABILITY ** (1 / group_count)
    return [low, high]
