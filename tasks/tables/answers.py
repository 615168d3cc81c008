"""How `predict` writes the predictions for a table. Exports store this module's name."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from data_io.base.console import say
from data_io.input_batches import InputBatch
from data_io.sources.source import Source
from data_io.tabular import profile
from tasks.exhibits import Answers
from tasks.tables import unfamiliar

_ROWS_COMPARED = 10_000  # They show well enough what most rows are like.
_Finder = Callable[[np.ndarray], np.ndarray]  # Returns those of a column's values that are odd.


class ByColumn(Answers):
    """Writes a column for each class's probability, and warns of inputs unlike training's."""

    def differences_from_training(self, table: Source) -> Sequence[str]:
        sample = profile.sample_rows(table, _ROWS_COMPARED)
        return list(unfamiliar.describe_differences(sample, self.facts))

    def watched_batches(self, batches: Iterator[InputBatch]) -> Iterator[InputBatch]:
        """Yields the batches, and then says which columns had unfamiliar values.

        Another spelling or another unit would otherwise worsen the predictions unnoticed.
        """
        find_unfamiliar = {
            name: _finder_of_new_categories(kind, values)
            for name, (kind, values) in self.facts["categories"].items()
        }
        for name, (low, high) in self.facts["ranges"].items():
            find_unfamiliar[name] = _finder_of_outliers(low, high)

        counts = collections.Counter[str]()
        first_values: dict[str, Any] = {}
        for batch in super().watched_batches(batches):
            for name, values in batch.fields.items():
                if name in find_unfamiliar and len(found := find_unfamiliar[name](values)):
                    counts[name] += len(found)
                    first_values.setdefault(name, found[0])
            yield batch
        for name, count in counts.items():
            problem = self._describe_unfamiliar(name, first_values[name])
            say(f"{count:,} rows have a '{name}' {problem}. Their answers are less sure.")

    def _describe_unfamiliar(self, name: str, value: Any) -> str:
        if name in self.facts["ranges"]:
            low, high = self.facts["ranges"][name]
            return f"far beyond training's {low:.6g} to {high:.6g}, such as {value:.6g}"
        return f"that training lacks, or has only once, such as {value.decode(errors='replace')!r}"

    def item_names(self, output: str) -> Sequence[str] | None:
        """Names each probability's column after its class."""
        if not output.endswith("_probabilities"):
            return None
        return self.facts["classes"].get(output.removesuffix("_probabilities"))


def _finder_of_new_categories(kind: str, categories: list[str]) -> _Finder:
    is_new = unfamiliar.new_category_test(kind, categories)

    def find(values: np.ndarray) -> np.ndarray:
        new_values = list(filter(is_new, set(values.tolist())))
        return values[pd.Index(values).isin(new_values)] if new_values else values[:0]

    return find


def _finder_of_outliers(low: float, high: float) -> _Finder:
    """An outlier lies beyond training's range by more than that range's width."""
    return lambda values: values[(values < 2 * low - high) | (values > 2 * high - low)]
