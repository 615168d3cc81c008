"""Writing predictions as JSON Lines, CSV or Parquet, and recognising such a file later."""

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


def write_rows(
    path: str | os.PathLike[str] | ownership.OutputFile,
    rows: Iterable[Row],
    answers: Answers | None = None,
) -> int:
    """Writes the rows atomically, and returns how many there were.

    Args:
        path: Where to write. The extensions `.csv` and `.parquet` choose those formats, and any
            other chooses JSON Lines.
        rows: One prediction for each example.
        answers: Flattens each row for CSV and Parquet.
    """
    row_count = 0

    def counted_rows() -> Iterator[Row]:
        nonlocal row_count
        for row in rows:
            row_count += 1
            yield row

    output = (
        path if isinstance(path, ownership.OutputFile) else ownership.OutputFile(os.fspath(path))
    )
    name = output.name.lower()
    with output.staged() as scratch, files.open_binary(scratch, "wb") as file:
        if name.endswith(".csv"):
            _write_csv(file, _flatten(counted_rows(), answers or Answers([])))
        elif name.endswith(".parquet"):
            _write_parquet(file, _flatten(counted_rows(), answers or Answers([])))
        else:
            for row in counted_rows():
                file.write(json.dumps(row).encode() + b"\n")
    return row_count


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


class _Utf8Writer:
    """Lets `csv` write to a binary file. Text that is not valid Unicode is escaped."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, text: str) -> None:
        self._file.write(text.encode(errors="backslashreplace"))


def _write_csv(file: IO[bytes], lines: Iterator[Row]) -> None:
    writer = csv.writer(_Utf8Writer(file))
    for index, line in enumerate(lines):
        if index == 0:
            writer.writerow(map(_escape_formula, line.keys()))
        writer.writerow(map(_escape_formula, line.values()))


def _escape_formula(value: Any) -> Any:
    """Keeps a spreadsheet from running a name as a formula."""
    is_formula = (
        isinstance(value, str)
        and re.match(r"[-=+@\t\r]", value)
        and not re.fullmatch(r"[-+]\d+", value)
    )
    return f"'{value}" if is_formula else value


def _write_parquet(file: IO[bytes], lines: Iterator[Row]) -> None:
    def next_group() -> list[Row]:
        return list(itertools.islice(lines, _ROW_GROUP_SIZE))

    # A column has no type until it has a value, so the first table grows until all have one.
    first = pa.Table.from_pylist(next_group())
    while any(map(pa.types.is_null, first.schema.types)):
        group = next_group()
        if not group:
            break
        first = pa.concat_tables([first, pa.Table.from_pylist(group)], promote_options="default")
    schema = first.schema.with_metadata({_PARQUET_MARKER: "Lockstep"})
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        writer.write_table(first)
        while group := next_group():
            writer.write_table(pa.Table.from_pylist(group, schema))
