"""Chooses how to read some shards: where their index is held, and what fetches their records."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.limits import MAX_LISTED_RECORDS
from data_io.sources.options import InputOptions
from data_io.sources.tfrecord.index import Shard
from data_io.sources.tfrecord.reading import graph_reading, python_reading
from data_io.sources.tfrecord.reading.locations import IndexInGraph, IndexOnDisk, RecordLocations
from data_io.sources.tfrecord.reading.native_reading import NativeReader
from data_io.storage import files, gfile, s3


def locations_of(shards: Sequence[Shard], options: InputOptions) -> RecordLocations:
    """A large index stays on disk, if whatever reads the records can be expected to reach it.

    Raises:
        UserError: If an index that has no file is too large for a graph.
    """

    def make_reader(blocks: RecordLocations) -> Callable[[tf.Tensor], tf.Tensor]:
        if native := NativeReader.if_possible(blocks, parallelism=1):
            return native.fetch
        fetch = make_fetcher(blocks, options.read_parallelism, block_bytes=0)
        return lambda wanted: fetch(wanted).get_single_element()

    without_file = [shard.path for shard in shards if not shard.index.entries_path]
    if sum(shard.index.size for shard in shards) > MAX_LISTED_RECORDS:
        if without_file:
            raise UserError(
                f"The index of {without_file[0]} would have to be held in memory, since it is of "
                "an earlier version or leaves out unknown labels. Run `lockstep pack` on the data."
            )
        return IndexOnDisk(shards, make_reader)

    is_in_memory = all(shard.index.entries is not None for shard in shards)
    may_be_read_elsewhere = options.service or any(gfile.is_in_gcs(each.path) for each in shards)
    is_local = any(files.is_local(str(shard.index.entries_path)) for shard in shards)
    if is_in_memory or without_file or (may_be_read_elsewhere and is_local):
        return IndexInGraph(shards)
    return IndexOnDisk(shards, make_reader)


def make_fetcher(
    locations: RecordLocations, parallelism: int, block_bytes: int
) -> graph_reading.Fetch:
    """Returns a fetcher that needs no native kernel."""
    if any(map(s3.is_s3, locations.paths)):
        return python_reading.make_fetcher(locations, parallelism)
    return graph_reading.make_fetcher(locations, parallelism, block_bytes)
