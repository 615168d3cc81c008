"""Several sources as one, whatever the storage of each."""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from data_io.base import json_values
from data_io.base.optional import with_defaults
from data_io.schema import Schema
from data_io.sources import protocols, sizes
from data_io.sources.options import InputOptions
from data_io.sources.protocols import Grouped, Indexes, Storage
from data_io.sources.sizes import ReadSizes
from data_io.sources.source import Source
from data_io.storage import spill

_CHUNK_BYTES = 4 << 20


class _PartRequest(NamedTuple):
    """Those of some wanted examples that lie in one of the joined sources."""

    source: Source
    places: np.ndarray  # Where they stand among the wanted examples.
    indexes: np.ndarray  # Their numbers in `source`.


class Joined(Source, ReadSizes, Storage, Grouped):
    """The examples of several sources, numbered one source after another.

    Attributes:
        sources: The joined sources, which all have the same fields and classes.
        shares: The fraction of the training examples that each source is to contribute.
    """

    def __init__(self, sources: Sequence[Source], shares: Sequence[float]) -> None:
        self.sources = list(sources)
        self.shares = np.array(shares)
        self.schema = sources[0].schema
        self.needs_python = any(source.needs_python for source in sources)
        self.compressed = any(with_defaults(source, Storage).compressed for source in sources)
        self._starts = np.cumsum([0, *map(len, sources)])  # Each source's first index, and the end.

    def __len__(self) -> int:
        return int(self._starts[-1])

    def source_numbers(self) -> np.ndarray:
        """Returns for each example the place in `sources` of the source that it comes from."""
        return np.repeat(np.arange(len(self.sources)), np.diff(self._starts))

    def fingerprint(self) -> str:
        return json_values.json_digest([source.fingerprint() for source in self.sources])

    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        """Has each source read its own part of the requests, so that each keeps its cache."""

        def part_of(indexes: tf.Tensor) -> tf.Tensor:
            return tf.searchsorted(self._starts[1:], indexes, side="right", out_type=tf.int64)

        def read_part(part: int) -> tf.data.Dataset:
            def restrict(tags: tf.Tensor, indexes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                is_in_part = part_of(indexes) == part
                return tags[is_in_part], indexes[is_in_part] - self._starts[part]

            part_requests = requests.map(restrict).filter(lambda tags, _: tf.size(tags) > 0)
            return self.sources[part].read(part_requests, options).unbatch()

        choices = requests.map(lambda _, indexes: part_of(indexes)).unbatch()
        datasets = [read_part(part) for part in range(len(self.sources))]
        examples = tf.data.Dataset.choose_from_datasets(datasets, choices)
        return examples.batch(sizes.examples_in(self, _CHUNK_BYTES))

    @property
    def example_bytes(self) -> float:
        return sum(len(source) * source.example_bytes for source in self.sources) / len(self)

    def block_bytes(self, options: InputOptions) -> int:
        return max(sizes.block_bytes(source, options) for source in self.sources)

    def with_schema(self, schema: Schema) -> "Joined":
        other = copy.copy(self)
        other.sources = [source.select(schema.fields) for source in self.sources]
        other.schema = schema
        return other

    def where(self, index: int) -> str:
        request = next(self._split_by_source([index]))
        return request.source.where(int(request.indexes[0]))

    def names(self, indexes: Indexes) -> list[str]:
        names = np.empty(len(indexes), object)
        for request in self._split_by_source(indexes):
            names[request.places] = request.source.names(request.indexes)
        return names.tolist()

    def check(self) -> None:
        for source in self.sources:
            source.check()

    def faults(self, indexes: Indexes | None = None) -> Iterator[str]:
        wanted = range(len(self)) if indexes is None else indexes
        for request in self._split_by_source(wanted):
            yield from request.source.faults(request.indexes)

    def digests(self) -> np.ndarray:
        return spill.concatenate(*(source.digests() for source in self.sources))

    def labels(self) -> np.ndarray | None:
        labels_by_source = [source.labels() for source in self.sources]
        known = [labels for labels in labels_by_source if labels is not None]
        return np.concatenate(known) if len(known) == len(self.sources) else None

    def group_numbers(self) -> np.ndarray | None:
        """Returns the groups. In a source that has none, each example is a group of its own."""
        groups_by_source = [protocols.group_numbers(source) for source in self.sources]
        if all(groups is None for groups in groups_by_source):
            return None
        return np.concatenate(
            [
                source.digests() if groups is None else groups
                for source, groups in zip(self.sources, groups_by_source, strict=True)
            ]
        )

    def _split_by_source(self, indexes: Indexes) -> Iterator[_PartRequest]:
        wanted = np.asarray(indexes, np.int64)
        for source, start in zip(self.sources, self._starts, strict=False):
            places = np.flatnonzero((start <= wanted) & (wanted < start + len(source)))
            if len(places):
                yield _PartRequest(source, places, wanted[places] - start)
