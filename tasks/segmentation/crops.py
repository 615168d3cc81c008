"""Choosing the part of an image to train on. Marked pixels are few, so crops seek them out."""

import tensorflow as tf

from data_io.images import rendering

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
    for_position = draws[3:5]
    size = tf.shape(mask)[:2]
    sides = tf.minimum(side, size)
    mark = rendering.pick_marked_pixel(mask, draws[1:3])

    def corner_around_a_mark() -> tf.Tensor:
        pixel = tf.stack([mark // size[1], mark % size[1]])
        offset = (0.5 + _OFF_CENTRE * (for_position - 0.5)) * tf.cast(sides, tf.float32)
        return pixel - tf.cast(offset, tf.int32)

    def corner_anywhere() -> tf.Tensor:
        # The square may cross an edge, and is pushed back. Otherwise edges would seldom be seen.
        return tf.cast(for_position * tf.cast(size, tf.float32), tf.int32) - sides // 2

    corner = tf.where(seeks_a_mark & (mark >= 0), corner_around_a_mark(), corner_anywhere())
    return tf.concat([tf.clip_by_value(corner, 0, size - sides), sides], 0)
