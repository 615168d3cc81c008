"""Non-maximum suppression: keeping the best boxes of each class that overlap no better one.

`tf.image.non_max_suppression_padded` would keep going from a GPU to the host, and neither TFLite
nor ONNX has its ops. So this is one loop of plain ops with static shapes, which all of them run.
"""

from typing import NamedTuple

import tensorflow as tf

from tasks.detection.boxes import overlap

_CANDIDATES = 1024  # Only so many of the highest scores are considered.
# Each class's boxes are shifted by this much more than the last's, so classes never overlap.
_CLASS_OFFSET = 2


class Limits(NamedTuple):
    """Which detections to keep. The fields are the settings of `Detection` with the same names."""

    max_detections: int
    min_score: float
    max_overlap: float


def suppress(
    boxes: tf.Tensor, logits: tf.Tensor, limits: Limits, index_dtype: tf.DType = tf.int64
) -> dict[str, tf.Tensor]:
    """Keeps the best box and drops those that it overlaps, again and again.

    Args:
        boxes: [batch, slots, 4], as fractions of the image.
        logits: For each slot, that of objectness and then those of the classes.
        limits: Which detections to keep.
        index_dtype: A GPU leaves int32 to the host, and TFLite cannot divide int64.

    Returns:
        `boxes`, `scores` and `classes`, padded with zeros, and each image's `count` of real ones.
    """
    slot_count = logits.shape[1]
    class_count = logits.shape[2] - 1
    scores, picks = _top_candidates(logits, limits)
    picks = tf.cast(picks, index_dtype)
    slot = picks // class_count
    image = tf.cast(tf.range(tf.shape(boxes)[0]), index_dtype)[:, None]
    boxes = tf.gather(tf.reshape(boxes, [-1, 4]), image * slot_count + slot)
    labels = tf.cast(picks - slot * class_count, tf.float32)[..., None]
    candidates = tf.concat([boxes, labels, scores[..., None]], 2)
    label_column = 4
    score_column = 5
    shifted = boxes + _CLASS_OFFSET * labels

    def keep_best(index: tf.Tensor, remaining: tf.Tensor, kept: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Copies the best candidate to row `index`, and zeroes its score and those it overlaps."""
        best_mask = tf.one_hot(tf.argmax(remaining, 1, output_type=tf.int32), scores.shape[1])
        best_mask *= tf.cast(remaining > 0, tf.float32)
        # Not a matrix product, which an accelerator would round.
        best = tf.reduce_sum(best_mask[..., None] * candidates, axis=1, keepdims=True)
        best_box = best[..., :4] + _CLASS_OFFSET * best[..., label_column:score_column]
        iou, _ = overlap(shifted, best_box)
        remaining *= (1 - tf.cast(iou >= limits.max_overlap, tf.float32)) * (1 - best_mask)
        next_index = index + 1
        kept += tf.one_hot(index, limits.max_detections)[:, None] * best
        return next_index, remaining, kept

    remaining = scores * tf.cast(scores > limits.min_score, tf.float32)
    start = (tf.constant(0), remaining, tf.zeros([limits.max_detections, 1]) * candidates[:, :1])
    _, _, kept = tf.while_loop(lambda index, *_: index < limits.max_detections, keep_best, start)
    return {
        "boxes": kept[..., :4],
        "scores": kept[..., score_column],
        "classes": tf.cast(kept[..., label_column], tf.int32),
        "count": tf.cast(tf.reduce_sum(tf.sign(kept[..., score_column]), axis=1), tf.int32),
    }


def _top_candidates(logits: tf.Tensor, limits: Limits) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the highest scores in order, and the `slot * classes + class` of each."""
    pair_count = logits.shape[1] * (logits.shape[2] - 1)
    scores = tf.sigmoid(logits[..., :1]) * tf.sigmoid(logits[..., 1:])
    candidate_count = min(max(_CANDIDATES, limits.max_detections), pair_count)
    return tf.math.top_k(tf.reshape(scores, [-1, pair_count]), candidate_count)
