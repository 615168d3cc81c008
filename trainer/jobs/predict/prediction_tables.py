"""Predictions as Arrow tables, with a row for each example.

An export's outputs become columns as they are. But what `Answers.row` returns may be any JSON, so
such rows are kept as text, in a table of one column.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_io.input_batches import InputBatch
from tasks.exhibits import Answers, Row
from trainer.metric_values import prefix_reserved_names

JSON_COLUMN = "\0json"


def from_outputs(batch: InputBatch, outputs: Mapping[str, np.ndarray]) -> pa.Table:
    ids = _id_columns(batch)
    columns = {name: _to_arrow(values) for name, values in outputs.items()}
    return pa.table({**ids, **prefix_reserved_names(columns, frozenset(ids))})


def from_rows(batch: InputBatch, rows: Sequence[Row]) -> pa.Table:
    texts = [
        json.dumps({**ids, **prefix_reserved_names(row, frozenset(ids))})
        for ids, row in zip(pa.table(_id_columns(batch)).to_pylist(), rows, strict=True)
    ]
    return pa.table({JSON_COLUMN: pa.array(texts, pa.string())})


def to_python(values: np.ndarray) -> list[Any]:
    """Converts an array to nested lists, and bytes to text."""
    return _to_arrow(values).to_pylist()


def to_lines(table: pa.Table, answers: Answers) -> pa.Table:
    """Returns the lines that `answers.lines` gives for the rows, for a CSV or Parquet file."""
    if JSON_COLUMN in table.column_names:
        return _lines_row_by_row(list(map(json.loads, table[0].to_pylist())), answers)
    if type(answers).lines is Answers.lines and all(map(_is_rectangular, table.columns)):
        columns: dict[str, Any] = {}
        for name in table.column_names:
            columns.update(_flatten(name, table[name].combine_chunks(), answers.item_names(name)))
        return pa.table(columns)
    return _lines_row_by_row(table.to_pylist(), answers)


def _is_rectangular(column: pa.ChunkedArray) -> bool:
    """Returns whether all the lists at each depth are equally long."""
    if not pa.types.is_list(column.type):
        return True
    lengths = pc.unique(pc.list_value_length(column))
    return len(lengths) <= 1 and _is_rectangular(pc.list_flatten(column))


def common_type(types: Sequence[pa.DataType]) -> pa.DataType:
    """Returns a type that holds the values of all these: text, if nothing else does."""
    schemas = [pa.schema({"value": each}) for each in types]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.string()


def _id_columns(batch: InputBatch) -> dict[str, pa.Array]:
    columns = {}
    for name, values in (batch.id_columns or {"id": batch.ids}).items():
        if values.dtype.kind != "f":
            columns[name] = _to_arrow(values)
            continue
        column = pa.array(values, from_pandas=True)
        with contextlib.suppress(pa.ArrowInvalid):  # A table stores whole numbers as floats too.
            column = column.cast(pa.int64())
        columns[name] = column
    return columns


def _to_arrow(values: np.ndarray) -> pa.Array:
    """Converts to 64-bit numbers, booleans or text. Further axes become lists."""
    if values.ndim > 1:
        rows, length, *item_shape = values.shape
        items = _to_arrow(values.reshape(rows * length, *item_shape))
        return pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * length, items)
    if values.dtype == object:
        try:
            return pa.array(values, pa.string())
        except (pa.ArrowException, UnicodeError):
            return pa.array(map(_as_valid_text, values), pa.string())
    wide_type = {"b": bool, "i": np.int64, "u": np.uint64}.get(values.dtype.kind, np.float64)
    return pa.array(values.astype(wide_type))


def _as_valid_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value).encode(errors="backslashreplace").decode()


def _flatten(
    name: str, column: pa.Array, item_names: Sequence[str] | None = None
) -> Iterator[tuple[str, pa.Array]]:
    """Does to a whole column what `Answers.lines` does to one value."""
    if not pa.types.is_list(column.type):
        yield name, column
        return
    indexes = range(len(column[0]) if len(column) else 0)
    for index, item_name in zip(indexes, item_names or indexes, strict=True):
        yield from _flatten(f"{name}_{item_name}", pc.list_element(column, index))


def _lines_row_by_row(rows: Sequence[Row], answers: Answers) -> pa.Table:
    lines = [line for row in rows for line in answers.lines(row)]
    names = dict.fromkeys(name for line in lines for name in line)
    return pa.table({str(name): _cells([line.get(name) for line in lines]) for name in names})


def _cells(values: Sequence[Any]) -> pa.Array:
    """Converts a column of Python values. Empty text is a missing value, as it is in CSV."""
    present = [None if isinstance(value, str) and not value else value for value in values]
    with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
        if (cells := pa.array(present)).type != pa.string():
            return cells
    return pa.array([None if value is None else _as_valid_text(value) for value in values])
