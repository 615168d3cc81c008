"""Reading local TFRecords with the native kernel. `reading` gives the same records anywhere."""

from collections.abc import Sequence

import tensorflow as tf

from data_io.images.native.availability import permitted_kernel
from data_io.images.native.ops import Kernel
from data_io.sources.tfrecord import framing
from data_io.sources.tfrecord.index import Shard
from data_io.sources.tfrecord.reading import Catalogue
from data_io.storage import files

_ALIGNED = 8  # A slice of strings that starts at a multiple of this is not copied.


class NativeReader:
    def __init__(self, kernel: Kernel, shards: Sequence[Shard], parallelism: int) -> None:
        self._ops, self._catalogue = kernel.ops, Catalogue.of(shards)
        self._parallelism = max(1, parallelism)

    @classmethod
    def if_possible(cls, shards: Sequence[Shard], parallelism: int) -> "NativeReader | None":
        is_plain = all(files.is_local(s.path) and not s.index.compression for s in shards)
        if is_plain and (kernel := permitted_kernel()) and hasattr(kernel.ops, "lockstep_fetch"):
            return cls(kernel, shards, parallelism)
        return None

    def fetch(self, indexes: tf.Tensor, parallelism: int | None = None) -> tf.Tensor:
        """The records, in the order asked for."""
        in_flight = parallelism or self._parallelism
        records = self._ops.lockstep_fetch(*self._places(indexes), parallelism=in_flight)
        return tf.ensure_shape(records, [None])

    def as_dataset(self, indexes: tf.Tensor) -> tf.data.Dataset:
        """Whose one element is those records, as `reading.fetcher` gives them."""
        return tf.data.Dataset.from_tensors(indexes).map(self.fetch)

    def pieces(self, requests: tf.data.Dataset, size: int) -> tf.data.Dataset:
        """(tags, indexes, records) of about `size` each. Pass the last two to `completed`.

        A request is read ahead, whole and in long reads, unless the system has it cached. Then it
        is quicker to read each piece just before its use, while it fits the processor's cache.
        """
        size -= size % _ALIGNED if size > _ALIGNED else 0

        def read_ahead(tags: tf.Tensor, indexes: tf.Tensor) -> tuple[tf.Tensor, ...]:
            is_cached = tf.ensure_shape(self._ops.lockstep_probe(*self._places(indexes)), [])
            none = tf.zeros([0], tf.string)
            return tags, indexes, tf.cond(is_cached, lambda: none, lambda: self.fetch(indexes))

        def cut(*request: tf.Tensor) -> tf.data.Dataset:
            starts = tf.data.Dataset.range(0, tf.size(request[0], tf.int64), size)
            return starts.map(lambda start: tuple(part[start : start + size] for part in request))

        return requests.map(read_ahead).prefetch(1).flat_map(cut)

    def completed(self, indexes: tf.Tensor, records: tf.Tensor) -> tf.Tensor:
        return tf.cond(tf.size(records) > 0, lambda: records, lambda: self.fetch(indexes, 1))

    def _places(self, indexes: tf.Tensor) -> tuple[tf.Tensor, ...]:
        file, offsets, lengths = self._catalogue.find(indexes)
        sizes = lengths - (framing.HEADER_BYTES + framing.FOOTER_BYTES)
        return self._catalogue.paths, file, offsets, sizes
