"""One named array, possibly in several parts, of any byte order and memory order."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence

import google_crc32c
import numpy as np

from data_io.base.console import progress
from data_io.base.errors import UserError
from data_io.base.limits import MAX_VALUE
from data_io.schema import Field
from data_io.sources.arrays.watch import Watch
from data_io.sources.source import usable
from data_io.storage import cache, files

_SURVEY_BYTES = 8 << 20


@dataclasses.dataclass(frozen=True)
class Part:
    label: str  # For messages.
    values: np.ndarray
    path: str | None = None  # The file that it is mapped from.


class Column:
    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = list(parts)
        mapped = (part.path and getattr(part.values, "filename", None) for part in parts)
        self._watches = [Watch(os.fspath(path)) if path else None for path in mapped]
        first = parts[0]
        self.dtype = _tensor_dtype(first)
        for part in parts[1:]:
            if (_tensor_dtype(part), part.values.shape[1:]) != (self.dtype, first.values.shape[1:]):
                raise UserError(
                    f"{part.label} is {part.values.dtype}{list(part.values.shape)}, "
                    f"but {first.label} is {first.values.dtype}{list(first.values.shape)}. "
                    "Parts of one array may differ only in their number of rows."
                )
        # A complex number is presented as a last axis of (real, imaginary).
        pair = (2,) if self.dtype.kind == "c" else ()
        self.field = Field(np.zeros(0, self.dtype).real.dtype.name, first.values.shape[1:] + pair)
        self.row_bytes = int(np.prod(first.values.shape[1:])) * self.dtype.itemsize
        self._firsts = np.cumsum([0, *(len(part.values) for part in parts)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def where(self, row: int) -> str:
        nth = int(np.searchsorted(self._firsts, row, side="right")) - 1
        return f"{self.parts[nth].label}, row {row - self._firsts[nth]}"

    def gather(self, rows: np.ndarray) -> np.ndarray:
        return self._gather(rows).view(self.field.dtype).reshape(len(rows), *self.field.shape)

    def _gather(self, rows: np.ndarray) -> np.ndarray:
        if len(self.parts) == 1:
            return np.ascontiguousarray(self._rows_of(0, rows), self.dtype)
        gathered = np.empty((len(rows), *self.parts[0].values.shape[1:]), self.dtype)
        owners = np.searchsorted(self._firsts, rows, side="right") - 1
        for owner in np.unique(owners):
            mine = owners == owner
            gathered[mine] = self._rows_of(owner, rows[mine] - self._firsts[owner])
        return gathered

    def _rows_of(self, nth: int, rows: np.ndarray) -> np.ndarray:
        watch = self._watches[nth]
        with watch.reading() if watch else contextlib.nullcontext():
            return np.asarray(self.parts[nth].values)[rows]

    def changes(self) -> list[str]:
        """A line for each file that has been written to since it was mapped."""
        return [fault for watch in self._watches if watch and (fault := watch.fault)]

    @functools.cached_property
    def survey(self) -> tuple[int, int | None]:
        """A checksum of all values, and the first row that is not `usable`. Cached for files."""
        if not all(part.path for part in self.parts):
            return self._survey()
        key = [(part.label, files.stamp(part.path or "")) for part in self.parts]
        with cache.folder_entry("surveys", [MAX_VALUE, key], lambda _: self._survey()) as entry:
            _, (checksum, first_bad_row) = entry
        return checksum, first_bad_row

    def _survey(self) -> tuple[int, int | None]:
        step = max(1, _SURVEY_BYTES // max(1, self.row_bytes))
        starts = range(0, len(self), step)
        checksum, first_bad = 0, None
        for start in progress(starts, f"Checking {self.parts[0].label}", len(starts), "blocks"):
            block = self.gather(np.arange(start, min(start + step, len(self))))
            checksum = google_crc32c.extend(checksum, block.tobytes())
            if first_bad is None and not (fine := usable(block)).all():
                first_bad = start + int(np.argwhere(~fine)[0][0])
        return checksum, first_bad


def _tensor_dtype(part: Part) -> np.dtype:
    dtype = part.values.dtype
    if dtype.kind not in "biufc":
        raise UserError(f"{part.label} has dtype {dtype}. Save it as numbers.")
    if not part.values.ndim:
        raise UserError(f"{part.label} is a single value. An array needs a row for each example.")
    # TensorFlow has no long double.
    return np.dtype({"g": "float64", "G": "complex128"}.get(dtype.char, dtype.name))
