"""A user's own source, named where a path to data would be: `FILE.py` or `FILE.py:ARGUMENT`."""

import importlib.util
import inspect
import sys
from collections.abc import Mapping

import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.splits import split_named
from data_io.sources.source import InputOptions, Source
from data_io.storage import files

_FUNCTION = "open_splits"


def names_one(path: str) -> bool:
    return files.is_local(path) and ".py:" in f"{path}:" and not files.is_folder(_parts(path)[0])


def open_splits(path: str) -> dict[str, Source]:
    file, arguments = _parts(path)
    if not files.exists(file):
        raise UserError(f"{file} does not exist. Check the path.")
    # A module that stays, in which AutoGraph can find the source of a lambda.
    name = f"lockstep_source_{files.digest(file)}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    spec.loader.exec_module(sys.modules.setdefault(name, importlib.util.module_from_spec(spec)))
    splits = None
    if callable(function := getattr(sys.modules[name], _FUNCTION, None)):
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError as error:
            raise UserError(
                f"{file}: {_FUNCTION}: {error}. Name it as {file}:ARGUMENT, or without."
            ) from error
        splits = function(*arguments)
    if not isinstance(splits, Mapping) or not all(map(split_named, splits)):
        raise UserError(
            f"{file} must define `{_FUNCTION}`, which returns a Source for each of 'train', "
            "'validation' and 'test' that there is. See docs/extending.md."
        )
    for source in splits.values():
        _require_as_declared(source)
    return {str(split_named(name)): source for name, source in splits.items()}


def _require_as_declared(source: Source) -> None:
    numbers = tf.data.Dataset.range(len(source)).batch(2)
    given = source.read(numbers.map(lambda some: (some, some)), InputOptions()).element_spec
    where = f"{type(source).__name__}.read"
    if not (isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping)):
        raise UserError(f"{where} must give (tags, a dict of fields). See docs/extending.md.")
    for name, field in source.schema.fields.items():
        found = given[1].get(name)
        if not (
            found and found.dtype == field.dtype and found.shape[1:].is_compatible_with(field.shape)
        ):
            shown = f"{found.dtype.name}{found.shape}" if found else "nothing"
            raise UserError(
                f"{where} gives {shown} as '{name}' for a batch, and its schema says {field} an "
                "example. Make the two agree."
            )


def _parts(path: str) -> tuple[str, list[str]]:
    stem, has_argument, argument = path.partition(".py:")
    return (f"{stem}.py", [argument]) if has_argument else (path, [])
