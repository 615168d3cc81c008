"""A classifier's heads, which turn feature maps into logits, and a layer that evens exposure."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras import layers

from tasks.models.layers import upsample
from tasks.protocols import UNQUANTIZED

_WIDTH = 64
_GAIN = 4.0  # Scales the logits, since a new head must grow confident in a few hundred small steps.


def by_mean(maps: Sequence[tf.Tensor], class_count: int, dropout: float) -> tf.Tensor:
    """Builds the usual head: a dense layer on the mean of the coarsest map."""
    features = layers.Dropout(dropout)(layers.GlobalAveragePooling2D()(maps[-1]))
    return layers.Dense(class_count, name="head")(features)


def by_strongest(
    maps: Sequence[tf.Tensor], class_count: int, dropout: float, normal: int | None
) -> tf.Tensor:
    """Builds a head for small defects, which would be lost in a mean and in the coarsest map.

    It classifies each position of two finer maps, and pools those logits. The logit of the class
    with the index `normal` is always 0: an image is normal if it shows no other class.
    """
    finer_maps = maps[-3:-1] or maps
    features = None
    for index, feature_map in enumerate(reversed(finer_maps)):
        lateral = layers.Conv2D(_WIDTH, 1, name=f"lateral{index}")(feature_map)
        if features is None:
            features = lateral
        else:
            height, width = lateral.shape[1:3]
            features = lateral + upsample(features)[:, :height, :width]
    features = layers.Conv2D(_WIDTH, 3, padding="same", activation="relu", name="merge")(features)
    initializer = tf_keras.initializers.RandomNormal(stddev=0.01)
    head = layers.Conv2D(class_count, 1, kernel_initializer=initializer, name="head")
    logit_map = head(layers.Dropout(dropout)(features))
    gains = [0.0 if index == normal else _GAIN for index in range(class_count)]
    return _Strongest(gains)(logit_map)


class _Strongest(layers.Layer):
    """Pools by the maximum, which finds a pinhole, plus the mean, which finds a stain."""

    def __init__(self, gains: Sequence[float], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._gains = tuple(gains)

    def call(self, logit_map: tf.Tensor) -> tf.Tensor:
        with tf.name_scope(UNQUANTIZED):
            values = tf.cast(logit_map, tf.float32)
            return (tf.reduce_max(values, [1, 2]) + tf.reduce_mean(values, [1, 2])) * self._gains


class Standardized(layers.Layer):
    """Shifts and scales each example to a mean of 0 and a standard deviation of 1."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        axes = list(range(1, inputs.shape.rank))
        with tf.name_scope(UNQUANTIZED):
            values = tf.cast(inputs, tf.float32)
            centred = values - tf.reduce_mean(values, axes, keepdims=True)
            variance = tf.reduce_mean(centred * centred, axes, keepdims=True)
            return tf.cast(centred * tf.math.rsqrt(variance + 1e-3), inputs.dtype)
