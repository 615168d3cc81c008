"""Letterboxing and box-aware augmentation."""

import tensorflow as tf

from data_io.images import decode, graph_rendering
from tasks import transforms


def frame_of(
    size: tf.Tensor, side: int, zoom: tf.Tensor | float = 1.0, place: tf.Tensor | float = 0.0
) -> tf.Tensor:
    """The (top, left, height, width) at which an image lies in the square, undistorted.

    `place` moves it from the top left (0, 0) to the bottom right (1, 1).
    """
    shown = tf.cast(tf.maximum(tf.round(fitted_size(size, side) * zoom), 1), tf.int32)
    corner = tf.cast(tf.round(place * tf.cast(side - shown, tf.float32)), tf.int32)
    return tf.concat([corner, shown], 0)


def edges_of(frame: tf.Tensor) -> tf.Tensor:
    """As a box: (xmin, ymin, xmax, ymax)."""
    return tf.cast(tf.gather(frame + tf.pad(frame[:2], [[2, 0]]), [1, 0, 3, 2]), tf.float32)


def letterbox(
    image: tf.Tensor, side: int, zoom: tf.Tensor | float = 1.0, place: tf.Tensor | float = 0.0
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """For tasks that go on in floats: the square, the image's own size, and the box it occupies."""
    pixels, size = decode.decode_crop(image, transforms.whole, side)
    frame = frame_of(size, side, zoom, place)
    return graph_rendering.framed(pixels, frame, side), size, edges_of(frame)


def fitted_size(size: tf.Tensor, side: int) -> tf.Tensor:
    """The [..., (height, width)] at which an image just fits the square."""
    size = tf.cast(size, tf.float32)
    return tf.maximum(tf.round(size * side / tf.reduce_max(size, axis=-1, keepdims=True)), 1)


def place_boxes(fractions: tf.Tensor, frame: tf.Tensor, side: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Boxes in the square's pixels, clipped to it, and the share of each that is visible."""
    origin, extent = tf.tile(frame[:2], [2]), tf.tile(frame[2:] - frame[:2], [2])
    boxes = origin + tf.clip_by_value(fractions, 0, 1) * extent
    clipped = tf.clip_by_value(boxes, 0, side)
    return clipped, tf.math.divide_no_nan(area(clipped), area(boxes))


def flip_boxes(boxes: tf.Tensor, flips: tf.Tensor, side: int) -> tf.Tensor:
    mirrored = side - tf.gather(boxes, [2, 3, 0, 1], axis=1)
    return tf.where(tf.gather(flips, [1, 0, 1, 0]), mirrored, boxes)


def area(boxes: tf.Tensor) -> tf.Tensor:
    sides = tf.maximum(boxes[..., 2:] - boxes[..., :2], 0)
    return sides[..., 0] * sides[..., 1]
