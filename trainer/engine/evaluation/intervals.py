"""How far an evaluation's figures could move, had it met other examples of the same kind."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from data_io.base.optional import with_defaults
from data_io.sources.source import Source
from tasks.base import Task
from tasks.exhibits import Table
from tasks.protocols import (
    Reporting,
)
from trainer.engine.evaluation.aggregation import Evaluation
from trainer.model import scores

_TAIL = 0.025
_RESAMPLES, _RESAMPLES_OF_MANY, _MANY = 1000, 200, 2000


@dataclasses.dataclass(frozen=True)
class Intervals:
    bounds: dict[str, list[float]]  # By figure.
    groups: int | None  # None if each example stands alone.

    @property
    def basis(self) -> str:
        return "single examples" if self.groups is None else f"{self.groups:,} groups"

    def table(self, title: str, figures: Mapping[str, Any]) -> Table:
        header = ["figure", "value", f"95% interval, over {self.basis}"]
        rows = [[name, figures[name], in_words(pair)] for name, pair in self.bounds.items()]
        return Table(title, header, rows)


def in_words(bounds: list[float]) -> str:
    return "{:.3g} to {:.3g}".format(*bounds)


def of(task: Task, evaluation: Evaluation, source: Source | None) -> Intervals:
    """By the bootstrap. It draws whole groups, since the examples of one are no new evidence."""
    size = evaluation.figures["examples"]
    numbers = None if source is None else source.group_numbers()
    group = np.arange(size) if numbers is None else np.unique(numbers, return_inverse=True)[1]
    count, summarize = (
        int(group.max()) + 1,
        with_defaults(task, Reporting).resummarizer(evaluation.observed, source),
    )

    def figures(times: np.ndarray) -> dict[str, Any]:
        means = {name: times @ rows / times.sum() for name, rows in evaluation.rows.items()}
        return scores.divided(means) | dict(summarize(times) if summarize else {})

    # Not those that a task has replaced by figures of its own, which cannot be resampled.
    values = {
        name: value
        for name, value in figures(np.ones(size)).items()
        if isinstance(found := evaluation.figures.get(name), float)
        and math.isclose(found, math.nan if value is None else value, rel_tol=1e-4)
    }
    random = np.random.default_rng(0)
    draws = [
        figures(
            np.bincount(random.integers(count, size=count), minlength=count)[group].astype(float)
        )
        for _ in range((_RESAMPLES if size <= _MANY else _RESAMPLES_OF_MANY) * (count > 1))
    ]
    bounds = {
        name: _bounds(np.array([draw[name] for draw in draws], float), count)
        for name in values
        if draws and name != "loss"
    }
    return Intervals(bounds, None if numbers is None else count)


def _bounds(draws: np.ndarray, count: int) -> list[float]:
    low, high = np.nanquantile(draws, [_TAIL, 1 - _TAIL]).tolist()
    if low == high == 1:  # No resample can show a mistake that was not seen. This bound is exact.
        low = _TAIL ** (1 / count)
    return [low, high]
