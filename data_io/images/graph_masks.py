"""Cropping masks of class indexes, with TensorFlow's own ops.

The native kernel's masks.c gives exactly the same bytes, so a change here needs one there.
"""

import tensorflow as tf

from data_io.images import decode, graph_rendering
from data_io.images.graph_rendering import Look
from data_io.schema import IGNORED_PIXEL


def render_mask(mask: tf.Tensor, look: Look) -> tf.Tensor:
    """Does the mask's part of `rendering.render_with_mask`."""
    crop = decode.slice_window(mask, look.window(tf.shape(mask)[:2]))
    resized = tf.image.resize(crop, graph_rendering.shape_of(look), "nearest")
    return graph_rendering.flip(graph_rendering.with_static_shape(resized, look, 1), look.flips)


def pick_marked_pixel(mask: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
    """See `rendering.pick_marked_pixel`."""
    values = tf.reshape(mask, [-1])
    offsets = tf.where((values > 0) & (values != IGNORED_PIXEL))[:, 0]

    def pick_one() -> tf.Tensor:
        classes = tf.cast(tf.gather(values, offsets), tf.int32)
        chosen_class = _pick(tf.unique(classes).y, draws[0])
        return tf.cast(_pick(offsets[classes == chosen_class], draws[1]), tf.int32)

    return tf.cond(tf.size(offsets) > 0, pick_one, lambda: tf.constant(-1))


def _pick(values: tf.Tensor, uniform: tf.Tensor) -> tf.Tensor:
    """Picks one of the values by a uniform random number."""
    count = tf.shape(values)[0]
    index = tf.cast(uniform * tf.cast(count, tf.float32), tf.int32)
    return values[tf.minimum(index, count - 1)]
