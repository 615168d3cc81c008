"""Arithmetic on boxes, each of which is (xmin, ymin, xmax, ymax)."""

import numpy as np
import tensorflow as tf


def area(boxes: tf.Tensor) -> tf.Tensor:
    """Returns the area of each box, which is 0 for one that is inside out."""
    sides = tf.maximum(boxes[..., 2:] - boxes[..., :2], 0)
    return sides[..., 0] * sides[..., 1]


def overlap(first: tf.Tensor, second: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the intersection over union (IoU) of pairs of boxes, and their generalised IoU."""
    low = tf.minimum(first, second)
    high = tf.maximum(first, second)
    intersection = area(tf.concat([high[..., :2], low[..., 2:]], axis=-1))
    hull = area(tf.concat([low[..., :2], high[..., 2:]], axis=-1)) + 1e-6
    union = area(first) + area(second) - intersection + 1e-6
    return intersection / union, intersection / union - (hull - union) / hull


def sizes_as_box_scales(sizes: tf.Tensor) -> tf.Tensor:
    """Converts [batch, (height, width)] to [batch, 1, (width, height, width, height)]."""
    return tf.gather(sizes, [1, 0, 1, 0], axis=1)[:, None]


def fractions_to_pixels(boxes: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Converts boxes from fractions of a [height, width, 3] image to its pixels."""
    height, width = image.shape[:2]
    return boxes * np.array([width, height, width, height])
