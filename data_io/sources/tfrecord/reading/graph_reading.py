"""Fetching any records of TFRecord files in few requests to the storage, in graph ops alone."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from data_io.sources.tfrecord import framing
from data_io.sources.tfrecord.reading.locations import RecordLocations

# From sorted indexes to a dataset whose one element is a vector of those records.
Fetch = Callable[[tf.Tensor], tf.data.Dataset]

MAX_READ_BYTES = 4 << 20
_MAX_BUFFER_BYTES = 2 * MAX_READ_BYTES
_BLOCKS_PER_READ = 8  # Most of the last block of a read is fetched for nothing.
_MAX_BYTES_IN_FLIGHT = 1 << 30  # Each read in flight holds a block.


class _ReadStart(NamedTuple):
    """Where and how to open a file for one read."""

    path: tf.Tensor
    compression: tf.Tensor
    offset: tf.Tensor
    buffer_bytes: tf.Tensor


def read_each_request(fetch: Fetch, requests: tf.data.Dataset, piece_size: int) -> tf.data.Dataset:
    """Fetches each request's records in file order, and yields (tags, records) as they were asked.

    The next request is fetched while this one is used.
    """

    def load(tags: tf.Tensor, indexes: tf.Tensor) -> tf.data.Dataset:
        wanted = tf.sort(tf.unique(indexes).y)
        return fetch(wanted).map(lambda records: (records, tags, tf.searchsorted(wanted, indexes)))

    loaded = requests.flat_map(load).prefetch(1)
    return loaded.flat_map(lambda records, tags, places: _pick(records, tags, places, piece_size))


def read_from_memory(
    fetch: Fetch, requests: tf.data.Dataset, record_count: int, piece_size: int
) -> tf.data.Dataset:
    """Fetches all records once, and then serves (tags, records) for every request from memory."""

    def serve(records: tf.Tensor) -> tf.data.Dataset:
        return requests.flat_map(lambda tags, indexes: _pick(records, tags, indexes, piece_size))

    return fetch(tf.range(record_count, dtype=tf.int64)).flat_map(serve)


def _pick(
    records: tf.Tensor, tags: tf.Tensor, places: tf.Tensor, piece_size: int
) -> tf.data.Dataset:
    """Yields (tags, the records at `places`), in pieces."""
    pieces = tf.data.Dataset.from_tensors((tags, places)).rebatch(piece_size)
    return pieces.map(lambda tags, places: (tags, tf.gather(records, places)))


def make_fetcher(locations: RecordLocations, parallelism: int, block_bytes: int) -> Fetch:
    """Returns a function that fetches records in as few reads as it can.

    One read serves records that touch. A compressed file can only be read from its start, so one
    read serves all that is wanted from it.

    Args:
        locations: Where the records lie.
        parallelism: The most reads in flight.
        block_bytes: The least that the storage fetches for a read. A read passes over unwanted
            records that take less than this.
    """
    paths = tf.constant(locations.paths)
    compressions = tf.constant(locations.compressions)
    skips_records = block_bytes > 0 or any(locations.compressions)
    max_read_bytes = max(MAX_READ_BYTES, _BLOCKS_PER_READ * block_bytes)
    parallelism = max(1, min(parallelism, _MAX_BYTES_IN_FLIGHT // max(1, block_bytes)))

    def fetch(wanted: tf.Tensor) -> tf.data.Dataset:
        shard, start, length = locations.find(wanted)
        end = start + tf.cast(length, tf.int64)

        # Decide for each record but the first whether it shares a read with the one before it.
        distance = start[1:] - end[:-1]
        is_near = (distance >= 0) & (distance <= block_bytes)
        is_near &= start[1:] // max_read_bytes == start[:-1] // max_read_bytes
        is_same_shard = shard[1:] == shard[:-1]
        is_compressed = tf.gather(compressions, shard[1:]) != ""
        continues_read = is_same_shard & (is_near | is_compressed)

        # Each read serves wanted[first:stop]. All are planned at once: an op in each is costly.
        firsts = tf.where(tf.concat([[True], ~continues_read], 0))[:, 0]
        stops = tf.concat([firsts[1:], [tf.size(wanted, tf.int64)]], 0)
        read_shard = tf.gather(shard, firsts)
        first_byte = tf.gather(start, firsts)
        compression = tf.gather(compressions, read_shard)
        offset = tf.where(compression == "", first_byte, tf.zeros_like(first_byte))
        read_bytes = tf.gather(end, stops - 1) - first_byte
        # A long read fills its buffer several times. Equal fills keep the last from overshooting.
        fills = -(-read_bytes // _MAX_BUFFER_BYTES)
        path = tf.gather(paths, read_shard)
        read_starts = _ReadStart(path, compression, offset, buffer_bytes=-(-read_bytes // fills))

        def read(read_start: _ReadStart, first: tf.Tensor, count: tf.Tensor) -> tf.data.Dataset:
            records = _open_at(read_start)
            if skips_records:
                records = _keep_offsets(records, read_start.offset, start[first : first + count])
            return records.take(count).batch(count)

        reads = tf.data.Dataset.from_tensor_slices((read_starts, firsts, stops - firsts))
        results = reads.interleave(
            read,
            cycle_length=parallelism,
            block_length=1,
            num_parallel_calls=parallelism,
            deterministic=True,
        )
        record_count = tf.size(wanted, tf.int64)
        return _require_count(results.unbatch().batch(record_count), record_count)

    return fetch


def _open_at(start: _ReadStart) -> tf.data.Dataset:
    # Only the raw op can seek, and it builds only inside a dataset function.
    variant = tf.raw_ops.TFRecordDatasetV2(
        filenames=start.path,
        compression_type=start.compression,
        buffer_size=start.buffer_bytes,
        byte_offsets=start.offset,
    )
    return tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))


def _keep_offsets(
    records: tf.data.Dataset, first_offset: tf.Tensor, wanted_offsets: tf.Tensor
) -> tf.data.Dataset:
    """Of records read from `first_offset` on, keeps those at the sorted `wanted_offsets`."""

    def mark(state: tuple[tf.Tensor, tf.Tensor], record: tf.Tensor) -> tuple[object, object]:
        offset, kept = state
        is_wanted = offset == wanted_offsets[kept]
        next_offset = offset + tf.cast(tf.strings.length(record), tf.int64) + framing.FRAMING_BYTES
        return (next_offset, kept + tf.cast(is_wanted, tf.int32)), (is_wanted, record)

    marked = records.scan((first_offset, 0), mark)
    return marked.filter(lambda is_wanted, _: is_wanted).map(lambda _, record: record)


def _require_count(batch: tf.data.Dataset, count: tf.Tensor) -> tf.data.Dataset:
    """Fails if records are missing, since a file cut between two records reads without an error."""
    no_records = tf.data.Dataset.from_tensors(tf.zeros([0], tf.string))
    return batch.concatenate(no_records).take(1).map(lambda records: tf.reshape(records, [count]))
