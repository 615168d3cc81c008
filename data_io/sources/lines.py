"""Text with an example on each line: plain, as the field `text`, or as a JSON object of fields."""

import collections
import functools
import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from data_io.base.errors import Faults, UserError
from data_io.base.splits import TRAIN, split_of_path
from data_io.base.text import TOO_DEEP, parse_json
from data_io.schema import Example, Field, Schema
from data_io.sources.source import Indexes, InputOptions, Source
from data_io.storage.text_files import read_text

PLAIN, JSON = (".txt",), (".jsonl", ".ndjson")
Row = dict[str, Any]
_DTYPES = {str: "string", bool: "int64", int: "int64", float: "float32"}


class Lines(Source):
    """It is held in memory."""

    needs_python = True

    def __init__(self, rows: Sequence[Row], places: Sequence[str], schema: Schema) -> None:
        self._places, self.schema = places, schema
        self._columns, self._faults = {}, {}  # A field's fault matters only to those who read it.
        for name, field in schema.fields.items():
            faults = (
                f"{at}: {x}"
                for row, at in zip(rows, places, strict=True)
                if (x := _fault(row, name, field))
            )
            if fault := next(faults, None):
                self._faults[name] = fault
            else:
                self._columns[name] = _column([row[name] for row in rows], field)

    def __len__(self) -> int:
        return len(self._places)

    def fingerprint(self) -> str:
        self.check()
        columns = [self._columns[name] for name in sorted(self.schema.fields)]
        digest = hashlib.sha256(repr(sorted(self.schema.fields)).encode())
        for part in tf.nest.flatten(columns, expand_composites=True):
            digest.update(tf.fingerprint(part[None]).numpy().tobytes())
        return digest.hexdigest()[:20]

    def where(self, index: int) -> str:
        return self._places[index]

    def check(self) -> None:
        for name in filter(self._faults.__contains__, self.schema.fields):
            raise UserError(
                f"{self._faults[name]}. Fix it, leave '{name}' out of the task's `fields`, or pass "
                "--skip_bad to leave bad examples out. `lockstep inspect --verify` lists them all."
            )

    def faults(self, indexes: Indexes | None = None) -> Iterator[str]:
        return (self._faults[name] for name in self.schema.fields if name in self._faults)

    def fields_in_step_with(self, field: str) -> list[str]:
        return [name for name in self.schema.fields if name not in self._faults]

    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        self.check()

        def gather(tags: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, Example]:
            return tags, {name: tf.gather(self._columns[name], rows) for name in self.schema.fields}

        return requests.map(gather)


def open_lines(root: str, paths: Sequence[str], faults: Faults) -> dict[str, Source]:
    """Splits go by the names of files and folders. All have the fields that most lines have."""
    splits = {path: split_of_path(os.path.relpath(path, root)) for path in paths}
    if any(splits.values()) and (unnamed := [path for path in paths if not splits[path]]):
        raise UserError(
            f"{unnamed[0]} is named for no split, and other files are. Move it away, or put train, "
            "validation or test in its name."
        )
    found = [(splits[path] or TRAIN, *line) for path in paths for line in _rows(path, faults)]
    schema = _schema([row for _, _, row in found])
    if not schema.fields:
        raise UserError(f"{paths[0]} holds no line with text, a number or a list of those.")
    kept = collections.defaultdict(list)
    for split, place, row in found:
        causes = (_fault(row, name, field) for name, field in schema.fields.items())
        if faults.skip and (cause := next(filter(None, causes), None)):
            faults.add(place, cause)
        else:
            kept[split].append((row, place))
    faults.check_budget(sum(map(len, kept.values())))
    return {
        split: Lines([row for row, _ in lines], [place for _, place in lines], schema)
        for split, lines in kept.items()
    }


def _rows(path: str, faults: Faults) -> Iterator[tuple[str, Row]]:
    if "\0" in (text := read_text(path)):
        raise UserError(f"{path} is not text. Save it as UTF-8.")
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                row = parse_json(line) if path.lower().endswith(JSON) else {"text": line}
            except RecursionError:
                row = TOO_DEEP
            except ValueError as error:
                row = getattr(error, "msg", error)
            if isinstance(row, dict):
                yield place, row
            else:
                faults.add(place, f"it is not one JSON object ({str(row)[:40]})")


def _schema(rows: Sequence[Row]) -> Schema:
    """Each has its commonest form. Nested objects, and keys that most lines lack, are no fields."""
    forms: dict[str, collections.Counter[Field]] = collections.defaultdict(collections.Counter)
    for row in rows:
        for name, value in row.items():
            forms[name].update(filter(None, [_form(value)]))
    fields = {}
    for name, counts in forms.items():
        if counts and 2 * sum(name in row for row in rows) > len(rows):
            usual = counts.most_common(1)[0][0]
            wider = Field("float32", usual.shape)
            fields[name] = wider if usual.dtype == "int64" and wider in counts else usual
    return Schema(fields)


def _form(value: Any) -> Field | None:
    items = value if isinstance(value, list) else [value]
    dtypes = {_DTYPES.get(type(item)) for item in items}
    dtype = (
        "float32" if dtypes == {"int64", "float32"} else dtypes.pop() if len(dtypes) == 1 else None
    )
    return _field(dtype, isinstance(value, list)) if dtype else None


@functools.cache
def _field(dtype: str, is_list: bool) -> Field:
    return Field(dtype, (None,) * is_list)


def _fault(row: Row, name: str, field: Field) -> str | None:
    if (value := row.get(name)) is None:
        return f"it has no '{name}'"
    form = field if value == [] and field.shape else _form(value)
    fitting = {field.dtype, "int64"} if field.dtype == "float32" else {field.dtype}
    if not form or form.shape != field.shape or form.dtype not in fitting:
        return f"its '{name}' is {str(value)[:40]!r}, where most lines have {field}"
    limit = 2**63 if field.dtype == "int64" else tf.float32.max
    items = value if field.shape else [value]
    if field.dtype != "string" and not all(abs(x) < limit and math.isfinite(x) for x in items):
        return f"its '{name}' is not finite, or is too large"
    return None


def _column(values: Sequence[Any], field: Field) -> tf.Tensor | tf.RaggedTensor:
    flat = [item for row in values for item in row] if field.shape else values
    if field.dtype == "string":
        items: list[Any] = [text.encode(errors="replace") for text in flat]
    else:
        items = list(map(int if field.dtype == "int64" else float, flat))
    with tf.device("CPU:0"):
        tensor = tf.constant(items, field.dtype)
        if field.shape:
            return tf.RaggedTensor.from_row_lengths(tensor, list(map(len, values)))
        return tensor
