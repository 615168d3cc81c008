"""Sources that show another one differently, whatever its storage."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError, abridged
from data_io.schema import Example, Schema
from data_io.sources.source import Indexes, InputOptions, Source


class View(Source):
    """Passes everything on to the source below. A subclass says what differs."""

    def __init__(self, below: Source) -> None:
        self.below, self.schema = below, below.schema
        self.needs_python, self.compressed = below.needs_python, below.compressed
        self.joins_reads = below.joins_reads

    def indexes_below(self, indexes: tf.Tensor) -> tf.Tensor:
        return indexes

    def _numbers_below(self, indexes: Indexes) -> np.ndarray:
        return self.indexes_below(tf.constant(np.asarray(indexes, np.int64))).numpy()

    def __len__(self) -> int:
        return len(self.below)

    def fingerprint(self) -> str:
        return self.below.fingerprint()

    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        translated = requests.map(lambda tags, indexes: (tags, self.indexes_below(indexes)))
        return self.below.read(translated, options)

    def read_at_once(self, indexes: np.ndarray) -> Example | None:
        only_picks = type(self).read is View.read
        return self.below.read_at_once(self._numbers_below(indexes)) if only_picks else None

    @property
    def example_bytes(self) -> float:
        return self.below.example_bytes

    def fits_in(self, size_in_bytes: int) -> bool:
        return self.below.fits_in(size_in_bytes)

    def block_bytes(self, options: InputOptions) -> int:
        return self.below.block_bytes(options)

    def where(self, index: int) -> str:
        return self.below.where(int(self._numbers_below([index])[0]))

    def names(self, indexes: Indexes) -> list[str]:
        return self.below.names(self._numbers_below(indexes))

    def digests(self) -> np.ndarray:
        return self.below.digests()[self._numbers_below(np.arange(len(self)))]

    def group_numbers(self) -> np.ndarray | None:
        if self.known_groups is not None or (below := self.below.group_numbers()) is None:
            return self.known_groups
        return below[self._numbers_below(np.arange(len(self)))]

    def check(self) -> None:
        self.below.check()

    def faults(self, indexes: Indexes | None = None) -> Iterator[str]:
        return self.below.faults(
            self._numbers_below(range(len(self)) if indexes is None else indexes)
        )

    def with_schema(self, schema: Schema) -> "View":
        view = super().with_schema(schema)
        view.below = self.below.with_schema(
            dataclasses.replace(self.below.schema, fields=schema.fields)
        )
        return view


class Renumbered(View):
    """Labels as indexes of other classes, matched by name."""

    def __init__(self, below: Source, classes: Sequence[str]) -> None:
        super().__init__(below)
        present = {name for name, count in below.class_counts().items() if count}
        if unknown := sorted(present - set(classes)):
            raise UserError(
                f"The evaluation data has classes that training lacks: {abridged(unknown)}. "
                f"Rename or remove them. Training has: {abridged(classes)}."
            )
        numbers = {name: number for number, name in enumerate(classes)}
        self._numbers = np.array([numbers.get(name, -1) for name in below.schema.classes])
        self._label = below.schema.label_field
        self.schema = dataclasses.replace(below.schema, classes=tuple(classes), stored_labels=())

    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        def renumber(tags: tf.Tensor, examples: Example) -> tuple[tf.Tensor, Example]:
            if self._label in self.schema.fields:
                labels = examples[self._label]
                numbers = tf.gather(self._numbers, tf.cast(labels, tf.int64))
                examples = examples | {self._label: tf.cast(numbers, labels.dtype)}
            return tags, examples

        return self.below.read(requests, options).map(renumber)

    def labels(self) -> np.ndarray | None:
        labels = self.below.labels()
        return None if labels is None else self._numbers[labels]
