"""What Lockstep knows of classifiers and detectors, to feed them its own data and export them.

Any other task is fed its own records, and answers with its model's outputs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.base.internals import with_autograph
from data_io.images import decode, is_image_field
from data_io.pipeline import Batch
from data_io.schema import BOX_EDGES, BOX_FLAGS, BOX_LABEL, IMAGE, LABEL, Example, Field, Schema
from data_io.sources.source import Source
from data_io.sources.tfrecord import schemas
from data_io.sources.tfrecord.whole import WholeRecords
from data_io.sources.views import View
from tasks.protocols import PerExample

Fitted = Mapping[str, Any]


class Kind:
    monitor = "loss"
    takes_images = False

    def __init__(self, config: Any) -> None:
        self.config = config  # The experiment's `task`.

    def checked_fields(self) -> Mapping[str, Field]:
        """What each of its own records must have."""
        return {}

    def fields(self, schema: Schema) -> Sequence[str]:
        """Of data other than its own records."""
        raise UserError(
            f"{type(self.config).__name__} needs the TFRecords that its decoder reads. Only "
            "classification and box detection can be fed other data."
        )

    def for_other_data(self) -> None:
        """Changes the config to suit that."""

    def fit(self, source: Source) -> Fitted:
        return {}

    def check(self, source: Source) -> None:
        pass

    def values(self, example: Example, fitted: Fitted) -> dict[str, tf.Tensor]:
        """Those of a record for its decoder. An export's example has only the image."""
        raise NotImplementedError

    def split(self, element: Any) -> tuple[Any, Any]:
        """What its dataset yields, as (features, targets)."""
        return element if isinstance(element, tuple) and len(element) == 2 else (element, ())

    def join(self, features: Any, targets: Any) -> Any:
        return (features, targets) if tf.nest.flatten(targets) else features

    def to_test(self, batch: Batch) -> Any:
        return self.join(batch.features, batch.targets)

    def infer(self, task: Any, model: Any, features: Any) -> Any:
        return with_autograph(task.inference_step)(features, model)

    def answers(self, outputs: Any, fitted: Fitted) -> PerExample:
        flat = dict(enumerate(tf.nest.flatten(outputs)))
        if isinstance(outputs, Mapping) and len(outputs) == len(flat):
            return outputs
        return {"output" if len(flat) == 1 else f"output_{n}": x for n, x in flat.items()}


class Segmenter(Kind):
    monitor = "mean_iou"


class _OfImages(Kind):
    takes_images = True
    least_label = 0

    def first_label(self, classes: int) -> int:
        return self.least_label

    def fit(self, source: Source) -> Fitted:
        """`classes` names each of the model's outputs."""
        count = self.config.model.num_classes
        if records := _whole(source):
            texts = records.label_texts()
            return {"classes": [texts.get(n) or str(n) for n in range(count)], "first_label": 0}
        named = source.schema.classes or [str(n) for n in range(len(source.class_counts()))]
        first = self.first_label(len(named))
        if (spare := count - first - len(named)) != 0:
            problem = (
                f"The data has {len(named)} classes{', beside the background' * first}, and "
                f"task.model.num_classes is {count}. Set it to {first + len(named)} in OVERRIDES."
            )
            if spare < 0:
                raise UserError(problem)
            say(problem)
        unused = (f"unused {n}" for n in range(count - spare, count))
        return {"classes": [*["background"] * first, *named, *unused], "first_label": first}

    def check(self, source: Source) -> None:
        count, records = self.config.model.num_classes, _whole(source)
        for shard in records.shards if records else ():
            for label in (
                x for x in shard.index.stored_labels if x not in range(self.least_label, count)
            ):
                raise UserError(
                    f"{shard.path} has the label {label}, and the model's classes run from "
                    f"{self.least_label} to {count - 1}. Correct task.model.num_classes, or "
                    "`lockstep pack` the records, which numbers them anew."
                )

    def _image(self, image: tf.Tensor, only_jpeg: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        """Bytes that any decoder reads as Lockstep does, and their (height, width)."""
        content, pixels, size = decode.opened(image)

        def encoded() -> tf.Tensor:
            if only_jpeg:
                return tf.io.encode_jpeg(pixels, quality=100, chroma_downsampling=False)
            return tf.io.encode_png(pixels, compression=0)

        return tf.cond(tf.size(pixels) > 0, encoded, lambda: content), tf.cast(size, tf.int64)


def _whole(source: Source) -> WholeRecords | None:
    while isinstance(source, View):
        source = source.below
    return source if isinstance(source, WholeRecords) else None


class Classifier(_OfImages):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._data = config.train_data
        self.monitor = "globalPR-AUC" if self._data.is_multilabel else "accuracy"

    def checked_fields(self) -> Mapping[str, Field]:
        label = (
            {}
            if self._data.is_multilabel
            else {LABEL: Field("int64", (), self._data.label_field_key)}
        )
        return {IMAGE: Field("string", (), self._data.image_field_key), **label}

    def fields(self, schema: Schema) -> Sequence[str]:
        if not (schema.fields.keys() >= {IMAGE, LABEL} and is_image_field(schema.fields[IMAGE])):
            raise UserError(
                "The experiment classifies images, and the data has no `image` with a `label`."
            )
        return IMAGE, LABEL

    def for_other_data(self) -> None:
        self.config.train_data.decode_jpeg_only = False
        self.config.validation_data.decode_jpeg_only = False

    def first_label(self, classes: int) -> int:
        """Model Garden's 1,001 ImageNet classes begin with a background."""
        return int(self.config.model.num_classes == classes + 1)

    def values(self, example: Example, fitted: Fitted) -> dict[str, tf.Tensor]:
        label = tf.cast(example.get(LABEL, 0), tf.int64) + fitted["first_label"]
        image, _ = self._image(example[IMAGE], self.config.validation_data.decode_jpeg_only)
        return {self._data.image_field_key: image, self._data.label_field_key: label}

    def answers(self, outputs: tf.Tensor, fitted: Fitted) -> PerExample:
        probabilities = (tf.sigmoid if self._data.is_multilabel else tf.nn.softmax)(outputs)
        return {
            "label": tf.gather(fitted["classes"], tf.argmax(outputs, axis=1)),
            "score": tf.reduce_max(probabilities, axis=1),
            "probabilities": probabilities,
        }


class Detector(_OfImages):
    least_label = 1

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.monitor = "AP" if config.use_coco_metrics else "loss"
        self._has_masks = config.model.get("include_mask", False)

    def checked_fields(self) -> Mapping[str, Field]:
        by_name = self.config.train_data.decoder.type == "label_map_decoder"
        return {
            IMAGE: Field("string", (), schemas.IMAGE_KEYS[0]),
            **({} if by_name else schemas.BOX_FIELDS),
        }

    def fields(self, schema: Schema) -> Sequence[str]:
        if self._has_masks:
            raise UserError(
                "The experiment learns masks, which only its own TFRecords hold. To learn boxes "
                "alone, set task.model.include_mask to false in OVERRIDES."
            )
        if BOX_LABEL not in schema.fields:
            raise UserError("The experiment detects objects, and the data has no boxes.")
        return IMAGE, *BOX_EDGES, BOX_LABEL, BOX_FLAGS[0]

    def for_other_data(self) -> None:
        self.config.annotation_file = None
        for data in (self.config.train_data, self.config.validation_data):
            data.decoder.type = "simple_decoder"

    def values(self, example: Example, fitted: Fitted) -> dict[str, tf.Tensor]:
        image, size = self._image(example[IMAGE])
        values = {schemas.IMAGE_KEYS[0]: image, "image/height": size[0], "image/width": size[1]}
        values["image/source_id"] = tf.constant("0")  # See `to_test`.
        for name in filter(example.__contains__, schemas.BOX_FIELDS):
            own = example[name] + fitted["first_label"] if name == BOX_LABEL else example[name]
            values[schemas.BOX_FIELDS[name].key] = own
        return values

    def split(self, element: Any) -> tuple[Any, Any]:
        images, labels = element
        return {"images": images, "image_info": labels["image_info"]}, labels

    def join(self, features: Any, targets: Any) -> Any:
        return features["images"], targets

    def to_test(self, batch: Batch) -> Any:
        truth = dict(batch.targets["groundtruths"])
        # Its scoring takes `int` of each, which NumPy no longer allows of a list of one.
        truth["num_detections"] = tf.reshape(truth["num_detections"], [-1])
        if not (self.config.annotation_file or self._has_masks):
            # Then ids only tell images apart, and unlike its hashes these never collide.
            truth["source_id"] = tf.cast(batch.tags + 1, truth["source_id"].dtype)
        return self.join(batch.features, batch.targets | {"groundtruths": truth})

    def infer(self, task: Any, model: Any, features: Any) -> Any:
        info = features["image_info"]  # The sizes before and after, the scale and the offset.
        found = with_autograph(model.__call__)(
            features["images"], image_shape=info[:, 1], training=False
        )
        if "detection_boxes" not in found:
            raise UserError("Set task.model.detection_generator.apply_nms to true in OVERRIDES.")
        names = ("detection_boxes", "detection_scores", "detection_classes", "num_detections")
        return {name: found[name] for name in names} | {"image_info": info}

    def answers(self, outputs: Any, fitted: Fitted) -> PerExample:
        """As those of `detect.gin`: (xmin, ymin, xmax, ymax) in the image's own pixels."""
        size, _, scale, _ = tf.unstack(
            tf.tile(outputs["image_info"], [1, 1, 2])[:, :, None], axis=1
        )
        boxes = tf.clip_by_value(outputs["detection_boxes"] / scale, 0.0, size)
        classes = tf.maximum(tf.cast(outputs["detection_classes"], tf.int32), 0)
        return {
            "boxes": tf.gather(boxes, np.array([1, 0, 3, 2]), axis=2),
            "labels": tf.gather(fitted["classes"], classes),
            "scores": outputs["detection_scores"],
            "count": tf.cast(outputs["num_detections"], tf.int32),
        }


_BY_CONFIG = {
    "ImageClassificationTask": Classifier,
    "RetinaNetTask": Detector,
    "MaskRCNNTask": Detector,
    "SemanticSegmentationTask": Segmenter,
}


def of(config: Any) -> Kind:
    """By the names of Model Garden's classes, so that a language model need not import vision's."""
    own = (x.__name__ for x in type(config).__mro__ if x.__module__.startswith("official.vision."))
    return next((_BY_CONFIG[name] for name in own if name in _BY_CONFIG), Kind)(config)
