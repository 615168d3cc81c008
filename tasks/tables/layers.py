"""The layers that turn a table's columns into what a plain network learns well from."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

_SOFT_LIMIT = 3.0
# Adam moves every weight at about one pace. These few have far to go, and so are scaled up.
_GAP_PACE, _GAIN_PACE, _EMBEDDING_PACE = 4.0, 8.0, 8.0


def softly_clipped(values: tf.Tensor) -> tf.Tensor:
    """Nearly unchanged about zero, and never beyond 3."""
    return values * tf.math.rsqrt(1 + tf.square(values / _SOFT_LIMIT))


class Numbers(tf_keras.layers.Layer):
    """For each column, a few learnt curves that bend at its quantiles, and a value for a gap.

    So a skewed column is resolved where its values lie, and a step is as easy to learn as a slope.
    After Gorishniy et al., "On embeddings for numerical features in tabular deep learning".
    """

    def __init__(self, knots: Sequence[Sequence[float]], width: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)  # In 16 bits, neighbouring knots would merge.
        columns, bins = len(knots), max(1, *(len(own) - 1 for own in knots))
        self._lefts, self._slopes = np.zeros((2, columns, bins), np.float32)
        for nth, own in enumerate(knots):
            self._lefts[nth, : len(own) - 1] = own[:-1]
            self._slopes[nth, : len(own) - 1] = 1 / np.diff(own)
        # At the median, which also stands in for a gap, the curves are zero.
        self._at_the_median = np.clip(-self._lefts * self._slopes, 0, 1)
        start = tf_keras.initializers.RandomNormal(stddev=0.5)
        self.lines = self.add_weight("lines", [columns, width], initializer=start)
        self.bends = self.add_weight("bends", [columns, bins + 1, width], initializer="zeros")
        self.gains = self.add_weight("gains", [columns], initializer="zeros")

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        values, gaps = (part[..., None] for part in inputs)
        passed = tf.clip_by_value((values - self._lefts) * self._slopes, 0, 1) - self._at_the_median
        bent = tf.einsum("ncb,cbw->ncw", tf.concat([passed, gaps * _GAP_PACE], axis=2), self.bends)
        gains = tf.exp(_GAIN_PACE * self.gains)[:, None]  # They soon mute a column of noise.
        curves = (softly_clipped(values) * self.lines + bent) * gains
        return tf.reshape(curves, [-1, self.lines.shape.num_elements()])


class Categories(tf_keras.layers.Layer):
    """Embeddings that start at zero, so that one which is seldom met says little."""

    def __init__(self, rows: int, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.table = self.add_weight("table", [rows, width], initializer="zeros")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        found = tf.gather(self.table, inputs) * _EMBEDDING_PACE
        return tf.reshape(found, [-1, inputs.shape[1] * self.table.shape[1]])
