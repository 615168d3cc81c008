"""Which of the data's fields a Keras model's inputs and outputs get, and as what type."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from data_io.base.errors import UserError, abridged
from data_io.sources.source import Source
from tasks import internals

Names = Any  # Fields' names, in the structure in which `fit` would get the arrays.
USUAL_NAMES = {"x": ("x", "image", "inputs", "features"), "y": ("y", "label", "labels", "target")}
WEIGHT = "sample_weight"
_EXACT_IN_FLOAT32 = 2**24


def declared_inputs(model: Any, names: Names) -> dict[str, Any]:
    """The model's symbolic inputs, by the fields that they get."""
    inputs = declared(model, "input")
    if inputs is None:
        return {}
    by_key = inputs
    if not isinstance(inputs, Mapping):
        by_key = {one.name: one for one in tf.nest.flatten(inputs)}
    # Keras matches a dict to the inputs by name, whatever their order.
    if isinstance(names, Mapping) and by_key.keys() <= names.keys():
        names, inputs = [names[key] for key in by_key], list(by_key.values())
    return dict(zip(tf.nest.flatten(names), tf.nest.flatten(inputs), strict=False))


def integer_columns(build: Callable[[], Any], names: Names, table: Source) -> list[str]:
    """Those to give as integers to a model that does not declare its inputs.

    A table keeps all of its numbers as floats, so this goes by what the model accepts.
    """

    def accepts(integers: Sequence[str]) -> bool:
        def blank(name: str) -> tf.Tensor:
            dtype = tf.int64 if name in integers else tf.float32
            return tf.zeros([1, *table.schema.fields[name].shape], dtype)

        features = tf.nest.map_structure(blank, without_lists(names))
        with internals.Numbering(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Keras 3 warns at length of a call that fails.
            model = build()  # A call that fails may leave it half built.
            try:
                model(features, training=False)
            except Exception:
                return False
        return True

    whole, large = _whole_columns(table, tf.nest.flatten(names))
    if not whole:
        return []
    # As few as will do: a measure that is whole in training may have fractions later.
    one_more = [[*large, name] for name in whole if name not in large]
    for integers in (large, *one_more, whole):
        if accepts(integers):
            return integers
    return [name for name in large if accepts([name])]


def is_exact_integer(values: np.ndarray) -> np.ndarray:
    return (np.abs(values) < 2**53) & (values == np.floor(values))


def _whole_columns(source: Source, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those that hold only whole numbers, and those of them that float32 would round."""
    whole, large = set(names), set()
    for _, chunk in source.select(sorted(whole)).scan():
        whole = {name for name in whole if is_exact_integer(chunk[name]).all()}
        large |= {name for name in whole if (np.abs(chunk[name]) > _EXACT_IN_FLOAT32).any()}
    return sorted(whole), sorted(whole & large)


def without_lists(names: Names) -> Names:
    """tf.data would take a list for one tensor."""
    if isinstance(names, Mapping):
        return {key: without_lists(inner) for key, inner in names.items()}
    return tuple(map(without_lists, names)) if isinstance(names, list | tuple) else names


def declared(model: Any, side: str) -> Any:
    """Its symbolic inputs or outputs, in their structure. A subclassed model has none."""
    flat = getattr(model, f"{side}s", None)
    if not flat or isinstance(model, keras.Sequential | tf_keras.Sequential):
        return flat[0] if flat else None
    return getattr(model, side)


def declared_names(model: Any, side: str) -> Names:
    if isinstance(own := declared(model, side), Mapping):
        return {name: name for name in own}
    if own is None:
        return None
    flat = tf.nest.flatten(own)
    names = getattr(model, f"{side}_names", None) or [tensor.name for tensor in flat]
    return tf.nest.pack_sequence_as(own, list(names))


def matched(argument: str, own: Names, fields: Sequence[str]) -> Names:
    """The fields for the model's inputs or outputs, which have these names of their `own`."""
    wanted = tf.nest.flatten(own)
    if set(wanted) <= set(fields):
        return own
    usual = [name for name in USUAL_NAMES[argument] if name in fields]
    others = [name for name in fields if name not in (*USUAL_NAMES["y"], WEIGHT)]
    if len(wanted) == 1 and len(found := usual or others) == 1:
        return tf.nest.pack_sequence_as(own, found)
    example = tf.nest.map_structure(lambda _: "FIELD", own)
    raise UserError(
        f"Cannot tell which of the fields {abridged(fields)} are the model's {argument}"
        f"{f' ({abridged(wanted)})' * (own is not None)}. Name them: from_keras(build, "
        f"{argument}={example!r})."
    )
