"""Writing predictions as JSON Lines, CSV or Parquet, and recognising such a file later."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet

from data_io.base.parallel import ordered_map
from data_io.storage import files, ownership
from tasks.exhibits import Answers
from trainer.jobs.predict import prediction_tables, prediction_text

_ROW_GROUP_SIZE = 1 << 16
_PARQUET_MARKER = b"answers_of"  # A key in the metadata of the Parquet files that Lockstep writes.
_BYTES_SNIFFED = 1 << 16
_MODEL_OUTPUT = re.compile(rb"\.\d{9}|score")  # No person types so many digits.


def write(output: ownership.OutputFile, tables: Iterable[pa.Table], answers: Answers) -> None:
    """Writes the predictions atomically.

    Args:
        output: Where to write. The extensions `.csv` and `.parquet` choose those formats, and any
            other chooses JSON Lines.
        tables: As `prediction_tables` makes them. For CSV and Parquet they are read twice, since
            any row may be the first to have a value in some column.
        answers: Flattens the rows for CSV and Parquet.
    """

    def read_lines() -> Iterator[pa.Table]:
        return (prediction_tables.to_lines(table, answers) for table in tables)

    name = output.name.lower()
    with output.staged() as scratch, files.open_binary(scratch, "wb") as file:
        if not name.endswith((".csv", ".parquet")):
            file.writelines(ordered_map(prediction_text.json_lines, tables))
            return
        write_lines = _write_csv if name.endswith(".csv") else _write_parquet
        write_lines(file, _common_schema(read_lines()), read_lines())


def to_table(tables: Iterable[pa.Table], answers: Answers) -> pa.Table:
    """Returns what `write` would put in a Parquet file."""
    lines = [prediction_tables.to_lines(table, answers) for table in tables]
    schema = _common_schema(lines)
    return pa.concat_tables([schema.empty_table(), *(_with_schema(x, schema) for x in lines)])


def looks_like_predictions(path: str, output_names: Iterable[str]) -> bool:
    """Returns whether `write` could have written the file, with these outputs in its rows."""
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


def _common_schema(tables: Iterable[pa.Table]) -> pa.Schema:
    types: dict[str, set[pa.DataType]] = {}
    for table in tables:
        for field in table.schema:
            types.setdefault(field.name, set()).add(field.type)
    return pa.schema({name: prediction_tables.common_type(list(types[name])) for name in types})


def _columns_of(table: pa.Table, schema: pa.Schema) -> list[pa.Array]:
    present = set(table.column_names)
    return [
        table[name].combine_chunks() if name in present else pa.nulls(len(table))
        for name in schema.names
    ]


def _with_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    return pa.table(_columns_of(table, schema), schema.names).cast(schema)


def _write_csv(file: IO[bytes], schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    if schema.names:
        file.write(prediction_text.csv_lines([pa.array([name]) for name in schema.names]))
        columns = (_columns_of(table, schema) for table in tables)
        file.writelines(ordered_map(prediction_text.csv_lines, columns))


def _write_parquet(file: IO[bytes], schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    schema = schema.with_metadata({_PARQUET_MARKER: "Lockstep"})
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        row_group: list[pa.Table] = []
        for table in tables:
            row_group.append(_with_schema(table, schema))
            if sum(map(len, row_group)) >= _ROW_GROUP_SIZE:
                writer.write_table(pa.concat_tables(row_group))
                row_group.clear()
        if row_group:
            writer.write_table(pa.concat_tables(row_group))
