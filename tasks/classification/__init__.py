"""Image classification, from encoded images or from arrays.

The task is defined here, and not in a submodule, because stored configs name it by this path.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import gin
import numpy as np
import tensorflow as tf
import tf_keras

from data_io import pipeline
from data_io.base.console import say
from data_io.base.errors import UserError, abridged, suggest
from data_io.base.typed import (
    NonNegativeFloat,
    NonNegativeInt,
    NumberRange,
    PositiveInt,
    Proportion,
    ProportionBelowOne,
    check_argument,
)
from data_io.images import decode, graph_rendering
from data_io.images.rendering import Look, render
from data_io.schema import Example, Schema
from data_io.sources import statistics
from data_io.sources.source import Source
from tasks import confusion, sizing, transforms
from tasks.base import Task, without_the_model
from tasks.classification import alarms, augmentation, auto_settings, galleries, inputs, portable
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
    Starting,
    Variant,
)

# The length of a run that sets none. See `sizing.examples_to_train_on`.
_MAX_EPOCHS = 16
_USUAL_EXAMPLES = 4800
_DEFAULT_MAGNITUDE = 10


@gin.configurable
@dataclasses.dataclass
class ImageClassification(Task, DataPreferences, Starting, Reporting, Exporting):
    """Gives each image one class.

    A setting that is "auto" is chosen from the sizes of the classes: see `auto_settings`.

    Attributes:
        image_size: The side, or the (height, width), of the model's input. None takes it from the
            data, as `sides` says.
        backbone: A function from normalised images to feature maps.
        pretrained: A Hugging Face name or a folder with weights for `timm_resnet`.
        pretrained_head: Whether to load the last layer of `pretrained` too.
        dropout: The dropout rate before the last layer.
        label_smoothing: The fraction of each target that is spread over all classes.
        class_weights: "balanced", or a weight in the loss for each class, by name.
        top_k: The k of the metric `top_k_accuracy`.
        min_crop_area: The smallest training crop, as a fraction of the image's area.
        max_crop_aspect: The factor by which a training crop's aspect ratio may change.
        flip_horizontal: Whether to flip half of the training images from left to right.
        flip_vertical: Whether to flip half of the training images from top to bottom. "auto" does
            so if one class is most of the data.
        lighting: How much to vary the brightness and the contrast of training images.
        eval_crop: The side of the centre square that is evaluated, as a fraction of the image's
            short side. None takes the whole image.
        interpolation: How to resize. PyTorch's models are usually evaluated with "bicubic".
        image_field: The field that holds the image. None finds the only one that can.
        label_field: The field that holds the class. None finds the only one that can.
        sides: For a size from the data: the images' own shape, with the area of a square whose side
            is between these two. None makes the input a square of 16 to 96 pixels.
        balance: 1 samples every class equally often, and 0 as often as it occurs.
        pooling: How feature maps become logits: see `tasks.models.pooling`.
        even_exposure: Whether the model standardises each image.
        normal_class: The class that raises no alarm. None takes the commonest.
        mixup: The alpha of MixUp, such as 0.2, which blends the images of a virtual batch in pairs.
        cutmix: The alpha of CutMix, such as 1.0. With both, each virtual batch gets one of them.
        rand_augment: The magnitude of RandAugment, such as 9. True is Model Garden's default of 10.
    """

    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    backbone: Backbone = backbones.small_net
    pretrained: str | None = None
    pretrained_head: bool = False
    dropout: ProportionBelowOne = 0.0
    label_smoothing: Proportion = 0.0
    class_weights: Literal["balanced"] | Mapping[str | int, NonNegativeFloat] | None = None
    top_k: NonNegativeInt = 5
    min_crop_area: Literal["auto"] | Proportion = 1.0
    max_crop_aspect: Literal["auto"] | Annotated[float, NumberRange(0.01, 100)] = 1.0
    flip_horizontal: bool = False
    flip_vertical: Literal["auto"] | bool = False
    lighting: NonNegativeFloat = 0.0
    eval_crop: Annotated[float, NumberRange(0.01, 1)] | None = None
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    image_field: str | None = None
    label_field: str | None = None
    sides: tuple[PositiveInt, PositiveInt] | None = None
    balance: Literal["auto"] | Proportion = 0.0
    pooling: Literal["auto", "mean", "strongest"] = "mean"
    even_exposure: Literal["auto"] | bool = False
    normal_class: str | int | None = None
    mixup: NonNegativeFloat = 0.0
    cutmix: NonNegativeFloat = 0.0
    rand_augment: bool | NonNegativeFloat = 0.0

    reads_columns = False
    monitor = "accuracy"
    higher_is_better = True

    def __post_init__(self) -> None:
        check_argument(ImageClassification, "interpolation", self.interpolation)
        check_argument(ImageClassification, "pooling", self.pooling)
        if self.balance and self.monitor == "accuracy":
            self.monitor = "mean_recall"

    @property
    def classes(self) -> list[str]:
        """The names of the classes, in the order of the logits."""
        return self.fitted["classes"]

    @property
    def shape(self) -> tuple[int, int]:
        """The (height, width) of the model's input."""
        height, width = np.broadcast_to(self.image_size or self.fitted["image_size"], 2).tolist()
        return height, width

    @property
    def size(self) -> int:
        """The shorter side of the model's input."""
        return min(self.shape)

    # The data.

    def fields(self, schema: Schema) -> Sequence[str]:
        return [
            self.image_field or inputs.find_image_field(schema),
            self.label_field or inputs.find_label_field(schema),
        ]

    def fit(self, source: Source) -> Mapping[str, Any]:
        image_field, label_field = self.fields(source.schema)
        classes, counts = inputs.count_classes(source, label_field)
        pixel_range = inputs.fit_pixel_range(source, image_field)
        image_sizes = inputs.sample_image_sizes(source, image_field, pixel_range)
        image_size = auto_settings.choose_size(image_sizes, None if self.image_size else self.sides)
        if self.balance == "auto":
            auto_settings.announce_balance(counts, self._balance(counts))
        auto_settings.announce_choices(self, classes, counts)
        fitted = {"classes": classes, "counts": counts.tolist(), "image_size": image_size}
        return fitted | pixel_range

    def check(self, source: Source) -> None:
        image_field, label_field = self.fields(source.schema)
        inputs.require_images(source.schema, image_field)
        # Each of these raises if the data or a setting names a class that does not exist.
        if not inputs.has_indexed_labels(source) and source.labels() is None:
            statistics.class_counts(source, label_field, len(self.classes))
        self._loss_weights()
        self._normal_index()

    def weigh_examples(self, source: Source) -> np.ndarray | None:
        counts = np.array(self.fitted["counts"])
        balance = self._balance(counts)
        if not balance:
            return None
        labels = source.labels()
        if labels is None:
            _, label_field = self.fields(self.schema)
            labels = statistics.class_per_example(source, label_field)
        return counts[labels] ** -float(balance)

    def examples_to_train_on(self, examples: int) -> int:
        return sizing.examples_to_train_on(examples, _MAX_EPOCHS, _USUAL_EXAMPLES)

    def _balance(self, counts: np.ndarray) -> float:
        if self.balance != "auto":
            return self.balance
        return float(not self.class_weights and auto_settings.is_uneven(counts))

    def _setting(self, name: str) -> Any:
        """Returns the value of a setting, with "auto" resolved."""
        value = getattr(self, name)
        return auto_settings.choose(name, self.fitted["counts"]) if value == "auto" else value

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        image_field, label_field = self.fields(self.schema)
        label = example[label_field]
        if statistics.is_one_hot(self.schema.fields[label_field]):
            label = tf.argmax(tf.cast(label, tf.float32))
        image = inputs.to_8_bits(example[image_field], self.fitted)
        target = tf.cast(tf.reshape(label, []), tf.int32)
        if seed is None:
            look = Look(self.shape, self._evaluation_window, rounds=True)
        else:
            look = self._training_look(seed)
        pixels = self._render(image, look)
        if seed is not None and self.rand_augment:
            magnitude = _DEFAULT_MAGNITUDE if self.rand_augment is True else self.rand_augment
            pixels = augmentation.rand_augment(pixels, magnitude)
        return pixels, target

    @property
    def has_own_input(self) -> bool:
        """Whether `input_fn` does more than pass the standard batches on."""
        is_overridden = type(self).input_fn is not ImageClassification.input_fn
        return bool(self.mixup or self.cutmix or is_overridden)

    def input_fn(self, context: tf.distribute.InputContext, plan: pipeline.Plan) -> Any:
        batches = super().input_fn(context, plan)
        if not (plan.training and (self.mixup or self.cutmix)):
            return batches

        def mix(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return augmentation.mix(images, self._probabilities(labels), self.mixup, self.cutmix)

        return pipeline.map_batches(batches, plan, mix)

    def _probabilities(self, targets: tf.Tensor) -> tf.Tensor:
        """Targets are classes, or after MixUp or CutMix the probability of each class."""
        return targets if targets.dtype.is_floating else tf.one_hot(targets, len(self.classes))

    def _evaluation_window(self, size: tf.Tensor) -> tf.Tensor:
        if self.eval_crop is None:
            return transforms.whole(size)
        return transforms.centre_square(size, self.eval_crop)

    def _training_look(self, seed: tf.Tensor) -> Look:
        uniform = tf.random.stateless_uniform([transforms.CROP_DRAWS + 4], seed)
        for_crop, for_lighting, for_flips = tf.split(uniform, [transforms.CROP_DRAWS, 2, 2])

        def random_window(size: tf.Tensor) -> tf.Tensor:
            return transforms.random_window(
                size,
                for_crop,
                min_area=self._setting("min_crop_area"),
                max_aspect=self._setting("max_crop_aspect"),
                keep_shape=self.eval_crop is None,
            )

        flips = transforms.choose_flips(
            for_flips, vertical=self._setting("flip_vertical"), horizontal=self.flip_horizontal
        )
        return Look(
            self.shape, random_window, lighting=self.lighting, light_draws=for_lighting, flips=flips
        )

    def _render(self, image: tf.Tensor, look: Look) -> tf.Tensor:
        """Crops, resizes and augments an image to the model's uint8 input."""
        if self.fitted.get("interpolation", self.interpolation) != "bilinear":
            crop, _ = decode.decode_crop(image, look.window)
            pixels = tf.image.resize(crop, self.shape, "bicubic", antialias=True)
            return graph_rendering.relight_and_flip(tf.clip_by_value(pixels, 0, 255), look)
        pixels, _ = render(image, look)
        return pixels

    # The model and its loss.

    def build_model(self) -> tf_keras.Model:
        images = tf_keras.Input([*self.shape, 3], dtype=tf.uint8)
        pixels = normalize_pixels(images)
        # A pretrained head needs the inputs and the pooling that it was trained with.
        has_new_head = not self.pretrained_head
        if has_new_head and self._setting("even_exposure"):
            pixels = pooling.Standardized()(pixels)
        maps = backbones.feature_maps(self.backbone, pixels)
        if has_new_head and self._setting("pooling") == "strongest":
            normal = auto_settings.majority_class(self.fitted["counts"])
            logits = pooling.by_strongest(maps, len(self.classes), self.dropout, normal)
        else:
            logits = pooling.by_mean(maps, len(self.classes), self.dropout)
        return tf_keras.Model(images, logits)

    def initialize(self, model: Any) -> None:
        if self.pretrained:
            pretrained.load(model, self.pretrained, with_head=self.pretrained_head)

    def losses(self, targets: tf.Tensor, outputs: tf.Tensor) -> PerExample:
        probabilities = self._probabilities(targets)
        smoothing = self.label_smoothing
        smoothed = probabilities * (1 - smoothing) + smoothing / len(self.classes)
        loss = tf.nn.softmax_cross_entropy_with_logits(smoothed, outputs)
        weights = self._loss_weights()
        if weights is not None:
            loss *= tf.reduce_sum(probabilities * weights, axis=1)
        return {"cross_entropy": loss}

    def _loss_weights(self) -> np.ndarray | None:
        """Returns each class's weight, scaled so that the mean over training examples is 1."""
        if self.class_weights is None:
            return None
        counts = np.array(self.fitted["counts"])
        if isinstance(self.class_weights, str):
            weights = 1 / np.maximum(counts, 1)
        else:
            by_name = {str(name): weight for name, weight in self.class_weights.items()}
            unknown = [name for name in by_name if name not in self.classes]
            if unknown:
                hint = suggest(unknown[0], self.classes)
                raise UserError(f"class_weights has no class '{unknown[0]}'. {hint}")
            weights = np.array([by_name.get(name, 1.0) for name in self.classes])
        return (weights / np.average(weights, weights=counts)).astype(np.float32)

    # Evaluation and the report.

    def metrics(self, targets: tf.Tensor, outputs: tf.Tensor) -> PerExample:
        targets = _main_classes(targets)
        metrics = {"accuracy": tf.argmax(outputs, axis=1, output_type=tf.int32) == targets}
        if 1 < self.top_k < len(self.classes):
            # Not `in_top_k`, which counts ties as hits: a dead model would score 100%.
            top = tf.math.top_k(outputs, self.top_k).indices
            metrics[f"top_{self.top_k}_accuracy"] = tf.reduce_any(top == targets[:, None], axis=1)
        return metrics

    def observe(self, targets: tf.Tensor, outputs: tf.Tensor) -> PerExample:
        targets = _main_classes(targets)
        probabilities = tf.nn.softmax(outputs)
        return {
            "true": targets,
            "predicted": tf.argmax(outputs, axis=1, output_type=tf.int32),
            "score": tf.reduce_max(probabilities, axis=1),
            "true_score": tf.gather(probabilities, targets, batch_dims=1),
            "alarm_score": self._alarm_score(probabilities),
        }

    @without_the_model
    def summarize(self, observed: Observed, source: Source | None) -> Mapping[str, Any]:
        return confusion.summarize(observed["true"], observed["predicted"], self.classes)

    def resummarizer(self, observed: Observed, source: Source | None) -> Resummarize | None:
        if "true" not in observed or "predicted" not in observed:  # A subclass may observe others.
            return None
        return lambda repeats: {
            "mean_recall": confusion.mean_recall(observed["true"], observed["predicted"], repeats)
        }

    def printed_tables(self, summary: Mapping[str, Any]) -> Sequence[Table]:
        return confusion.printed_tables(summary)

    def exhibits(self, observed: Observed, source: Source | None) -> Sequence[Exhibit]:
        sections = confusion.tables(observed["true"], observed["predicted"], self.classes)
        normal = self._normal_index()
        is_defect = observed["true"] != normal
        if self._has_normal_class() and "alarm_score" in observed and 0 < is_defect.mean() < 1:
            sections.append(alarms.table(observed["alarm_score"], is_defect, self.classes[normal]))
        if source is not None:
            sections += galleries.mistakes(observed, source, self.classes, self._picture)
        return sections

    def suspect_exhibits(self, observed: Observed, source: Source) -> Sequence[Exhibit]:
        if "true_score" not in observed:
            return []
        return galleries.suspect_labels(observed, source, self.classes, self._picture)

    def _picture(self, example: Example) -> np.ndarray:
        image_field, _ = self.fields(self.schema)
        return decode.decode(inputs.to_8_bits(example[image_field], self.fitted)).numpy()

    def preview(self, features: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, str]:
        return features, self.classes[int(_main_classes(tf.constant(targets)))]

    def cheaper_variants(self) -> Sequence[Variant]:
        return sizing.smaller_input_variants(self)

    # Alarms, for every class but the normal one.

    def choose_threshold(
        self, validate: Callable[[], Observed], recall: float, normal_class: str | None
    ) -> Mapping[str, Any]:
        if normal_class is not None:  # `observe` must know it before `validate` is called.
            self.fitted = {**self.fitted, "threshold": {"normal_class": normal_class}}
        elif not self._has_normal_class():
            raise UserError(
                f"Which of {abridged(self.classes, 8)} needs no alarm? None is most of the data. "
                "Name it with --normal_class."
            )
        normal = self._normal_index()
        observed = validate()
        threshold = alarms.choose(observed["alarm_score"], observed["true"] != normal, recall)
        say(alarms.describe(threshold, self.classes[normal]))
        return {"normal_class": self.classes[normal], **threshold}

    def _has_normal_class(self) -> bool:
        majority = auto_settings.majority_class(self.fitted.get("counts", [0]))
        return self.normal_class is not None or majority is not None

    def _normal_index(self) -> int:
        named = self.fitted.get("threshold", {}).get("normal_class", self.normal_class)
        if named is None:
            return int(np.argmax(self.fitted.get("counts", [0])))
        name = str(named)
        if name not in self.classes:
            raise UserError(f"normal_class is '{name}'. {suggest(name, self.classes)}")
        return self.classes.index(name)

    def _alarm_score(self, probabilities: tf.Tensor) -> tf.Tensor:
        # This is a sum, since 1 minus the normal class's probability would round small scores to 0.
        defect_mask = np.ones(len(self.classes), np.float32)
        defect_mask[self._normal_index()] = 0
        return tf.reduce_sum(probabilities * defect_mask, axis=1)

    def _alarm_outputs(self, probabilities: tf.Tensor) -> PerExample:
        threshold = self.fitted.get("threshold", {})
        if "value" not in threshold:
            return {}
        score = self._alarm_score(probabilities)
        return {"alarm": score >= threshold["value"], "alarm_score": score}

    # Exports.

    def serving_specs(self) -> Mapping[str, tf.TensorSpec]:
        image_field, _ = self.fields(self.schema)
        return {**super().serving_specs(), image_field: tf.TensorSpec([], tf.string)}

    def postprocess(self, outputs: tf.Tensor) -> PerExample:
        probabilities = tf.nn.softmax(outputs)
        return {
            "label": tf.gather(self.classes, tf.argmax(outputs, axis=1)),
            "score": tf.reduce_max(probabilities, axis=1),
            "probabilities": probabilities,
            **self._alarm_outputs(probabilities),
        }

    def portable_model(self, model: Callable[[Any], Any]) -> Portable:
        return portable.build(model, self.shape, self.eval_crop, self._alarm_outputs)


def _main_classes(targets: tf.Tensor) -> tf.Tensor:
    """For a mixed example, the class that has the larger share."""
    return tf.argmax(targets, -1, tf.int32) if targets.dtype.is_floating else targets
