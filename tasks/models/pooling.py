"""From a backbone's feature maps to an image's logits."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras import layers

from tasks.models.layers import doubled
from tasks.protocols import UNQUANTIZED

_WIDTH = 64
_GAIN = 4.0  # A new head must grow sure within a few hundred small steps.


def by_mean(maps: Sequence[tf.Tensor], classes: int, dropout: float) -> tf.Tensor:
    features = layers.Dropout(dropout)(layers.GlobalAveragePooling2D()(maps[-1]))
    return layers.Dense(classes, name="head")(features)


def by_strongest(
    maps: Sequence[tf.Tensor], classes: int, dropout: float, normal: int | None
) -> tf.Tensor:
    """A small defect is lost in a mean, and in the coarsest map. So each place of two finer maps is
    classified. The `normal` class has no look of its own: it is what shows no other.
    """
    features = None
    for nth, one in enumerate(reversed(maps[-3:-1] or maps)):
        lateral = layers.Conv2D(_WIDTH, 1, name=f"lateral{nth}")(one)
        height, width = lateral.shape[1:3]
        features = lateral if features is None else lateral + doubled(features)[:, :height, :width]
    features = layers.Conv2D(_WIDTH, 3, padding="same", activation="relu", name="merge")(features)
    small = tf_keras.initializers.RandomNormal(stddev=0.01)
    places = layers.Conv2D(classes, 1, kernel_initializer=small, name="head")(
        layers.Dropout(dropout)(features)
    )
    return _Strongest([_GAIN * (nth != normal) for nth in range(classes)])(places)


class _Strongest(layers.Layer):
    """The maximum finds a pinhole, and the mean a stain."""

    def __init__(self, gains: Sequence[float], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._gains = tuple(gains)

    def call(self, places: tf.Tensor) -> tf.Tensor:
        with tf.name_scope(UNQUANTIZED):
            values = tf.cast(places, tf.float32)
            return (tf.reduce_max(values, [1, 2]) + tf.reduce_mean(values, [1, 2])) * self._gains


class Standardized(layers.Layer):
    """Each example to a mean of 0 and a deviation of 1."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        axes = list(range(1, inputs.shape.rank))
        with tf.name_scope(UNQUANTIZED):
            values = tf.cast(inputs, tf.float32)
            centred = values - tf.reduce_mean(values, axes, keepdims=True)
            variance = tf.reduce_mean(centred * centred, axes, keepdims=True)
            return tf.cast(centred * tf.math.rsqrt(variance + 1e-3), inputs.dtype)
