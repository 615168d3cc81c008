"""Fetching records with Python, from storage that TensorFlow's ops cannot read, which is S3."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from data_io.sources.tfrecord import framing
from data_io.sources.tfrecord.reading.graph_reading import MAX_READ_BYTES, Fetch
from data_io.sources.tfrecord.reading.locations import RecordLocations


def make_fetcher(locations: RecordLocations, parallelism: int) -> Fetch:
    """As `graph_reading.make_fetcher`: one request serves records that touch."""
    is_compressed = np.array(locations.compressions) != ""

    def read_records(file: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        def read(rows: np.ndarray) -> list[bytes]:
            number = file[rows[0]]
            path, compression = locations.paths[number], locations.compressions[number]
            return _read(path, compression, offsets[rows], lengths[rows])

        is_apart = (offsets[1:] != (offsets + lengths)[:-1]) | (
            np.diff(offsets // MAX_READ_BYTES) != 0
        )
        # A compressed file can only be read from its start.
        begins_a_read = (np.diff(file) != 0) | (is_apart & ~is_compressed[file[1:]])
        reads = np.split(np.arange(len(file)), np.flatnonzero(begins_a_read) + 1)
        with ThreadPoolExecutor(parallelism) as pool:
            return np.array(list(itertools.chain.from_iterable(pool.map(read, reads))), object)

    def fetch(wanted: tf.Tensor) -> tf.data.Dataset:
        def read(wanted: tf.Tensor) -> tf.Tensor:
            found = locations.find(wanted)
            records = tf.numpy_function(read_records, found, tf.string, stateful=False)
            return tf.reshape(records, tf.shape(wanted))

        return tf.data.Dataset.from_tensors(wanted).map(read)

    return fetch


def _read(path: str, compression: str, offsets: np.ndarray, lengths: np.ndarray) -> list[bytes]:
    records: Iterator[framing.Record]
    if compression:
        wanted_offsets = set(offsets.tolist())
        everything = framing.scan(path, compression)
        records = (record for record in everything if record.offset in wanted_offsets)
    else:
        records = framing.records_in(path, int(offsets[0]), int(lengths.sum()))
    payloads = [
        record.payload for record in itertools.islice(records, len(offsets)) if not record.fault
    ]
    if len(payloads) < len(offsets):  # The trainer then finds the record, and names it.
        raise ValueError(f"{path} has changed or is damaged.")
    return payloads
