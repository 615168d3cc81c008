"""Choosing crops and flips for `data_io.images.rendering.Look`.

A size is (height, width), and a window is (top, left, height, width). The random functions take
`draws`, which are uniform random numbers from 0 to 1, and so need no seed.
"""

import math

import tensorflow as tf

_CROP_ATTEMPTS = 10
# How many numbers `random_window` takes: an area and an aspect ratio an attempt, and one position.
CROP_DRAWS = 2 * _CROP_ATTEMPTS + 2


def whole(size: tf.Tensor) -> tf.Tensor:
    """Returns the window that covers a whole image of this size."""
    return tf.pad(size, [[2, 0]])


def centre_square(size: tf.Tensor, fraction: float) -> tf.Tensor:
    """Returns the central square window whose side is `fraction` of the image's short side."""
    short_side = tf.cast(tf.reduce_min(size), tf.float32)
    side = tf.maximum(tf.cast(tf.round(short_side * fraction), tf.int32), 1)
    return tf.concat([(size - side) // 2, [side, side]], 0)


def random_window(
    size: tf.Tensor, draws: tf.Tensor, min_area: float, max_aspect: float, keep_shape: bool
) -> tf.Tensor:
    """Returns Inception's random crop: the first of ten attempts that fits, or the whole image.

    Args:
        size: The image's (height, width).
        draws: `CROP_DRAWS` uniform random numbers.
        min_area: The smallest crop, as a fraction of the image's area.
        max_aspect: The factor by which the aspect ratio may change, either way.
        keep_shape: Whether the aspect ratio varies about the image's own, or about a square's.
    """
    for_area, for_aspect, for_position = tf.split(draws, [_CROP_ATTEMPTS, _CROP_ATTEMPTS, 2])
    full = tf.cast(size, tf.float32)
    base = full if keep_shape else tf.sqrt(tf.reduce_prod(full))
    scale = tf.sqrt(min_area + (1 - min_area) * for_area)[:, None]
    log_aspect = math.log(max_aspect)
    stretch = tf.exp((for_aspect[:, None] - 0.5) * [-log_aspect, log_aspect])
    attempts = tf.maximum(tf.round(base * scale * stretch), 1)
    attempts = tf.concat([attempts, [full]], 0)
    first_that_fits = tf.argmax(tf.reduce_all(attempts <= full, axis=1))
    sides = attempts[first_that_fits]
    corner = tf.minimum(tf.floor(for_position * (full - sides + 1)), full - sides)
    return tf.cast(tf.concat([corner, sides], 0), tf.int32)


def choose_flips(draws: tf.Tensor, vertical: bool, horizontal: bool) -> tf.Tensor:
    """Decides from two draws whether to flip (top to bottom, left to right), where allowed."""
    return draws < [0.5 if vertical else 0.0, 0.5 if horizontal else 0.0]
