"""What a holdout is planned from: the examples' digests, classes, columns and images."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from data_io.base.grouping import normalize_group
from data_io.schema import ID, IMAGE, LABEL, MASK, Example, Field
from data_io.sources import protocols
from data_io.sources.source import Source
from data_io.sources.table import TableSource
from data_io.splitting import choosing

_MAX_ELEMENTS = 1024  # A field with more is not read as a column.
_MAX_CLASSES = 100
_MIN_SAMPLE_ROWS = 1000
_USUAL_SAMPLE_ROWS = 20_000
_SAMPLE_FACTOR = 30  # This many times sqrt(n) rows hold hundreds of pairs of any small groups.
_SAMPLE_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class HoldoutInputs:
    """The examples that are to be divided.

    Attributes:
        digests: Each example's digest.
        labels: Each example's class, if the source knows it without reading.
        metadata: Values for each example that are not fields, as `protocols.metadata` gives them.
        source: The examples with all of their fields, unless they are still loose files.
        target_fields: The fields to be predicted, if those are known.
        is_named_input: Says whether the task would read a field even if that were an id.
    """

    digests: np.ndarray
    labels: np.ndarray | None
    metadata: Mapping[str, np.ndarray]
    source: Source | None = None
    target_fields: Sequence[str] = ()
    is_named_input: Callable[[str], bool] = lambda name: True

    @functools.cached_property
    def columns(self) -> dict[str, Field]:
        """The fields and the metadata that hold a text or a few numbers, by name."""
        columns = {name: field for name, field in self._fields.items() if _is_column(name, field)}
        for name in sorted(self.metadata.keys() - {protocols.IMAGE_HASHES}):
            is_text = self.metadata[name].dtype == object
            columns[name] = Field("string") if is_text else Field("float64", kind="date")
        return columns

    @property
    def has_other_inputs(self) -> bool:
        """Whether there are inputs that are no column, such as images or large arrays."""
        return self.source is None or not self._fields.keys() <= self.columns.keys()

    @property
    def targets(self) -> list[str]:
        """The columns to be predicted. There are none if those are not known."""
        targets = [name for name in self.target_fields if name in self.columns]
        has_label = self.labels is not None or LABEL in self.columns
        return targets or ([LABEL] if has_label else [])

    @functools.cached_property
    def classes(self) -> np.ndarray | None:
        """Each example's class: its label, or else its value of the first target that is text."""
        if self.labels is not None:
            return self.labels
        for name in self.targets:
            if self.columns[name].family in ("category", "boolean"):
                encoded = self.column(name).dictionary_encode()
                if len(encoded.dictionary) > _MAX_CLASSES:
                    return None
                return pc.rank(encoded.dictionary).to_numpy().astype(int)[encoded.indices] - 1
        return None

    def read(self, names: Sequence[str], indexes: np.ndarray | None = None) -> Example:
        """Returns these columns of these examples, or of all."""
        rows = slice(None) if indexes is None else indexes
        values = {name: self.metadata[name][rows] for name in names if name in self.metadata}
        if self.labels is not None and LABEL in names:
            values[LABEL] = self.labels[rows].astype(bytes).astype(object)
        if self.source and (fields := [name for name in names if name not in values]):
            chunks = [chunk for _, chunk in self.source.select(fields).scan(indexes)]
            values |= {name: np.concatenate([chunk[name] for chunk in chunks]) for name in fields}
        return values

    def column(self, name: str) -> pa.Array:
        """Returns one whole column of texts or of single numbers."""
        if isinstance(self.source, TableSource):
            return self.source.column(name)
        return pa.array(self.read([name])[name])

    def group_keys(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns a uint64 for each cell, whatever its letter case, and whether it is missing."""
        encoded = self.column(column).dictionary_encode()
        names = pc.ascii_lower(encoded.dictionary.cast(pa.large_string(), safe=False))
        texts = names.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
        for index in np.flatnonzero(pc.invert(pc.string_is_ascii(names))):
            texts[index] = normalize_group(texts[index].decode(errors="replace")).encode()
        with tf.device("CPU:0"):
            keys = tf.fingerprint(tf.constant(texts, tf.string)).numpy().view("<u8")[:, 0]
        is_missing = np.asarray(pc.is_in(names, pa.array(["", "nan"], names.type)))
        places = encoded.indices.to_numpy()
        return keys[places], is_missing[places]

    def sample(self) -> Example:
        """Returns the columns of some distinct examples, which are chosen by their content."""
        count = max(_USUAL_SAMPLE_ROWS, _SAMPLE_FACTOR * math.isqrt(len(self.digests)))
        if self.source:
            rows_that_fit = int(_SAMPLE_BYTES // max(1.0, self.source.example_bytes))
            count = min(count, max(_MIN_SAMPLE_ROWS, rows_that_fit))
        indexes = choosing.places_of_lowest(self.digests, count)
        _, first_copies = np.unique(self.digests[indexes], return_index=True)
        names = list(dict.fromkeys([*self.columns, *self.targets]))
        return self.read(names, np.sort(indexes[first_copies]))

    @property
    def _fields(self) -> Mapping[str, Field]:
        return self.source.schema.fields if self.source else {}


def _is_column(name: str, field: Field) -> bool:
    if field.kind == "image" or (name in (IMAGE, MASK, ID) and not field.kind):
        return False
    if field.dtype == "string":
        return not field.shape
    return None not in field.shape and field.spec.shape.num_elements() <= _MAX_ELEMENTS
