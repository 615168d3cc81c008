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
from data_io.base.typed import (
    NonNegativeFloat,
    PositiveInt,
    Proportion,
    ProportionBelowOne,
    check_fields,
)
from data_io.hints import refuse_ambiguity
from data_io.images import decode, drawing, rendering
from data_io.images.pixel_arrays import is_image_field
from data_io.schema import IGNORED_PIXEL, IMAGE, MASK, Example, Schema
from data_io.sources.source import Source
from tasks import confusion, sizing, transforms
from tasks.base import Task, without_the_model
from tasks.exhibits import Exhibit, Table
from tasks.models import backbones, pooling, pretrained
from tasks.models.layers import Backbone, normalize_pixels
from tasks.protocols import (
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
from tasks.segmentation import crops, exports, galleries, mask_statistics, network, scoring
from tasks.segmentation.answers import Masks
from tasks.segmentation.tiling import Tiling

_STRIDE = 32
_MAX_INDEXES_PER_CLASS = 8
_MAX_FITTED_SIDE = 224
# The length of a run that sets none. See `sizing.examples_to_train_on`.
_MAX_EPOCHS = 40
_USUAL_EXAMPLES = 12_000
# Evaluation brings a thumbnail of every predicted mask to the host, for the report.
_THUMBNAIL_BUDGET_BYTES = 32 << 20
_MIN_THUMBNAIL_SIDE = 16


@gin.configurable
@dataclasses.dataclass
class Segmentation(Task, DataPreferences, Starting, Reporting, Exporting):
    """Gives each pixel a class. Class 0 is the background, and other pixels are called marks.

    It trains on one square crop of each image, and evaluates whole images tile by tile.

    Attributes:
        image_size: The side of a tile, in the image's own pixels. None fits it to the data.
        backbone: A function from normalised images to feature maps.
        pretrained: A Hugging Face name or a folder with weights for `timm_resnet`.
        decoder_width: The number of channels in the decoder.
        shrink: The model sees a tile this many times smaller, which suits large objects.
        even_exposure: Whether the model standardises each tile.
        marked_images: At least this fraction of the sampled training images have a mark.
        marked_crops: The fraction of those images' crops that are placed around a mark.
        zoom: Crops are scaled by up to this fraction, either way.
        flip_horizontal: Whether to flip half of the crops from left to right.
        flip_vertical: Whether to flip half of the crops from top to bottom.
        lighting: How much to vary the lighting of the crops.
    """

    image_size: PositiveInt | None = None
    backbone: Backbone = backbones.small_net
    pretrained: str | None = None
    decoder_width: PositiveInt = 32
    shrink: PositiveInt = 1
    even_exposure: bool = False
    marked_images: ProportionBelowOne = 0.7
    marked_crops: Proportion = 0.8
    zoom: ProportionBelowOne = 0.0
    flip_horizontal: bool = False
    flip_vertical: bool = False
    lighting: NonNegativeFloat = 0.0

    monitor = "dice"
    higher_is_better = True
    reads_columns = False
    reads_masks = True
    answer_format = Masks

    # These are the static shapes of evaluation. `check` fits them to each split that it is given.
    _max_tiles = 1
    _thumbnail_side = 256

    def __post_init__(self) -> None:
        check_fields(self)
        if self.pretrained:  # A run records it as JSON.
            self.pretrained = os.fspath(self.pretrained)
        multiple = _STRIDE * self.shrink
        if self.image_size and self.image_size % multiple:
            raise UserError(f"IMAGE_SIZE is {self.image_size}. Use a multiple of {multiple}.")

    @property
    def classes(self) -> list[str]:
        """The names of the classes, with the background first."""
        return self.fitted["classes"]

    @property
    def _tiling(self) -> Tiling:
        return Tiling(self.image_size or self.fitted["image_size"])

    # The data.

    def fields(self, schema: Schema) -> Sequence[str]:
        if MASK not in schema.fields or not is_image_field(schema.select([IMAGE]).fields[IMAGE]):
            raise UserError(
                f"The data has {abridged(schema.fields)}, and segmenting needs 8-bit images and "
                "masks. Give masks as files, in a table's column `mask`, or as COCO polygons. To "
                "pack polygons, pass --layout=masks."
            )
        return [IMAGE, MASK]

    def fit(self, source: Source) -> Mapping[str, Any]:
        masks = mask_statistics.measure(source)
        if not masks.is_marked.any():
            raise UserError(
                "No training mask marks a pixel. If all the defects are in the test split, as "
                "MVTec's are, pass --train_splits=train,test and score on what is held out. In "
                f"arrays and records, classes count from 1, and {IGNORED_PIXEL} is ignored."
            )
        if palette := source.schema.legend:
            classes = list(palette.names)
        else:
            class_count = masks.pixel_counts.shape[1]
            classes = ["background", *(f"class {index}" for index in range(1, class_count))]
            _require_class_indexes(np.flatnonzero(masks.pixel_counts.any(axis=0)))
        present = set(np.flatnonzero(masks.pixel_counts.any(axis=0)))
        if absent := [name for index, name in enumerate(classes) if index not in present]:
            say(f"These classes have no pixels in training: {abridged(absent)}.")
        multiple = _STRIDE * self.shrink
        long_side = np.median(masks.sizes.max(axis=1))
        side = min(math.ceil(long_side / multiple) * multiple, _MAX_FITTED_SIDE * self.shrink)
        marked_fraction = masks.pixel_counts[:, 1:].sum() / masks.pixel_counts.sum()
        say(
            f"{masks.is_marked.sum():,} of {len(source):,} training images have marks, which are "
            f"{marked_fraction:.2%} of all pixels. Tiles have {self.image_size or side} pixels a "
            "side."
        )
        return {"classes": classes, "image_size": side}

    def check(self, source: Source) -> None:
        masks = mask_statistics.measure(source)
        image_shape = source.schema.fields[IMAGE].shape[:2]
        mask_shape = source.schema.fields[MASK].shape[:2]
        if image_shape and mask_shape and image_shape != mask_shape:
            raise UserError(
                f"The images are {image_shape} and the masks {mask_shape}. Make them alike."
            )
        has_unknown_class = masks.pixel_counts[:, len(self.classes) :].any(axis=1)
        if has_unknown_class.any():
            (name,) = source.names([int(has_unknown_class.argmax())])
            raise UserError(
                f"The mask of {name} has a class beyond the {len(self.classes)} of training. "
                "Correct it."
            )
        tile_counts = self._tiling.counts(masks.sizes).prod(axis=1)
        self._max_tiles = max(self._max_tiles, int(tile_counts.max()))
        affordable = max(_MIN_THUMBNAIL_SIDE, math.isqrt(_THUMBNAIL_BUDGET_BYTES // len(source)))
        self._thumbnail_side = min(self._thumbnail_side, affordable)

    def weigh_examples(self, source: Source) -> np.ndarray | None:
        is_marked = mask_statistics.measure(source).is_marked
        actual = is_marked.mean()
        wanted = self.marked_images
        if actual >= wanted:
            return None
        return np.where(is_marked, wanted / actual, (1 - wanted) / (1 - actual))

    def examples_to_train_on(self, examples: int) -> int:
        return sizing.examples_to_train_on(examples, _MAX_EPOCHS, _USUAL_EXAMPLES)

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        """Cuts an example into tiles: one in training, and in evaluation all that cover it.

        In evaluation, each example is padded to as many tiles as the largest image has.
        """
        mask = example[MASK]
        if mask.dtype == tf.string:
            mask = tf.io.decode_png(mask, channels=1)
        mask = tf.cast(mask if mask.shape.rank == 3 else mask[..., None], tf.uint8)
        tiling = self._tiling
        if seed is not None:
            pixels, mask = self._random_crop(example[IMAGE], mask, seed)
            one_tile = [1, tiling.side, tiling.side]
            tile = tf.reshape(tiling.pad_image(pixels), [*one_tile, 3])
            tile_mask = tf.reshape(tiling.pad_mask(mask), one_tile)
            return {"tiles": tile, "count": tf.constant(1)}, {
                "mask": tile_mask,
                "size": tf.shape(mask)[:2],
            }
        tile_count = self._max_tiles
        tiles = tiling.cut_image(decode.decode(example[IMAGE]))
        shape = [tile_count, tiling.side, tiling.side]
        padding = [[0, tile_count - tf.shape(tiles)[0]], [0, 0], [0, 0]]
        padded_masks = tf.pad(tiling.cut_mask(mask), padding, constant_values=IGNORED_PIXEL)
        padded_tiles = tf.ensure_shape(tf.pad(tiles, [*padding, [0, 0]]), [*shape, 3])
        features = {"tiles": padded_tiles, "count": tf.shape(tiles)[0]}
        targets = {"mask": tf.ensure_shape(padded_masks, shape), "size": tf.shape(mask)[:2]}
        return features, targets

    def _random_crop(
        self, image: tf.Tensor, mask: tf.Tensor, seed: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the pixels and the mask of an augmented crop, which is at most a tile in size."""
        tile_side = self._tiling.side
        uniform = tf.random.stateless_uniform([crops.DRAWS + 5], seed)
        for_crop, for_zoom, for_lighting, for_flips = tf.split(uniform, [crops.DRAWS, 1, 2, 2])
        crop_side = tf.cast(tile_side * (1 + self.zoom * (2 * for_zoom - 1)) + 0.5, tf.int32)
        window = crops.window(mask, tf.maximum(crop_side, 1), for_crop, self.marked_crops)
        size = tf.maximum(window[2:] * tile_side // tf.maximum(crop_side, 1), 1)
        flips = transforms.choose_flips(for_flips, self.flip_vertical, self.flip_horizontal)
        look = rendering.Look(
            size,
            lambda _: window,
            lighting=self.lighting,
            light_draws=for_lighting,
            rounds=True,
            flips=flips,
            accurate=True,  # A mark may be only a few pixels wide.
        )
        return rendering.render_with_mask(image, mask, look)

    # The model and its loss.

    def build_model(self) -> tf_keras.Model:
        side = self._tiling.side
        tile = tf_keras.Input([side, side, 3], dtype=tf.uint8)
        pixels = normalize_pixels(tile)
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

    # Evaluation and the report.

    def observe(self, targets: PerExample, outputs: tf.Tensor) -> PerExample:
        predicted = tf.argmax(outputs, axis=-1)
        sizes = tf.maximum(targets["size"], 1)
        thumbnails = self._tiling.join(predicted, sizes, self._thumbnail_side)
        counts = network.pixel_counts(targets["mask"], predicted, len(self.classes))
        return {**counts, "small_mask": tf.cast(thumbnails, tf.uint8)}

    @without_the_model
    def summarize(self, observed: Observed, source: Source | None) -> Mapping[str, Any]:
        return scoring.summarize(observed, self.classes)

    def resummarizer(self, observed: Observed, source: Source | None) -> Resummarize:
        return lambda repeats: scoring.means(observed, repeats)

    def printed_tables(self, summary: Mapping[str, Any]) -> Sequence[Table]:
        return confusion.printed_tables(summary)

    def exhibits(self, observed: Observed, source: Source | None) -> Sequence[Exhibit]:
        tables = confusion.printed_tables(self.summarize(observed, source))
        if source is None:
            return tables
        return [*tables, *galleries.best_to_worst(observed, source)]

    def suspect_exhibits(self, observed: Observed, source: Source) -> Sequence[Exhibit]:
        return galleries.suspect_labels(observed, source)

    def preview(self, features: Any, targets: Any) -> tuple[np.ndarray, str]:
        mask = targets["mask"][0]
        names = [
            self.classes[index] for index in np.unique(mask) if index not in (0, IGNORED_PIXEL)
        ]
        return drawing.draw_mask(features["tiles"][0], mask), ", ".join(names)

    def cheaper_variants(self) -> Sequence[Variant]:
        return sizing.smaller_input_variants(self)

    # Exports.

    def serving_specs(self) -> Mapping[str, tf.TensorSpec]:
        return {**super().serving_specs(), IMAGE: tf.TensorSpec([], tf.string)}

    def served_answers(self, model: Callable[[Any], Any]) -> Serve:
        return exports.serve_whole_images(model, self._tiling, len(self.classes))

    def portable_model(self, model: Callable[[Any], Any]) -> Portable:
        return exports.portable(model, self._tiling.side, len(self.classes))


def _require_class_indexes(values: np.ndarray) -> None:
    """Refuses the values of masks without class names, if they are as sparse as levels of grey."""
    if values.max() > _MAX_INDEXES_PER_CLASS * len(values):
        refuse_ambiguity(
            f"The masks hold only the values {abridged(values, 8)}, which would make "
            f"{values.max() + 1} classes",
            "Number the classes from 0, or name every index in RecordFields.classes",
        )
