"""`Source`: one split's examples, by number. It knows nothing of batches or hosts."""

import abc
import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from data_io.base.console import progress
from data_io.base.errors import BadExample, UserError
from data_io.base.graphs import without_autotuning
from data_io.base.optional import inherit_matching, with_defaults
from data_io.order import RUN_BYTES, Order
from data_io.schema import IMAGE, Example, Schema
from data_io.sources import digests, protocols, sizes
from data_io.sources.checks import check_example
from data_io.sources.options import InputOptions
from data_io.sources.protocols import Indexes
from data_io.storage import cache, spill
from data_io.storage.failures import naming_failed_files

SourceT = TypeVar("SourceT", bound="Source")

_SCAN_CHUNK_BYTES = 8 << 20
_EXAMPLES_TO_MEASURE = 32
_QUICK_TO_READ_BYTES = 32 << 20
_MAX_EXAMPLES_READ_AT_ONCE = 1024


class Source(abc.ABC):
    """One split's examples, which can be read by number in any order.

    A subclass sets `schema`, and implements `__len__`, `fingerprint` and `read`. The other members
    have defaults that are right for any storage, so override one only to do better. The same goes
    for the optional members in `protocols` and `sizes.ReadSizes`, which are found by name.

    Attributes:
        schema: The fields of an example, and the names of the classes.
        needs_python: Whether `read` calls Python, so that it cannot run in another process.
    """

    schema: Schema
    needs_python = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        inherit_matching(cls, protocols.PROTOCOLS)

    # What every source implements.

    @abc.abstractmethod
    def __len__(self) -> int:
        """Returns the number of examples."""

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Returns a hash of the content that does not depend on where the data is stored.

        A run refuses to resume if the fingerprint of its data has changed.
        """

    @abc.abstractmethod
    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        """Fetches the examples that `requests` asks for.

        Args:
            requests: A dataset of (tags, indexes), two int64 vectors of one length. The indexes
                are numbers of examples. The tags belong to the caller, and are only passed on.
            options: Limits on parallel reads and on memory.

        Returns:
            A dataset of (tags, examples), where `examples` has a batch of values for each field.
            Each example comes once and in the order asked for, but the batches may be of any size.
        """

    # What a source may override to do better.

    def where(self, index: int) -> str:
        """Returns an example's file and its record or row, for messages."""
        return f"{type(self).__name__}, example {index}"

    def names(self, indexes: Indexes) -> list[str]:
        """Returns what the user called these examples, such as their file names."""
        return [self.where(index) for index in indexes]

    def check(self) -> None:  # noqa: B027
        """Raises UserError for any fault that is quick to find. It is called before every job."""

    def faults(self, indexes: Indexes | None = None) -> Iterator[str]:
        """Reads these examples, or all, as they are now, and yields a message for each bad one."""
        for chunk_indexes, chunk in self.scan(indexes):
            for row, index in enumerate(chunk_indexes):
                try:
                    check_example(_example_at(chunk, row), self.schema)
                except BadExample as cause:
                    yield f"{self.where(index)}: {cause}"

    def digests(self) -> np.ndarray:
        """Returns a uint64 for each example that depends on the example's content alone."""
        if sizes.fits_in(self, _QUICK_TO_READ_BYTES):
            return self._compute_digests()
        key = [self.fingerprint(), len(self), sorted(self.schema.fields)]
        return cache.cached_array("digests", key, self._compute_digests)

    def labels(self) -> np.ndarray | None:
        """Returns each example's class, or None if the examples would have to be read for it."""
        return None

    @property
    def example_bytes(self) -> float:
        """The mean stored size of an example."""
        return self._sampled_example_bytes

    def order(self, seed: int, run_bytes: int = RUN_BYTES) -> Order:
        """Returns the order to train in. The default is a full shuffle.

        Args:
            seed: The run's seed.
            run_bytes: The size of a strip, for storage that gains from reading neighbours together.
        """
        return Order(len(self), seed)

    def with_schema(self: SourceT, schema: Schema) -> SourceT:
        """Returns a shallow copy that has another schema."""
        other = copy.copy(self)
        other.schema = schema
        return other

    # What tasks call in order to look at the data.

    def select(self: SourceT, fields: Iterable[str]) -> SourceT:
        """Returns the same examples with only these fields.

        Raises:
            UserError: If the data lacks one of the fields.
        """
        return self.with_schema(self.schema.select(fields))

    def scan(self, indexes: Indexes | None = None) -> Iterator[tuple[np.ndarray, Example]]:
        """Streams examples as NumPy arrays, a few megabytes at a time.

        Args:
            indexes: The examples to read, in this order. By default all are read.

        Yields:
            (indexes, chunk), where the chunk has a batch of values for each field.

        Raises:
            UserError: If `read` does not give each example once.
        """
        count = len(self if indexes is None else indexes)
        if 0 < count <= self._max_examples_read_at_once():
            wanted = np.arange(count) if indexes is None else np.asarray(indexes, np.int64)
            chunk = with_defaults(self, protocols.Storage).read_at_once(wanted)
            if chunk is not None:
                yield wanted, self._to_numpy(chunk)
                return
        options = InputOptions(cache_bytes=0)
        requests = self._scan_requests(indexes, options)
        missing = count
        try:
            with naming_failed_files():
                for tags, chunk in without_autotuning(self.read(requests, options)):
                    missing -= len(tags)
                    yield tags.numpy(), self._to_numpy(chunk)
        except tf.errors.OpError:
            self.check()  # It may know the cause.
            raise
        if missing:
            raise UserError(
                f"{type(self).__name__}.read must give each example that is asked for, once."
            )

    def examples(self, indexes: Indexes | None = None) -> Iterator[Example]:
        """Yields these examples, or all, one at a time, each as a dict of NumPy values."""
        for chunk_indexes, chunk in self.scan(indexes):
            for row in range(len(chunk_indexes)):
                yield _example_at(chunk, row)

    def _max_examples_read_at_once(self) -> int:
        return min(_MAX_EXAMPLES_READ_AT_ONCE, sizes.examples_in(self, _QUICK_TO_READ_BYTES))

    def _scan_requests(self, indexes: Indexes | None, options: InputOptions) -> tf.data.Dataset:
        request_size = sizes.examples_per_request(self, options, _SCAN_CHUNK_BYTES)
        request_size = min(request_size, max(1, len(self)))
        wanted = range(len(self)) if indexes is None else indexes
        if isinstance(wanted, range) and wanted.step == 1:
            starts = tf.data.Dataset.range(wanted.start, wanted.stop, request_size)
            batches = starts.map(
                lambda start: tf.range(start, tf.minimum(start + request_size, wanted.stop))
            )
        else:
            numbers = tf.data.Dataset.from_tensor_slices(np.asarray(wanted, np.int64))
            batches = numbers.batch(request_size)
        return batches.map(lambda batch: (batch, batch))

    def _to_numpy(self, chunk: Example) -> Example:
        return {name: chunk[name].numpy() for name in self.schema.fields}

    def _compute_digests(self) -> np.ndarray:
        source = self.select([IMAGE]) if digests.has_image(self.schema.fields) else self
        result = spill.zeros(len(self), np.uint64)
        chunk_size = sizes.examples_per_request(source, InputOptions(), _SCAN_CHUNK_BYTES)
        chunk_count = -(-len(self) // chunk_size)
        chunks = progress(source.scan(), "Telling examples apart", chunk_count, "blocks")
        for indexes, chunk in chunks:
            result[indexes] = digests.digest_chunk(chunk, source.schema.fields)
        return result

    @functools.cached_property
    def _sampled_example_bytes(self) -> float:
        indexes = tf.range(min(len(self), _EXAMPLES_TO_MEASURE), dtype=tf.int64)
        request = tf.data.Dataset.from_tensors((indexes, indexes))
        sample = without_autotuning(self.read(request, InputOptions(cache_bytes=0)))
        tensors = tf.nest.flatten([chunk for _, chunk in sample], expand_composites=True)
        total_bytes = sum(len(tf.io.serialize_tensor(tensor).numpy()) for tensor in tensors)
        return total_bytes / max(1, len(indexes))


def _example_at(chunk: Example, row: int) -> Example:
    return {name: values[row] for name, values in chunk.items()}
