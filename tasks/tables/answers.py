"""How `predict` writes the answers for a table."""

import collections
from collections.abc import Iterator

from data_io.base.console import say
from data_io.schema import Field
from data_io.unlabelled import Input
from tasks.exhibits import Answers, Row
from tasks.tables import spelling


class ByColumn(Answers):
    def watched(self, inputs: Iterator[Input]) -> Iterator[Input]:
        """Another spelling or another unit would otherwise worsen the answers unnoticed."""
        categories = {
            name: (field := Field("string", kind=kind), {*spelling.known_names(values, field)})
            for name, (kind, values) in self.facts["categories"].items()
        }
        ranges = self.facts["ranges"]
        limits = {x: (2 * low - high, 2 * high - low) for x, (low, high) in ranges.items()}
        counts, firsts = collections.Counter[str](), dict[str, str | float]()
        for one in inputs:
            for name, value in one.fields.items():
                if name in categories:
                    field, known = categories[name]
                    value = value.decode(errors="replace")
                    is_odd = spelling.plain_name(value, field) not in known
                else:
                    is_odd = name in limits and (value < limits[name][0] or value > limits[name][1])
                if is_odd:
                    counts[name] += 1
                    firsts.setdefault(name, value)
            yield one
        for name, count in counts.items():
            about = f"that training lacks, or has only once, such as {firsts[name]!r}"
            if name in ranges:
                about = "far beyond training's {:.6g} to {:.6g}, such as {:.6g}"
                about = about.format(*ranges[name], firsts[name])
            say(f"{count:,} rows have a '{name}' {about}. Their answers are less sure.")

    def lines(self, row: Row) -> Iterator[Row]:
        """Each probability goes under its class's name."""
        line: Row = {}
        for name, value in row.items():
            output = name.removesuffix("_probabilities")
            if output != name and (classes := self.facts["classes"].get(output)):
                line |= {f"{name}_{x}": share for x, share in zip(classes, value, strict=True)}
            else:
                line |= next(super().lines({name: value}))
        yield line
