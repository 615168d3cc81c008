"""Inputs to try a task's functions on, which are the same in every process and hold no user's data.

Stored runs keep the results, so the values here must never change.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from data_io.schema import BOX_EDGES, IMAGE, MASK, Example, Field, Schema

_UNKNOWN_SIZE = 3  # For an axis of unknown length, such as the batch.
_WORDS = [
    "The",
    "quick,",
    "brown",
    "FOX",
    "is",
    "not",
    "a",
    "dog!",
    "it",
    "was",
    "42",
    "(or",
    "3.5)",
    "Zoë's",
    "<b>",
]


class ValueRange(NamedTuple):
    """Several are tried: no one range suits every function, and a narrow one would hide a clip."""

    name: str
    low: float
    high: float
    integers_below: int


RANGES = (
    ValueRange("probabilities", 0.05, 0.95, 2),
    ValueRange("signed", -4, 4, 5),
    ValueRange("pixels", 0, 255, 256),
    ValueRange("large", -1e4, 1e4, 10_000),
)


def with_known_shape(spec: tf.TensorSpec) -> tf.TensorSpec:
    shape = [_UNKNOWN_SIZE if size is None else size for size in spec.shape]
    return tf.TensorSpec(shape, spec.dtype)


def tensors(specs: Any, value_range: ValueRange) -> Any:
    """Synthetic values for a structure of TensorSpecs."""
    generator = np.random.RandomState(0)  # NumPy promises never to change this one.
    return tf.nest.map_structure(lambda spec: _tensor(spec, value_range, generator), specs)


def example(schema: Schema, value_range: ValueRange) -> Example:
    """A synthetic example with the fields of `schema`."""
    generator = np.random.RandomState(RANGES.index(value_range))
    return {
        name: _field(name, schema.fields[name], schema, value_range, generator)
        for name in sorted(schema.fields)
    }


def _field(
    name: str,
    field: Field,
    schema: Schema,
    value_range: ValueRange,
    generator: np.random.RandomState,
) -> tf.Tensor:
    if field.spec == tf.TensorSpec([], tf.string):
        size = (36 + 12 * RANGES.index(value_range), 60)  # Height and width.
        if name == IMAGE or field.kind == "image":
            return tf.io.encode_png(generator.randint(256, size=(*size, 3)).astype(np.uint8))
        if name == MASK:
            return tf.io.encode_png(generator.randint(2, size=(*size, 1)).astype(np.uint8))
    if name in BOX_EDGES:
        low = 0.55 if name.endswith("max") else 0.05
        value_range = value_range._replace(low=low, high=low + 0.4)
    if name == schema.label_field and schema.classes:
        value_range = value_range._replace(integers_below=len(schema.classes))
    return _tensor(field.spec, value_range, generator)


def _tensor(
    spec: tf.TensorSpec, value_range: ValueRange, generator: np.random.RandomState
) -> tf.Tensor:
    shape = with_known_shape(spec).shape.as_list()
    fractions = generator.uniform(size=shape)
    if spec.dtype == tf.string:
        texts = [
            " ".join(_WORDS[int(fraction * len(_WORDS)) :]) for fraction in np.ravel(fractions)
        ]
        return tf.reshape(tf.constant(texts, tf.string), shape)
    if spec.dtype.is_floating or spec.dtype.is_complex:
        values = value_range.low + fractions * (value_range.high - value_range.low)
        return tf.cast(np.asarray(values), spec.dtype)
    limit = 2 if spec.dtype.is_bool else value_range.integers_below
    return tf.cast(np.asarray(fractions * limit).astype(np.int64), spec.dtype)
