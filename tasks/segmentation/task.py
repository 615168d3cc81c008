"""Semantic segmentation, at the images' own resolution."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin
import numpy as np
import tensorflow as tf
import tf_keras

from data_io.base.console import say
from data_io.base.errors import UserError, abridged
from data_io.base.typed import Amount, Count, Fraction, Share, check_fields
from data_io.images import decode, drawing, graph_rendering, is_image_field
from data_io.schema import IGNORED, IMAGE, MASK, Schema
from data_io.sources.source import Example, Source
from tasks import confusion, sizing, suspects, transforms
from tasks.base import Task, without_the_model
from tasks.exhibits import Exhibit, Gallery, Table
from tasks.models import backbones, pooling, pretrained
from tasks.models.layers import Backbone, normalize_pixels
from tasks.protocols import (
    UNQUANTIZED,
    DataPreferences,
    Exporting,
    Observed,
    PerExample,
    Portable,
    Reporting,
    Resummarize,
    Serve,
    Starting,
    Variant,
)
from tasks.segmentation import crops, mask_statistics, network, scoring
from tasks.segmentation.answers import Masks
from tasks.segmentation.tiling import Tiling

_STRIDE, _LARGEST_TILE = 32, 224
_EPOCHS, _EXAMPLES = 40, 12_000
_BYTES_SHOWN, _IMAGES_SHOWN = 32 << 20, 12  # For the report, every mask comes to the host, small.


@gin.configurable
@dataclasses.dataclass
class Segmentation(Task, DataPreferences, Starting, Reporting, Exporting):
    image_size: Count | None = None  # A tile's side, in the image's own pixels. None fits it.
    backbone: Backbone = backbones.small_net
    pretrained: str | None = None
    decoder_width: Count = 32
    shrink: Count = 1  # The model sees a tile this many times smaller. For large objects.
    even_exposure: bool = False  # Whether the model standardises each tile.
    marked_images: Fraction = 0.7  # The least share of the drawn images that have a mark.
    marked_crops: Share = 0.8  # The share of their crops that is aimed at one.
    zoom: Fraction = 0.0  # Crops are scaled by up to this share, either way.
    flip_horizontal: bool = False
    flip_vertical: bool = False
    lighting: Amount = 0.0

    monitor = "dice"
    higher_is_better = True
    reads_columns = False
    reads_masks = True
    answer_format = Masks
    _most_tiles, _shown = 1, 256  # Of an image in evaluation. `check` fits both to the data.

    def __post_init__(self) -> None:
        check_fields(self)
        if self.pretrained:  # A run records it as JSON.
            self.pretrained = os.fspath(self.pretrained)
        if (self.image_size or 0) % (step := _STRIDE * self.shrink):
            raise UserError(f"IMAGE_SIZE is {self.image_size}. Use a multiple of {step}.")

    def fields(self, schema: Schema) -> Sequence[str]:
        if MASK not in schema.fields or not is_image_field(schema.select([IMAGE]).fields[IMAGE]):
            raise UserError(
                f"The data has {abridged(schema.fields)}, and segmenting needs 8-bit images and "
                "masks. Give masks as files, in a table's column `mask`, or as COCO polygons. To "
                "pack polygons, pass --layout=masks."
            )
        return [IMAGE, MASK]

    def fit(self, source: Source) -> Mapping[str, Any]:
        found, legend = mask_statistics.of(source), source.schema.legend
        if not found.is_marked.any():
            raise UserError(
                "No training mask marks a pixel. If all the defects are in the test split, as "
                "MVTec's are, pass --train_splits=train,test and score on what is held out. In "
                f"arrays, classes count from 1, and {IGNORED} is ignored."
            )
        numbered = ["background", *(f"class {n}" for n in range(1, found.pixels.shape[1]))]
        step, usual = _STRIDE * self.shrink, np.median(found.sizes.max(axis=1))
        side = min(math.ceil(usual / step) * step, _LARGEST_TILE * self.shrink)
        share = found.pixels[:, 1:].sum() / found.pixels.sum()
        say(
            f"{found.is_marked.sum():,} of {len(source):,} training images have marks, which are "
            f"{share:.2%} of all pixels. Tiles have {self.image_size or side} pixels a side."
        )
        return {"classes": list(legend.names) if legend else numbered, "image_size": side}

    def check(self, source: Source) -> None:
        found, shapes = (
            mask_statistics.of(source),
            [source.schema.fields[x].shape[:2] for x in (IMAGE, MASK)],
        )
        if all(shapes) and shapes[0] != shapes[1]:
            raise UserError(
                f"The images are {shapes[0]} and the masks {shapes[1]}. Make them alike."
            )
        for nth in np.flatnonzero(found.pixels[:, len(self.classes) :].any(axis=1))[:1]:
            raise UserError(
                f"The mask of {source.names([nth])[0]} has a class beyond the {len(self.classes)} "
                "of training. Correct it."
            )
        tiles = int(self._tiling.counts(found.sizes).prod(axis=1).max())
        self._most_tiles = max(self._most_tiles, tiles)
        self._shown = min(self._shown, max(16, math.isqrt(_BYTES_SHOWN // len(source))))

    @property
    def classes(self) -> list[str]:
        return self.fitted["classes"]

    @property
    def _tiling(self) -> Tiling:
        return Tiling(self.image_size or self.fitted["image_size"])

    def weigh_examples(self, source: Source) -> np.ndarray | None:
        is_marked, wanted = mask_statistics.of(source).is_marked, self.marked_images
        if (share := is_marked.mean()) >= wanted:
            return None
        return np.where(is_marked, wanted / share, (1 - wanted) / (1 - share))

    def examples_to_train_on(self, examples: int) -> int:
        return sizing.examples_to_train_on(examples, _EPOCHS, _EXAMPLES)

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        """An example is its tiles: one in training, and in evaluation those of the largest."""
        tiling, mask = self._tiling, example[MASK]
        if mask.dtype == tf.string:
            mask = tf.io.decode_png(mask, channels=1)
        mask = tf.cast(mask if mask.shape.rank == 3 else mask[..., None], tf.uint8)
        if seed is None:
            pixels, most = decode.decode(example[IMAGE]), self._most_tiles
        else:
            (pixels, mask), most = self._augmented(example[IMAGE], mask, seed), 1
        tiles, shape = tiling.of_pixels(pixels), [most, tiling.side, tiling.side]
        lacking = [[0, most - tf.shape(tiles)[0]], [0, 0], [0, 0]]
        masks = tf.pad(tiling.of_mask(mask), lacking, constant_values=IGNORED)
        padded = tf.ensure_shape(tf.pad(tiles, [*lacking, [0, 0]]), [*shape, 3])
        return (
            {"tiles": padded, "count": tf.shape(tiles)[0]},
            {"mask": tf.ensure_shape(masks, shape), "size": tf.shape(mask)[:2]},
        )

    def _augmented(
        self, image: tf.Tensor, mask: tf.Tensor, seed: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        draws = tf.random.stateless_uniform([crops.DRAWS + 5], seed)
        crop, zoom, light, flips = tf.split(draws, [crops.DRAWS, 1, 2, 2])
        side = tf.cast(self._tiling.side * (1 + self.zoom * (2 * zoom - 1)) + 0.5, tf.int32)
        window = crops.window(mask, tf.maximum(side, 1), crop, self.marked_crops)
        size = tf.maximum(window[2:] * self._tiling.side // tf.maximum(side, 1), 1)
        pixels = graph_rendering.resize(decode.decode_crop(image, lambda _: window)[0], size)
        pixels = tf.cast(graph_rendering.relight(pixels, light, self.lighting) + 0.5, tf.uint8)
        mask = tf.slice(mask, tf.pad(window[:2], [[0, 1]]), tf.concat([window[2:], [1]], 0))
        mask = tf.ensure_shape(tf.image.resize(mask, size, "nearest"), [None, None, 1])
        flips = transforms.choose_flips(flips, self.flip_vertical, self.flip_horizontal)
        return graph_rendering.flip(pixels, flips), graph_rendering.flip(mask, flips)

    def build_model(self) -> tf_keras.Model:
        side = self._tiling.side
        pixels = normalize_pixels(tile := tf_keras.Input([side, side, 3], dtype=tf.uint8))
        if self.shrink > 1:
            pixels = tf_keras.layers.AveragePooling2D(self.shrink)(pixels)
        if self.even_exposure:
            pixels = pooling.Standardized()(pixels)
        maps = backbones.feature_maps(self.backbone, pixels)
        logits = network.decoder(maps, side, len(self.classes), self.decoder_width)
        return network.Tiled(tf_keras.Model(tile, logits))

    def initialize(self, model: Any) -> None:
        if self.pretrained:
            pretrained.load(model, self.pretrained, with_head=False)

    def losses(self, targets: PerExample, outputs: tf.Tensor) -> PerExample:
        return network.losses(targets["mask"], outputs)

    def observe(self, targets: PerExample, outputs: tf.Tensor) -> PerExample:
        predicted = tf.argmax(outputs, axis=-1, output_type=tf.int32)
        small = self._tiling.joined(predicted, tf.maximum(targets["size"], 1), self._shown)
        counts = network.pixel_counts(targets["mask"], predicted, len(self.classes))
        return {**counts, "small_mask": tf.cast(small, tf.uint8)}

    @without_the_model
    def summarize(self, observed: Observed, source: Source | None) -> Mapping[str, Any]:
        return scoring.summarize(observed, self.classes)

    def resummarizer(self, observed: Observed, source: Source | None) -> Resummarize:
        return lambda times: scoring.means(observed, times)

    def exhibits(self, observed: Observed, source: Source | None) -> Sequence[Exhibit]:
        tables = confusion.printed_tables(self.summarize(observed, source))
        dice = scoring.dice_of_each(observed)
        ranked = np.argsort(-dice, kind="stable")[: np.isfinite(dice).sum()]
        if source is None or not len(ranked):
            return tables
        shown = ranked[np.unique(np.linspace(0, len(ranked) - 1, _IMAGES_SHOWN).astype(int))]
        pictures = [
            (_overlay(observed, nth, example), f"Dice {dice[nth]:.2f}\n{name}")
            for nth, example, name in zip(
                shown, source.examples(shown), source.names(shown), strict=True
            )
        ]
        title = "From the best to the worst. Predictions are tinted, and labels outlined in yellow"
        return [*tables, Gallery(title, pictures)]

    def suspect_exhibits(self, observed: Observed, source: Source) -> Sequence[Exhibit]:
        dice, wrong = (
            np.nan_to_num(scoring.dice_of_each(observed), nan=1),
            scoring.wrong_pixels(observed),
        )
        return suspects.exhibits(
            (1 - dice) * np.log1p(wrong),
            source,
            lambda nth: f"Dice {dice[nth]:.2f}, with {wrong[nth]:,} pixels at odds",
            lambda nth, example: _overlay(observed, nth, example),
        )

    def serving_specs(self) -> Mapping[str, tf.TensorSpec]:
        return {**super().serving_specs(), IMAGE: tf.TensorSpec([], tf.string)}

    def served_answers(self, model: Callable[[Any], Any]) -> Serve:
        """An image may be larger than any of training, so its tiles are not counted in advance."""
        tiling, count = self._tiling, len(self.classes)

        def of_tile(tile: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            chances = _chances(model, tile[None])[0]
            return tf.cast(tf.argmax(chances, -1), tf.uint8), tf.reduce_max(chances, -1)

        def of_image(image: tf.Tensor) -> PerExample:
            size = tf.shape(pixels := decode.decode(image))[None, :2]
            tiles = tf.map_fn(
                of_tile, tiling.of_pixels(pixels), fn_output_signature=(tf.uint8, tf.float32)
            )
            mask, chance = (tiling.joined(values[None], size)[0] for values in tiles)
            classes = tf.cast(mask, tf.int32)
            return {
                "mask": tf.io.encode_png(mask[..., None]),
                "pixels": tf.math.unsorted_segment_sum(tf.ones_like(classes), classes, count),
                "scores": tf.maximum(tf.math.unsorted_segment_max(chance, classes, count), 0),
            }

        kinds = {"mask": tf.string, "pixels": tf.int32, "scores": tf.float32}
        return lambda given: tf.map_fn(of_image, given[IMAGE], fn_output_signature=kinds)

    def portable_model(self, model: Callable[[Any], Any]) -> Portable:
        def answer(pixels: tf.Tensor) -> PerExample:
            chances = _chances(model, pixels)
            with tf.name_scope(UNQUANTIZED):
                return {"probabilities": chances, "mask": tf.argmax(chances, -1, tf.int32)}

        def logits(run: Callable[[np.ndarray], Observed], features: Any) -> np.ndarray:
            found = np.zeros((*features["tiles"].shape[:-1], len(self.classes)), np.float32)
            for own, tiles, count in zip(found, features["tiles"], features["count"], strict=True):
                for nth in range(count):
                    own[nth] = np.log(run(tiles[nth : nth + 1])["probabilities"][0] + 1e-30)
            return found

        fit = "a tile at the image's own scale. A smaller image is padded with its mean"
        return Portable((self._tiling.side,) * 2, answer, logits, {"pixels": fit})

    def cheaper_variants(self) -> Sequence[Variant]:
        return sizing.smaller_input_variants(self)

    def printed_tables(self, summary: Mapping[str, Any]) -> Sequence[Table]:
        return confusion.printed_tables(summary)

    def preview(self, features: Any, targets: Any) -> tuple[np.ndarray, str]:
        mask = targets["mask"][0]
        names = (self.classes[n] for n in np.unique(mask) if n not in (0, IGNORED))
        return drawing.draw_mask(features["tiles"][0], mask), ", ".join(names)


def _chances(model: Callable[[Any], Any], tiles: tf.Tensor) -> tf.Tensor:
    logits = model({"tiles": tiles[:, None], "count": tf.ones(tf.shape(tiles)[:1], tf.int32)})[:, 0]
    with tf.name_scope(UNQUANTIZED):
        return tf.nn.softmax(logits)


def _overlay(observed: Observed, nth: int, example: Example) -> np.ndarray:
    pixels = decode.decode(tf.constant(example[IMAGE])).numpy()
    return drawing.draw_mask(
        pixels, observed["small_mask"][nth], mask_statistics.on_host(example[MASK])
    )
