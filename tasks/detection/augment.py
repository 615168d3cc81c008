"""Letterboxing an image into the detector's square input, and moving its boxes with it.

A frame is the (top, left, height, width) at which the image lies in the square. A box is
(xmin, ymin, xmax, ymax).
"""

import tensorflow as tf

from tasks.detection.boxes import area


def fitted_size(size: tf.Tensor, side: int) -> tf.Tensor:
    """Returns the [..., (height, width)] at which an image just fits the square."""
    size = tf.cast(size, tf.float32)
    return tf.maximum(tf.round(size * side / tf.reduce_max(size, axis=-1, keepdims=True)), 1)


def frame_of(
    size: tf.Tensor, side: int, zoom: tf.Tensor | float = 1.0, place: tf.Tensor | float = 0.0
) -> tf.Tensor:
    """Returns the frame of an image of this size, which keeps its aspect ratio.

    `zoom` scales the image, and `place` moves it from the top left (0, 0) to the bottom right
    (1, 1).
    """
    zoomed_size = tf.cast(tf.maximum(tf.round(fitted_size(size, side) * zoom), 1), tf.int32)
    corner = tf.cast(tf.round(place * tf.cast(side - zoomed_size, tf.float32)), tf.int32)
    return tf.concat([corner, zoomed_size], 0)


def frame_as_box(frame: tf.Tensor) -> tf.Tensor:
    """Converts a frame to a box."""
    top_left_bottom_right = frame + tf.pad(frame[:2], [[2, 0]])
    return tf.cast(tf.gather(top_left_bottom_right, [1, 0, 3, 2]), tf.float32)


def place_boxes(
    fractions: tf.Tensor, image_box: tf.Tensor, side: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Converts boxes from fractions of the image to pixels of the square.

    Returns:
        The boxes, clipped to the square, and the fraction of each that is still visible.
    """
    origin = tf.tile(image_box[:2], [2])
    extent = tf.tile(image_box[2:] - image_box[:2], [2])
    boxes = origin + tf.clip_by_value(fractions, 0, 1) * extent
    clipped = tf.clip_by_value(boxes, 0, side)
    return clipped, tf.math.divide_no_nan(area(clipped), area(boxes))


def flip_boxes(boxes: tf.Tensor, flips: tf.Tensor, side: int) -> tf.Tensor:
    """Mirrors boxes in the square. `flips` is (top to bottom, left to right)."""
    mirrored = side - tf.gather(boxes, [2, 3, 0, 1], axis=1)
    return tf.where(tf.gather(flips, [1, 0, 1, 0]), mirrored, boxes)
