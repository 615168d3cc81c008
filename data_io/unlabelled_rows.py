"""The rows of a table to predict on, read as the training table was, and each with its ids."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from data_io import dataset
from data_io.base.errors import Faults, UserError, abridged
from data_io.base.optional import with_defaults
from data_io.formats.listing import Listing
from data_io.input_batches import InputBatch, InputPart, numbered_ids
from data_io.schema import Field, Schema
from data_io.sources.protocols import Columnar
from data_io.sources.source import Source
from data_io.unlabelled import sources_by_id_prefix


def open_table(
    data: dataset.Data,
    split: str | None,
    specs: Mapping[str, tf.TensorSpec],
    options: dataset.DataOptions,
    faults: Faults,
    trained: Schema,
) -> dict[str, Source]:
    """Opens the table that a model is to predict on.

    Args:
        data: The table.
        split: The split to read, or None for all.
        specs: The model's inputs, by the name of their column.
        options: How to read the table.
        faults: Is told of each bad row.
        trained: The schema of the table that the model was trained on.

    Returns:
        Each split, under the prefix of its rows' ids.

    Raises:
        UserError: If the data is not a table, or a column that the model takes is missing or bad.
    """
    hints = dataset.hints_for_other_data(options.hints(), trained)
    hints = dataclasses.replace(hints, tabular=True)
    reading_faults = faults if options.skip_bad else Faults()
    splits = dataset.open_unpacked(data, options, reading_faults, hints)
    path = dataset.describe(data)
    if isinstance(splits, Listing) or not all(source.schema.is_table for source in splits.values()):
        raise UserError(
            f"{path} is not a table, and the model takes the columns {abridged(specs)}. Give a "
            "CSV or a Parquet file, or in Python a DataFrame."
        )
    sources = sources_by_id_prefix(splits, split)
    for source in sources.values():
        if absent := [name for name in specs if name not in source.schema.fields]:
            raise UserError(
                f"{path} lacks columns that the model takes: {abridged(absent)}. It has: "
                f"{abridged(source.schema.fields)}. Add or rename them."
            )
        dataset.conform_to_schema(source, trained, path).check()
    return sources


def table_part(
    source: Source, specs: Mapping[str, tf.TensorSpec], id_prefix: str, trained: Schema
) -> InputPart:
    """Returns the rows of one of the splits that `open_table` returned."""
    fields = source.schema.fields
    known_ids = (*source.schema.ids, *trained.ids)
    id_columns = [name for name, field in fields.items() if name in known_ids and not field.shape]

    def read(wanted: range) -> Iterator[InputBatch]:
        for indexes, chunk in source.select(dict.fromkeys([*specs, *id_columns])).scan(wanted):
            yield InputBatch(
                indexes,
                numbered_ids(id_prefix, with_defaults(source, Columnar).row_numbers(indexes)),
                {name: _as_model_input(chunk[name], fields[name], specs[name]) for name in specs},
                {name: chunk[name] for name in id_columns},
            )

    return InputPart(len(source), read)


def _as_model_input(values: np.ndarray, field: Field, spec: tf.TensorSpec) -> np.ndarray:
    """Turns dates and booleans, which a table stores as numbers, into the text an export takes."""
    if spec.dtype != tf.string or field.dtype == "string":
        return values
    if field.family == "date":
        milliseconds = np.round(values * 1000)
        texts = np.datetime_as_string(milliseconds.astype("datetime64[ms]"))
    else:
        texts = np.where(values == 1, "true", "false")
    return np.where(np.isnan(values), "", texts).astype(bytes).astype(object)
