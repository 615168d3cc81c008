"""The detector's layers, its loss, and the suppression of overlapping boxes."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
import tf_keras
from tf_keras import layers

from data_io.base.errors import UserError
from tasks.detection.anchors import IGNORED, STRIDES
from tasks.detection.augment import area
from tasks.models.layers import ConvNorm, Stage, doubled

_OBJECT_PRIOR = 0.01
_BOX_WEIGHT = 4.0
_FEWEST_POSITIVES = 8.0  # Keeps an image with no objects from outweighing the others.
_CANDIDATES = 1024


def cut_short(maps: Sequence[tf.Tensor], width: int, norm: str) -> list[tf.Tensor]:
    """With a light stage in place of the last, which has three quarters of a ResNet's weights."""
    return [*maps[:-1], Stage(width, 2, norm, name="last_stage")(maps[-2])]


def head(
    maps: Sequence[tf.Tensor],
    side: int,
    anchors_a_scale: Sequence[int],
    classes: int,
    width: int,
    norm: str,
) -> tf.Tensor:
    """A feature pyramid that ends in [batch, slots, box + objectness + classes] logits."""
    by_stride = {side // feature_map.shape[1]: feature_map for feature_map in maps}
    if not by_stride.keys() >= set(STRIDES):
        raise UserError(
            f"The backbone gives strides {sorted(by_stride)}, and the detector needs {STRIDES}. "
            "For small_net, use stages = 4 and images over 32 pixels."
        )
    bias = np.zeros(5 + classes)
    bias[4] = math.log(_OBJECT_PRIOR / (1 - _OBJECT_PRIOR))
    outputs, above = [], None
    for stride, count in zip(STRIDES[::-1], anchors_a_scale[::-1], strict=True):
        features = ConvNorm(width, 1, 1, norm, name=f"lateral{stride}")(by_stride[stride])
        if above is not None:
            features += doubled(above)
        above = ConvNorm(width, 3, 1, norm, name=f"merge{stride}")(features)
        logits = layers.Conv2D(
            count * (5 + classes),
            1,
            kernel_initializer=tf_keras.initializers.RandomNormal(stddev=0.01),
            bias_initializer=tf_keras.initializers.Constant(np.tile(bias, count).tolist()),
            name=f"head{stride}",
        )(above)
        outputs.append(layers.Reshape([-1, 5 + classes])(logits))
    return layers.Concatenate(axis=1)(outputs[::-1])


def losses(
    boxes: tf.Tensor, logits: tf.Tensor, true_boxes: tf.Tensor, true_classes: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Each image's terms, divided by its own count of positives and never by the batch's."""
    positive = tf.cast(true_classes >= 0, tf.float32)
    counted = tf.cast(true_classes != IGNORED, tf.float32)
    iou, generalized_iou = _overlap(boxes, true_boxes)
    # Objectness learns how good the slot's box is, so that the best of several duplicates wins.
    quality = tf.stop_gradient(iou) * positive
    wanted = tf.one_hot(true_classes, logits.shape[-1] - 1)
    cross_entropy = tf.nn.sigmoid_cross_entropy_with_logits
    terms = {
        "box_loss": _BOX_WEIGHT * (1 - generalized_iou) * positive,
        "object_loss": cross_entropy(quality, logits[..., 0]) * counted,
        "class_loss": tf.reduce_sum(cross_entropy(wanted, logits[..., 1:]), axis=2) * positive,
    }
    count = tf.maximum(tf.reduce_sum(positive, axis=1), _FEWEST_POSITIVES)
    return {name: tf.reduce_sum(term, axis=1) / count for name, term in terms.items()}


def _overlap(a: tf.Tensor, b: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    low, high = tf.minimum(a, b), tf.maximum(a, b)
    common = area(tf.concat([high[..., :2], low[..., 2:]], axis=-1))
    hull = area(tf.concat([low[..., :2], high[..., 2:]], axis=-1)) + 1e-6
    union = area(a) + area(b) - common + 1e-6
    return common / union, common / union - (hull - union) / hull


def suppress(
    boxes: tf.Tensor, logits: tf.Tensor, most: int, min_score: float, max_overlap: float
) -> dict[str, tf.Tensor]:
    """The best boxes of each class that overlap no better one, padded with zeros to `most`.

    `boxes` are fractions of the image. Shapes are static, so this runs on a TPU.
    """
    slots, classes = logits.shape[1], logits.shape[2] - 1
    scores = tf.sigmoid(logits[..., :1]) * tf.sigmoid(logits[..., 1:])
    candidates = min(max(_CANDIDATES, most), slots * classes)
    scores, picks = tf.math.top_k(tf.reshape(scores, [-1, slots * classes]), candidates)
    boxes, labels = tf.gather(boxes, picks // classes, batch_dims=1), picks % classes
    apart = boxes + tf.cast(2 * labels[..., None], tf.float32)  # Classes cannot overlap.
    kept, count = tf.image.non_max_suppression_padded(
        apart,
        scores,
        min(most, candidates),
        max_overlap,
        min_score,
        pad_to_max_output_size=True,
        sorted_input=True,
        canonicalized_coordinates=True,
        tile_size=256,
    )
    kept = tf.ensure_shape(kept, [None, min(most, candidates)])
    real = tf.sequence_mask(count, kept.shape[1])
    return {
        "boxes": tf.where(real[..., None], tf.gather(boxes, kept, batch_dims=1), 0.0),
        "scores": tf.where(real, tf.gather(scores, kept, batch_dims=1), 0.0),
        "classes": tf.where(real, tf.gather(labels, kept, batch_dims=1), 0),
        "count": count,
    }


def suppress_plainly(
    boxes: tf.Tensor, logits: tf.Tensor, most: int, min_score: float, max_overlap: float
) -> dict[str, tf.Tensor]:
    """As `suppress`, a box at a time, in the few ops that TFLite and ONNX both have."""
    slots, classes = logits.shape[1], logits.shape[2] - 1
    scores = tf.sigmoid(logits[..., :1]) * tf.sigmoid(logits[..., 1:])
    candidates = min(max(_CANDIDATES, most), slots * classes)
    scores, picks = tf.math.top_k(tf.reshape(scores, [-1, slots * classes]), candidates)
    slot, first = picks // classes, tf.range(tf.shape(boxes)[0])[:, None]
    boxes = tf.gather(tf.reshape(boxes, [-1, 4]), first * slots + slot)
    labels = tf.cast(picks - slot * classes, tf.float32)[..., None]
    rows, apart = tf.concat([boxes, labels, scores[..., None]], 2), boxes + 2 * labels

    def keep_best(nth: tf.Tensor, left: tf.Tensor, kept: tf.Tensor) -> tuple[tf.Tensor, ...]:
        is_best = tf.one_hot(tf.argmax(left, 1, output_type=tf.int32), candidates)
        is_best = (is_best * tf.cast(left > 0, tf.float32))[:, None]
        overlaps = _overlap(apart, is_best @ apart)[0] >= max_overlap
        left *= (1 - tf.cast(overlaps, tf.float32)) * (1 - is_best[:, 0])
        return nth + 1, left, kept + tf.one_hot(nth, most)[:, None] * (is_best @ rows)

    left = scores * tf.cast(scores > min_score, tf.float32)
    start = tf.constant(0), left, tf.zeros([most, 1]) * rows[:, :1]
    kept = tf.while_loop(lambda nth, *_: nth < most, keep_best, start)[2]
    return {
        "boxes": kept[..., :4],
        "scores": kept[..., 5],
        "classes": tf.cast(kept[..., 4], tf.int32),
        "count": tf.reduce_sum(tf.cast(kept[..., 5] > 0, tf.int32), axis=1),
    }
