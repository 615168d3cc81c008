"""How `predict` writes the answers for a table."""

import collections
from collections.abc import Iterator

from data_io.console import say
from data_io.errors import abridged
from data_io.schema import Field
from data_io.unlabelled import Input
from tasks.exhibits import Answers, Row
from tasks.tables import spelling

_NAMED = 3


class ByColumn(Answers):
    def watched(self, inputs: Iterator[Input]) -> Iterator[Input]:
        """Categories that are spelt another way would otherwise worsen the answers unnoticed."""
        columns = {
            name: (field := Field("string", kind=kind), {*spelling.known_names(values, field)})
            for name, (kind, values) in self.facts["categories"].items()
        }
        counts: collections.Counter[str] = collections.Counter()
        examples = collections.defaultdict[str, set[str]](set)
        for one in inputs:
            for name, (field, known) in columns.items():
                text = one.fields.get(name, b"").decode(errors="replace")
                if spelling.plain_name(text, field) not in known:
                    counts[name] += 1
                    if len(examples[name]) < _NAMED:
                        examples[name].add(text)
            yield one
        for name, count in counts.items():
            say(
                f"{count:,} rows have a '{name}' that training lacks, or has only once, such as "
                f"{abridged(map(repr, sorted(examples[name])))}. The model takes it as unseen."
            )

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
