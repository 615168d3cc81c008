"""Views of some of the examples of a source: a sample, or either side of a holdout."""

import numpy as np
import tensorflow as tf

from data_io.base import json_values
from data_io.order import RUN_BYTES, Order
from data_io.permutation import hash_pair, permute
from data_io.sources.digests import digest_bytes
from data_io.sources.joined import Joined
from data_io.sources.source import Source
from data_io.sources.views import View
from data_io.storage import spill

# Not the run's seed: runs with different seeds must be scored on the same examples.
_SEED = 0


def shuffled_indexes(size: int, count: int) -> np.ndarray:
    """Returns the first `count` numbers of a fixed permutation of range(size)."""
    if not count:
        return np.zeros(0, np.int64)
    return permute(tf.range(count, dtype=tf.int64), size, hash_pair(_SEED, size)).numpy()


def split(
    source: Source, held_out: np.ndarray, by_position: bool = False
) -> tuple[Source, Source | None]:
    """Splits a source into two views, which store only the numbers of the held-out examples.

    Args:
        source: The examples to split.
        held_out: The sorted indexes to hold out.
        by_position: Whether those were chosen by position, so that their count stands for them.

    Returns:
        The source to train on, and the source to validate on, or None if that would be empty.
    """
    if not len(held_out):
        return source, None
    choice_id = len(held_out) if by_position else digest_bytes(held_out.astype("<i8").tobytes())
    train = _Subset(source, held_out, choice_id, keeps_chosen=False)
    validation = _Subset(source, held_out, choice_id, keeps_chosen=True)
    return train, validation


def sample_indexes(size: int, count: int) -> np.ndarray:
    """Returns at most `count` scattered indexes below `size`, sorted, and the same every time."""
    return np.sort(shuffled_indexes(size, min(count, size)))


def sample(source: Source, count: int) -> Source:
    """Returns a view of at most `count` scattered examples, which are the same every time."""
    return subset(source, sample_indexes(len(source), count))


def subset(source: Source, indexes: np.ndarray) -> Source:
    """Returns a view of these examples, in the source's own order."""
    chosen = np.sort(indexes).astype("<i8")
    return _Subset(source, chosen, digest_bytes(chosen.tobytes()), keeps_chosen=True)


def indexes_in_the_data(source: Source, indexes: np.ndarray) -> np.ndarray:
    """Returns the examples' numbers in the split that they were read from, before any holdout."""
    if isinstance(source, Joined):
        numbers = source.source_numbers()[indexes]
        starts = np.cumsum([0, *map(len, source.sources)])
        original = np.zeros_like(indexes)
        for number, part in enumerate(source.sources):
            is_in_part = numbers == number
            original[is_in_part] = indexes_in_the_data(part, indexes[is_in_part] - starts[number])
        return original
    if isinstance(source, View):
        return indexes_in_the_data(source.below, source.indexes_below(tf.constant(indexes)).numpy())
    return indexes


class _Subset(View):
    """The chosen examples of a source, or all the others."""

    def __init__(
        self, below: Source, chosen: np.ndarray, choice_id: int, *, keeps_chosen: bool
    ) -> None:
        """`chosen` is sorted, and `choice_id` stands for it in the fingerprint."""
        super().__init__(below)
        self._chosen = chosen
        self._choice_id = choice_id
        self._keeps_chosen = keeps_chosen

    def __len__(self) -> int:
        if self._keeps_chosen:
            return len(self._chosen)
        return len(self.below) - len(self._chosen)

    def indexes_below(self, indexes: tf.Tensor) -> tf.Tensor:
        if self._keeps_chosen:
            return tf.gather(self._chosen, indexes)
        kept_before_each = self._chosen - np.arange(len(self._chosen))
        skipped = tf.searchsorted(kept_before_each, indexes, side="right", out_type=tf.int64)
        return indexes + skipped

    def fingerprint(self) -> str:
        return json_values.json_digest(
            [self.below.fingerprint(), self._choice_id, self._keeps_chosen]
        )

    def labels(self) -> np.ndarray | None:
        labels = self.below.labels()
        return None if labels is None else self._restrict(labels)

    def digests(self) -> np.ndarray:
        return self._restrict(self.below.digests())

    def order(self, seed: int, run_bytes: int = RUN_BYTES) -> Order:
        if self.below.order(seed, run_bytes).run_length == 1:
            return Order(len(self), seed)
        return Order.for_records(len(self), seed, self.example_bytes, run_bytes)

    def _restrict(self, values: np.ndarray) -> np.ndarray:
        """From a value for each example below, returns those of this view's examples."""
        if self._keeps_chosen:
            return values[self._chosen]
        is_chosen = spill.zeros(len(values), bool)
        is_chosen[self._chosen] = True
        return spill.without(values, is_chosen)
