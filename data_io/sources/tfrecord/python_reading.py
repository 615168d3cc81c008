"""Fetching records with Python, from storage that TensorFlow's ops cannot read, which is S3."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from data_io.sources.tfrecord import framing
from data_io.sources.tfrecord.index import Shard
from data_io.sources.tfrecord.reading import MAX_READ_BYTES, Fetch


def make_fetcher(shards: Sequence[Shard], parallelism: int) -> Fetch:
    """As `reading.make_fetcher`: one request serves records that touch."""
    shard_starts = np.cumsum([0, *(len(shard.index.offsets) for shard in shards)])

    def plan_reads(wanted: np.ndarray) -> Iterator[tuple[Shard, np.ndarray]]:
        shard_numbers = np.searchsorted(shard_starts, wanted, side="right") - 1
        for number in np.unique(shard_numbers):
            shard = shards[number]
            places = wanted[shard_numbers == number] - shard_starts[number]
            yield from ((shard, strip) for strip in _split_into_strips(shard, places))

    def read_records(wanted: np.ndarray) -> np.ndarray:
        with ThreadPoolExecutor(parallelism) as pool:
            payloads = pool.map(lambda read: _read(*read), plan_reads(wanted))
            return np.array(list(itertools.chain.from_iterable(payloads)), object)

    def fetch(wanted: tf.Tensor) -> tf.data.Dataset:
        def read(wanted: tf.Tensor) -> tf.Tensor:
            records = tf.numpy_function(read_records, [wanted], tf.string, stateful=False)
            return tf.reshape(records, tf.shape(wanted))

        return tf.data.Dataset.from_tensors(wanted).map(read)

    return fetch


def _split_into_strips(shard: Shard, places: np.ndarray) -> list[np.ndarray]:
    if shard.index.compression:  # It can only be read from its start.
        return [places]
    starts = shard.index.offsets[places].astype(np.int64)
    ends = starts + shard.index.lengths[places]
    begins_a_strip = (starts[1:] != ends[:-1]) | (np.diff(starts // MAX_READ_BYTES) != 0)
    return np.split(places, np.flatnonzero(begins_a_strip) + 1)


def _read(shard: Shard, places: np.ndarray) -> list[bytes]:
    offsets = shard.index.offsets[places]
    records: Iterator[framing.Record]
    if shard.index.compression:
        wanted_offsets = set(offsets.tolist())
        everything = framing.scan(shard.path, shard.index.compression)
        records = (record for record in everything if record.offset in wanted_offsets)
    else:
        length = int(shard.index.lengths[places].sum())
        records = framing.records_in(shard.path, int(offsets[0]), length)
    payloads = [
        record.payload for record in itertools.islice(records, len(places)) if not record.fault
    ]
    if len(payloads) < len(places):  # The trainer then finds the record, and names it.
        raise ValueError(f"{shard.path} has changed or is damaged.")
    return payloads
