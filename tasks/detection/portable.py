"""The detector as a TFLite or ONNX file holds it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.images.graph_rendering import PADDING_GREY
from tasks.detection import augment, suppression
from tasks.detection.anchors import Slots
from tasks.detection.boxes import sizes_as_box_scales
from tasks.detection.network import BOX_OUTPUTS
from tasks.protocols import UNQUANTIZED, Observed, PerExample, Portable, RunPortable


def build(
    model: Callable[[Any], Any], side: int, slots: Slots, limits: suppression.Limits
) -> Portable:
    """Returns a model from a letterboxed square to detections in that square's pixels."""

    def predict(pixels: tf.Tensor) -> PerExample:
        sizes = tf.fill([tf.shape(pixels)[0], 2], side)
        raw = model({"image": pixels, "size": sizes})["logits"]
        with tf.name_scope(UNQUANTIZED):
            boxes = tf.nn.relu(slots.decode(raw[..., :BOX_OUTPUTS]))
            boxes = tf.minimum(boxes, sizes_as_box_scales(_size_without_padding(pixels))) / side
            detections = suppression.suppress(boxes, raw[..., BOX_OUTPUTS:], limits, tf.int32)
            return detections | {"boxes": detections["boxes"] * side}

    def detections_from_file(run: RunPortable, features: Any) -> Observed:
        detections = run(features["image"])
        scales = sizes_as_box_scales(augment.fitted_size(features["size"], side))
        return {**detections, "boxes": np.clip(detections["boxes"] / scales, 0, 1)}

    description = f"the whole image, scaled to fit at the top left, on a grey of {PADDING_GREY}"
    return Portable((side, side), predict, detections_from_file, {"pixels": description})


def _size_without_padding(pixels: tf.Tensor) -> tf.Tensor:
    """Returns the (height, width) of each image, up to its last row and column that are not grey.

    Boxes are clipped to the image before suppression, and a portable model is not told its size.
    """
    is_image = tf.cast(tf.cast(pixels, tf.int32) != PADDING_GREY, tf.int32)
    positions = np.arange(1, pixels.shape[1] + 1, dtype=np.int32)
    height = tf.reduce_max(tf.reduce_max(is_image, [2, 3]) * positions, axis=1)
    width = tf.reduce_max(tf.reduce_max(is_image, [1, 3]) * positions, axis=1)
    return tf.cast(tf.stack([height, width], axis=1), tf.float32)
