"""Tables of predictions as the text of CSV and JSON Lines, made a column at a time."""

import json
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.jobs.predict.prediction_tables import JSON_COLUMN


def csv_lines(columns: Sequence[pa.Array]) -> pa.Buffer:
    """Returns a line for each row, with quotes only where they are needed."""
    cells = [_csv_cells(column).fill_null("") for column in columns]
    return _concatenated(_join(pc.binary_join_element_wise(*cells, ","), "\r\n"))


def json_lines(table: pa.Table) -> pa.Buffer:
    """Returns a line for each row, in ASCII."""
    if JSON_COLUMN in table.column_names:
        return _concatenated(_join(table[0].combine_chunks(), "\n"))
    parts: list[pa.Array | str] = []
    for name in table.column_names:
        parts += [", " if parts else "{", json.dumps(name), ": "]
        parts.append(_json_values(table[name].combine_chunks()))
    return _concatenated(_join(*parts, "}\n"))


def _csv_cells(column: pa.Array) -> pa.Array:
    if pa.types.is_boolean(column.type):
        return pc.if_else(column, "True", "False")
    if pa.types.is_nested(column.type):
        column = pa.array([None if item is None else str(item) for item in column.to_pylist()])
    if not pa.types.is_string(column.type):
        return _numbers(column)
    return _changed_where(column, r'^[-=+@\t]|[,"\r\n]', _escape_cell)


def _escape_cell(text: str) -> str:
    if text[0] in "-=+@\t\r" and not (text[0] in "-+" and text[1:].isdecimal()):
        text = f"'{text}"  # A spreadsheet would run it as a formula.
    needs_quotes = any(character in text for character in ',"\r\n')
    return '"{}"'.format(text.replace('"', '""')) if needs_quotes else text


def _json_values(column: pa.Array) -> pa.Array:
    if pa.types.is_list(column.type):
        items = pa.ListArray.from_arrays(column.offsets, _json_values(column.values))
        return _join("[", pc.binary_join(items, ", "), "]")
    if pa.types.is_string(column.type):
        needs_escaping = r'[^ -~]|["\\]'
        escaped = _changed_where(column, needs_escaping, lambda text: json.dumps(text)[1:-1])
        return _join('"', escaped, '"').fill_null("null")
    return _numbers(column).fill_null("null")


def _numbers(column: pa.Array) -> pa.Array:
    """Gives the shortest text that reads back as each number. A whole float keeps its point."""
    texts = column.cast(pa.string())
    if not pa.types.is_floating(column.type):
        return texts
    is_whole = pc.equal(pc.floor(column), column)
    if not pc.any(is_whole).as_py():
        return texts
    return pc.replace_substring_regex(texts, r"^(-?\d+)$", r"\1.0")


def _changed_where(texts: pa.Array, pattern: str, change: Callable[[str], str]) -> pa.Array:
    """Calls `change` once for each distinct text that has the pattern, which few do."""
    distinct = texts.dictionary_encode()
    is_matched = pc.match_substring_regex(distinct.dictionary, pattern)
    if not pc.any(is_matched).as_py():
        return texts
    changed = pa.array(map(change, distinct.dictionary.filter(is_matched).to_pylist()))
    return pc.replace_with_mask(distinct.dictionary, is_matched, changed).take(distinct.indices)


def _join(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def _concatenated(texts: pa.Array) -> pa.Buffer:
    all_in_one_list = pa.ListArray.from_arrays(np.array([0, len(texts)], np.int32), texts)
    return pc.binary_join(all_in_one_list, "")[0].as_buffer()
