"""A source is one split's examples, by number. It knows nothing of order, batches or hosts."""

import abc
import collections
import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from data_io import images
from data_io.base.console import progress
from data_io.base.errors import BadExample, UserError
from data_io.base.graphs import untuned
from data_io.base.limits import MAX_VALUE
from data_io.base.typed import Bytes, Whole, check_fields
from data_io.images import decode
from data_io.order import FULL_SHUFFLE_BYTES, RUN_BYTES, Order
from data_io.schema import IMAGE, LABEL, Example, Field, Schema
from data_io.sources import digests
from data_io.sources.tfrecord.examples import Values, values_of
from data_io.storage import cache, spill
from data_io.storage.failures import naming_failed_files

Indexes = Sequence[int] | np.ndarray
S = TypeVar("S", bound="Source")
UNUSABLE = f"holds NaN or infinity, or a number beyond {MAX_VALUE:g}"

_BLOCKS_A_REQUEST = 4
_SCAN_BYTES = 8 << 20
_EXAMPLES_TO_MEASURE = 32
_QUICK_TO_READ = 32 << 20
_FEW = 1024


@dataclasses.dataclass(frozen=True)
class InputOptions:
    """How fast and in how much memory input runs. Only `service` changes the order."""

    read_parallelism: int = 64  # Storage requests in flight.
    map_parallelism: int | None = None  # Examples in `preprocess` at once. None suits the host.
    cache_bytes: Bytes = FULL_SHUFFLE_BYTES  # Training records up to this size stay in memory.
    prefetch_bytes: Bytes = 64 << 20  # Finished batches that wait for the device.
    service: str | None = None  # A tf.data service, as grpc://HOST:PORT.
    block_bytes: Whole | None = None  # The least that storage fetches for a read. None finds out.

    def __post_init__(self) -> None:
        check_fields(self)


class Source(abc.ABC):
    """Set `schema`, and implement `__len__`, `fingerprint` and `read`.

    The rest have defaults that are right for any storage. Override one only to do better.
    """

    schema: Schema
    needs_python = False  # If so, its datasets cannot run in another process.
    has_one_length = True  # If not, it has none until fields that belong together are selected.
    compressed = False  # If so, shuffled reads are slow.
    joins_reads = False  # If so, neighbours that are asked for together cost one read.
    needs_packing: str | None = None  # Why `read` cannot serve, though `stored` can.
    known_groups: np.ndarray | None = None  # `groups.marked` sets it.

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Depends on the content, and not on where it lies."""

    @abc.abstractmethod
    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        """Turns (tags, indexes) vectors into (tags, examples), in order but in any grouping."""

    def where(self, index: int) -> str:
        """The file and the record or row, for messages."""
        return f"{type(self).__name__}, example {index}"

    def names(self, indexes: Indexes) -> list[str]:
        """What the user called these examples."""
        return [self.where(index) for index in indexes]

    def row_numbers(self, indexes: np.ndarray) -> np.ndarray:
        """Where these examples stand in the user's data, which may hold skipped ones too."""
        return indexes

    def check(self) -> None:  # noqa: B027
        """Raises UserError for those faults that are quick to find. Called before any job."""

    def faults(self, indexes: Indexes | None = None) -> Iterator[str]:
        """Reads the examples as they are now, and describes each that is bad."""
        for numbers, chunk in self.scan(indexes):
            for row, index in enumerate(numbers):
                try:
                    _check_example({name: chunk[name][row] for name in chunk}, self.schema)
                except BadExample as cause:
                    yield f"{self.where(index)}: {cause}"

    def digests(self) -> np.ndarray:
        """A uint64 for each example, by its content alone."""
        if self.fits_in(_QUICK_TO_READ):
            return self._read_digests()
        key = [self.fingerprint(), len(self), sorted(self.schema.fields)]
        return cache.numbers("digests", key, self._read_digests)

    def _read_digests(self) -> np.ndarray:
        source = self.select([IMAGE]) if digests.has_image(self.schema.fields) else self
        found = spill.zeros(len(self), np.uint64)
        blocks = -(-len(self) // source.examples_a_request(size=_SCAN_BYTES))
        for numbers, chunk in progress(source.scan(), "Telling examples apart", blocks, "blocks"):
            found[numbers] = digests.of_chunk(chunk, source.schema.fields)
        return found

    def labels(self) -> np.ndarray | None:
        """Each example's class, if that is known without reading them."""
        return None

    def group_numbers(self) -> np.ndarray | None:
        """A uint64 for each example, alike for those that must stay in one split."""
        return self.known_groups

    def class_counts(self) -> dict[str, int]:
        """Examples, or boxes, of each class. A label past the last class goes by its number."""
        names = dict(enumerate(self.schema.classes))
        counts: collections.Counter[int] = collections.Counter()
        if label := self.schema.label_field:
            for _, chunk in self.select([label]).scan():
                counts.update(np.hstack(list(chunk[label])).tolist())
        return {names.get(n, str(n)): counts[n] for n in sorted(names.keys() | counts.keys())}

    @property
    def stored_schema(self) -> Schema:
        """How `stored` gives the fields."""
        fields = {name: _as_stored(name, field) for name, field in self.schema.fields.items()}
        return dataclasses.replace(self.schema, fields=fields, stored_labels=())

    def stored(self, indexes: Indexes | None = None) -> Iterator[tuple[int, Values | BadExample]]:
        """(index, the example as `pack` would store it), for indexes in rising order."""
        schema = self.stored_schema
        numbers = range(len(self)) if indexes is None else indexes
        for index, example in zip(numbers, self.examples(indexes), strict=True):
            yield index, values_of(example, schema)

    def fields_in_step_with(self, field: str) -> list[str]:
        """Those that can be read with `field`. A folder of arrays may hold others too."""
        return list(self.schema.fields)

    def storage(self) -> dict[str, Any]:
        """What `inspect` says about the files."""
        return {}

    def followed_by(self, others: Sequence[Any]) -> "Source":
        """One source of these examples and those of other splits of the same data."""
        raise UserError("Training on several splits needs packed data. Run `lockstep pack` first.")

    @functools.cached_property
    def _sampled_bytes(self) -> float:
        sample = tf.range(min(len(self), _EXAMPLES_TO_MEASURE), dtype=tf.int64)
        read = self.read(
            tf.data.Dataset.from_tensors((sample, sample)), InputOptions(cache_bytes=0)
        )
        parts = tf.nest.flatten([chunk for _, chunk in untuned(read)], expand_composites=True)
        return sum(len(tf.io.serialize_tensor(part).numpy()) for part in parts) / max(
            1, len(sample)
        )

    @property
    def example_bytes(self) -> float:
        """The mean stored size."""
        return self._sampled_bytes

    def block_bytes(self, options: InputOptions) -> int:
        """The least that the storage fetches to read any example."""
        return 0

    def order(self, seed: int, run_bytes: int = RUN_BYTES) -> Order:
        """A full shuffle, unless the storage gains from reading neighbours together."""
        return Order(len(self), seed)

    def with_schema(self: S, schema: Schema) -> S:
        other = copy.copy(self)
        other.schema = schema
        return other

    def select(self: S, fields: Iterable[str]) -> S:
        """The same examples with only these fields."""
        return self.with_schema(self.schema.select(fields))

    def examples_in(self, size_in_bytes: int) -> int:
        """How many examples to handle at once, to spread fixed costs within a bound on memory."""
        return max(1, min(8192, int(size_in_bytes // max(1.0, self.example_bytes))))

    def examples_a_request(
        self, options: InputOptions = InputOptions(), size: int = 16 << 20
    ) -> int:
        """`size` bytes, or enough blocks that the unused end of the last one matters little."""
        blocks = _BLOCKS_A_REQUEST * self.block_bytes(options)
        return max(self.examples_in(size), int(blocks // max(1.0, self.example_bytes)))

    def fits_in(self, size_in_bytes: int) -> bool:
        return len(self) * self.example_bytes <= size_in_bytes

    def read_at_once(self, indexes: np.ndarray) -> Example | None:
        """A few examples as `read` gives them, if that can be done without building a dataset."""
        return None

    def scan(self, indexes: Indexes | None = None) -> Iterator[tuple[np.ndarray, Example]]:
        """Streams (indexes, examples) as NumPy, a few megabytes at a time."""
        count = len(self if indexes is None else indexes)
        if 0 < count <= min(_FEW, self.examples_in(_QUICK_TO_READ)):
            few = np.arange(count) if indexes is None else np.asarray(indexes, np.int64)
            if (chunk := self.read_at_once(few)) is not None:
                yield few, {name: chunk[name].numpy() for name in self.schema.fields}
                return
        if indexes is None:
            numbers = tf.data.Dataset.range(len(self))
        else:
            numbers = tf.data.Dataset.from_tensor_slices(np.asarray(indexes, np.int64))
        options = InputOptions(cache_bytes=0)
        chunks = numbers.batch(
            min(self.examples_a_request(options, _SCAN_BYTES), max(1, len(self)))
        )
        requests = chunks.map(lambda chunk: (chunk, chunk))
        missing = count
        try:
            with naming_failed_files():
                for tags, chunk in untuned(self.read(requests, options)):
                    missing -= len(tags)
                    yield tags.numpy(), {name: chunk[name].numpy() for name in self.schema.fields}
        except tf.errors.OpError:
            self.check()  # It may know the cause.
            raise
        if missing:
            raise UserError(
                f"{type(self).__name__}.read must give each example that is asked for, once."
            )

    def examples(self, indexes: Indexes | None = None) -> Iterator[Example]:
        for tags, chunk in self.scan(indexes):
            for row in range(len(tags)):
                yield {name: values[row] for name, values in chunk.items()}


def _as_stored(name: str, field: Field) -> Field:
    if field.dtype != "string" and None not in field.shape:
        return dataclasses.replace(field, key=name, raw=True)
    # A tf.train.Example has only three types of list.
    kinds = {"string": "string", "float": "float32"}
    dtype = next((kinds[kind] for kind in kinds if kind in field.dtype), "int64")
    return dataclasses.replace(field, dtype=dtype, key=name, raw=False)


def usable(values: np.ndarray) -> np.ndarray:
    """A mask of the numbers that can be computed with."""
    is_wide = values.dtype == np.float64
    return np.abs(values) <= MAX_VALUE if is_wide else np.isfinite(values)


def _check_example(example: Example, schema: Schema) -> None:
    for name, value in example.items():
        if schema.fields[name].kind:  # A table's columns were checked as it was read.
            continue
        if name == IMAGE and schema.fields[name].dtype == "string":
            images.load(value)
            decode.decode_bytes(value)
        elif name == LABEL and schema.classes and "int" in schema.fields[name].dtype:
            if not np.all((value >= 0) & (value < len(schema.classes))):
                raise BadExample(
                    f"its label is {value}, and there are {len(schema.classes)} classes"
                )
        elif "float" in schema.fields[name].dtype and not usable(value).all():
            raise BadExample(f"its '{name}' {UNUSABLE}")
