"""Non-maximum suppression: keeping the best boxes of each class that overlap no better one.

Both functions take [batch, slots, 4] boxes as fractions of the image, and the logits of objectness
and of each class. They return `boxes`, `scores` and `classes`, padded with zeros, and the `count`
of real detections in each image.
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


def suppress(boxes: tf.Tensor, logits: tf.Tensor, limits: Limits) -> dict[str, tf.Tensor]:
    """Suppresses with TensorFlow's own op. Shapes are static, so this runs on a TPU."""
    class_count = logits.shape[2] - 1
    scores, picks = _top_candidates(logits, limits)
    boxes = tf.gather(boxes, picks // class_count, batch_dims=1)
    labels = picks % class_count
    shifted = boxes + tf.cast(_CLASS_OFFSET * labels[..., None], tf.float32)
    padded_count = min(limits.max_detections, scores.shape[1])
    kept, count = tf.image.non_max_suppression_padded(
        shifted,
        scores,
        padded_count,
        limits.max_overlap,
        limits.min_score,
        pad_to_max_output_size=True,
        sorted_input=True,
        canonicalized_coordinates=True,
        tile_size=256,
    )
    kept = tf.ensure_shape(kept, [None, padded_count])
    is_real = tf.sequence_mask(count, padded_count)
    return {
        "boxes": tf.where(is_real[..., None], tf.gather(boxes, kept, batch_dims=1), 0.0),
        "scores": tf.where(is_real, tf.gather(scores, kept, batch_dims=1), 0.0),
        "classes": tf.where(is_real, tf.gather(labels, kept, batch_dims=1), 0),
        "count": count,
    }


def suppress_portably(boxes: tf.Tensor, logits: tf.Tensor, limits: Limits) -> dict[str, tf.Tensor]:
    """Suppresses one box at a time, in the few ops that TFLite and ONNX both have."""
    slot_count = logits.shape[1]
    class_count = logits.shape[2] - 1
    scores, picks = _top_candidates(logits, limits)
    slot = picks // class_count
    image = tf.range(tf.shape(boxes)[0])[:, None]
    boxes = tf.gather(tf.reshape(boxes, [-1, 4]), image * slot_count + slot)
    labels = tf.cast(picks - slot * class_count, tf.float32)[..., None]
    candidates = tf.concat([boxes, labels, scores[..., None]], 2)
    label_column = 4
    score_column = 5
    shifted = boxes + _CLASS_OFFSET * labels

    def keep_best(index: tf.Tensor, remaining: tf.Tensor, kept: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Copies the best candidate to row `index`, and zeroes its score and those it overlaps."""
        best_mask = tf.one_hot(tf.argmax(remaining, 1, output_type=tf.int32), scores.shape[1])
        best_mask = (best_mask * tf.cast(remaining > 0, tf.float32))[:, None]
        iou, _ = overlap(shifted, best_mask @ shifted)
        remaining *= (1 - tf.cast(iou >= limits.max_overlap, tf.float32)) * (1 - best_mask[:, 0])
        next_index = index + 1
        kept += tf.one_hot(index, limits.max_detections)[:, None] * (best_mask @ candidates)
        return next_index, remaining, kept

    remaining = scores * tf.cast(scores > limits.min_score, tf.float32)
    start = (tf.constant(0), remaining, tf.zeros([limits.max_detections, 1]) * candidates[:, :1])
    _, _, kept = tf.while_loop(lambda index, *_: index < limits.max_detections, keep_best, start)
    return {
        "boxes": kept[..., :4],
        "scores": kept[..., score_column],
        "classes": tf.cast(kept[..., label_column], tf.int32),
        "count": tf.reduce_sum(tf.cast(kept[..., score_column] > 0, tf.int32), axis=1),
    }


def _top_candidates(logits: tf.Tensor, limits: Limits) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the highest scores in order, and the `slot * classes + class` of each."""
    pair_count = logits.shape[1] * (logits.shape[2] - 1)
    scores = tf.sigmoid(logits[..., :1]) * tf.sigmoid(logits[..., 1:])
    candidate_count = min(max(_CANDIDATES, limits.max_detections), pair_count)
    return tf.math.top_k(tf.reshape(scores, [-1, pair_count]), candidate_count)
