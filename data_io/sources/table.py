"""A table as a source. Its rows are gathered from memory maps, so no size is too large."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.order import RUN_BYTES, Order
from data_io.schema import Example, Schema
from data_io.sources.source import Indexes, InputOptions, Source
from data_io.storage import files

# A split's files: its rows, with a number in place of each text; the texts; and where each ends.
ROWS, TEXTS, ENDS = "rows", "texts", "ends"
# Each row has these too: its file, its line there, and its number before any rows were skipped.
ORIGIN, PLACE, NUMBER = "origin", "place", "number"
_PIECE_BYTES = 2 << 20


def row_type(stored: Mapping[str, tuple[str, Sequence[int]]]) -> np.dtype:
    """From each column's dtype and shape. Columns go by their places, which clash with no name."""
    cells = [(str(nth), dtype, tuple(shape)) for nth, (dtype, shape) in enumerate(stored.values())]
    return np.dtype([*cells, (NUMBER, "<i8"), (PLACE, "<u4"), (ORIGIN, "<u4")])


class TableSource(Source):
    needs_python = True

    def __init__(self, prefix: str, entry: Mapping[str, Any]) -> None:
        """`entry` is what `storing` noted of the files that start with `prefix`."""
        self.schema, self._entry = Schema.from_json(entry["schema"]), entry
        self._cells = {name: str(nth) for nth, name in enumerate(entry["stored"])}
        self._type = row_type(entry["stored"])
        # As plain bytes, NumPy copies a row at once and not cell by cell.
        self._rows = _mapped(f"{prefix}.{ROWS}").view(f"V{self._type.itemsize}")
        ends, texts = _mapped(f"{prefix}.{ENDS}"), _mapped(f"{prefix}.{TEXTS}")
        buffers = [None, pa.py_buffer(ends), pa.py_buffer(texts)]
        self._texts = pa.Array.from_buffers(pa.large_binary(), len(ends) // 8 - 1, buffers)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def example_bytes(self) -> float:
        """It decides the order, and so is the same for every way of saving the table."""
        return sum(self._entry["bytes"][name] for name in self.schema.fields) / max(1, len(self))

    def order(self, seed: int, run_bytes: int = RUN_BYTES) -> Order:
        return Order.for_records(len(self), seed, max(1.0, self.example_bytes), run_bytes)

    def fingerprint(self) -> str:
        return files.digest({name: self._entry["checksums"][name] for name in self.schema.fields})

    def where(self, index: int) -> str:
        row = self._rows.view(self._type)[index]
        return f"{self._entry['origins'][row[ORIGIN]]} {row[PLACE]}"

    def row_numbers(self, indexes: np.ndarray) -> np.ndarray:
        return self._rows.view(self._type)[NUMBER][indexes]

    def check(self) -> None:
        for fault in self.faults():
            raise UserError(fault)

    def faults(self, indexes: Indexes | None = None) -> Iterator[str]:
        """The first of each column, whichever rows are asked for."""
        return filter(None, map(self._entry["faults"].get, self.schema.fields))

    def fields_in_step_with(self, field: str) -> list[str]:
        return [name for name in self.schema.fields if name not in self._entry["faults"]]

    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        fields = self.schema.fields

        def gather(tags: tf.Tensor, indexes: tf.Tensor) -> tuple[tf.Tensor, Example]:
            dtypes = [field.spec.dtype for field in fields.values()]
            found = tf.numpy_function(self._gather, [indexes], dtypes, stateful=False)
            return tags, {
                name: tf.ensure_shape(values, [None, *fields[name].shape])
                for name, values in zip(fields, tf.nest.flatten(found), strict=True)
            }

        # A piece's rows stay in the processor's cache while they are cut into columns.
        size = max(self._type.itemsize, self.example_bytes)
        return requests.rebatch(int(np.clip(_PIECE_BYTES // size, 16, 8192))).map(gather)

    def _gather(self, indexes: np.ndarray) -> list[np.ndarray]:
        rows = self._rows.take(indexes).view(self._type)
        return [
            self._texts.take(np.ascontiguousarray(rows[self._cells[name]])).to_numpy(False)
            if field.dtype == "string"
            else rows[self._cells[name]].astype(np.float64)
            for name, field in self.schema.fields.items()
        ]


def _mapped(path: str) -> np.ndarray:
    """Nothing writes to a file of the cache once it is there, so a map of it stays sound."""
    return np.asarray(np.memmap(path, mode="r")) if os.path.getsize(path) else np.zeros(0, np.uint8)
