"""An export's answers as files: JSON lines, CSV, Parquet and pictures, and knowing them again."""

import contextlib
import csv
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from data_io import images
from data_io.base.errors import BadExample, UserError
from data_io.storage import files, ownership
from data_io.unlabelled import Input
from tasks.exhibits import Answers, Row

_NUMBERED = re.compile(r"(\d{5,})-.*(\.\w+)")
_PNG_HEADER, _NOTE = 33, b"tEXtSoftware\0Lockstep"  # A chunk that follows a PNG's header.
_SIGNED = (len(_NOTE) - 4).to_bytes(4, "big") + _NOTE + zlib.crc32(_NOTE).to_bytes(4, "big")
_JPEG_TABLES = 158  # The bytes before a JPEG's size, which tell its encoder and quality.
_ROWS_A_GROUP, _WRITER = 1 << 16, b"answers_of"
_FROM_A_MODEL = re.compile(rb"\.\d{9}|score")  # No person types so many digits.


def write_rows(
    path: str | os.PathLike[str] | ownership.Output,
    rows: Iterable[Row],
    answers: Answers | None = None,
) -> int:
    """Writes JSON lines, CSV or Parquet, by the extension. Returns the number of rows."""
    counter = itertools.count()
    counted = (row for row, _ in zip(rows, counter, strict=False))
    output = path if isinstance(path, ownership.Output) else ownership.Output(os.fspath(path))
    with output.staged() as scratch, files.open_binary(scratch, "wb") as file:
        if output.name.lower().endswith(".csv"):
            _write_csv(file, counted, answers or Answers([]))
        elif output.name.lower().endswith(".parquet"):
            _write_parquet(file, counted, answers or Answers([]))
        else:
            for row in counted:
                file.write(json.dumps(row).encode() + b"\n")
    return next(counter)


class _Utf8:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, text: str) -> None:
        self._file.write(text.encode(errors="backslashreplace"))


def _write_csv(file: IO[bytes], rows: Iterable[Row], answers: Answers) -> None:
    writer = csv.writer(_Utf8(file))
    for nth, line in enumerate(line for row in rows for line in answers.lines(row)):
        if nth == 0:
            writer.writerow(map(_as_text, line))
        writer.writerow(map(_as_text, line.values()))


def _write_parquet(file: IO[bytes], rows: Iterable[Row], answers: Answers) -> None:
    """With the columns that a CSV file would have."""
    lines = (line for row in rows for line in answers.lines(row))
    groups = iter(lambda: list(itertools.islice(lines, _ROWS_A_GROUP)), [])
    first = pa.Table.from_pylist(next(groups, []))
    # A column has no type until it has a value, as a detector's have none until its first box.
    while any(map(pa.types.is_null, first.schema.types)) and (group := next(groups, [])):
        first = pa.concat_tables([first, pa.Table.from_pylist(group)], promote_options="default")
    schema = first.schema.with_metadata({_WRITER: "Lockstep"})
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        writer.write_table(first)
        for group in groups:
            writer.write_table(pa.Table.from_pylist(group, schema))


def _as_text(value: Any) -> Any:
    """Keeps a spreadsheet from running a name as a formula."""
    is_formula = (
        isinstance(value, str)
        and re.match(r"[-=+@\t\r]", value)
        and not re.fullmatch(r"[-+]\d+", value)
    )
    return f"'{value}" if is_formula else value


def draw(folder: str, nth: int, one: Input, row: Row, answers: Answers) -> None:
    """Saves the task's picture of an answer. The number keeps equal file names apart."""
    try:
        drawn = answers.draw(one.fields, row)
    except BadExample as cause:
        raise UserError(f"{one.id}: {cause}.") from cause
    content = images.encode(images.from_array(drawn), "JPEG")
    files.write_atomically(f"{_named_for(folder, nth, one)}.jpg", content)


def _named_for(folder: str, nth: int, one: Input) -> str:
    stem = re.sub(r"[^\w.-]", "_", os.path.splitext(os.path.basename(str(one.id)))[0])[-100:]
    return os.path.join(files.absolute(folder), f"{nth:05d}-{stem}")


def save_mask(folder: str, nth: int, one: Input, png: bytes) -> str:
    """Returns its path."""
    files.write_atomically(
        path := f"{_named_for(folder, nth, one)}.png",
        png[:_PNG_HEADER] + _SIGNED + png[_PNG_HEADER:],
    )
    return path


def claim_masks(folder: str, count: int) -> None:
    _claim(folder, "--masks", count, ".png", lambda start: start[_PNG_HEADER:].startswith(_SIGNED))


def looks_like_answers(path: str, columns: Iterable[str]) -> bool:
    """Whether `write_rows` could have written it, with names that start as these do."""
    with files.open_binary(path) as file:
        with contextlib.suppress(pa.ArrowException, OSError):
            return _WRITER in (pyarrow.parquet.read_schema(file).metadata or {})
        file.seek(0)
        start = (first := file.readline()) + file.read(1 << 16)
        if not _FROM_A_MODEL.search(start) or any(x.encode() not in first for x in columns):
            return False
        file.seek(0)
        if first.startswith(b"id,"):
            return all(line.endswith(b"\r\n") for line in file)
        return all(line.startswith(b'{"id": ') for line in file)


def claim_drawings(folder: str, count: int) -> None:
    ours = images.encode(images.from_array(np.zeros((1, 1, 3), np.uint8)), "JPEG")
    _claim(folder, "--draw", count, ".jpg", ours.startswith)


def _claim(
    folder: str, flag: str, count: int, extension: str, is_ours: Callable[[bytes], bool]
) -> None:
    """Refuses a file of the user's that one of `count` pictures could replace."""
    ownership.require_writable(files.absolute(folder))
    for match in filter(None, map(_NUMBERED.fullmatch, files.list_names(folder))):
        path, is_due = (
            os.path.join(folder, match[0]),
            int(match[1]) < count and match[2] == extension,
        )
        if is_due and not is_ours(files.read_range(path, 0, _JPEG_TABLES)):
            raise UserError(f"{path} is not a drawing of Lockstep's. Choose another {flag}.")
