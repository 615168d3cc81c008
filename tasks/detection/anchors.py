"""The detector's slots, which are the places where it can predict a box.

There is a slot for each anchor in each cell of each scale. Boxes here are (xmin, ymin, xmax, ymax)
in the pixels of the model's input.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

STRIDES = (8, 16, 32)
# The target classes of slots that have no box.
BACKGROUND = -1
IGNORED = -2
_MAX_STRETCH = 4.0  # A slot predicts up to this many times its anchor's width and height.
_MATCH_STRETCH = 3.0  # A box is like an anchor if each of its sides is within this factor.


@dataclasses.dataclass(frozen=True)
class Slots:
    """All of a detector's slots, in the order of the model's outputs.

    Attributes:
        centres: [slots, 2], the (x, y) of each slot's cell.
        anchors: [slots, 2], the (width, height) of each slot's anchor.
        strides: [slots, 1], the side of each slot's cell.
    """

    centres: np.ndarray
    anchors: np.ndarray
    strides: np.ndarray

    @classmethod
    def lay_out(
        cls, size: int, anchors: Sequence[Sequence[float]], masks: Sequence[Sequence[int]]
    ) -> "Slots":
        """Lays out the slots of a square input: by scale, row, column, and then anchor."""
        rows = [
            (x + stride / 2, y + stride / 2, *anchors[anchor], stride)
            for stride, mask in zip(STRIDES, masks, strict=True)
            for y in range(0, size, stride)
            for x in range(0, size, stride)
            for anchor in mask
        ]
        table = np.array(rows, np.float32)
        return cls(centres=table[:, :2], anchors=table[:, 2:4], strides=table[:, 4:])

    def decode(self, raw: tf.Tensor) -> tf.Tensor:
        """Turns [..., slots, 4] outputs into boxes. Zeros give the anchor, centred in its cell."""
        shift, stretch = tf.split(tf.sigmoid(raw), 2, axis=-1)
        centres = self.centres + (2 * shift - 1) * self.strides
        half_sizes = tf.square(stretch) * (self.anchors * _MAX_STRETCH / 2)
        return tf.concat([centres - half_sizes, centres + half_sizes], axis=-1)

    def assign(
        self, boxes: tf.Tensor, labels: tf.Tensor, ignored: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """Returns the `boxes` and `classes` that the slots should predict, for any number of boxes.

        A slot takes the nearest box whose centre it can reach and whose shape is like its anchor.
        Other slots inside an `ignored` box learn nothing, and the rest are background.
        """
        slot_count = len(self.centres)
        match = self._nearest_match(boxes, ignored)
        x, y = self._coordinates
        xmin, ymin, xmax, ymax = tf.unstack(tf.boolean_mask(boxes, ignored)[..., None], 4, 1)
        is_in_ignored = (xmin <= x) & (ymin <= y) & (x <= xmax) & (y <= ymax)
        unmatched_classes = tf.where(tf.reduce_any(is_in_ignored, axis=0), IGNORED, BACKGROUND)
        # Matches count from 1, so each table gains a first row of zeros.
        matched_classes = tf.gather(tf.pad(tf.cast(labels, tf.int32), [[1, 0]]), match)
        matched_boxes = tf.gather(tf.pad(boxes, [[1, 0], [0, 0]]), match)
        matched_boxes = tf.ensure_shape(matched_boxes, [slot_count, 4])
        classes = tf.where(match > 0, matched_classes, unmatched_classes)
        return {"boxes": matched_boxes, "classes": tf.ensure_shape(classes, [slot_count])}

    @property
    def _coordinates(self) -> np.ndarray:
        """The centres as [2, slots], since an op over a last axis of two is ten times slower."""
        return np.ascontiguousarray(self.centres.T)

    def _nearest_match(self, boxes: tf.Tensor, ignored: tf.Tensor) -> tf.Tensor:
        """Returns each slot's box, counted from 1, or 0 for none. The first box wins a tie."""
        slot_count = len(self.centres)
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        sizes = boxes[:, 2:] - boxes[:, :2]
        anchors, anchor_of_slot = np.unique(self.anchors, axis=0, return_inverse=True)
        mismatch = tf.reduce_max(tf.abs(tf.math.log(sizes[:, None] + 1e-6) - np.log(anchors)), 2)
        # A box that is unlike every anchor still gets the closest one.
        allowed = tf.maximum(tf.reduce_min(mismatch, axis=1, keepdims=True), np.log(_MATCH_STRETCH))
        is_alike = (mismatch <= allowed) & ~ignored[:, None]  # [boxes, anchors]

        x, y = self._coordinates
        distances = tf.abs(centres[:, :1] - x) + tf.abs(centres[:, 1:] - y)  # [boxes, slots]
        # The rest works on only the few pairs of a box and a slot that can reach it.
        pairs = tf.where(distances <= self.strides[:, 0])
        box, slot = tf.unstack(pairs, 2, axis=1)
        anchor = tf.gather(anchor_of_slot.ravel(), slot)
        is_suitable = tf.gather_nd(is_alike, tf.stack([box, anchor], 1))
        distance = tf.where(is_suitable, tf.gather_nd(distances, pairs), np.inf)
        nearest = tf.math.unsorted_segment_min(distance, slot, slot_count)
        slot_won = tf.where(is_suitable & (distance == tf.gather(nearest, slot)), slot, -1)
        match = tf.math.unsorted_segment_min(box + 1, slot_won, slot_count)
        return tf.where(match == tf.int64.max, tf.zeros_like(match), match)


def fit_anchors(sizes: np.ndarray, count: int) -> list[list[float]]:
    """Returns `count` typical (width, height) pairs, smallest first, by k-means on a log scale."""
    from sklearn.cluster import KMeans

    log_sizes = np.log(sizes)
    cluster_count = min(count, len(np.unique(log_sizes, axis=0)))
    clusters = KMeans(cluster_count, n_init=4, random_state=0).fit(log_sizes)
    anchors = np.resize(np.exp(clusters.cluster_centers_), (count, 2))  # Repeats them if too few.
    return anchors[np.argsort(anchors.prod(axis=1))].round(5).tolist()
