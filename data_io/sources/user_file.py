"""A user's own source, named where a path to data would be: `FILE.py` or `FILE.py:ARGUMENT`."""

import importlib.util
import inspect
import sys
import types
from collections.abc import Mapping

import tensorflow as tf

from data_io.base import json_values
from data_io.base.errors import UserError
from data_io.base.splits import split_named
from data_io.sources.options import InputOptions
from data_io.sources.source import Source
from data_io.storage import files

_ENTRY_POINT = "open_splits"


def is_source_file(path: str) -> bool:
    """Returns whether `path` has the form `FILE.py` or `FILE.py:ARGUMENT`."""
    if not files.is_local(path) or not (path.endswith(".py") or ".py:" in path):
        return False
    file, _ = _parse_path(path)
    return not files.is_folder(file)


def open_splits(path: str) -> dict[str, Source]:
    """Runs the user's file, and returns the source that its `open_splits` gives for each split.

    Raises:
        UserError: If the file or its function is missing, the function does not take the
            argument, or a source's `read` disagrees with its schema.
    """
    file, arguments = _parse_path(path)
    if not files.exists(file):
        raise UserError(f"{file} does not exist. Check the path.")
    function = getattr(_import_file(file), _ENTRY_POINT, None)
    splits = None
    if callable(function):
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError as error:
            raise UserError(
                f"{file}: {_ENTRY_POINT}: {error}. Name it as {file}:ARGUMENT, or without."
            ) from error
        splits = function(*arguments)
    if not isinstance(splits, Mapping) or not all(map(split_named, splits)):
        raise UserError(
            f"{file} must define `{_ENTRY_POINT}`, which returns a Source for each of 'train', "
            "'validation' and 'test' that there is. See docs/extending.md."
        )
    for source in splits.values():
        _require_read_matches_schema(source)
    return {str(split_named(name)): source for name, source in splits.items()}


def _parse_path(path: str) -> tuple[str, list[str]]:
    """Returns the file, and the arguments for its function: one, or none."""
    stem, separator, argument = path.partition(".py:")
    return (f"{stem}.py", [argument]) if separator else (path, [])


def _import_file(file: str) -> types.ModuleType:
    # The module stays in `sys.modules`, so that AutoGraph can find the source of a lambda in it.
    name = f"lockstep_source_{json_values.json_digest(file)}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return sys.modules[name]


def _require_read_matches_schema(source: Source) -> None:
    requests = tf.data.Dataset.range(len(source)).batch(2).map(lambda indexes: (indexes, indexes))
    element = source.read(requests, InputOptions()).element_spec
    method = f"{type(source).__name__}.read"
    if not (isinstance(element, tuple) and len(element) == 2 and isinstance(element[1], Mapping)):
        raise UserError(f"{method} must give (tags, a dict of fields). See docs/extending.md.")
    for name, field in source.schema.fields.items():
        spec = element[1].get(name)
        if spec and spec.dtype == field.dtype and spec.shape[1:].is_compatible_with(field.shape):
            continue
        description = f"{spec.dtype.name}{spec.shape}" if spec else "nothing"
        raise UserError(
            f"{method} gives {description} as '{name}' for a batch, and its schema says {field} an "
            "example. Make the two agree."
        )
