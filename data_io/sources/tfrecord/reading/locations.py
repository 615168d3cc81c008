"""Where records lie, as a graph finds it out."""

import abc
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from data_io.sources.tfrecord import index_entries
from data_io.sources.tfrecord.index import Shard
from data_io.sources.tfrecord.index_entries import BLOCK_BYTES, ENTRIES_PER_BLOCK


class RecordLocations(abc.ABC):
    """The records of some files, numbered one file after another."""

    def __init__(
        self, paths: Sequence[str], compressions: Sequence[str], counts: Sequence[int]
    ) -> None:
        self.paths = paths
        self.compressions = compressions
        self.starts = np.cumsum([0, *counts])  # The index of each file's first record.

    def find(self, indexes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns each record's file, its offset, and its length with the framing."""
        file = tf.searchsorted(self.starts, indexes, side="right") - 1
        places = indexes - tf.gather(self.starts, file)
        return file, *self._offsets_and_lengths(indexes, file, places)

    @abc.abstractmethod
    def _offsets_and_lengths(
        self, indexes: tf.Tensor, file: tf.Tensor, places: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each record is given by its index, and also by its file and its place in that."""


class _ShardLocations(RecordLocations):
    def __init__(self, shards: Sequence[Shard]) -> None:
        super().__init__(
            [shard.path for shard in shards],
            [shard.index.compression for shard in shards],
            [shard.index.size for shard in shards],
        )


class IndexInGraph(_ShardLocations):
    """Holds the shards' whole indexes as constants, which suits small data."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        super().__init__(shards)
        entries = np.concatenate([shard.index.entries_at() for shard in shards])
        self._offsets = tf.constant(entries["offset"])
        self._lengths = tf.constant(entries["length"])

    def _offsets_and_lengths(
        self, indexes: tf.Tensor, file: tf.Tensor, places: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.gather(self._offsets, indexes), tf.gather(self._lengths, indexes)


class IndexOnDisk(_ShardLocations):
    """Reads just those blocks of the shards' indexes that a request needs."""

    def __init__(
        self,
        shards: Sequence[Shard],
        make_reader: Callable[[RecordLocations], Callable[[tf.Tensor], tf.Tensor]],
    ) -> None:
        """`make_reader` gives a function from sorted indexes to the records at those locations."""
        super().__init__(shards)
        self._blocks = _IndexBlocks(shards)
        self._read_blocks = make_reader(self._blocks)

    def _offsets_and_lengths(
        self, indexes: tf.Tensor, file: tf.Tensor, places: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        block = tf.gather(self._blocks.starts, file) + places // ENTRIES_PER_BLOCK
        wanted = tf.sort(tf.unique(block).y)
        first_entry = tf.searchsorted(wanted, block, out_type=tf.int64) * ENTRIES_PER_BLOCK
        return index_entries.offsets_and_lengths(
            self._read_blocks(wanted), first_entry + places % ENTRIES_PER_BLOCK
        )


class _IndexBlocks(RecordLocations):
    """The blocks of the shards' indexes, which are themselves records, of one size."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        super().__init__(
            [str(shard.index.entries_path) for shard in shards],
            [""] * len(shards),
            [-(-shard.index.size // ENTRIES_PER_BLOCK) for shard in shards],
        )

    def _offsets_and_lengths(
        self, indexes: tf.Tensor, file: tf.Tensor, places: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return places * BLOCK_BYTES, tf.fill(tf.shape(places), BLOCK_BYTES)
