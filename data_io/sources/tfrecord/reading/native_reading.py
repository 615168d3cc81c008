"""Reading local TFRecords with the native kernel. `graph_reading` gives the same anywhere."""

import tensorflow as tf

from data_io.images.native.availability import active_kernel
from data_io.images.native.ops import Kernel
from data_io.sources.tfrecord import framing
from data_io.sources.tfrecord.reading.locations import RecordLocations
from data_io.storage import files

_ALIGNMENT = 8  # A slice of strings that starts at a multiple of this is not copied.


class NativeReader:
    """Fetches records of uncompressed local shards by their indexes."""

    def __init__(self, kernel: Kernel, locations: RecordLocations, parallelism: int) -> None:
        self._ops = kernel.ops
        self._locations = locations
        self._paths = tf.constant(locations.paths)
        self._parallelism = max(1, parallelism)

    @classmethod
    def if_possible(cls, locations: RecordLocations, parallelism: int) -> "NativeReader | None":
        """Returns a reader, or None if the kernel may not be used or cannot read these files."""
        if any(locations.compressions) or not all(map(files.is_local, locations.paths)):
            return None
        kernel = active_kernel()
        if not kernel or not hasattr(kernel.ops, "lockstep_fetch"):
            return None
        return cls(kernel, locations, parallelism)

    def fetch(self, indexes: tf.Tensor, parallelism: int | None = None) -> tf.Tensor:
        """Returns the records, in the order asked for."""
        in_flight = parallelism or self._parallelism
        records = self._ops.lockstep_fetch(*self._kernel_inputs(indexes), parallelism=in_flight)
        return tf.ensure_shape(records, [None])

    def fetch_as_dataset(self, indexes: tf.Tensor) -> tf.data.Dataset:
        """Returns a dataset whose one element is the records. This is a `Fetch`."""
        return tf.data.Dataset.from_tensors(indexes).map(self.fetch)

    def read_pieces(self, requests: tf.data.Dataset, size: int) -> tf.data.Dataset:
        """Yields (tags, indexes, records) in pieces of about `size`. Pass these on to `complete`.

        A request is read ahead, whole and in long reads, unless the operating system has it cached.
        In that case `records` is left empty: it is quicker to read each piece just before its use,
        while it fits in the processor's cache.
        """
        if size > _ALIGNMENT:
            size -= size % _ALIGNMENT

        def read_ahead(tags: tf.Tensor, indexes: tf.Tensor) -> tuple[tf.Tensor, ...]:
            is_cached = tf.ensure_shape(self._ops.lockstep_probe(*self._kernel_inputs(indexes)), [])
            no_records = tf.zeros([0], tf.string)
            records = tf.cond(is_cached, lambda: no_records, lambda: self.fetch(indexes))
            return tags, indexes, records

        def cut(tags: tf.Tensor, indexes: tf.Tensor, records: tf.Tensor) -> tf.data.Dataset:
            def piece_at(start: tf.Tensor) -> tuple[tf.Tensor, ...]:
                return tuple(vector[start : start + size] for vector in (tags, indexes, records))

            return tf.data.Dataset.range(0, tf.size(tags, tf.int64), size).map(piece_at)

        return requests.map(read_ahead).prefetch(1).flat_map(cut)

    def complete(self, indexes: tf.Tensor, records: tf.Tensor) -> tf.Tensor:
        """Returns the records of a piece, and fetches them now if they were not read ahead."""
        was_read_ahead = tf.size(records) > 0
        return tf.cond(was_read_ahead, lambda: records, lambda: self.fetch(indexes, parallelism=1))

    def _kernel_inputs(self, indexes: tf.Tensor) -> tuple[tf.Tensor, ...]:
        shard, offsets, lengths = self._locations.find(indexes)
        payload_bytes = lengths - framing.FRAMING_BYTES
        return self._paths, shard, offsets, payload_bytes
