"""Several sources as one, whatever the storage of each."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from data_io.schema import Schema
from data_io.sources.source import Indexes, InputOptions, Source
from data_io.storage import files, spill

_AT_ONCE = 4 << 20  # Bytes.


class Joined(Source):
    """The parts have the same fields and classes. `shares` is how often each is to be drawn."""

    def __init__(self, parts: Sequence[Source], shares: Sequence[float]) -> None:
        self.parts, self.shares, self.schema = list(parts), np.array(shares), parts[0].schema
        self.needs_python = any(part.needs_python for part in parts)
        self.compressed = any(part.compressed for part in parts)
        self._firsts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def part_numbers(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.parts)), np.diff(self._firsts))

    def fingerprint(self) -> str:
        return files.digest([part.fingerprint() for part in self.parts])

    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        """Each part reads its own share of the requests, and so keeps its cache."""

        def part_of(indexes: tf.Tensor) -> tf.Tensor:
            return tf.searchsorted(self._firsts[1:], indexes, side="right", out_type=tf.int64)

        def read_part(nth: int) -> tf.data.Dataset:
            def own(tags: tf.Tensor, indexes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                is_own = part_of(indexes) == nth
                return tags[is_own], indexes[is_own] - self._firsts[nth]

            asked = requests.map(own).filter(lambda tags, _: tf.size(tags) > 0)
            return self.parts[nth].read(asked, options).unbatch()

        turns = requests.map(lambda _, indexes: part_of(indexes)).unbatch()
        parts = list(map(read_part, range(len(self.parts))))
        return tf.data.Dataset.choose_from_datasets(parts, turns).batch(self.examples_in(_AT_ONCE))

    @property
    def example_bytes(self) -> float:
        return sum(len(part) * part.example_bytes for part in self.parts) / len(self)

    def block_bytes(self, options: InputOptions) -> int:
        return max(part.block_bytes(options) for part in self.parts)

    def with_schema(self, schema: Schema) -> "Joined":
        other = copy.copy(self)
        other.parts, other.schema = [part.select(schema.fields) for part in self.parts], schema
        return other

    def _shared_out(self, indexes: Indexes) -> Iterator[tuple[Source, np.ndarray, np.ndarray]]:
        """Each part that has some, with their places among `indexes` and its own numbers."""
        numbers = np.asarray(indexes, np.int64)
        for part, first in zip(self.parts, self._firsts, strict=False):
            if len(places := np.flatnonzero((first <= numbers) & (numbers < first + len(part)))):
                yield part, places, numbers[places] - first

    def where(self, index: int) -> str:
        part, _, own = next(self._shared_out([index]))
        return part.where(int(own[0]))

    def names(self, indexes: Indexes) -> list[str]:
        found = np.empty(len(indexes), object)
        for part, places, own in self._shared_out(indexes):
            found[places] = part.names(own)
        return found.tolist()

    def check(self) -> None:
        for part in self.parts:
            part.check()

    def faults(self, indexes: Indexes | None = None) -> Iterator[str]:
        for part, _, own in self._shared_out(range(len(self)) if indexes is None else indexes):
            yield from part.faults(own)

    def digests(self) -> np.ndarray:
        return spill.joined(*(part.digests() for part in self.parts))

    def labels(self) -> np.ndarray | None:
        known = [labels for part in self.parts if (labels := part.labels()) is not None]
        return np.concatenate(known) if len(known) == len(self.parts) else None

    def group_numbers(self) -> np.ndarray | None:
        """In a part that has no groups, each example is its own."""
        each = [part.group_numbers() for part in self.parts]
        if all(numbers is None for numbers in each):
            return None
        pairs = zip(self.parts, each, strict=True)
        return np.concatenate([part.digests() if own is None else own for part, own in pairs])
