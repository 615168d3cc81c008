"""Object detection in the manner of YOLO."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin
import numpy as np
import tensorflow as tf
import tf_keras

from data_io.base.errors import UserError, abridged
from data_io.base.internals import with_autograph
from data_io.base.typed import NonNegativeFloat, PositiveInt, Proportion, check_fields
from data_io.images import decode, drawing
from data_io.images.rendering import Look, render
from data_io.schema import BOX_EDGES, BOX_FLAGS, BOX_LABEL, IMAGE, Example, Schema
from data_io.sources import subsets
from data_io.sources.source import Source
from tasks import confusion, sizing, transforms
from tasks.base import Task, without_the_model
from tasks.detection import augment, galleries, network, portable, scoring, suppression
from tasks.detection.anchors import STRIDES, Slots, fit_anchors
from tasks.detection.boxes import sizes_as_box_scales
from tasks.exhibits import Exhibit, Table
from tasks.models import backbones, pretrained
from tasks.models.layers import Backbone, normalize_pixels
from tasks.protocols import (
    DataPreferences,
    Exporting,
    Observed,
    PerExample,
    Portable,
    Reporting,
    Resummarize,
    Variant,
)

_IMAGES_FOR_ANCHORS = 1000
_MIN_VISIBLE = 0.25  # A smaller fraction of an object is neither an object nor background.
_CROWD_FLAG, _ = BOX_FLAGS


@gin.configurable
@dataclasses.dataclass
class Detection(Task, DataPreferences, Reporting, Exporting):
    """Finds objects in an image, and gives each a box, a class and a score.

    Attributes:
        image_size: The side of the square that each image is fitted into. A multiple of 32.
        backbone: A function from normalised images to feature maps of strides 8, 16 and 32.
        pretrained: A Hugging Face name or a folder with weights for `timm_resnet`.
        head_width: The number of channels in the feature pyramid.
        head_norm: The normalisation in the feature pyramid: see `tasks.models.layers.make_norm`.
        anchors: The (width, height) of each anchor, in pixels. None fits them to the data.
        anchor_masks: For each of the three scales, the indexes of its anchors.
        zoom: Training images are scaled by up to this fraction, either way.
        flip_horizontal: Whether to flip half of the training images from left to right.
        flip_vertical: Whether to flip half of the training images from top to bottom.
        lighting: How much to vary the lighting of training images.
        max_detections: The most boxes to keep for one image.
        min_score: The score that a box must exceed to be kept.
        max_overlap: A box is dropped if it has this IoU with a better one of its class.
        light_last_stage: Whether a small new stage replaces the backbone's last.
    """

    image_size: PositiveInt = 256
    backbone: Backbone = functools.partial(backbones.small_net, stages=4)  # noqa: RUF009
    pretrained: str | None = None
    head_width: PositiveInt = 64
    head_norm: str = "batch"
    anchors: Sequence[tuple[NonNegativeFloat, NonNegativeFloat]] | None = None
    anchor_masks: Sequence[Sequence[int]] = ((0, 1, 2), (3, 4, 5), (6, 7, 8))
    zoom: Proportion = 0.0
    flip_horizontal: bool = False
    flip_vertical: bool = False
    lighting: NonNegativeFloat = 0.0
    max_detections: PositiveInt = 100
    min_score: Proportion = 0.01
    max_overlap: Proportion = 0.5
    light_last_stage: bool = False

    reads_columns = False
    monitor = "ap"
    higher_is_better = True

    def __post_init__(self) -> None:
        check_fields(self)
        if self.pretrained:  # A run records it as JSON.
            self.pretrained = os.fspath(self.pretrained)
        if self.image_size % STRIDES[-1]:
            raise UserError(
                f"IMAGE_SIZE is {self.image_size}. The detector needs a multiple of 32."
            )
        used = self._anchor_indexes()
        count = len(self.anchors or used)
        has_every_scale = len(self.anchor_masks) == len(STRIDES) and all(self.anchor_masks)
        if not has_every_scale or not used.issubset(range(count)):
            raise UserError(
                f"anchor_masks is {self.anchor_masks}. Give three lists, one for each scale, of "
                f"anchor numbers from 0 to {count - 1}."
            )

    @property
    def classes(self) -> Sequence[str]:
        """The names of the classes, in the order of the logits."""
        return self.schema.classes

    @property
    def slots(self) -> Slots:
        """The places where the model predicts a box."""
        return Slots.lay_out(self.image_size, self._anchor_sizes().tolist(), self._sorted_masks())

    def _anchor_indexes(self) -> set[int]:
        return {index for mask in self.anchor_masks for index in mask}

    def _anchor_sizes(self) -> np.ndarray:
        if self.anchors:
            return np.array(self.anchors)
        return np.array(self.fitted["anchors"]) * self.image_size

    def _sorted_masks(self) -> list[Sequence[int]]:
        # Darknet lists the coarsest scale first. Either way, small anchors go to fine cells.
        areas = self._anchor_sizes().prod(axis=1)
        return sorted(self.anchor_masks, key=lambda mask: areas[list(mask)].mean())

    def _suppression_limits(self) -> suppression.Limits:
        # TensorFlow's op fails on a whole number, such as `min_score = 0`.
        return suppression.Limits(
            self.max_detections, float(self.min_score), float(self.max_overlap)
        )

    # The data.

    def fields(self, schema: Schema) -> Sequence[str]:
        if BOX_LABEL not in schema.fields:
            raise UserError(
                f"The data has no boxes; its fields are {abridged(schema.fields)}. Give VOC, COCO, "
                "YOLO, CSV or Object Detection API annotations, or use a classification recipe."
            )
        return [IMAGE, *scoring.BOX_FIELDS]

    def identity(self) -> Mapping[str, Any]:
        return {"anchors": self.anchors, "anchor_masks": self.anchor_masks}

    def fit(self, source: Source) -> Mapping[str, Any]:
        """Fits anchors to the boxes of a sample, as fractions of an image's longer side."""
        sample = np.sort(
            subsets.shuffled_indexes(len(source), min(len(source), _IMAGES_FOR_ANCHORS))
        )
        box_sizes = []
        for example in source.examples(sample.tolist()):
            height, width = decode.size_of(example[IMAGE])
            boxes = scoring.true_boxes(example)
            sizes = (boxes[:, 2:] - boxes[:, :2]) * [width, height] / max(width, height)
            box_sizes += [size for size in sizes.tolist() if min(size) > 0]
        if not box_sizes:
            raise UserError("The training split has no boxes. Check the annotations.")
        anchors = fit_anchors(np.array(box_sizes), len(self._anchor_indexes()))
        return {"anchors": anchors, "classes": source.schema.classes}

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        side = self.image_size
        look = self._look(seed)
        assert look.frame is not None
        image, size = render(example[IMAGE], look)
        fractions = tf.stack([example[edge] for edge in BOX_EDGES], axis=1)
        image_box = augment.frame_as_box(look.frame(size))
        boxes, visible = augment.place_boxes(fractions, image_box, side)
        crowd_flags = example[_CROWD_FLAG]  # Empty where the writer stored no flags.
        is_crowd = tf.pad(crowd_flags, [[0, tf.size(visible) - tf.size(crowd_flags)]]) > 0
        boxes = augment.flip_boxes(boxes, look.flips, side)
        is_ignored = is_crowd | (visible < _MIN_VISIBLE)
        targets = self.slots.assign(boxes, example[BOX_LABEL], is_ignored)
        return {"image": image, "size": size}, targets

    def _look(self, seed: tf.Tensor | None) -> Look:
        """Letterboxes the whole image. Given a seed, also zooms, moves, relights and flips it."""
        frame = functools.partial(augment.frame_of, side=self.image_size)
        look = Look(self.image_size, transforms.whole, frame, rounds=True)
        if seed is None:
            return look
        uniform = tf.random.stateless_uniform([7], seed)
        for_zoom, place, for_lighting, for_flips = tf.split(uniform, [1, 2, 2, 2])
        zoom = 1 + self.zoom * (2 * for_zoom - 1)
        return dataclasses.replace(
            look,
            frame=functools.partial(frame, zoom=zoom, place=place),
            lighting=self.lighting,
            light_draws=for_lighting,
            flips=transforms.choose_flips(for_flips, self.flip_vertical, self.flip_horizontal),
        )

    # The model and its loss.

    def build_model(self) -> tf_keras.Model:
        side = self.image_size
        inputs = {
            "image": tf_keras.Input([side, side, 3], name="image", dtype=tf.uint8),
            "size": tf_keras.Input([2], name="size", dtype=tf.int32),
        }
        maps = backbones.feature_maps(self.backbone, normalize_pixels(inputs["image"]))
        if self.light_last_stage:
            maps = network.with_light_last_stage(maps, 2 * self.head_width, self.head_norm)
        anchors_per_scale = [len(mask) for mask in self._sorted_masks()]
        logits = network.head(
            maps, side, anchors_per_scale, len(self.classes), self.head_width, self.head_norm
        )
        # The image's own size is passed through, so that boxes can be given in its pixels.
        return tf_keras.Model(inputs, {"logits": logits, "size": inputs["size"]})

    def initialize(self, model: Any) -> None:
        if self.pretrained:
            pretrained.load(model, self.pretrained, with_head=False)

    def _boxes_and_logits(self, outputs: PerExample) -> tuple[tf.Tensor, tf.Tensor]:
        boxes = self.slots.decode(outputs["logits"][..., : network.BOX_OUTPUTS])
        return boxes, outputs["logits"][..., network.BOX_OUTPUTS :]

    def losses(self, targets: PerExample, outputs: PerExample) -> PerExample:
        boxes, logits = self._boxes_and_logits(outputs)
        return network.losses(boxes, logits, targets["boxes"], targets["classes"])

    # Evaluation and the report.

    def observe(self, targets: PerExample | None, outputs: PerExample) -> PerExample:
        """Returns the detections, with boxes as fractions of the image."""
        if "count" in outputs:  # A TFLite or ONNX file has done the suppression already.
            return outputs
        boxes, logits = self._boxes_and_logits(outputs)
        scales = sizes_as_box_scales(augment.fitted_size(outputs["size"], self.image_size))
        fractions = tf.clip_by_value(boxes / scales, 0, 1)
        return suppression.suppress(fractions, logits, self._suppression_limits())

    @without_the_model
    def summarize(self, observed: Observed, source: Source | None) -> Mapping[str, Any]:
        if source is None:
            raise UserError(
                f"{type(self).__name__} is scored against the data's own boxes, so its input_fn "
                "must wrap the batches of super().input_fn, and keep their `tags`."
            )
        return scoring.average_precision(observed, source, self.classes)

    def resummarizer(self, observed: Observed, source: Source | None) -> Resummarize | None:
        return None if source is None else scoring.resummarizer(observed, source, self.classes)

    def printed_tables(self, summary: Mapping[str, Any]) -> Sequence[Table]:
        return confusion.printed_tables(summary)

    def exhibits(self, observed: Observed, source: Source | None) -> Sequence[Exhibit]:
        assert source is not None
        per_class = self.summarize(observed, source)["per_class"]
        rows = [[name, *metrics.values()] for name, metrics in per_class.items()]
        return [
            Table("Classes", ["class", "AP", "AP50", "AP75"], rows),
            galleries.detections(observed, source, self.classes),
        ]

    def suspect_exhibits(self, observed: Observed, source: Source) -> Sequence[Exhibit]:
        return galleries.suspect_labels(observed, source, self.classes)

    def preview(self, features: Any, targets: Any) -> tuple[np.ndarray, str]:
        # Several slots hold each box.
        by_slot = np.column_stack([targets["boxes"], targets["classes"]])
        distinct = np.unique(by_slot[targets["classes"] >= 0], axis=0)
        labels = [self.classes[int(label)] for label in distinct[:, 4]]
        picture = drawing.draw_boxes(features["image"], distinct[:, :4], labels, self.classes)
        return picture, f"{len(distinct)} boxes"

    def cheaper_variants(self) -> Sequence[Variant]:
        return sizing.smaller_input_variants(self)

    # Exports. The names of these outputs make `predict` use `answers.Detections`.

    def postprocess(self, outputs: PerExample) -> PerExample:
        detections = with_autograph(self.observe)(None, outputs)  # A subclass may override it.
        scales = sizes_as_box_scales(tf.cast(outputs["size"], tf.float32))
        return {
            "boxes": detections["boxes"] * scales,
            "labels": tf.gather(self.classes, detections["classes"]),
            "scores": detections["scores"],
            "count": detections["count"],
        }

    def portable_model(self, model: Callable[[Any], Any]) -> Portable:
        return portable.build(model, self.image_size, self.slots, self._suppression_limits())
