"""The files of a table, or a DataFrame, as a stream of Arrow columns."""

import abc
import collections
import contextlib
import dataclasses
import itertools
import os
import tempfile
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from data_io.base.errors import UserError
from data_io.base.text import clean
from data_io.formats.image_lists.sheets import OnBad, Sheet
from data_io.storage import files

SHEETS, PARQUET = (".csv", ".tsv"), (".parquet", ".pq")
UNNAMED = "unnamed_"  # Followed by the column's place.
_CELLS_A_PIECE, _BYTES_A_PIECE, _MOST_ROWS = 1 << 19, 8 << 20, 1 << 16
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclasses.dataclass(frozen=True)
class Piece:
    """Some neighbouring rows."""

    origin: str  # A place follows it in a message, as in "a.csv, line".
    places: np.ndarray
    columns: Mapping[str, pa.Array]

    def where(self, row: int) -> str:
        return f"{self.origin} {self.places[row]}"


class Part(abc.ABC):
    delimiter = ""
    unit = "row"
    is_file = True

    def __init__(self, label: str, names: Sequence[Any], fixed: Mapping[str, str]) -> None:
        """`fixed` are further columns, which have one value throughout."""
        self.label = label
        self.names = [clean(str(name)) or f"{UNNAMED}{nth}" for nth, name in enumerate(names, 1)]
        for name, count in collections.Counter(self.names).items():
            if count > 1:
                raise UserError(f"{label} has {count} columns called '{name}'. Rename them.")
        self._fixed = [value for name, value in fixed.items() if name not in self.names]
        self.names += [name for name in fixed if name not in self.names]

    def pieces(self, on_bad: OnBad) -> Iterator[Piece]:
        for places, arrays in self._batches(on_bad):
            fixed = (pa.repeat(value, len(places)) for value in self._fixed)
            columns = dict(zip(self.names, [*arrays, *fixed], strict=True))
            yield Piece(f"{self.label}, {self.unit}", places, columns)

    @abc.abstractmethod
    def _batches(self, on_bad: OnBad) -> Iterator[tuple[np.ndarray, Sequence[pa.Array]]]: ...

    def _rows_a_piece(self, row_bytes: float = 1.0) -> int:
        fitting = min(_CELLS_A_PIECE / max(1, len(self.names)), _BYTES_A_PIECE / max(1, row_bytes))
        return int(np.clip(fitting, 1, _MOST_ROWS))


def of_file(path: str, below: str) -> Part:
    """Folders such as `year=2024`, in which Spark and pandas put parts, are columns too."""
    folders = path.removeprefix(below).split("/")[:-1]
    pairs = (urllib.parse.unquote(folder).partition("=") for folder in folders)
    fixed = {name: value.replace(_NO_PARTITION, "") for name, sign, value in pairs if sign}
    return _Parquet(path, fixed) if path.lower().endswith(PARQUET) else _Delimited(path, fixed)


class _Delimited(Part):
    unit = "line"

    def __init__(self, path: str, fixed: Mapping[str, str]) -> None:
        self._sheet = Sheet(path)
        self.delimiter = self._sheet.delimiter
        super().__init__(path, self._sheet.header, fixed)

    def _batches(self, on_bad: OnBad) -> Iterator[tuple[np.ndarray, Sequence[pa.Array]]]:
        body, width, size = self._sheet.body(on_bad), len(self._sheet.header), 256
        while lines := list(itertools.islice(body, size)):
            places, rows = zip(*lines, strict=True)
            cells = pa.array(rows, pa.list_(pa.string())).values
            size = self._rows_a_piece(cells.nbytes / len(rows))
            starts = np.arange(0, len(cells), width)
            yield np.array(places), [cells.take(starts + nth) for nth in range(width)]


class _Parquet(Part):
    def __init__(self, path: str, fixed: Mapping[str, str]) -> None:
        self.label = self._local = path
        if not files.is_local(path):  # It is read twice, from many places at once.
            self._scratch = tempfile.TemporaryDirectory(dir=files.room_on_disk())
            self._local = os.path.join(self._scratch.name, "copy")
            files.fetch(path, self._local)
        with self._opened() as file:
            super().__init__(path, file.schema_arrow.names, fixed)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        with files.open_binary(self._local) as file:
            try:
                # By default, it would hold a whole row group in memory.
                yield pyarrow.parquet.ParquetFile(
                    file, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
                )
            except (pa.ArrowException, OSError) as error:
                if getattr(error, "errno", None):  # The storage failed.
                    raise
                raise UserError(
                    f"{self.label} is cut off, damaged or not Parquet ({str(error).strip()}). "
                    "Copy or save it again."
                ) from error

    def _batches(self, on_bad: OnBad) -> Iterator[tuple[np.ndarray, Sequence[pa.Array]]]:
        with self._opened() as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            widest = max((x.total_byte_size / max(1, x.num_rows) for x in groups), default=1)
            yield from _numbered(file.iter_batches(self._rows_a_piece(widest), use_threads=False))


def is_frame(data: object) -> bool:
    """A DataFrame of pandas or Polars, or an Arrow table."""
    return hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns")


class Frame(Part):
    is_file = False

    def __init__(self, frame: Any) -> None:
        if hasattr(frame, "reset_index"):
            frame = frame.reset_index() if any(frame.index.names) else frame
            names, arrays = frame.columns, [_from_pandas(values) for _, values in frame.items()]
            self._table = pa.table(arrays, list(map(str, names)))
        else:
            self._table = pa.table(frame)
        super().__init__("the DataFrame", self._table.column_names, {})

    def _batches(self, on_bad: OnBad) -> Iterator[tuple[np.ndarray, Sequence[pa.Array]]]:
        size = self._rows_a_piece(self._table.nbytes / max(1, len(self._table)))
        return _numbered(self._table.to_batches(size))


def _from_pandas(column: Any) -> pa.Array:
    if "interval" in str(getattr(column.dtype, "categories", column).dtype):  # From `cut`.
        column = column.map(str, na_action="ignore")
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # It mixes types, and is then read as a CSV's is.
        return pa.array(column.map(str, na_action="ignore"), pa.string(), from_pandas=True)


def _numbered(batches: Any) -> Iterator[tuple[np.ndarray, Sequence[pa.Array]]]:
    done = 0
    for batch in filter(len, batches):
        yield np.arange(done, done := done + len(batch)), list(map(_without_views, batch.columns))


def _without_views(array: pa.Array) -> pa.Array:
    """Polars keeps text in a form from which Arrow cannot take rows."""
    if pa.types.is_dictionary(array.type):
        return pa.DictionaryArray.from_arrays(array.indices, _without_views(array.dictionary))
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return next((array.cast(plain[x]) for x in plain if array.type == x), array)
