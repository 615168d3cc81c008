"""One named array, possibly in several parts, of any byte order and memory order."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np

from data_io.base.console import progress
from data_io.base.errors import UserError
from data_io.base.limits import MAX_VALUE
from data_io.schema import Field
from data_io.sources.arrays.watch import FileWatch
from data_io.sources.checks import is_usable
from data_io.storage import cache, files

_SCAN_BLOCK_BYTES = 8 << 20
# TensorFlow has no long double. The keys are NumPy's characters for it, real and complex.
_NARROWED_DTYPES = {"g": "float64", "G": "complex128"}


@dataclasses.dataclass(frozen=True)
class Part:
    """Consecutive rows of a column, from one file or one array in memory."""

    label: str  # What messages call it.
    values: np.ndarray
    path: str | None = None  # The file that it is mapped from.


class ScanResult(NamedTuple):
    """What reading all of a column's values has shown."""

    checksum: int
    first_bad_row: int | None  # The first row with a value that is not usable.


class Column:
    """One field of an `ArraySource`: its parts, joined along their first axis.

    Attributes:
        field: How a row appears to tasks. A complex number is a last axis of (real, imaginary).
        dtype: The dtype in which rows are gathered, in this machine's byte order.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        """Raises UserError unless the parts hold numbers, in rows of one dtype and shape."""
        self.parts = list(parts)
        self._watches = [_watch_if_mapped(part) for part in parts]
        first = parts[0]
        row_shape = first.values.shape[1:]
        self.dtype = _tensor_dtype(first)
        for part in parts[1:]:
            if _tensor_dtype(part) != self.dtype or part.values.shape[1:] != row_shape:
                raise UserError(
                    f"{part.label} is {part.values.dtype}{list(part.values.shape)}, "
                    f"but {first.label} is {first.values.dtype}{list(first.values.shape)}. "
                    "Parts of one array may differ only in their number of rows."
                )
        real_dtype = np.zeros(0, self.dtype).real.dtype
        complex_axis = (2,) if self.dtype.kind == "c" else ()
        self.field = Field(real_dtype.name, row_shape + complex_axis)
        self.row_bytes = int(np.prod(row_shape)) * self.dtype.itemsize
        self._starts = np.cumsum([0, *(len(part.values) for part in parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def where(self, row: int) -> str:
        """Returns a row's part and its number there, for messages."""
        part = int(np.searchsorted(self._starts, row, side="right")) - 1
        return f"{self.parts[part].label}, row {row - self._starts[part]}"

    def gather(self, rows: np.ndarray) -> np.ndarray:
        """Returns a copy of these rows, with the dtype and the shape of `field`."""
        return self._gather(rows).view(self.field.dtype).reshape(len(rows), *self.field.shape)

    def changes(self) -> list[str]:
        """Returns a message for each file that has been written to since it was mapped."""
        changes = (watch.describe_change() for watch in self._watches if watch)
        return [change for change in changes if change]

    @functools.cached_property
    def scan_result(self) -> ScanResult:
        """The result of reading every value. For files it is kept in the cache."""
        if not all(part.path for part in self.parts):
            return self._scan()
        stamps = [(part.label, files.stamp(part.path or "")) for part in self.parts]
        with cache.folder_entry("surveys", [MAX_VALUE, stamps], lambda _: self._scan()) as entry:
            _, stored_result = entry
        return ScanResult(*stored_result)

    def _scan(self) -> ScanResult:
        block_rows = max(1, _SCAN_BLOCK_BYTES // max(1, self.row_bytes))
        starts = range(0, len(self), block_rows)
        checksum = 0
        first_bad_row = None
        for start in progress(starts, f"Checking {self.parts[0].label}", len(starts), "blocks"):
            block = self.gather(np.arange(start, min(start + block_rows, len(self))))
            checksum = google_crc32c.extend(checksum, block.tobytes())
            if first_bad_row is None:
                usable = is_usable(block)
                if not usable.all():
                    first_bad_row = start + int(np.argwhere(~usable)[0][0])
        return ScanResult(checksum, first_bad_row)

    def _gather(self, rows: np.ndarray) -> np.ndarray:
        if len(self.parts) == 1:
            return np.ascontiguousarray(self._read_from_part(0, rows), self.dtype)
        gathered = np.empty((len(rows), *self.parts[0].values.shape[1:]), self.dtype)
        part_of_row = np.searchsorted(self._starts, rows, side="right") - 1
        for part in np.unique(part_of_row):
            is_in_part = part_of_row == part
            gathered[is_in_part] = self._read_from_part(part, rows[is_in_part] - self._starts[part])
        return gathered

    def _read_from_part(self, part: int, rows: np.ndarray) -> np.ndarray:
        watch = self._watches[part]
        with watch.reading() if watch else contextlib.nullcontext():
            return np.asarray(self.parts[part].values)[rows]


def _watch_if_mapped(part: Part) -> FileWatch | None:
    # For a compressed array the mapped file is a copy in the cache, and not `part.path`.
    mapped_file = part.path and getattr(part.values, "filename", None)
    return FileWatch(os.fspath(mapped_file)) if mapped_file else None


def _tensor_dtype(part: Part) -> np.dtype:
    dtype = part.values.dtype
    if dtype.kind not in "biufc":
        raise UserError(f"{part.label} has dtype {dtype}. Save it as numbers.")
    if not part.values.ndim:
        raise UserError(f"{part.label} is a single value. An array needs a row for each example.")
    return np.dtype(_NARROWED_DTYPES.get(dtype.char, dtype.name))
