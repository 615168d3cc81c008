"""The detector's layers and its loss.

The model has a row of outputs for each slot: four for the box, then the objectness logit, then a
logit for each class.
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
import tf_keras
from tf_keras import layers

from data_io.base.errors import UserError
from tasks.detection.anchors import IGNORED, STRIDES
from tasks.detection.boxes import overlap
from tasks.models.layers import ConvNorm, Stage, upsample

BOX_OUTPUTS = 4
_OBJECT_PRIOR = 0.01  # A new model's probability that a slot holds an object.
_BOX_LOSS_WEIGHT = 4.0
_MIN_POSITIVES = 8.0  # Keeps an image with no objects from outweighing the others.


def with_light_last_stage(maps: Sequence[tf.Tensor], width: int, norm: str) -> list[tf.Tensor]:
    """Replaces the backbone's last stage, which has three quarters of a ResNet's weights."""
    return [*maps[:-1], Stage(width, 2, norm, name="last_stage")(maps[-2])]


def head(
    maps: Sequence[tf.Tensor],
    side: int,
    anchors_per_scale: Sequence[int],
    class_count: int,
    width: int,
    norm: str,
) -> tf.Tensor:
    """Builds a feature pyramid that ends in [batch, slots, box + objectness + classes] outputs."""
    by_stride = {side // feature_map.shape[1]: feature_map for feature_map in maps}
    if not by_stride.keys() >= set(STRIDES):
        raise UserError(
            f"The backbone gives strides {sorted(by_stride)}, and the detector needs {STRIDES}. "
            "For small_net, use stages = 4 and images over 32 pixels."
        )
    outputs_per_slot = BOX_OUTPUTS + 1 + class_count
    bias = np.zeros(outputs_per_slot)
    bias[BOX_OUTPUTS] = math.log(_OBJECT_PRIOR / (1 - _OBJECT_PRIOR))
    outputs = []
    merged = None
    for stride, anchor_count in zip(STRIDES[::-1], anchors_per_scale[::-1], strict=True):
        features = ConvNorm(width, 1, 1, norm, name=f"lateral{stride}")(by_stride[stride])
        if merged is not None:
            features += upsample(merged)
        merged = ConvNorm(width, 3, 1, norm, name=f"merge{stride}")(features)
        logits = layers.Conv2D(
            anchor_count * outputs_per_slot,
            1,
            kernel_initializer=tf_keras.initializers.RandomNormal(stddev=0.01),
            bias_initializer=tf_keras.initializers.Constant(np.tile(bias, anchor_count).tolist()),
            name=f"head{stride}",
        )(merged)
        outputs.append(layers.Reshape([-1, outputs_per_slot])(logits))
    return layers.Concatenate(axis=1)(outputs[::-1])


def losses(
    boxes: tf.Tensor, logits: tf.Tensor, true_boxes: tf.Tensor, true_classes: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Returns each image's loss terms. `logits` holds the objectness, and then the classes.

    An image's terms are divided by its own count of positive slots, and never by the batch's.
    """
    true_classes = tf.cast(true_classes, tf.int64)  # A GPU leaves int32 to the host.
    positive = tf.cast(true_classes >= 0, tf.float32)
    counted = tf.cast(true_classes != IGNORED, tf.float32)
    iou, generalized_iou = overlap(boxes, true_boxes)
    # Objectness learns how good the slot's box is, so that the best of several duplicates wins.
    quality = tf.stop_gradient(iou) * positive
    one_hot = tf.one_hot(true_classes, logits.shape[-1] - 1)
    cross_entropy = tf.nn.sigmoid_cross_entropy_with_logits
    terms = {
        "box_loss": _BOX_LOSS_WEIGHT * (1 - generalized_iou) * positive,
        "object_loss": cross_entropy(quality, logits[..., 0]) * counted,
        "class_loss": tf.reduce_sum(cross_entropy(one_hot, logits[..., 1:]), axis=2) * positive,
    }
    positive_count = tf.maximum(tf.reduce_sum(positive, axis=1), _MIN_POSITIVES)
    return {name: tf.reduce_sum(term, axis=1) / positive_count for name, term in terms.items()}
