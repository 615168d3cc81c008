"""The segmenter's decoder, its pass over an image's tiles, and its loss."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
import tf_keras
from tf_keras import layers

from data_io.schema import IGNORED_PIXEL
from tasks.models.layers import upsample
from tasks.objectives import Weighted

_MARK_PRIOR = 0.02  # About a new model's probability that a pixel is not background.
_PIXEL_AXES = (1, 2, 3)  # An example's tiles, rows and columns.


def decoder(maps: Sequence[tf.Tensor], side: int, class_count: int, width: int) -> tf.Tensor:
    """Builds a feature pyramid that ends in [batch, side, side, classes] logits.

    It has no normalisation, so any topology gives the same run.
    """
    merged = None
    for feature_map in reversed(maps):
        stride = side // feature_map.shape[1]
        features = layers.Conv2D(width, 1, name=f"lateral{stride}")(feature_map)
        if merged is not None:
            features += upsample(merged)
        merge = layers.Conv2D(width, 3, padding="same", activation="relu", name=f"merge{stride}")
        merged = merge(features)
    # Each cell has logits for every pixel that it covers, which keeps a thin crack sharp.
    pixel_bias = [0] + [math.log(_MARK_PRIOR / class_count)] * (class_count - 1)
    cells = layers.Conv2D(
        class_count * stride**2,
        1,
        kernel_initializer=tf_keras.initializers.RandomNormal(stddev=0.01),
        bias_initializer=tf_keras.initializers.Constant(np.tile(pixel_bias, stride**2).tolist()),
        name="head",
    )(merged)
    return tf.nn.depth_to_space(cells, stride) if stride > 1 else cells


class Tiled(tf_keras.Model):
    """Runs a model of one tile over [batch, tiles, side, side, 3], one tile at a time."""

    def __init__(self, of_one: tf_keras.Model) -> None:
        super().__init__()
        self.of_one = of_one  # The model of one tile. Exported checkpoints store this name.

    def call(self, features: Mapping[str, tf.Tensor], training: bool | None = None) -> tf.Tensor:
        tiles = features["tiles"]
        if tiles.shape[1] == 1:
            return self.of_one(tiles[:, 0], training=training)[:, None]
        shape = [tiles.shape[0], *self.of_one.output_shape[1:]]
        dtype = self.of_one.output.dtype

        def tile_logits(index: tf.Tensor) -> tf.Tensor:
            return tf.cond(
                index < tf.reduce_max(features["count"]),  # The other tiles are padding.
                lambda: self.of_one(tiles[:, index], training=training),
                lambda: tf.zeros(shape, dtype),
            )

        logits = tf.map_fn(
            tile_logits, tf.range(tiles.shape[1]), fn_output_signature=dtype, parallel_iterations=1
        )
        return tf.transpose(logits, [1, 0, 2, 3, 4])


def losses(mask: tf.Tensor, logits: tf.Tensor) -> dict[str, Weighted]:
    """Returns the cross-entropy of the pixels that are not ignored, and two Dice losses.

    The batch's Dice loss weighs marks by their area, as the metric does. Each image's, for each
    class that it has, keeps small marks from being passed over.
    """
    counted = tf.cast(mask != IGNORED_PIXEL, tf.float32)
    one_hot = tf.one_hot(tf.cast(mask, tf.int32), logits.shape[-1])
    log_probabilities = tf.nn.log_softmax(logits)
    probabilities = tf.exp(log_probabilities) * counted[..., None]
    correct = _area_of_marks(probabilities * one_hot)
    predicted = _area_of_marks(probabilities)
    true = _area_of_marks(one_hot)
    dice_loss = 1 - 2 * correct / (predicted + true + 1e-3)
    return {
        "cross_entropy": Weighted(-tf.reduce_sum(one_hot * log_probabilities, axis=-1), counted),
        "batch_dice_loss": Weighted(dice_loss, predicted + true),
        "image_dice_loss": Weighted(dice_loss, true > 0),
    }


def _area_of_marks(values: tf.Tensor) -> tf.Tensor:
    """Sums over each example's pixels, for each class but the background."""
    return tf.reduce_sum(values, _PIXEL_AXES)[:, 1:]


def pixel_counts(mask: tf.Tensor, predicted: tf.Tensor, class_count: int) -> dict[str, tf.Tensor]:
    """Counts each example's pixels by class, other than the ignored ones.

    Returns:
        [batch, classes] counts of the pixels that are labelled with a class (`true`), that are
        predicted to have it (`claimed`), and that are both (`right`).
    """
    mask = tf.cast(mask, tf.int64)  # A GPU leaves int32 to the host.
    ignored = tf.constant(IGNORED_PIXEL, tf.int64)
    predicted = tf.where(mask == ignored, ignored, tf.cast(predicted, tf.int64))
    correct = tf.where(mask == predicted, mask, ignored)

    def count(classes: tf.Tensor) -> tf.Tensor:
        one_hot = tf.one_hot(classes, class_count, dtype=tf.int64)
        return tf.cast(tf.reduce_sum(one_hot, _PIXEL_AXES), tf.int32)

    return {"true": count(mask), "claimed": count(predicted), "right": count(correct)}
