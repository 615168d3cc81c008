"""Text with an example on each line: plain, as the field `text`, or as a JSON object of fields."""

import collections
import functools
import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from data_io.base.errors import Faults, UserError
from data_io.base.splits import TRAIN, split_of_path
from data_io.schema import Example, Field, Schema
from data_io.sources.options import InputOptions
from data_io.sources.protocols import Columnar, Indexes
from data_io.sources.source import Source
from data_io.storage.text_files import read_json_lines, read_numbered_lines

PLAIN_EXTENSIONS = (".txt",)
JSON_EXTENSIONS = (".jsonl", ".ndjson")
_DTYPES = {str: "string", bool: "int64", int: "int64", float: "float32"}
_MAX_QUOTED_CHARACTERS = 40


class Line(NamedTuple):
    """One parsed line."""

    where: str  # Its file and its number, for messages.
    values: dict[str, Any]


class Lines(Source, Columnar):
    """The lines of one split, held in memory as a tensor for each field."""

    needs_python = True

    def __init__(self, lines: Sequence[Line], schema: Schema) -> None:
        self.schema = schema
        self._places = [line.where for line in lines]
        self._columns = {}
        self._faults = {}  # A field's fault matters only to a task that reads the field.
        for name, field in schema.fields.items():
            if fault := _first_fault_of_field(lines, name, field):
                self._faults[name] = fault
            else:
                self._columns[name] = _to_tensor([line.values[name] for line in lines], field)

    def __len__(self) -> int:
        return len(self._places)

    def fingerprint(self) -> str:
        self.check()
        names = sorted(self.schema.fields)
        columns = [self._columns[name] for name in names]
        digest = hashlib.sha256(repr(names).encode())
        for tensor in tf.nest.flatten(columns, expand_composites=True):
            digest.update(tf.fingerprint(tensor[None]).numpy().tobytes())
        return digest.hexdigest()[:20]

    def where(self, index: int) -> str:
        return self._places[index]

    def check(self) -> None:
        for name in self.schema.fields:
            if fault := self._faults.get(name):
                raise UserError(
                    f"{fault}. Fix it, leave '{name}' out of the task's `fields`, or pass "
                    "--skip_bad to leave bad examples out. `lockstep inspect --verify` lists them "
                    "all."
                )

    def faults(self, indexes: Indexes | None = None) -> Iterator[str]:
        """Yields the first fault of each field, whichever lines are asked for."""
        return (self._faults[name] for name in self.schema.fields if name in self._faults)

    def fields_in_step_with(self, field: str) -> list[str]:
        return [name for name in self.schema.fields if name not in self._faults]

    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        self.check()

        def gather(tags: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, Example]:
            return tags, {name: tf.gather(self._columns[name], rows) for name in self.schema.fields}

        return requests.map(gather)


def open_lines(root: str, paths: Sequence[str], faults: Faults) -> dict[str, Source]:
    """Reads text files, and returns a source for each split.

    The names of files and folders give the splits. Every split has the fields that most lines have.

    Args:
        root: The folder that the files lie in.
        paths: The text files.
        faults: Is told of each bad line.

    Raises:
        UserError: If only some files are named for a split, a file is not text, or no line has a
            usable value.
    """
    split_by_path = split_of_each(root, paths)
    lines_by_path = [(path, _read_lines(path, faults)) for path in paths]
    schema = _infer_schema([line for _, lines in lines_by_path for line in lines])
    if not schema.fields:
        raise UserError(f"{paths[0]} holds no line with text, a number or a list of those.")
    lines_by_split = collections.defaultdict(list)
    for path, lines in lines_by_path:
        for line in lines:
            cause = _first_fault_of_line(line, schema) if faults.skip else None
            if cause:
                faults.add(line.where, cause)
            else:
                lines_by_split[split_by_path[path]].append(line)
    faults.check_budget(sum(map(len, lines_by_split.values())))
    return {split: Lines(lines, schema) for split, lines in lines_by_split.items()}


def split_of_each(root: str, paths: Sequence[str]) -> dict[str, str]:
    """Returns the split that each file's name or folder gives it, or else training for all.

    Raises:
        UserError: If only some files are named for a split.
    """
    split_by_path = {path: split_of_path(os.path.relpath(path, root)) for path in paths}
    unnamed = [path for path in paths if not split_by_path[path]]
    if unnamed and any(split_by_path.values()):
        raise UserError(
            f"{unnamed[0]} is named for no split, and other files are. Move it away, or put train, "
            "validation or test in its name."
        )
    return {path: split or TRAIN for path, split in split_by_path.items()}


def _read_lines(path: str, faults: Faults) -> list[Line]:
    if path.lower().endswith(JSON_EXTENSIONS):
        return [Line(where, values) for where, values in read_json_lines(path, faults.add)]
    numbered = read_numbered_lines(path)
    return [Line(f"{path}, line {n}", {"text": line}) for n, line in numbered if line.strip()]


def _infer_schema(lines: Sequence[Line]) -> Schema:
    """Gives each field its commonest type. Nested objects, and keys most lines lack, are none."""
    type_counts: dict[str, collections.Counter[Field]]
    type_counts = collections.defaultdict(collections.Counter)
    for line in lines:
        for name, value in line.values.items():
            counts = type_counts[name]  # Fields keep the order in which their keys first appear.
            if field := _field_for(value):
                counts[field] += 1
    fields = {}
    for name, counts in type_counts.items():
        if counts and 2 * sum(name in line.values for line in lines) > len(lines):
            commonest, _ = counts.most_common(1)[0]
            as_floats = Field("float32", commonest.shape)
            has_fractions = commonest.dtype == "int64" and as_floats in counts
            fields[name] = as_floats if has_fractions else commonest
    return Schema(fields)


def _field_for(value: Any) -> Field | None:
    """Returns the type of field that could hold this JSON value, if there is one."""
    is_list = isinstance(value, list)
    items = value if is_list else [value]
    dtypes = {_DTYPES.get(type(item)) for item in items}
    if dtypes == {"int64", "float32"}:
        return _shared_field("float32", is_list)
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    return _shared_field(dtype, is_list) if dtype else None


@functools.cache
def _shared_field(dtype: str, is_list: bool) -> Field:
    return Field(dtype, (None,) if is_list else ())


def _first_fault_of_field(lines: Sequence[Line], name: str, field: Field) -> str | None:
    for line in lines:
        if cause := _fault_of_value(line.values.get(name), name, field):
            return f"{line.where}: {cause}"
    return None


def _first_fault_of_line(line: Line, schema: Schema) -> str | None:
    for name, field in schema.fields.items():
        if cause := _fault_of_value(line.values.get(name), name, field):
            return cause
    return None


def _fault_of_value(value: Any, name: str, field: Field) -> str | None:
    if value is None:
        return f"it has no '{name}'"
    actual = field if value == [] and field.shape else _field_for(value)
    allowed_dtypes = {field.dtype, "int64"} if field.dtype == "float32" else {field.dtype}
    if not actual or actual.shape != field.shape or actual.dtype not in allowed_dtypes:
        quoted = str(value)[:_MAX_QUOTED_CHARACTERS]
        return f"its '{name}' is {quoted!r}, where most lines have {field}"
    if field.dtype == "string":
        return None
    limit = 2**63 if field.dtype == "int64" else tf.float32.max
    numbers = value if field.shape else [value]
    if not all(abs(number) < limit and math.isfinite(number) for number in numbers):
        return f"its '{name}' is not finite, or is too large"
    return None


def _to_tensor(values: Sequence[Any], field: Field) -> tf.Tensor | tf.RaggedTensor:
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
