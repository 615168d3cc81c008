"""The layers that embed a table's columns, so that a plain network learns well from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

_SOFT_LIMIT = 3.0
# Adam moves every weight at about the same pace. These weights have far to go, so their effect is
# scaled up.
_MISSING_SCALE = 4.0
_GAIN_SCALE = 8.0
_EMBEDDING_SCALE = 8.0


def soft_clip(values: tf.Tensor) -> tf.Tensor:
    """Squashes values into (-3, 3), and leaves those near zero nearly unchanged."""
    return values * tf.math.rsqrt(1 + tf.square(values / _SOFT_LIMIT))


class Numbers(tf_keras.layers.Layer):
    """Embeds each numeric column by learnt piecewise-linear curves that bend at its quantiles.

    So a skewed column is resolved where its values lie, and a step is as easy to learn as a slope.
    A missing value has an embedding of its own. After Gorishniy et al., "On embeddings for
    numerical features in tabular deep learning".

    Args:
        knots: For each column, the rising values at which its curves bend.
        width: The number of curves for each column.
    """

    def __init__(self, knots: Sequence[Sequence[float]], width: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)  # In 16 bits, neighbouring knots would merge.
        columns = len(knots)
        bins = max(1, *(len(column_knots) - 1 for column_knots in knots))
        self._bin_starts = np.zeros((columns, bins), np.float32)
        self._slopes = np.zeros((columns, bins), np.float32)
        for column, column_knots in enumerate(knots):
            used_bins = len(column_knots) - 1
            self._bin_starts[column, :used_bins] = column_knots[:-1]
            self._slopes[column, :used_bins] = 1 / np.diff(column_knots)
        # The curves are zero at the median, which is also what a missing value is replaced by.
        self._filled_at_median = np.clip(-self._bin_starts * self._slopes, 0, 1)
        normal = tf_keras.initializers.RandomNormal(stddev=0.5)
        self.lines = self.add_weight("lines", [columns, width], initializer=normal)
        self.bends = self.add_weight("bends", [columns, bins + 1, width], initializer="zeros")
        self.gains = self.add_weight("gains", [columns], initializer="zeros")

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        """Maps [batch, columns] values and a mask of missing ones to [batch, columns * width]."""
        values = inputs[0][..., None]
        is_missing = inputs[1][..., None]
        # How much of each bin lies below the value, from 0 to 1.
        filled = tf.clip_by_value((values - self._bin_starts) * self._slopes, 0, 1)
        encoded = tf.concat([filled - self._filled_at_median, is_missing * _MISSING_SCALE], axis=2)
        bent = tf.einsum("ncb,cbw->ncw", encoded, self.bends)
        gains = tf.exp(_GAIN_SCALE * self.gains)[:, None]  # They soon mute a column of noise.
        curves = (soft_clip(values) * self.lines + bent) * gains
        return tf.reshape(curves, [-1, self.lines.shape.num_elements()])


class Categories(tf_keras.layers.Layer):
    """Embeds all categorical columns by one table.

    The table starts at zero, so that a category that training seldom meets has little effect.
    """

    def __init__(self, rows: int, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.table = self.add_weight("table", [rows, width], initializer="zeros")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps [batch, columns] row numbers to [batch, columns * width]."""
        embeddings = tf.gather(self.table, inputs) * _EMBEDDING_SCALE
        return tf.reshape(embeddings, [-1, inputs.shape[1] * self.table.shape[1]])
