"""The segmenter as it is exported: for whole images in a SavedModel, for a tile in other files."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.images import decode
from data_io.schema import IMAGE
from tasks.protocols import UNQUANTIZED, PerExample, Portable, RunPortable, Serve
from tasks.segmentation.tiling import Tiling

_TINY = 1e-30  # Keeps the logarithm of a probability of 0 finite.


def serve_whole_images(model: Callable[[Any], Any], tiling: Tiling, class_count: int) -> Serve:
    """Returns a function from encoded images to their masks, and to a summary of each class.

    An image may be larger than any in training, so its tiles are not counted in advance.
    """

    def predict_tile(tile: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        probabilities = _probabilities(model, tile[None])[0]
        return tf.cast(tf.argmax(probabilities, -1), tf.uint8), tf.reduce_max(probabilities, -1)

    def predict_image(image: tf.Tensor) -> PerExample:
        pixels = decode.decode(image)
        size = tf.shape(pixels)[None, :2]
        tile_masks, tile_scores = tf.map_fn(
            predict_tile, tiling.cut_image(pixels), fn_output_signature=(tf.uint8, tf.float32)
        )
        mask = tiling.join(tile_masks[None], size)[0]
        scores = tiling.join(tile_scores[None], size)[0]
        classes = tf.cast(mask, tf.int32)
        return {
            "mask": tf.io.encode_png(mask[..., None]),
            "pixels": tf.math.unsorted_segment_sum(tf.ones_like(classes), classes, class_count),
            "scores": tf.maximum(tf.math.unsorted_segment_max(scores, classes, class_count), 0),
        }

    dtypes = {"mask": tf.string, "pixels": tf.int32, "scores": tf.float32}
    return lambda batch: tf.map_fn(predict_image, batch[IMAGE], fn_output_signature=dtypes)


def portable(model: Callable[[Any], Any], side: int, class_count: int) -> Portable:
    """Returns a model from one tile to the probabilities and the class of each of its pixels."""

    def predict(tiles: tf.Tensor) -> PerExample:
        probabilities = _probabilities(model, tiles)
        with tf.name_scope(UNQUANTIZED):
            return {"probabilities": probabilities, "mask": tf.argmax(probabilities, -1, tf.int32)}

    def logits_from_file(run: RunPortable, features: Any) -> np.ndarray:
        tiles = features["tiles"]
        logits = np.zeros((*tiles.shape[:-1], class_count), np.float32)
        for example, tile_count in enumerate(features["count"]):
            for tile in range(tile_count):
                probabilities = run(tiles[example, tile : tile + 1])["probabilities"][0]
                logits[example, tile] = np.log(probabilities + _TINY)
        return logits

    description = "a tile at the image's own scale. A smaller image is padded with its mean"
    return Portable((side, side), predict, logits_from_file, {"pixels": description})


def _probabilities(model: Callable[[Any], Any], tiles: tf.Tensor) -> tf.Tensor:
    """Runs the model on a batch of tiles, each as an example of its own."""
    features = {"tiles": tiles[:, None], "count": tf.ones(tf.shape(tiles)[:1], tf.int32)}
    logits = model(features)[:, 0]
    with tf.name_scope(UNQUANTIZED):
        return tf.nn.softmax(logits)
