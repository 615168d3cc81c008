"""Inputs to try a task's functions on, which are the same in every process and hold no user's data.

Stored runs keep the results, so the values here must never change.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from data_io.schema import BOX_EDGES, IMAGE, MASK, Example, Field, Schema

_UNKNOWN_SIZE = 3  # That of a batch or a list.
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


class Range(NamedTuple):
    """No one range suits every function, and one that is too narrow would hide a clip."""

    name: str
    low: float
    high: float
    integers_below: int


RANGES = (
    Range("probabilities", 0.05, 0.95, 2),
    Range("signed", -4, 4, 5),
    Range("pixels", 0, 255, 256),
    Range("large", -1e4, 1e4, 10_000),
)


def with_known_shape(spec: tf.TensorSpec) -> tf.TensorSpec:
    return tf.TensorSpec([_UNKNOWN_SIZE if n is None else n for n in spec.shape], spec.dtype)


def tensors(specs: Any, within: Range) -> Any:
    """For a structure of TensorSpecs."""
    generator = np.random.RandomState(0)  # NumPy promises never to change this one.
    return tf.nest.map_structure(lambda spec: _tensor(spec, within, generator), specs)


def example(schema: Schema, within: Range) -> Example:
    generator = np.random.RandomState(RANGES.index(within))
    return {
        name: _field(name, schema.fields[name], schema, within, generator)
        for name in sorted(schema.fields)
    }


def _field(
    name: str, field: Field, schema: Schema, within: Range, generator: np.random.RandomState
) -> tf.Tensor:
    if field.spec == tf.TensorSpec([], tf.string):
        size = 36 + 12 * RANGES.index(within), 60
        if name == IMAGE or field.kind == "image":
            return tf.io.encode_png(generator.randint(256, size=(*size, 3)).astype(np.uint8))
        if name == MASK:
            return tf.io.encode_png(generator.randint(2, size=(*size, 1)).astype(np.uint8))
    if name in BOX_EDGES:
        low = 0.55 if name.endswith("max") else 0.05
        within = within._replace(low=low, high=low + 0.4)
    if name == schema.label_field and schema.classes:
        within = within._replace(integers_below=len(schema.classes))
    return _tensor(field.spec, within, generator)


def _tensor(spec: tf.TensorSpec, within: Range, generator: np.random.RandomState) -> tf.Tensor:
    shape = with_known_shape(spec).shape.as_list()
    shares = generator.uniform(size=shape)
    if spec.dtype == tf.string:
        texts = [" ".join(_WORDS[int(share * len(_WORDS)) :]) for share in np.ravel(shares)]
        return tf.reshape(tf.constant(texts, tf.string), shape)
    if spec.dtype.is_floating or spec.dtype.is_complex:
        return tf.cast(np.asarray(within.low + shares * (within.high - within.low)), spec.dtype)
    below = 2 if spec.dtype.is_bool else within.integers_below
    return tf.cast(np.asarray(shares * below).astype(np.int64), spec.dtype)
