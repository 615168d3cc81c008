"""Decides which of the data's fields go to a Keras model's inputs and outputs, and as what type."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from data_io.base.errors import UserError, abridged
from data_io.schema import ID, Schema
from data_io.sources.source import Source
from tasks import internals

Names = Any  # Names of fields, in the nested structure in which `fit` would get the arrays.
Side = Literal["input", "output"]

SAMPLE_WEIGHT = "sample_weight"
_USUAL_NAMES = {"x": ("x", "image", "inputs", "features"), "y": ("y", "label", "labels", "target")}
_MAX_EXACT_IN_FLOAT32 = 2**24
_MAX_EXACT_IN_FLOAT64 = 2**53


class FitArguments(NamedTuple):
    """The fields for each of the arguments of Keras's `fit`."""

    x: Names
    y: Names
    sample_weight: Names


def choose_fields(model: Any, schema: Schema, named: FitArguments) -> FitArguments:
    """Fills in the arguments for which the user has `named` no fields.

    Raises:
        UserError: If the choice is ambiguous.
    """
    fields = [name for name in schema.fields if name != ID]
    x = named.x or _match_fields("x", declared_names(model, "input"), fields)
    y = named.y
    remaining = [name for name in fields if name not in (*tf.nest.flatten(x), SAMPLE_WEIGHT)]
    has_targets = getattr(model, "loss", None) or set(remaining) & set(_USUAL_NAMES["y"])
    if y is None and has_targets:
        y = _match_fields("y", declared_names(model, "output"), remaining)
    sample_weight = named.sample_weight or (SAMPLE_WEIGHT if SAMPLE_WEIGHT in fields else None)
    return FitArguments(x, y, sample_weight)


def _match_fields(argument: str, model_names: Names, fields: Sequence[str]) -> Names:
    """Returns the fields for the model's inputs or outputs, which it calls `model_names`."""
    flat_names = tf.nest.flatten(model_names)
    if set(flat_names) <= set(fields):
        return model_names
    candidates = [name for name in _USUAL_NAMES[argument] if name in fields]
    if not candidates:
        candidates = [name for name in fields if name not in (*_USUAL_NAMES["y"], SAMPLE_WEIGHT)]
    if len(flat_names) == 1 and len(candidates) == 1:
        return tf.nest.pack_sequence_as(model_names, candidates)
    wanted = argument if model_names is None else f"{argument} ({abridged(flat_names)})"
    example = tf.nest.map_structure(lambda _: "FIELD", model_names)
    raise UserError(
        f"Cannot tell which of the fields {abridged(fields)} are the model's {wanted}. "
        f"Name them: from_keras(build, {argument}={example!r})."
    )


def declared_tensors(model: Any, side: Side) -> Any:
    """Returns a model's symbolic inputs or outputs in their structure. A subclass has None."""
    flat = getattr(model, f"{side}s", None)
    if not flat:
        return None
    if isinstance(model, keras.Sequential | tf_keras.Sequential):
        return flat[0]
    return getattr(model, side)


def declared_names(model: Any, side: Side) -> Names:
    """Returns the names of `declared_tensors`, in the same structure."""
    tensors = declared_tensors(model, side)
    if tensors is None:
        return None
    if isinstance(tensors, Mapping):
        return {name: name for name in tensors}
    names = getattr(model, f"{side}_names", None)
    if not names:
        names = [tensor.name for tensor in tf.nest.flatten(tensors)]
    return tf.nest.pack_sequence_as(tensors, list(names))


def inputs_by_field(model: Any, x: Names) -> dict[str, Any]:
    """Returns the model's symbolic inputs, by the field of `x` that each one gets."""
    inputs = declared_tensors(model, "input")
    if inputs is None:
        return {}
    by_name = inputs
    if not isinstance(inputs, Mapping):
        by_name = {tensor.name: tensor for tensor in tf.nest.flatten(inputs)}
    # Keras matches a dict to the inputs by name, whatever their order.
    if isinstance(x, Mapping) and by_name.keys() <= x.keys():
        x = [x[name] for name in by_name]
        inputs = list(by_name.values())
    return dict(zip(tf.nest.flatten(x), tf.nest.flatten(inputs), strict=False))


def lists_to_tuples(names: Names) -> Names:
    """Replaces the lists in a structure, since tf.data would take a list for one tensor."""
    if isinstance(names, Mapping):
        return {key: lists_to_tuples(value) for key, value in names.items()}
    if isinstance(names, list | tuple):
        return tuple(map(lists_to_tuples, names))
    return names


def integer_columns(build: Callable[[], Any], x: Names, table: Source) -> list[str]:
    """Returns the columns to give as integers to a model that does not declare its inputs.

    A table keeps all of its numbers as floats, so this tries out what the model accepts.
    """

    def accepts(integers: Sequence[str]) -> bool:
        def zeros(name: str) -> tf.Tensor:
            dtype = tf.int64 if name in integers else tf.float32
            return tf.zeros([1, *table.schema.fields[name].shape], dtype)

        return _can_be_called(build, tf.nest.map_structure(zeros, lists_to_tuples(x)))

    whole, large = _whole_number_columns(table, tf.nest.flatten(x))
    if not whole:
        return []
    # Take as few as will do: a measurement that is whole in training may have fractions later.
    large_and_one_more = [[*large, name] for name in whole if name not in large]
    for integers in (large, *large_and_one_more, whole):
        if accepts(integers):
            return integers
    return [name for name in large if accepts([name])]


def _can_be_called(build: Callable[[], Any], features: Any) -> bool:
    with internals.SeparateNumbering(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras 3 warns at length of a call that fails.
        model = build()  # A new one each time, since a call that fails may leave it half built.
        try:
            model(features, training=False)
        except Exception:
            return False
    return True


def is_exact_integer(values: np.ndarray) -> np.ndarray:
    """Returns a mask of the float64 values that are whole, and too small to have been rounded."""
    return (np.abs(values) < _MAX_EXACT_IN_FLOAT64) & (values == np.floor(values))


def _whole_number_columns(source: Source, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the columns with only whole numbers, and those of them that float32 would round."""
    whole = set(names)
    large = set()
    for _, chunk in source.select(sorted(whole)).scan():
        whole = {name for name in whole if is_exact_integer(chunk[name]).all()}
        large |= {name for name in whole if (np.abs(chunk[name]) > _MAX_EXACT_IN_FLOAT32).any()}
    return sorted(whole), sorted(whole & large)
