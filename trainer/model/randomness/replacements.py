"""For each of TensorFlow's random ops, a deterministic way to draw from the same distribution.

The tables go by the op's type, without `Stateless` before it or a version after it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from trainer.model.randomness import noise

RandomBits = Callable[[Any], tf.Tensor]  # From a shape to random uint32 of that shape.


def _uniform(op: tf.Operation, bits: RandomBits) -> tf.Tensor:
    return noise.uniform(bits(op.inputs[0]), op.outputs[0].dtype)


def _normal(op: tf.Operation, bits: RandomBits) -> tf.Tensor:
    return noise.normal(bits(op.inputs[0]), op.outputs[0].dtype)


def _truncated_normal(op: tf.Operation, bits: RandomBits) -> tf.Tensor:
    return noise.normal(bits(op.inputs[0]), op.outputs[0].dtype, is_truncated=True)


def _integers(op: tf.Operation, bits: RandomBits) -> tf.Tensor:
    return noise.integers(bits(op.inputs[0]), op.outputs[0].dtype)


def _integers_in_range(op: tf.Operation, bits: RandomBits) -> tf.Tensor:
    minval, maxval = op.inputs[-2:]
    return noise.integers_in_range(bits(op.inputs[0]), minval, maxval)


def _categorical(op: tf.Operation, bits: RandomBits) -> tf.Tensor:
    logits, sample_count = op.inputs[:2]
    return noise.categorical(bits([tf.shape(logits)[0], sample_count]), logits, op.outputs[0].dtype)


# Each element of the result needs only its own bits, so each example can have its own seed.
FROM_BITS: dict[str, Callable[[tf.Operation, RandomBits], tf.Tensor]] = {
    "RandomUniform": _uniform,
    "RandomStandardNormal": _normal,
    "RandomNormal": _normal,
    "TruncatedNormal": _truncated_normal,
    "RandomUniformFullInt": _integers,
    "RandomUniformInt": _integers_in_range,
    "Multinomial": _categorical,
}

# Quicker than `FROM_BITS` where there is only one example.
STATELESS_OPS = {
    "RandomUniform": tf.raw_ops.StatelessRandomUniform,
    "RandomStandardNormal": tf.raw_ops.StatelessRandomNormal,
    "TruncatedNormal": tf.raw_ops.StatelessTruncatedNormal,
}


def _shuffle(op: tf.Operation, seed: tf.Tensor) -> tf.Tensor:
    values = op.inputs[0]
    return tf.gather(values, tf.argsort(tf.random.stateless_uniform(tf.shape(values)[:1], seed)))


def _gamma(op: tf.Operation, seed: tf.Tensor) -> tf.Tensor:
    dtype = op.outputs[0].dtype
    return tf.random.stateless_gamma(_sample_shape(op), seed, op.inputs[1], dtype=dtype)


def _poisson(op: tf.Operation, seed: tf.Tensor) -> tf.Tensor:
    return tf.random.stateless_poisson(_sample_shape(op), seed, op.inputs[1], op.outputs[0].dtype)


def _sample_shape(op: tf.Operation) -> tf.Tensor:
    """The stateful ops append the shape of their parameter, and the stateless ones do not."""
    return tf.concat([tf.cast(op.inputs[0], tf.int32), tf.shape(op.inputs[1])], 0)


def _random_crop(op: tf.Operation, seed: tf.Tensor) -> Sequence[tf.Tensor]:
    size, regions, min_covered = op.inputs
    names = ("aspect_ratio_range", "area_range", "max_attempts", "use_image_if_no_bounding_boxes")
    options = {name: op.get_attr(name) for name in names}
    return tf.image.stateless_sample_distorted_bounding_box(
        size, regions, seed, min_covered, **options
    )


# The whole result comes from a single seed.
FROM_ONE_SEED: dict[str, Callable[[tf.Operation, tf.Tensor], Any]] = {
    "RandomShuffle": _shuffle,
    "RandomGamma": _gamma,
    "RandomPoisson": _poisson,
    "SampleDistortedBoundingBox": _random_crop,
}
