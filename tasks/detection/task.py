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
from data_io.base.typed import Amount, Count, Share, check_fields
from data_io.images import decode, drawing, graph_rendering
from data_io.images.rendering import Look, render
from data_io.schema import BOX_EDGES, BOX_FLAGS, BOX_LABEL, IMAGE, Schema
from data_io.sources import holdout
from data_io.sources.source import Example, Source
from tasks import confusion, sizing, suspects, transforms
from tasks.base import Task, without_the_model
from tasks.detection import augment, network, scoring
from tasks.detection.anchors import STRIDES, Slots, fit_anchors
from tasks.exhibits import Exhibit, Gallery, Table
from tasks.models import backbones, pretrained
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
    Starting,
    Variant,
)

_IMAGES_FOR_ANCHORS = 1000
_LEAST_VISIBLE = 0.25  # Less of an object than this is neither an object nor background.
_IMAGES_SHOWN = 12


@gin.configurable
@dataclasses.dataclass
class Detection(Task, DataPreferences, Starting, Reporting, Exporting):
    image_size: Count = 256
    backbone: Backbone = functools.partial(backbones.small_net, stages=4)  # noqa: RUF009
    pretrained: str | None = None
    head_width: Count = 64
    head_norm: str = "batch"
    anchors: Sequence[tuple[Amount, Amount]] | None = None  # (width, height) in pixels. None fits.
    anchor_masks: Sequence[Sequence[int]] = ((0, 1, 2), (3, 4, 5), (6, 7, 8))  # A list a scale.
    zoom: Share = 0.0  # Training images are scaled by up to this share, either way.
    flip_horizontal: bool = False
    flip_vertical: bool = False
    lighting: Amount = 0.0
    max_detections: Count = 100
    min_score: Share = 0.01
    max_overlap: Share = 0.5
    light_last_stage: bool = False  # Whether a small new one replaces the backbone's.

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
        used = [index for mask in self.anchor_masks for index in mask]
        count = len(self.anchors) if self.anchors else len(set(used))
        if (
            len(self.anchor_masks) != 3
            or not all(self.anchor_masks)
            or set(used) - set(range(count))
        ):
            raise UserError(
                f"anchor_masks is {self.anchor_masks}. Give three lists, one for each scale, of "
                f"anchor numbers from 0 to {count - 1}."
            )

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
        """Anchors, as fractions of an image's longer side."""
        sample = np.sort(holdout.shuffled(len(source), min(len(source), _IMAGES_FOR_ANCHORS)))
        sizes = []
        for example in source.examples(sample.tolist()):
            height, width = decode.size_of(example[IMAGE])
            boxes = scoring.true_boxes(example)
            sizes += ((boxes[:, 2:] - boxes[:, :2]) * [width, height] / max(width, height)).tolist()
        if not (sizes := [size for size in sizes if min(size) > 0]):
            raise UserError("The training split has no boxes. Check the annotations.")
        count = len({index for mask in self.anchor_masks for index in mask})
        return {"anchors": fit_anchors(np.array(sizes), count), "classes": source.schema.classes}

    @property
    def classes(self) -> Sequence[str]:
        return self.schema.classes

    @property
    def _masks(self) -> list[Sequence[int]]:
        # Darknet lists the coarsest scale first. Either way, small anchors go to fine cells.
        sizes = self._anchor_sizes().prod(axis=1)
        return sorted(self.anchor_masks, key=lambda mask: sizes[list(mask)].mean())

    def _anchor_sizes(self) -> np.ndarray:
        return np.array(self.anchors or np.array(self.fitted["anchors"]) * self.image_size)

    @property
    def slots(self) -> Slots:
        return Slots.lay_out(self.image_size, self._anchor_sizes().tolist(), self._masks)

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        side = self.image_size
        frame = functools.partial(augment.frame_of, side=side)
        look = Look(side, transforms.whole, frame, rounds=True)
        if seed is not None:
            zoom, place, light, flips = tf.split(
                tf.random.stateless_uniform([7], seed), [1, 2, 2, 2]
            )
            frame = functools.partial(frame, zoom=1 + self.zoom * (2 * zoom - 1), place=place)
            flips = transforms.choose_flips(flips, self.flip_vertical, self.flip_horizontal)
            look = dataclasses.replace(
                look, frame=frame, lighting=self.lighting, light_draws=light, flips=flips
            )
        image, size = render(example[IMAGE], look)
        fractions = tf.stack([example[edge] for edge in BOX_EDGES], axis=1)
        boxes, visible = augment.place_boxes(fractions, augment.edges_of(frame(size)), side)
        crowd = example[BOX_FLAGS[0]]  # Empty where the writer stored no flags.
        crowd = tf.pad(crowd, [[0, tf.size(visible) - tf.size(crowd)]]) > 0
        boxes = augment.flip_boxes(boxes, look.flips, side)
        targets = self.slots.assign(boxes, example[BOX_LABEL], crowd | (visible < _LEAST_VISIBLE))
        return {"image": image, "size": size}, targets

    def build_model(self) -> tf_keras.Model:
        inputs = {
            "image": tf_keras.Input([self.image_size] * 2 + [3], name="image", dtype=tf.uint8),
            "size": tf_keras.Input([2], name="size", dtype=tf.int32),
        }
        maps = backbones.feature_maps(self.backbone, normalize_pixels(inputs["image"]))
        if self.light_last_stage:
            maps = network.cut_short(maps, 2 * self.head_width, self.head_norm)
        counts = [len(mask) for mask in self._masks]
        logits = network.head(
            maps, self.image_size, counts, len(self.classes), self.head_width, self.head_norm
        )
        # The image's own size rides along, so that answers can be given in its pixels.
        return tf_keras.Model(inputs, {"logits": logits, "size": inputs["size"]})

    def initialize(self, model: Any) -> None:
        if self.pretrained:
            pretrained.load(model, self.pretrained, with_head=False)

    def losses(self, targets: PerExample, outputs: PerExample) -> PerExample:
        boxes, logits = self.slots.decode(outputs["logits"][..., :4]), outputs["logits"][..., 4:]
        return network.losses(boxes, logits, targets["boxes"], targets["classes"])

    def observe(self, targets: PerExample | None, outputs: PerExample) -> PerExample:
        """Detections, with boxes as fractions of the image."""
        if "count" in outputs:  # A portable model has found them already.
            return outputs
        boxes, logits = self.slots.decode(outputs["logits"][..., :4]), outputs["logits"][..., 4:]
        shown = _as_edges(augment.fitted_size(outputs["size"], self.image_size))
        fractions = tf.clip_by_value(boxes / shown, 0, 1)
        return network.suppress(
            fractions, logits, self.max_detections, self.min_score, self.max_overlap
        )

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

    def suspect_exhibits(self, observed: Observed, source: Source) -> Sequence[Exhibit]:
        spare, missed = scoring.disagreements(observed, source, self.classes).T

        def reason(nth: int) -> str:
            return (
                f"{missed[nth]:.0f} labels not found; an unlabelled object scores {spare[nth]:.2f}"
            )

        def labelled(_: int, example: Example) -> np.ndarray:
            pixels = decode.decode_bytes(example[IMAGE]).numpy()
            boxes = scoring.true_boxes(example) * np.tile(pixels.shape[1::-1], 2)
            labels = [self.classes[index] for index in example[BOX_LABEL]]
            return drawing.draw_boxes(pixels, boxes, labels, self.classes)

        return suspects.exhibits(spare + missed, source, reason, labelled)

    def exhibits(self, observed: Observed, source: Source | None) -> Sequence[Exhibit]:
        assert source is not None
        per_class = self.summarize(observed, source)["per_class"]
        rows = [[name, *figures.values()] for name, figures in per_class.items()]
        shown = range(min(_IMAGES_SHOWN, len(source)))
        pictures = []
        for nth, example, name in zip(
            shown, source.examples(shown), source.names(shown), strict=True
        ):
            pixels = decode.decode_bytes(example[IMAGE]).numpy()
            boxes = observed["boxes"][nth] * np.tile(pixels.shape[1::-1], 2)
            labels = [self.classes[index] for index in observed["classes"][nth]]
            pictures.append(
                (
                    drawing.draw_boxes(
                        pixels, boxes, labels, self.classes, observed["scores"][nth]
                    ),
                    name,
                )
            )
        title = f"Detections that score {drawing.DRAWN_SCORE} or more"
        return [Table("Classes", ["class", "AP", "AP50", "AP75"], rows), Gallery(title, pictures)]

    def postprocess(self, outputs: PerExample) -> PerExample:
        found = with_autograph(self.observe)(None, outputs)
        return {
            "boxes": found["boxes"] * _as_edges(tf.cast(outputs["size"], tf.float32)),
            "labels": tf.gather(self.classes, found["classes"]),
            "scores": found["scores"],
            "count": found["count"],
        }

    def portable_model(self, model: Callable[[Any], Any]) -> Portable:
        side, limits = self.image_size, (self.max_detections, self.min_score, self.max_overlap)

        def answer(pixels: tf.Tensor) -> PerExample:
            raw = model({"image": pixels, "size": tf.fill([tf.shape(pixels)[0], 2], side)})[
                "logits"
            ]
            with tf.name_scope(UNQUANTIZED):
                boxes = tf.nn.relu(self.slots.decode(raw[..., :4]))
                boxes = tf.minimum(boxes, _as_edges(_size_within_the_grey(pixels))) / side
                found = network.suppress_plainly(boxes, raw[..., 4:], *limits)
                return found | {"boxes": found["boxes"] * side}

        def detections(run: Callable[[np.ndarray], Observed], features: Any) -> Observed:
            found, shown = run(features["image"]), augment.fitted_size(features["size"], side)
            return {**found, "boxes": np.clip(found["boxes"] / _as_edges(shown), 0, 1)}

        fit = f"the whole image, scaled to fit at the top left, on a grey of {graph_rendering.GREY}"
        return Portable((side, side), answer, detections, {"pixels": fit})

    def cheaper_variants(self) -> Sequence[Variant]:
        return sizing.smaller_input_variants(self)

    def printed_tables(self, summary: Mapping[str, Any]) -> Sequence[Table]:
        return confusion.printed_tables(summary)

    def preview(self, features: Any, targets: Any) -> tuple[np.ndarray, str]:
        rows = np.column_stack([targets["boxes"], targets["classes"]])[targets["classes"] >= 0]
        rows = np.unique(rows, axis=0)
        labels = [self.classes[int(index)] for index in rows[:, 4]]
        return drawing.draw_boxes(
            features["image"], rows[:, :4], labels, self.classes
        ), f"{len(rows)} boxes"


def _size_within_the_grey(pixels: tf.Tensor) -> tf.Tensor:
    """Boxes are clipped to the image before suppression, and a portable model is told no size."""
    differs = tf.cast(tf.cast(pixels, tf.int32) != graph_rendering.GREY, tf.int32)
    counting = np.arange(1, pixels.shape[1] + 1, dtype=np.int32)
    ends = [tf.reduce_max(tf.reduce_max(differs, [n, 3]) * counting, axis=1) for n in (2, 1)]
    return tf.cast(tf.stack(ends, axis=1), tf.float32)


def _as_edges(sizes: tf.Tensor) -> tf.Tensor:
    """[batch, (height, width)] as [batch, 1, (width, height, width, height)]."""
    return tf.gather(sizes, [1, 0, 1, 0], axis=1)[:, None]
