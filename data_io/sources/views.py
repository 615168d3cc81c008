"""Views: sources that present another source differently, whatever its storage."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError, abridged
from data_io.base.optional import with_defaults
from data_io.schema import Example, Schema
from data_io.sources import protocols, sizes
from data_io.sources.options import InputOptions
from data_io.sources.protocols import Grouped, Indexes, Storage
from data_io.sources.sizes import ReadSizes
from data_io.sources.source import Source


class View(Source, ReadSizes, Storage, Grouped):
    """Passes everything on to the source below it. A subclass overrides what differs.

    A view of only some examples overrides `__len__` and `indexes_below`.
    """

    def __init__(self, below: Source) -> None:
        self.below = below
        self.schema = below.schema
        self.needs_python = below.needs_python
        storage = with_defaults(below, Storage)
        self.compressed = storage.compressed
        self.joins_reads = storage.joins_reads

    def indexes_below(self, indexes: tf.Tensor) -> tf.Tensor:
        """Translates this view's example numbers into those of the source below."""
        return indexes

    def _numpy_indexes_below(self, indexes: Indexes) -> np.ndarray:
        return self.indexes_below(tf.constant(np.asarray(indexes, np.int64))).numpy()

    def __len__(self) -> int:
        return len(self.below)

    def fingerprint(self) -> str:
        return self.below.fingerprint()

    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        translated = requests.map(lambda tags, indexes: (tags, self.indexes_below(indexes)))
        return self.below.read(translated, options)

    def read_at_once(self, indexes: np.ndarray) -> Example | None:
        if type(self).read is not View.read:  # The shortcut would miss what that `read` changes.
            return None
        return with_defaults(self.below, Storage).read_at_once(self._numpy_indexes_below(indexes))

    @property
    def example_bytes(self) -> float:
        return self.below.example_bytes

    def fits_in(self, size_in_bytes: int) -> bool:
        return sizes.fits_in(self.below, size_in_bytes)

    def block_bytes(self, options: InputOptions) -> int:
        return sizes.block_bytes(self.below, options)

    def where(self, index: int) -> str:
        return self.below.where(int(self._numpy_indexes_below([index])[0]))

    def names(self, indexes: Indexes) -> list[str]:
        return self.below.names(self._numpy_indexes_below(indexes))

    def digests(self) -> np.ndarray:
        return self.below.digests()[self._numpy_indexes_below(np.arange(len(self)))]

    def group_numbers(self) -> np.ndarray | None:
        if self.known_groups is not None:
            return self.known_groups
        groups_below = protocols.group_numbers(self.below)
        if groups_below is None:
            return None
        return groups_below[self._numpy_indexes_below(np.arange(len(self)))]

    def metadata(self) -> Mapping[str, np.ndarray]:
        below = protocols.metadata(self.below)
        if self.known_metadata or not below:
            return self.known_metadata or {}
        indexes = self._numpy_indexes_below(np.arange(len(self)))
        return {name: values[indexes] for name, values in below.items()}

    def check(self) -> None:
        self.below.check()

    def faults(self, indexes: Indexes | None = None) -> Iterator[str]:
        wanted = range(len(self)) if indexes is None else indexes
        return self.below.faults(self._numpy_indexes_below(wanted))

    def with_schema(self, schema: Schema) -> "View":
        view = super().with_schema(schema)
        schema_below = dataclasses.replace(self.below.schema, fields=schema.fields)
        view.below = self.below.with_schema(schema_below)
        return view


class Renumbered(View):
    """The same examples, with labels that index another list of classes. Classes match by name."""

    def __init__(self, below: Source, classes: Sequence[str]) -> None:
        """Raises UserError if `below` has examples of a class that `classes` lacks."""
        super().__init__(below)
        present = {name for name, count in protocols.class_counts(below).items() if count}
        if unknown := sorted(present - set(classes)):
            raise UserError(
                f"The evaluation data has classes that training lacks: {abridged(unknown)}. "
                f"Rename or remove them. Training has: {abridged(classes)}."
            )
        label_by_name = {name: label for label, name in enumerate(classes)}
        self._new_labels = np.array([label_by_name.get(name, -1) for name in below.schema.classes])
        self._label_field = below.schema.label_field
        self.schema = dataclasses.replace(below.schema, classes=tuple(classes), stored_labels=())

    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        def renumber(tags: tf.Tensor, examples: Example) -> tuple[tf.Tensor, Example]:
            if self._label_field in self.schema.fields:
                labels = examples[self._label_field]
                new_labels = tf.gather(self._new_labels, tf.cast(labels, tf.int64))
                examples = examples | {self._label_field: tf.cast(new_labels, labels.dtype)}
            return tags, examples

        return self.below.read(requests, options).map(renumber)

    def labels(self) -> np.ndarray | None:
        labels = self.below.labels()
        return None if labels is None else self._new_labels[labels]
