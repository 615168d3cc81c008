"""The layers that the image networks share."""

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
NORM_MOMENTUM = 0.9
NORM_EPSILON = 1e-5
_MAX_GROUPS = 8
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225])


def normalize_pixels(images: tf.Tensor) -> tf.Tensor:
    """Normalises uint8 RGB pixels by ImageNet's statistics.

    It is part of the model, so that batches cross to the device as uint8: a quarter of the bytes.
    """
    scale = (1 / (255 * _IMAGENET_DEVIATION)).astype(np.float32)
    offset = (-_IMAGENET_MEAN / _IMAGENET_DEVIATION).astype(np.float32)
    # Both are repeated for a whole row, since a CPU is slow to broadcast over a last axis of three.
    repeats = (images.shape[-2] or 1, 1)
    return layers.Rescaling(np.tile(scale, repeats), np.tile(offset, repeats))(images)


def upsample(features: tf.Tensor) -> tf.Tensor:
    """Doubles the height and width as UpSampling2D does, whose gradient XLA cannot always build."""
    _, height, width, channels = features.shape
    tiled = tf.tile(tf.reshape(features, [-1, 1, width, channels]), [1, 2, 1, 2])
    return tf.reshape(tiled, [-1, 2 * height, 2 * width, channels])


def make_norm(kind: str, channels: int, name: str) -> layers.Layer:
    """Makes a normalisation layer.

    Args:
        kind: "group" for GroupNorm, "batch" for BatchNorm over each virtual batch, or "frozen" for
            BatchNorm that keeps the statistics and weights that it has. "sync" and "auto" differ
            from "batch" only in a stored run that has no virtual batches.
        channels: The number of channels to normalise.
        name: The layer's name.

    Raises:
        UserError: If `kind` is none of those.
    """
    require_choice("norm", kind, NORMS)
    if kind == "group":
        return _make_group_norm(channels, name)
    norm = layers.BatchNormalization(
        momentum=NORM_MOMENTUM,
        epsilon=NORM_EPSILON,
        synchronized=kind == "sync",
        trainable=kind != "frozen",
        name=name,
    )
    norm.synchronize_if_possible = kind == "auto"  # The trainer knows whether it is possible.
    return norm


def _make_group_norm(channels: int, name: str) -> layers.Layer:
    """Makes Keras's GroupNormalization, with a `call` that TFLite can convert.

    It is not a subclass, because stored runs describe Keras's own layer.
    """
    groups = math.gcd(_MAX_GROUPS, channels)
    norm = layers.GroupNormalization(groups, epsilon=NORM_EPSILON, name=name)
    keras_call = norm.call

    def call(inputs: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        batch_size, *shape = inputs.shape
        if batch_size is not None or None in shape:
            return keras_call(inputs, mask)
        # In an export, Keras's call has five axes of unknown size, which TFLite cannot broadcast.
        grouped = tf.reshape(inputs, [-1, math.prod(shape[:-1]), groups, channels // groups])
        mean, variance = tf.nn.moments(tf.cast(grouped, tf.float32), [1, 3], keepdims=True)
        normalized = (tf.cast(grouped, tf.float32) - mean) * tf.math.rsqrt(variance + NORM_EPSILON)
        return tf.cast(tf.reshape(normalized, [-1, *shape]), inputs.dtype) * norm.gamma + norm.beta

    norm.call = call
    return norm


class ConvNorm(layers.Layer):
    """A convolution, its normalisation and perhaps a ReLU, padded on all sides as PyTorch does.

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
            both_sides = [self._padding, self._padding]
            inputs = tf.pad(inputs, [[0, 0], both_sides, both_sides, [0, 0]])
        outputs = self.norm(self.conv(inputs), training=training)
        return tf.nn.relu(outputs) if self._relu else outputs


class Stage(layers.Layer):
    """A stack of `depth` 3x3 convolutions, the first of which halves the resolution."""

    def __init__(self, channels: int, depth: int, norm: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = [
            ConvNorm(channels, 3, 2 if index == 0 else 1, norm, name=f"unit{index}")
            for index in range(depth)
        ]

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        for unit in self.units:
            inputs = unit(inputs, training=training)
        return inputs
