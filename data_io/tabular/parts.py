"""Streams each file of a table, or a DataFrame, as blocks of Arrow columns."""

import abc
import collections
import contextlib
import dataclasses
import os
import tempfile
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from data_io.base.errors import UserError
from data_io.base.text import clean_name
from data_io.delimited.header import START_SIZE, find_header
from data_io.delimited.rows import BadRowHandler as BadRowHandler
from data_io.delimited.rows import read_rows
from data_io.storage import cache_folder, files, text_files

PARQUET_EXTENSIONS = (".parquet", ".pq")
UNNAMED_PREFIX = "unnamed_"  # A column without a name is called this, plus its position.

_MAX_BLOCK_CELLS = 1 << 19
_MAX_BLOCK_BYTES = 8 << 20
_MAX_BLOCK_ROWS = 1 << 16
_PARQUET_BUFFER_BYTES = 1 << 16
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclasses.dataclass(frozen=True)
class RowBlock:
    """Some consecutive rows of a table.

    Attributes:
        origin: What comes before a row's place in a message, such as "a.csv, line".
        places: Each row's line or row number in its file.
        columns: The cells, by the name of their column.
    """

    origin: str
    places: np.ndarray
    columns: Mapping[str, pa.Array]

    def where(self, row: int) -> str:
        """Returns a row's file and place, for messages."""
        return f"{self.origin} {self.places[row]}"

    def filter(self, keep: np.ndarray) -> "RowBlock":
        """Returns the rows for which `keep` is true."""
        columns = {name: array.filter(keep) for name, array in self.columns.items()}
        return RowBlock(self.origin, self.places[keep], columns)


class _Batch(NamedTuple):
    """A block's places, and the columns that are stored in the file itself."""

    places: np.ndarray
    arrays: Sequence[pa.Array]


class TablePart(abc.ABC):
    """One file of a table, or a DataFrame.

    Attributes:
        label: The file's path, or what else messages call the part.
        names: The names of the columns. They may be replaced, to match those of other parts.
        delimiter: The character between cells, if the part is delimited text.
        place_unit: What a row's place counts.
        is_file: Whether `label` is a path.
    """

    delimiter = ""
    place_unit = "row"
    is_file = True

    def __init__(self, label: str, names: Sequence[Any], constants: Mapping[str, str]) -> None:
        """`constants` are further columns that have one value throughout the part."""
        self.label = label
        self.names = [
            clean_name(str(name)) or f"{UNNAMED_PREFIX}{position}"
            for position, name in enumerate(names, 1)
        ]
        for name, count in collections.Counter(self.names).items():
            if count > 1:
                raise UserError(f"{label} has {count} columns called '{name}'. Rename them.")
        added_names = [name for name in constants if name not in self.names]
        self._constant_values = [constants[name] for name in added_names]
        self.names += added_names

    def blocks(self, on_bad_row: BadRowHandler) -> Iterator[RowBlock]:
        """Yields all rows, in blocks of a bounded size. Other lines go to `on_bad_row`."""
        for places, arrays in self._batches(on_bad_row):
            constants = [pa.repeat(value, len(places)) for value in self._constant_values]
            columns = dict(zip(self.names, [*arrays, *constants], strict=True))
            yield RowBlock(f"{self.label}, {self.place_unit}", places, columns)

    @abc.abstractmethod
    def _batches(self, on_bad_row: BadRowHandler) -> Iterator[_Batch]: ...

    def _rows_per_block(self, row_bytes: float) -> int:
        by_cells = _MAX_BLOCK_CELLS / max(1, len(self.names))
        by_bytes = _MAX_BLOCK_BYTES / max(1, row_bytes)
        return int(np.clip(min(by_cells, by_bytes), 1, _MAX_BLOCK_ROWS))


def open_part(path: str, root: str) -> TablePart:
    """Opens a Parquet or delimited file.

    Folders below `root` that are named like `year=2024`, as Spark and pandas write them, become
    columns too.
    """
    constants = {}
    for folder in path.removeprefix(root).split("/")[:-1]:
        name, equals_sign, value = urllib.parse.unquote(folder).partition("=")
        if equals_sign:
            constants[name] = value.replace(_HIVE_NULL, "")
    if path.lower().endswith(PARQUET_EXTENSIONS):
        return _ParquetPart(path, constants)
    return _DelimitedPart(path, constants)


class _DelimitedPart(TablePart):
    place_unit = "line"

    def __init__(self, path: str, constants: Mapping[str, str]) -> None:
        _, start = next(text_files.read_blocks(path, START_SIZE), (1, ""))
        self._header = find_header(path, start)
        self.delimiter = self._header.delimiter
        super().__init__(path, self._header.names, constants)

    def _batches(self, on_bad_row: BadRowHandler) -> Iterator[_Batch]:
        for lines, cells in read_rows(self.label, self._header, on_bad_row):
            yield _Batch(lines, [column.combine_chunks() for column in cells])


class _ParquetPart(TablePart):
    def __init__(self, path: str, constants: Mapping[str, str]) -> None:
        self.label = path  # `_open` needs it before the base class sets it.
        self._local_path = path
        if not files.is_local(path):  # It is read twice, and at many offsets, so it is copied.
            self._scratch = tempfile.TemporaryDirectory(dir=cache_folder.spill_folder())
            self._local_path = os.path.join(self._scratch.name, "copy")
            files.fetch(path, self._local_path)
        with self._open() as file:
            super().__init__(path, file.schema_arrow.names, constants)

    @contextlib.contextmanager
    def _open(self) -> Iterator[pyarrow.parquet.ParquetFile]:
        with files.open_binary(self._local_path) as file:
            try:
                # By default, pyarrow would hold a whole row group in memory.
                yield pyarrow.parquet.ParquetFile(
                    file,
                    buffer_size=_PARQUET_BUFFER_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                    coerce_int96_timestamp_unit="us",  # Nanoseconds end in the year 2262.
                )
            except (pa.ArrowException, OSError) as error:
                if getattr(error, "errno", None):  # The storage failed, and not the file.
                    raise
                raise UserError(
                    f"{self.label} is cut off, damaged or not Parquet ({str(error).strip()}). "
                    "Copy or save it again."
                ) from error

    def _batches(self, on_bad_row: BadRowHandler) -> Iterator[_Batch]:
        with self._open() as file:
            groups = (file.metadata.row_group(index) for index in range(file.num_row_groups))
            row_sizes = (group.total_byte_size / max(1, group.num_rows) for group in groups)
            block_rows = self._rows_per_block(max(row_sizes, default=1))
            yield from _number_rows(file.iter_batches(block_rows, use_threads=False))


def is_dataframe(data: object) -> bool:
    """Returns whether `data` is a pandas or Polars DataFrame, or an Arrow table."""
    return hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns")


class DataFramePart(TablePart):
    """A table in memory. A pandas index becomes a column if it has a name."""

    is_file = False

    def __init__(self, frame: Any) -> None:
        is_pandas = hasattr(frame, "reset_index")
        self._table = _table_from_pandas(frame) if is_pandas else pa.table(frame)
        super().__init__("the DataFrame", self._table.column_names, constants={})

    def _batches(self, on_bad_row: BadRowHandler) -> Iterator[_Batch]:
        size = self._table.get_total_buffer_size()  # pyarrow 22 has no `nbytes` for string views.
        block_rows = self._rows_per_block(size / max(1, len(self._table)))
        return _number_rows(self._table.to_batches(block_rows))


def _table_from_pandas(frame: Any) -> pa.Table:
    if any(frame.index.names):
        frame = frame.reset_index()
    arrays = [_array_from_pandas(column) for _, column in frame.items()]
    return pa.table(arrays, [str(name) for name in frame.columns])


def _array_from_pandas(column: Any) -> pa.Array:
    values = getattr(column.dtype, "categories", column)
    if "interval" in str(values.dtype):  # `pandas.cut` makes these.
        column = column.map(str, na_action="ignore")
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # It mixes types, so it is parsed as text.
        return pa.array(column.map(str, na_action="ignore"), pa.string(), from_pandas=True)


def _number_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[_Batch]:
    start = 0
    for batch in batches:
        if len(batch):
            places = np.arange(start, start + len(batch))
            yield _Batch(places, [_without_views(array) for array in batch.columns])
            start += len(batch)


def _without_views(array: pa.Array) -> pa.Array:
    """Converts the view types in which Polars keeps text, since Arrow cannot take rows of them."""
    if pa.types.is_dictionary(array.type):
        return pa.DictionaryArray.from_arrays(array.indices, _without_views(array.dictionary))
    if array.type == pa.string_view():
        return array.cast(pa.large_string())
    if array.type == pa.binary_view():
        return array.cast(pa.large_binary())
    return array
