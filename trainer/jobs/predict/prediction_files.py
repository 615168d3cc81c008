"""Writing predictions as JSON Lines, CSV or Parquet, and recognising such a file later."""

import collections
import contextlib
import csv
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet

from data_io.storage import files, ownership
from tasks.exhibits import Answers, Row

_ROW_GROUP_SIZE = 1 << 16
_PARQUET_MARKER = b"answers_of"  # A key in the metadata of the Parquet files that Lockstep writes.
_BYTES_SNIFFED = 1 << 16
_MODEL_OUTPUT = re.compile(rb"\.\d{9}|score")  # No person types so many digits.

# For each column of the output, one value of each type that it holds.
_Columns = dict[str, dict[type, Any]]


def write_rows(
    path: str | os.PathLike[str] | ownership.OutputFile,
    rows: Iterable[Row],
    answers: Answers | None = None,
) -> None:
    """Writes the rows atomically.

    Args:
        path: Where to write. The extensions `.csv` and `.parquet` choose those formats, and any
            other chooses JSON Lines.
        rows: One prediction for each example. For CSV and Parquet they are read twice, since any
            row may be the first to have a value in some column.
        answers: Flattens each row for CSV and Parquet.
    """
    output = (
        path if isinstance(path, ownership.OutputFile) else ownership.OutputFile(os.fspath(path))
    )
    name = output.name.lower()
    answers = answers or Answers([])
    with output.staged() as scratch, files.open_binary(scratch, "wb") as file:
        if name.endswith((".csv", ".parquet")):
            write = _write_csv if name.endswith(".csv") else _write_parquet
            write(file, _find_columns(_flatten(rows, answers)), _flatten(rows, answers))
        else:
            for row in rows:
                file.write(json.dumps(row).encode() + b"\n")


def looks_like_predictions(path: str, output_names: Iterable[str]) -> bool:
    """Returns whether `write_rows` could have written the file, with these outputs in its rows."""
    with files.open_binary(path) as file:
        with contextlib.suppress(pa.ArrowException, OSError):
            return _PARQUET_MARKER in (pyarrow.parquet.read_schema(file).metadata or {})
        file.seek(0)
        first_line = file.readline()
        if not _MODEL_OUTPUT.search(first_line + file.read(_BYTES_SNIFFED)):
            return False
        if any(name.encode() not in first_line for name in output_names):
            return False
        file.seek(0)
        if first_line.startswith(b"id,"):
            return all(line.endswith(b"\r\n") for line in file)
        return all(line.startswith(b'{"id": ') for line in file)


def _flatten(rows: Iterable[Row], answers: Answers) -> Iterator[Row]:
    for row in rows:
        yield from answers.lines(row)


def _find_columns(lines: Iterable[Row]) -> _Columns:
    columns: _Columns = collections.defaultdict(dict)
    for line in lines:
        for name, value in line.items():
            value_by_type = columns[name]
            if not _is_blank(value) or type(value) not in value_by_type:
                value_by_type[type(value)] = value
    return columns


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list) and not value)


class _Utf8Writer:
    """Lets `csv` write to a binary file. Text that is not valid Unicode is escaped."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, text: str) -> None:
        self._file.write(text.encode(errors="backslashreplace"))


def _write_csv(file: IO[bytes], columns: _Columns, lines: Iterator[Row]) -> None:
    writer = csv.writer(_Utf8Writer(file))
    if columns:
        writer.writerow(map(_escape_formula, columns))
    for line in lines:
        writer.writerow(_escape_formula(line.get(name)) for name in columns)


def _escape_formula(value: Any) -> Any:
    """Keeps a spreadsheet from running a name as a formula."""
    is_formula = (
        isinstance(value, str)
        and re.match(r"[-=+@\t\r]", value)
        and not re.fullmatch(r"[-+]\d+", value)
    )
    return f"'{value}" if is_formula else value


def _write_parquet(file: IO[bytes], columns: _Columns, lines: Iterator[Row]) -> None:
    types = {name: _arrow_type(list(values.values())) for name, values in columns.items()}
    schema = pa.schema(types, {_PARQUET_MARKER: "Lockstep"})
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while group := list(itertools.islice(lines, _ROW_GROUP_SIZE)):
            cells = {
                name: _to_arrow([line.get(name) for line in group], arrow_type)
                for name, arrow_type in types.items()
            }
            writer.write_table(pa.table(cells, schema))


def _arrow_type(values: list[Any]) -> pa.DataType:
    """Returns a type that holds all the values: text, if nothing else does."""
    try:
        return pa.array([value for value in values if not _is_blank(value)] or values).type
    except (pa.ArrowException, OverflowError):
        return pa.string()


def _to_arrow(values: list[Any], arrow_type: pa.DataType) -> pa.Array:
    """Converts a column's cells. Among numbers, empty text is a missing value, as it is in CSV."""
    if arrow_type == pa.string():
        return pa.array([None if value is None else str(value) for value in values], arrow_type)
    return pa.array([None if value == "" else value for value in values], arrow_type)
