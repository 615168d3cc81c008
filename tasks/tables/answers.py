"""How `predict` writes the predictions for a table. Exports store this module's name."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from data_io.base.console import say
from data_io.sources.source import Source
from data_io.tabular import profile
from data_io.unlabelled import Input
from tasks.exhibits import Answers, Row
from tasks.tables import unfamiliar


class ByColumn(Answers):
    """Writes a column for each class's probability, and warns of inputs unlike training's."""

    def differences_from_training(self, table: Source) -> Sequence[str]:
        return list(unfamiliar.describe_differences(profile.sample_rows(table), self.facts))

    def watched(self, inputs: Iterator[Input]) -> Iterator[Input]:
        """Yields the inputs, and then says which columns had unfamiliar values.

        Another spelling or another unit would otherwise worsen the predictions unnoticed.
        """
        is_unfamiliar = {
            name: unfamiliar.new_category_test(kind, values)
            for name, (kind, values) in self.facts["categories"].items()
        }
        for name, (low, high) in self.facts["ranges"].items():
            is_unfamiliar[name] = _test_for_outlier(low, high)

        counts = collections.Counter[str]()
        first_values: dict[str, Any] = {}
        for example in inputs:
            for name, value in example.fields.items():
                if name in is_unfamiliar and is_unfamiliar[name](value):
                    counts[name] += 1
                    first_values.setdefault(name, value)
            yield example
        for name, count in counts.items():
            problem = self._describe_unfamiliar(name, first_values[name])
            say(f"{count:,} rows have a '{name}' {problem}. Their answers are less sure.")

    def _describe_unfamiliar(self, name: str, value: Any) -> str:
        if name in self.facts["ranges"]:
            low, high = self.facts["ranges"][name]
            return f"far beyond training's {low:.6g} to {high:.6g}, such as {value:.6g}"
        return f"that training lacks, or has only once, such as {value.decode(errors='replace')!r}"

    def lines(self, row: Row) -> Iterator[Row]:
        """Yields one line, in which each probability's column is named after its class."""
        line: Row = {}
        for name, value in row.items():
            classes = None
            if name.endswith("_probabilities"):
                classes = self.facts["classes"].get(name.removesuffix("_probabilities"))
            if classes:
                for class_name, probability in zip(classes, value, strict=True):
                    line[f"{name}_{class_name}"] = probability
            else:
                line |= next(super().lines({name: value}))
        yield line


def _test_for_outlier(low: float, high: float) -> Callable[[Any], bool]:
    """An outlier lies beyond training's range by more than that range's width."""
    lower_limit = 2 * low - high
    upper_limit = 2 * high - low
    return lambda value: value < lower_limit or value > upper_limit
