"""The rows of a table to predict on, read as training's were, and each with its ids."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from data_io import dataset, discover
from data_io.base.errors import Faults, UserError, abridged
from data_io.formats.listing import Listing
from data_io.schema import Field, Schema
from data_io.sources.source import Source
from data_io.unlabelled import Input


def read(
    path: str,
    split: str | None,
    specs: Mapping[str, tf.TensorSpec],
    options: dataset.DataOptions,
    faults: Faults,
    trained: Schema,
) -> tuple[Iterator[Input], int]:
    """As `unlabelled.read_inputs`, for a model that takes the `trained` columns."""
    hints = dataclasses.replace(dataset.for_other_data(options.hints(), trained), tabular=True)
    found = discover.discover(path, options.fields, faults if options.skip_bad else Faults(), hints)
    if isinstance(found, Listing) or not all(x.schema.is_table for x in found.values()):
        raise UserError(
            f"{path} is no table, and the model takes the columns {abridged(specs)}. Give a CSV or "
            "a Parquet file."
        )
    sources = {"": dataset.pick(found, split)} if split else found
    for source in sources.values():
        if absent := [name for name in specs if name not in source.schema.fields]:
            raise UserError(
                f"{path} lacks columns that the model takes: {abridged(absent)}. It has: "
                f"{abridged(source.schema.fields)}. Add them, empty if they are not known."
            )
        dataset.conform(source, trained, path).check()
    prefixes = {name: f"{name}/" if len(sources) > 1 else "" for name in sources}
    rows = (row for name in sources for row in _rows(sources[name], specs, prefixes[name], trained))
    return rows, sum(map(len, sources.values()))


def _rows(
    source: Source, specs: Mapping[str, tf.TensorSpec], prefix: str, trained: Schema
) -> Iterator[Input]:
    fields = source.schema.fields
    ids = [x for x in fields if x in (*source.schema.ids, *trained.ids) and not fields[x].shape]
    for indexes, chunk in source.select(dict.fromkeys([*specs, *ids])).scan():
        given = {name: _as_taken(chunk[name], fields[name], specs[name]) for name in specs}
        names = {name: _as_written(chunk[name], fields[name]) for name in ids}
        for nth, number in enumerate(source.row_numbers(indexes).tolist()):
            yield Input(
                f"{prefix}{number}" if prefix else number,
                {name: values[nth] for name, values in given.items()},
                {name: values[nth] for name, values in names.items()},
            )


def _as_taken(values: np.ndarray, field: Field, spec: tf.TensorSpec) -> np.ndarray:
    """An export takes dates and booleans as text."""
    if spec.dtype != tf.string or field.dtype == "string":
        return values
    if field.family == "date":
        texts = np.datetime_as_string(np.round(values * 1000).astype("datetime64[ms]"))
    else:
        texts = np.where(values == 1, "true", "false")
    return np.where(np.isnan(values), "", texts).astype(bytes).astype(object)


def _as_written(values: np.ndarray, field: Field) -> list[Any]:
    if field.dtype == "string":
        return [content.decode(errors="replace") for content in values]
    return [None if np.isnan(x) else int(x) if x.is_integer() else x for x in values.tolist()]
