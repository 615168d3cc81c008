"""What Lockstep knows of Model Garden's classifiers and detectors, to feed and to export them.

They can be fed any data that Lockstep reads, which is encoded as the records that their decoders
expect. Any other task is fed its native TFRecords, and its export gives the model's raw outputs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.base.internals import with_autograph
from data_io.images import decode
from data_io.images.pixel_arrays import is_image_field
from data_io.pipeline import Batch
from data_io.schema import BOX_EDGES, BOX_FLAGS, BOX_LABEL, IMAGE, LABEL, Example, Field, Schema
from data_io.sources import protocols
from data_io.sources.source import Source
from data_io.sources.tfrecord import schemas
from data_io.sources.tfrecord.whole import WholeRecords
from data_io.sources.views import View
from tasks.protocols import PerExample

Fitted = Mapping[str, Any]


class TaskKind:
    """The handling of a Model Garden task that Lockstep knows nothing special about.

    Args:
        config: The experiment's `task`.
    """

    monitor = "loss"
    takes_images = False  # Whether its export takes an encoded image, and not a whole record.

    def __init__(self, config: Any) -> None:
        self.config = config

    def required_record_fields(self) -> Mapping[str, Field]:
        """Returns the fields to check in each of the task's native records."""
        return {}

    def fields(self, schema: Schema) -> Sequence[str]:
        """Returns the fields to read of data that is not the task's native records."""
        raise UserError(
            f"{type(self.config).__name__} needs the TFRecords that its decoder reads. Only "
            "classification and box detection can be fed other data."
        )

    def configure_for_converted_data(self) -> None:
        """Changes the config to suit the records that `record_values` describes."""

    def record_values(self, example: Example, fitted: Fitted) -> dict[str, tf.Tensor]:
        """Converts an example to the values of a native record. An export's has only the image."""
        raise NotImplementedError

    def fit(self, source: Source) -> Fitted:
        """Returns facts about the training split, for the run to store."""
        return {}

    def check(self, source: Source) -> None:
        """Raises UserError if a split does not suit the model."""

    def split(self, element: Any) -> tuple[Any, Any]:
        """Splits an element of the task's dataset into (features, targets)."""
        is_pair = isinstance(element, tuple) and len(element) == 2
        return element if is_pair else (element, ())

    def join(self, features: Any, targets: Any) -> Any:
        """Undoes `split`."""
        return (features, targets) if tf.nest.flatten(targets) else features

    def validation_inputs(self, batch: Batch) -> Any:
        """Returns a batch as the task's `validation_step` takes it."""
        return self.join(batch.features, batch.targets)

    def infer(self, task: Any, model: Any, features: Any) -> Any:
        """Calls the model for inference."""
        return with_autograph(task.inference_step)(features, model)

    def predictions(self, outputs: Any, fitted: Fitted) -> PerExample:
        """Returns what the export gives for the result of `infer`."""
        tensors = tf.nest.flatten(outputs)
        if isinstance(outputs, Mapping) and len(outputs) == len(tensors):
            return outputs
        if len(tensors) == 1:
            return {"output": tensors[0]}
        return {f"output_{index}": tensor for index, tensor in enumerate(tensors)}


class Segmenter(TaskKind):
    """Semantic segmentation, which is fed only its native records."""

    monitor = "mean_iou"


class _ImageKind(TaskKind):
    """What classifiers and detectors share: encoded images in, and named classes out."""

    takes_images = True
    min_label = 0

    def background_classes(self, data_classes: int) -> int:
        """Returns how many of the model's classes come before the data's first: 0 or 1."""
        return self.min_label

    def fit(self, source: Source) -> Fitted:
        """Returns a name for each of the model's classes, and the offset of the data's labels."""
        model_classes = self.config.model.num_classes
        if records := _native_records(source):
            texts = records.label_texts()
            names = [texts.get(label) or str(label) for label in range(model_classes)]
            return {"classes": names, "first_label": 0}

        names = list(source.schema.classes or map(str, range(len(protocols.class_counts(source)))))
        first_label = self.background_classes(len(names))
        needed = first_label + len(names)
        if needed != model_classes:
            background = ", beside the background" if first_label else ""
            problem = (
                f"The data has {len(names)} classes{background}, and task.model.num_classes is "
                f"{model_classes}. Set it to {needed} in OVERRIDES."
            )
            if needed > model_classes:
                raise UserError(problem)
            say(problem)
        if first_label:
            names.insert(0, "background")
        names += [f"unused {label}" for label in range(needed, model_classes)]
        return {"classes": names, "first_label": first_label}

    def check(self, source: Source) -> None:
        records = _native_records(source)
        if not records:
            return
        model_classes = self.config.model.num_classes
        for shard in records.shards:
            for label in shard.index.stored_labels:
                if label not in range(self.min_label, model_classes):
                    raise UserError(
                        f"{shard.path} has the label {label}, and the model's classes run from "
                        f"{self.min_label} to {model_classes - 1}. Correct task.model.num_classes, "
                        "or `lockstep pack` the records, which numbers them anew."
                    )


class Classifier(_ImageKind):
    """Image classification, with one label an image or several."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._data = config.train_data
        self.monitor = "globalPR-AUC" if self._data.is_multilabel else "accuracy"

    def required_record_fields(self) -> Mapping[str, Field]:
        fields = {IMAGE: Field("string", (), self._data.image_field_key)}
        if not self._data.is_multilabel:
            fields[LABEL] = Field("int64", (), self._data.label_field_key)
        return fields

    def fields(self, schema: Schema) -> Sequence[str]:
        if not (schema.fields.keys() >= {IMAGE, LABEL} and is_image_field(schema.fields[IMAGE])):
            raise UserError(
                "The experiment classifies images, and the data has no `image` with a `label`."
            )
        return IMAGE, LABEL

    def configure_for_converted_data(self) -> None:
        self.config.train_data.decode_jpeg_only = False
        self.config.validation_data.decode_jpeg_only = False

    def background_classes(self, data_classes: int) -> int:
        # Model Garden's 1,001 ImageNet classes begin with a background.
        return 1 if self.config.model.num_classes == data_classes + 1 else 0

    def record_values(self, example: Example, fitted: Fitted) -> dict[str, tf.Tensor]:
        label = tf.cast(example.get(LABEL, 0), tf.int64) + fitted["first_label"]
        jpeg_only = self.config.validation_data.decode_jpeg_only
        image, _ = _standard_encoding(example[IMAGE], jpeg_only=jpeg_only)
        return {self._data.image_field_key: image, self._data.label_field_key: label}

    def predictions(self, outputs: tf.Tensor, fitted: Fitted) -> PerExample:
        probabilities = tf.sigmoid(outputs) if self._data.is_multilabel else tf.nn.softmax(outputs)
        return {
            "label": tf.gather(fitted["classes"], tf.argmax(outputs, axis=1)),
            "score": tf.reduce_max(probabilities, axis=1),
            "probabilities": probabilities,
        }


class Detector(_ImageKind):
    """RetinaNet and Mask R-CNN. Their class 0 is the background."""

    min_label = 1

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.monitor = "AP" if config.use_coco_metrics else "loss"
        self._has_masks = config.model.get("include_mask", False)

    def required_record_fields(self) -> Mapping[str, Field]:
        fields = {IMAGE: Field("string", (), schemas.IMAGE_KEYS[0])}
        if self.config.train_data.decoder.type != "label_map_decoder":  # That reads labels' names.
            fields.update(schemas.BOX_FIELDS)
        return fields

    def fields(self, schema: Schema) -> Sequence[str]:
        if self._has_masks:
            raise UserError(
                "The experiment learns masks, which only its own TFRecords hold. To learn boxes "
                "alone, set task.model.include_mask to false in OVERRIDES."
            )
        if BOX_LABEL not in schema.fields:
            raise UserError("The experiment detects objects, and the data has no boxes.")
        return IMAGE, *BOX_EDGES, BOX_LABEL, BOX_FLAGS[0]

    def configure_for_converted_data(self) -> None:
        self.config.annotation_file = None
        for data in (self.config.train_data, self.config.validation_data):
            data.decoder.type = "simple_decoder"

    def record_values(self, example: Example, fitted: Fitted) -> dict[str, tf.Tensor]:
        image, size = _standard_encoding(example[IMAGE])
        values = {
            schemas.IMAGE_KEYS[0]: image,
            "image/height": size[0],
            "image/width": size[1],
            "image/source_id": tf.constant("0"),  # `validation_inputs` replaces it.
        }
        for name, field in schemas.BOX_FIELDS.items():
            if name in example:
                values[field.key] = example[name]
                if name == BOX_LABEL:
                    values[field.key] += fitted["first_label"]
        return values

    def split(self, element: Any) -> tuple[Any, Any]:
        images, labels = element
        return {"images": images, "image_info": labels["image_info"]}, labels

    def join(self, features: Any, targets: Any) -> Any:
        return features["images"], targets

    def validation_inputs(self, batch: Batch) -> Any:
        truth = dict(batch.targets["groundtruths"])
        # Model Garden's scoring calls `int` on each, which NumPy refuses for a list of one.
        truth["num_detections"] = tf.reshape(truth["num_detections"], [-1])
        if not (self.config.annotation_file or self._has_masks):
            # The ids then only tell images apart. Unlike Model Garden's hashes, tags never collide.
            truth["source_id"] = tf.cast(batch.tags + 1, truth["source_id"].dtype)
        return self.join(batch.features, batch.targets | {"groundtruths": truth})

    def infer(self, task: Any, model: Any, features: Any) -> Any:
        # Its rows are the original size, the resized size, the scale and the offset.
        image_info = features["image_info"]
        outputs = with_autograph(model.__call__)(
            features["images"], image_shape=image_info[:, 1], training=False
        )
        if "detection_boxes" not in outputs:
            raise UserError("Set task.model.detection_generator.apply_nms to true in OVERRIDES.")
        names = ("detection_boxes", "detection_scores", "detection_classes", "num_detections")
        return {name: outputs[name] for name in names} | {"image_info": image_info}

    def predictions(self, outputs: Any, fitted: Fitted) -> PerExample:
        """Gives boxes as `detect.gin` does: (xmin, ymin, xmax, ymax) in the image's own pixels."""
        info_per_edge = tf.tile(outputs["image_info"], [1, 1, 2])[:, :, None]
        original_size, _, scale, _ = tf.unstack(info_per_edge, axis=1)
        boxes_yx = tf.clip_by_value(outputs["detection_boxes"] / scale, 0.0, original_size)
        classes = tf.maximum(tf.cast(outputs["detection_classes"], tf.int32), 0)
        return {
            "boxes": tf.gather(boxes_yx, np.array([1, 0, 3, 2]), axis=2),
            "labels": tf.gather(fitted["classes"], classes),
            "scores": outputs["detection_scores"],
            "count": tf.cast(outputs["num_detections"], tf.int32),
        }


# By the name of the config's class, so that a language model need not import `official.vision`.
_KIND_BY_CONFIG_CLASS = {
    "ImageClassificationTask": Classifier,
    "RetinaNetTask": Detector,
    "MaskRCNNTask": Detector,
    "SemanticSegmentationTask": Segmenter,
}


def kind_of_task(config: Any) -> TaskKind:
    """Returns the handling that suits an experiment's `task`, which may be a user's subclass."""
    for base in type(config).__mro__:
        is_vision = base.__module__.startswith("official.vision.")
        if is_vision and base.__name__ in _KIND_BY_CONFIG_CLASS:
            return _KIND_BY_CONFIG_CLASS[base.__name__](config)
    return TaskKind(config)


def _native_records(source: Source) -> WholeRecords | None:
    """Returns the source behind any views, if it gives the task's native records."""
    while isinstance(source, View):
        source = source.below
    return source if isinstance(source, WholeRecords) else None


def _standard_encoding(image: tf.Tensor, *, jpeg_only: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns bytes that any decoder reads as Lockstep reads `image`, and the (height, width)."""
    content, pixels, size = decode.open_image(image)

    def encode_pixels() -> tf.Tensor:
        if jpeg_only:
            return tf.io.encode_jpeg(pixels, quality=100, chroma_downsampling=False)
        return tf.io.encode_png(pixels, compression=0)

    encoded = tf.cond(tf.size(pixels) > 0, encode_pixels, lambda: content)
    return encoded, tf.cast(size, tf.int64)
