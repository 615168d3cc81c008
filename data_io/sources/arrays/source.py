"""Named arrays as a source. Rows are gathered from memory maps, so no size is too large."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.schema import PAD, Schema
from data_io.sources.arrays.column import Column, Part
from data_io.sources.source import UNUSABLE, Example, Indexes, InputOptions, Source
from data_io.storage import files


class ArraySource(Source):
    needs_python, has_one_length = True, False

    def __init__(self, columns: Mapping[str, Column], classes: Sequence[str] = ()) -> None:
        if not columns:
            raise UserError("No arrays were given. Pass a dict from names to arrays.")
        self._columns = dict(columns)
        self.schema = Schema({name: c.field for name, c in columns.items()}, tuple(classes))

    @classmethod
    def from_memory(cls, arrays: Mapping[str, np.ndarray]) -> "ArraySource":
        return cls({n: Column([Part(f"array '{n}'", _as_array(n, a))]) for n, a in arrays.items()})

    @property
    def columns(self) -> dict[str, Column]:
        return {name: self._columns[name] for name in self.schema.fields}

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
        return files.digest({name: column.survey[0] for name, column in self.columns.items()})

    def where(self, index: int) -> str:
        return next(iter(self.columns.values())).where(index)

    def check(self) -> None:
        for column in self.columns.values():
            for change in column.changes():
                raise UserError(f"{change}. Restore it, and run the same command to carry on.")
        for fault in self.faults():
            raise UserError(fault)

    def faults(self, indexes: Indexes | None = None) -> Iterator[str]:
        """The first bad row of each array, whichever rows are asked for."""
        for column in self.columns.values():
            if (row := column.survey[1]) is not None:
                yield f"{column.where(row)} {UNUSABLE}. Fill in or drop such rows."

    def fields_in_step_with(self, field: str) -> list[str]:
        rows = len(self._columns[field])
        return [name for name, column in self.columns.items() if len(column) == rows]

    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        columns = self.columns

        def gather(tags: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, Example]:
            gathered = tf.numpy_function(
                lambda rows: [column.gather(rows) for column in columns.values()],
                [rows],
                [tf.as_dtype(column.field.dtype) for column in columns.values()],
                stateful=False,
            )
            return tags, {
                name: tf.ensure_shape(values, [None, *columns[name].field.shape])
                for name, values in zip(columns, tf.nest.flatten(gathered), strict=True)
            }

        return requests.map(gather, num_parallel_calls=2, deterministic=True)


def _as_array(name: str, values: Any) -> np.ndarray:
    with contextlib.suppress(ValueError):  # Its rows differ in length.
        array = np.asarray(values.numpy() if isinstance(values, tf.RaggedTensor) else values)
        if array.dtype != object or not array.size or not np.ndim(array.flat[0]):
            return array
    raise UserError(f"The rows of the array '{name}' differ in length. {PAD}")
