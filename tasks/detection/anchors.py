"""The detector's slots: one for each anchor in each cell of each scale.

Boxes here are (xmin, ymin, xmax, ymax) in the pixels of the model's input.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

STRIDES = (8, 16, 32)
BACKGROUND, IGNORED = -1, -2
_MOST_STRETCH = 4.0  # A slot predicts up to this many times its anchor's width and height.
_MATCH_STRETCH = 3.0


@dataclasses.dataclass(frozen=True)
class Slots:
    centres: np.ndarray  # [slots, 2]
    anchors: np.ndarray  # [slots, 2]
    strides: np.ndarray  # [slots, 1]

    @classmethod
    def lay_out(
        cls, size: int, anchors: Sequence[Sequence[float]], masks: Sequence[Sequence[int]]
    ) -> "Slots":
        """In the order of the model's outputs: by scale, row, column, then anchor."""
        rows = [
            (x + stride / 2, y + stride / 2, *anchors[anchor], stride)
            for stride, mask in zip(STRIDES, masks, strict=True)
            for y in range(0, size, stride)
            for x in range(0, size, stride)
            for anchor in mask
        ]
        return cls(*np.split(np.array(rows, np.float32), [2, 4], axis=1))

    def decode(self, raw: tf.Tensor) -> tf.Tensor:
        """[..., slots, 4] model outputs as boxes. Zeros give the anchor, centred in its cell."""
        shift, stretch = tf.split(tf.sigmoid(raw), 2, axis=-1)
        centres = self.centres + (2 * shift - 1) * self.strides
        halves = tf.square(stretch) * (self.anchors * _MOST_STRETCH / 2)
        return tf.concat([centres - halves, centres + halves], axis=-1)

    def assign(
        self, boxes: tf.Tensor, labels: tf.Tensor, ignored: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """The box and class that each slot should predict, for any number of boxes.

        A slot takes the nearest box whose centre it can reach and whose shape is like its anchor.
        Other slots inside an `ignored` box learn nothing, and the rest are background.
        """
        centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        distance = (
            tf.reduce_sum(tf.abs(centres[:, None] - self.centres), axis=2) / self.strides[:, 0]
        )
        ratios = tf.math.log(sizes[:, None] + 1e-6) - np.log(self.anchors)
        mismatch = tf.reduce_max(tf.abs(ratios), axis=2)
        # A box that is unlike every anchor still gets the closest one.
        allowed = tf.maximum(tf.reduce_min(mismatch, axis=1, keepdims=True), np.log(_MATCH_STRETCH))
        matches = (distance <= 1) & (mismatch <= allowed) & ~ignored[:, None]
        # Row 0 stands for "no box", which also gives argmin something to pick among none.
        cost = tf.pad(tf.where(matches, distance, 3.0), [[1, 0], [0, 0]], constant_values=2.0)
        chosen = tf.argmin(cost, axis=0)
        regions = tf.boolean_mask(boxes, ignored)[:, None]
        inside = tf.reduce_all(
            (regions[..., :2] <= self.centres) & (self.centres <= regions[..., 2:]), 2
        )
        unmatched = tf.where(tf.reduce_any(inside, axis=0), IGNORED, BACKGROUND)
        classes = tf.gather(tf.pad(tf.cast(labels, tf.int32), [[1, 0]]), chosen)
        return {
            "boxes": tf.ensure_shape(
                tf.gather(tf.pad(boxes, [[1, 0], [0, 0]]), chosen), [len(self.centres), 4]
            ),
            "classes": tf.ensure_shape(
                tf.where(chosen > 0, classes, unmatched), [len(self.centres)]
            ),
        }


def fit_anchors(sizes: np.ndarray, count: int) -> list[list[float]]:
    """`count` typical (width, height) pairs, smallest first: k-means on a log scale."""
    from sklearn.cluster import KMeans

    logs = np.log(sizes)
    distinct = min(count, len(np.unique(logs, axis=0)))
    centres = np.exp(KMeans(distinct, n_init=4, random_state=0).fit(logs).cluster_centers_)
    anchors = np.resize(centres, (count, 2))
    return anchors[np.argsort(anchors.prod(axis=1))].round(5).tolist()
