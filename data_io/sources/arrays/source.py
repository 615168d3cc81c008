"""Named arrays as a source. Rows are gathered from memory maps, so any size will do."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base import json_values
from data_io.base.errors import UserError
from data_io.schema import PADDING_ADVICE, Example, Schema
from data_io.sources.arrays.column import Column, Part
from data_io.sources.checks import UNUSABLE
from data_io.sources.options import InputOptions
from data_io.sources.protocols import Columnar, Indexes
from data_io.sources.source import Source


class ArraySource(Source, Columnar):
    """Arrays with a row for each example. Each array is one field."""

    needs_python = True
    has_one_length = False  # A folder may hold arrays of other lengths, which no task selects.

    def __init__(self, columns: Mapping[str, Column], classes: Sequence[str] = ()) -> None:
        if not columns:
            raise UserError("No arrays were given. Pass a dict from names to arrays.")
        self._all_columns = dict(columns)
        fields = {name: column.field for name, column in columns.items()}
        self.schema = Schema(fields, tuple(classes))

    @classmethod
    def from_memory(cls, arrays: Mapping[str, np.ndarray]) -> "ArraySource":
        """Returns a source of arrays in memory, by field name.

        Raises:
            UserError: If there is no array, or one does not hold numbers in rows of one shape.
        """
        columns = {
            name: Column([Part(f"array '{name}'", _as_array(name, values))])
            for name, values in arrays.items()
        }
        return cls(columns)

    @property
    def columns(self) -> dict[str, Column]:
        """The columns of the selected fields."""
        return {name: self._all_columns[name] for name in self.schema.fields}

    def __len__(self) -> int:
        first, *others = self.columns.values()
        for other in others:
            if len(other) != len(first):
                raise UserError(
                    f"{other.parts[0].label} has {len(other):,} rows, but {first.parts[0].label} "
                    f"has {len(first):,}. Every array needs one row for each example."
                )
        return len(first)

    @property
    def example_bytes(self) -> float:
        return sum(column.row_bytes for column in self.columns.values())

    def fingerprint(self) -> str:
        checksums = {name: column.scan_result.checksum for name, column in self.columns.items()}
        return json_values.json_digest(checksums)

    def where(self, index: int) -> str:
        return next(iter(self.columns.values())).where(index)

    def check(self) -> None:
        for column in self.columns.values():
            if changes := column.changes():
                raise UserError(f"{changes[0]}. Restore it, and run the same command to carry on.")
        if fault := next(self.faults(), None):
            raise UserError(fault)

    def faults(self, indexes: Indexes | None = None) -> Iterator[str]:
        """Yields the first bad row of each array, whichever rows are asked for."""
        for column in self.columns.values():
            row = column.scan_result.first_bad_row
            if row is not None:
                yield f"{column.where(row)} {UNUSABLE}. Fill in or drop such rows."

    def fields_in_step_with(self, field: str) -> list[str]:
        row_count = len(self._all_columns[field])
        return [name for name, column in self.columns.items() if len(column) == row_count]

    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        columns = self.columns

        def gather_in_numpy(rows: np.ndarray) -> list[np.ndarray]:
            return [column.gather(rows) for column in columns.values()]

        def gather(tags: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, Example]:
            dtypes = [tf.as_dtype(column.field.dtype) for column in columns.values()]
            gathered = tf.numpy_function(gather_in_numpy, [rows], dtypes, stateful=False)
            return tags, {
                name: tf.ensure_shape(values, [None, *columns[name].field.shape])
                for name, values in zip(columns, tf.nest.flatten(gathered), strict=True)
            }

        return requests.map(gather, num_parallel_calls=2, deterministic=True)


def _as_array(name: str, values: Any) -> np.ndarray:
    with contextlib.suppress(ValueError):  # NumPy raises it for lists of different lengths.
        array = np.asarray(values.numpy() if isinstance(values, tf.RaggedTensor) else values)
        is_array_of_rows = array.dtype == object and array.size and np.ndim(array.flat[0])
        if not is_array_of_rows:
            return array
    raise UserError(f"The rows of the array '{name}' differ in length. {PADDING_ADVICE}")
