"""Stateless image augmentation. Each function takes uniform draws, and so needs no seed."""

import math

import tensorflow as tf

from data_io.images.graph_rendering import flip as flip
from data_io.images.graph_rendering import relight as relight
from data_io.images.graph_rendering import resize as resize

_CROP_ATTEMPTS = 10
CROP_DRAWS = 2 * _CROP_ATTEMPTS + 2


def whole(size: tf.Tensor) -> tf.Tensor:
    return tf.pad(size, [[2, 0]])


def centre_square(size: tf.Tensor, fraction: float) -> tf.Tensor:
    side = tf.cast(tf.round(tf.cast(tf.reduce_min(size), tf.float32) * fraction), tf.int32)
    side = tf.maximum(side, 1)
    return tf.concat([(size - side) // 2, [side, side]], 0)


def random_window(
    size: tf.Tensor, draws: tf.Tensor, min_area: float, max_aspect: float, keep_shape: bool
) -> tf.Tensor:
    """Inception's random crop: the first of ten tries that fits, or else the whole image.

    The aspect ratio varies about the image's own if `keep_shape`, and otherwise about a square.
    """
    area_draws, aspect_draws, place = tf.split(draws, [_CROP_ATTEMPTS, _CROP_ATTEMPTS, 2])
    full = tf.cast(size, tf.float32)
    base = full if keep_shape else tf.sqrt(tf.reduce_prod(full))
    scale = tf.sqrt(min_area + (1 - min_area) * area_draws)[:, None]
    stretch = tf.exp((aspect_draws[:, None] - 0.5) * [-math.log(max_aspect), math.log(max_aspect)])
    tries = tf.concat([tf.maximum(tf.round(base * scale * stretch), 1), [full]], 0)
    sides = tries[tf.argmax(tf.reduce_all(tries <= full, axis=1))]
    corner = tf.minimum(tf.floor(place * (full - sides + 1)), full - sides)
    return tf.cast(tf.concat([corner, sides], 0), tf.int32)


def choose_flips(draws: tf.Tensor, vertical: bool, horizontal: bool) -> tf.Tensor:
    """Whether to flip (top to bottom, left to right)."""
    return draws < [0.5 * vertical, 0.5 * horizontal]
