"""The pieces that the image networks share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from tf_keras import layers

from data_io.base.errors import require_choice

# From normalised images to feature maps, each half the size of the one before.
Backbone = Callable[[tf.Tensor], Sequence[tf.Tensor]]

NORMS = ("auto", "batch", "sync", "frozen", "group")
NORM_MOMENTUM, NORM_EPSILON = 0.9, 1e-5
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def normalize_pixels(images: tf.Tensor) -> tf.Tensor:
    """Part of the model, so that batches cross to the device as uint8, a quarter of the bytes."""
    pairs = list(zip(_IMAGENET_MEAN, _IMAGENET_DEVIATION, strict=True))
    scale = [1 / (255 * deviation) for _, deviation in pairs]
    offset = [-mean / deviation for mean, deviation in pairs]
    # For a whole row, since a CPU is slow to broadcast over a last axis of three.
    rows = (
        np.tile(np.array(part, np.float32), (images.shape[-2] or 1, 1)) for part in (scale, offset)
    )
    return layers.Rescaling(*rows)(images)


def doubled(features: tf.Tensor) -> tf.Tensor:
    """As UpSampling2D does, but XLA cannot compile that layer's gradient on every device."""
    _, height, width, channels = features.shape
    tiled = tf.tile(tf.reshape(features, [-1, 1, width, channels]), [1, 2, 1, 2])
    return tf.reshape(tiled, [-1, 2 * height, 2 * width, channels])


def _group_norm(channels: int, name: str) -> layers.Layer:
    """Not a subclass, since stored runs describe Keras's layer."""
    norm = layers.GroupNormalization(math.gcd(8, channels), epsilon=NORM_EPSILON, name=name)
    usual = norm.call

    def call(inputs: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        batch, *sizes = inputs.shape
        if batch is not None or None in sizes:
            return usual(inputs, mask)
        # In an export, Keras's own has five axes of unknown size, which TFLite cannot broadcast.
        grouped = tf.reshape(
            inputs, [-1, math.prod(sizes[:-1]), norm.groups, channels // norm.groups]
        )
        mean, variance = tf.nn.moments(tf.cast(grouped, tf.float32), [1, 3], keepdims=True)
        plain = (tf.cast(grouped, tf.float32) - mean) * tf.math.rsqrt(variance + NORM_EPSILON)
        return tf.cast(tf.reshape(plain, [-1, *sizes]), inputs.dtype) * norm.gamma + norm.beta

    norm.call = call
    return norm


def make_norm(kind: str, channels: int, name: str) -> layers.Layer:
    require_choice("norm", kind, NORMS)
    if kind == "group":
        return _group_norm(channels, name)
    norm = layers.BatchNormalization(
        momentum=NORM_MOMENTUM,
        epsilon=NORM_EPSILON,
        synchronized=kind == "sync",
        trainable=kind != "frozen",
        name=name,
    )
    norm.synchronize_if_possible = kind == "auto"  # The trainer knows whether it is.
    return norm


class ConvNorm(layers.Layer):
    """A convolution and its normalisation, padded equally on all sides as PyTorch does.

    With a stride, TensorFlow's `same` pads only after, which shifts imported weights by a pixel.
    """

    def __init__(
        self, channels: int, kernel: int, stride: int, norm: str, relu: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._padding = kernel // 2 if stride > 1 else 0
        self._relu = relu
        self.conv = layers.Conv2D(
            channels,
            kernel,
            stride,
            "valid" if stride > 1 else "same",
            use_bias=False,
            kernel_initializer=tf_keras.initializers.HeNormal(),
            name="conv",
        )
        self.norm = make_norm(norm, channels, "norm")

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if self._padding:
            inputs = tf.pad(inputs, [[0, 0], *[[self._padding] * 2] * 2, [0, 0]])
        outputs = self.norm(self.conv(inputs), training=training)
        return tf.nn.relu(outputs) if self._relu else outputs


class Stage(layers.Layer):
    """Halves the resolution, then refines it with further convolutions."""

    def __init__(self, channels: int, depth: int, norm: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = [
            ConvNorm(channels, 3, 1 if nth else 2, norm, name=f"unit{nth}") for nth in range(depth)
        ]

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        for unit in self.units:
            inputs = unit(inputs, training=training)
        return inputs
