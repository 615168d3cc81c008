"""Choosing the part of an image to train on. Marked pixels are few, so crops seek them out."""

import tensorflow as tf

from data_io.schema import IGNORED_PIXEL

DRAWS = 5  # How many uniform random numbers `window` takes.
_OFF_CENTRE = 0.8  # The chosen pixel lies within this middle fraction of the crop.


def window(
    mask: tf.Tensor, side: tf.Tensor, draws: tf.Tensor, mark_probability: float
) -> tf.Tensor:
    """Returns the (top, left, height, width) of a random square, cut to the image.

    Args:
        mask: [height, width, 1] class indexes.
        side: The side of the square.
        draws: `DRAWS` uniform random numbers.
        mark_probability: The probability that the square is placed around a marked pixel. Each
            class that the mask has is then equally likely, however few its pixels.
    """
    seeks_a_mark = draws[0] < mark_probability
    for_class = draws[1]
    for_pixel = draws[2]
    for_position = draws[3:5]
    size = tf.shape(mask)[:2]
    sides = tf.minimum(side, size)
    marked = tf.where((mask[..., 0] > 0) & (mask[..., 0] != IGNORED_PIXEL))

    def corner_around_a_mark() -> tf.Tensor:
        classes = tf.cast(tf.gather_nd(mask[..., 0], marked), tf.int32)
        chosen_class = _pick(tf.unique(classes).y, for_class)
        pixel = _pick(marked[classes == chosen_class], for_pixel)
        offset = (0.5 + _OFF_CENTRE * (for_position - 0.5)) * tf.cast(sides, tf.float32)
        return tf.cast(pixel, tf.int32) - tf.cast(offset, tf.int32)

    def corner_anywhere() -> tf.Tensor:
        # The square may cross an edge, and is pushed back. Otherwise edges would seldom be seen.
        return tf.cast(for_position * tf.cast(size, tf.float32), tf.int32) - sides // 2

    corner = tf.cond(seeks_a_mark & (tf.size(marked) > 0), corner_around_a_mark, corner_anywhere)
    return tf.concat([tf.clip_by_value(corner, 0, size - sides), sides], 0)


def _pick(values: tf.Tensor, uniform: tf.Tensor) -> tf.Tensor:
    """Picks one of the values by a uniform random number."""
    count = tf.shape(values)[0]
    index = tf.cast(uniform * tf.cast(count, tf.float32), tf.int32)
    return values[tf.minimum(index, count - 1)]
