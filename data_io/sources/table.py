"""A converted table as a source. Its rows are gathered from memory maps, so any size will do."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from data_io.base import json_values
from data_io.base.errors import UserError
from data_io.order import RUN_BYTES, Order
from data_io.schema import Example, Schema
from data_io.sources.options import InputOptions
from data_io.sources.protocols import Columnar, Indexes
from data_io.sources.source import Source

ROWS = "rows"  # The extension of a split's rows, which have a number in place of each text.
TEXTS = "texts"  # The file with the texts of all splits, one after another.
ENDS = "ends"  # The file that says where each text ends, as an int64.

# What each row holds besides its cells.
ORIGIN = "origin"  # Which file it came from.
PLACE = "place"  # Its line in that file.
NUMBER = "number"  # Its number before any rows were skipped.

# A piece of this size stays in the processor's cache while its rows are cut into columns.
_PIECE_BYTES = 2 << 20
_MIN_PIECE_ROWS = 16
_MAX_PIECE_ROWS = 8192


def row_type(stored: Mapping[str, tuple[str, Sequence[int]]]) -> np.dtype:
    """Returns the structured dtype of a row, from each column's (dtype, shape).

    A cell is named by its column's place, which cannot clash with the row's other members.
    """
    cells = [
        (str(place), dtype, tuple(shape)) for place, (dtype, shape) in enumerate(stored.values())
    ]
    return np.dtype([*cells, (NUMBER, "<i8"), (PLACE, "<u4"), (ORIGIN, "<u4")])


class TableSource(Source, Columnar):
    """One split of a table, as `data_io.tabular` has stored it in the cache."""

    needs_python = True

    def __init__(self, prefix: str, entry: Mapping[str, Any]) -> None:
        """Maps the rows at `prefix`, and the texts beside them. `entry` describes the split."""
        self.schema = Schema.from_json(entry["schema"])
        self._entry = entry
        self._cell_names = {name: str(place) for place, name in enumerate(entry["stored"])}
        self._row_type = row_type(entry["stored"])
        # As plain bytes, NumPy copies a row at once and not cell by cell.
        self._rows = _map_file(f"{prefix}.{ROWS}").view(f"V{self._row_type.itemsize}")
        self._texts = _map_texts(os.path.dirname(prefix))

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def example_bytes(self) -> float:
        """The mean size of a row. It decides the order, so no way of saving a table changes it."""
        return sum(self._entry["bytes"][name] for name in self.schema.fields) / max(1, len(self))

    def order(self, seed: int, run_bytes: int = RUN_BYTES) -> Order:
        return Order.for_records(len(self), seed, max(1.0, self.example_bytes), run_bytes)

    def fingerprint(self) -> str:
        return json_values.json_digest(
            {name: self._entry["checksums"][name] for name in self.schema.fields}
        )

    def where(self, index: int) -> str:
        row = self._rows.view(self._row_type)[index]
        return f"{self._entry['origins'][row[ORIGIN]]} {row[PLACE]}"

    def row_numbers(self, indexes: np.ndarray) -> np.ndarray:
        return self._rows.view(self._row_type)[NUMBER][indexes]

    def column(self, name: str) -> pa.Array:
        """Returns a whole column of texts or of single numbers, far faster than `scan` would."""
        cells = np.ascontiguousarray(self._rows.view(self._row_type)[self._cell_names[name]])
        is_text = self.schema.fields[name].dtype == "string"
        return self._texts.take(cells) if is_text else pa.array(cells.astype(np.float64))

    def check(self) -> None:
        faults = list(self.faults())
        if len(faults) > 1:
            raise UserError(f"{faults[0]} `lockstep inspect` shows the other columns' problems.")
        if faults:
            raise UserError(faults[0])

    def faults(self, indexes: Indexes | None = None) -> Iterator[str]:
        """Yields the first fault of each column, whichever rows are asked for."""
        for name in self.schema.fields:
            if fault := self._entry["faults"].get(name):
                yield fault

    def fields_in_step_with(self, field: str) -> list[str]:
        return [name for name in self.schema.fields if name not in self._entry["faults"]]

    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        fields = self.schema.fields

        def gather(tags: tf.Tensor, indexes: tf.Tensor) -> tuple[tf.Tensor, Example]:
            dtypes = [field.spec.dtype for field in fields.values()]
            columns = tf.numpy_function(self._gather_columns, [indexes], dtypes, stateful=False)
            return tags, {
                name: tf.ensure_shape(values, [None, *fields[name].shape])
                for name, values in zip(fields, tf.nest.flatten(columns), strict=True)
            }

        return requests.rebatch(self._piece_rows).map(gather)

    def scan(self, indexes: Indexes | None = None) -> Iterator[tuple[np.ndarray, Example]]:
        """The rows are gathered by NumPy, so this spares them the way through tf.data."""
        wanted = range(len(self)) if indexes is None else indexes
        for start in range(0, len(wanted), self._piece_rows):
            piece = wanted[start : start + self._piece_rows]
            piece = (
                np.arange(piece.start, piece.stop, piece.step)
                if isinstance(piece, range)
                else np.asarray(piece, np.int64)
            )
            yield piece, dict(zip(self.schema.fields, self._gather_columns(piece), strict=True))

    @property
    def _piece_rows(self) -> int:
        row_bytes = max(self._row_type.itemsize, self.example_bytes)
        return int(np.clip(_PIECE_BYTES // row_bytes, _MIN_PIECE_ROWS, _MAX_PIECE_ROWS))

    def _gather_columns(self, indexes: np.ndarray) -> list[np.ndarray]:
        rows = self._rows.take(indexes).view(self._row_type)
        columns = []
        for name, field in self.schema.fields.items():
            cells = rows[self._cell_names[name]]
            if field.dtype == "string":
                texts = self._texts.take(np.ascontiguousarray(cells))
                columns.append(texts.to_numpy(zero_copy_only=False))
            else:
                columns.append(cells.astype(np.float64))
        return columns


def _map_texts(folder: str) -> pa.Array:
    ends = _map_file(os.path.join(folder, ENDS))
    texts = _map_file(os.path.join(folder, TEXTS))
    count = len(ends) // np.dtype(np.int64).itemsize - 1
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(texts)]
    return pa.Array.from_buffers(pa.large_binary(), count, buffers)


def _map_file(path: str) -> np.ndarray:
    """Maps a file of the cache. Nothing writes to one once it is there, so the map stays valid."""
    if not os.path.getsize(path):
        return np.zeros(0, np.uint8)
    return np.asarray(np.memmap(path, mode="r"))
