"""Image classification, from encoded images or uint8 arrays."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import gin
import numpy as np
import tensorflow as tf
import tf_keras

from data_io.base.console import say
from data_io.base.errors import UserError, abridged, suggest
from data_io.base.typed import Amount, Count, Fraction, Range, Share, Whole, check_argument
from data_io.hints import PixelRange
from data_io.images import decode, depth, graph_rendering, is_image_field, is_picture_shaped
from data_io.images.rendering import Look, render
from data_io.schema import IMAGE, LABEL, Field, Schema
from data_io.sources import statistics
from data_io.sources.source import Example, Source
from tasks import alarms, confusion, sizing, suspects, transforms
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
    Starting,
    Variant,
)

_AUTO_SIZES = (16, 96)
_MISTAKES_SHOWN = 24
_MOSTLY = 0.6  # A class with such a share of the examples is taken to be the normal one.
_UNEVEN = 3  # Times as many of the commonest class as of the rarest.
_EPOCHS, _EXAMPLES = 16, 4800
# What "auto" means: as a rule, and where most examples are normal. The others are then taken for
# defects, which are small, have no right way up, and lie at edges that a crop would cut off.
_AUTO: Mapping[str, tuple[Any, Any]] = {
    "pooling": ("mean", "strongest"),
    "min_crop_area": (0.6, 0.95),
    "max_crop_aspect": (1.2, 1.0),
    "flip_vertical": (False, True),
    "even_exposure": (False, True),
}


@gin.configurable
@dataclasses.dataclass
class ImageClassification(Task, DataPreferences, Starting, Reporting, Exporting):
    image_size: Count | tuple[Count, Count] | None = None  # None takes it from the data.
    backbone: Backbone = backbones.small_net
    pretrained: str | None = None  # A Hugging Face name or a folder, for `timm_resnet`.
    pretrained_head: bool = False
    dropout: Fraction = 0.0
    label_smoothing: Share = 0.0
    class_weights: Literal["balanced"] | Mapping[str | int, Amount] | None = None  # By name.
    top_k: Whole = 5
    min_crop_area: Literal["auto"] | Share = 1.0
    max_crop_aspect: Literal["auto"] | Annotated[float, Range(0.01, 100)] = 1.0
    flip_horizontal: bool = False
    flip_vertical: Literal["auto"] | bool = False
    lighting: Amount = 0.0
    # The centre square's share of the short side. None takes the whole image.
    eval_crop: Annotated[float, Range(0.01, 1)] | None = None
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"  # PyTorch evaluates with the other.
    image_field: str | None = None  # None finds the only field that can be one.
    label_field: str | None = None
    # For a size from the data: their own shape, with the area of a square between these two sides.
    sides: tuple[Count, Count] | None = None  # None makes them square, from 16 up to 96.
    balance: Literal["auto"] | Share = 0.0  # 1 draws every class equally often.
    pooling: Literal["auto", "mean", "strongest"] = "mean"
    even_exposure: Literal["auto"] | bool = False  # Whether the model standardises each image.
    normal_class: str | int | None = None  # For alarms. None takes the commonest.

    reads_columns = False
    monitor = "accuracy"
    higher_is_better = True

    def __post_init__(self) -> None:
        check_argument(ImageClassification, "interpolation", self.interpolation)
        check_argument(ImageClassification, "pooling", self.pooling)
        if self.balance and self.monitor == "accuracy":
            self.monitor = "mean_recall"

    def fields(self, schema: Schema) -> Sequence[str]:
        return [
            self.image_field or _only_candidate(schema, IMAGE, is_image_field, is_picture_shaped),
            self.label_field or _only_candidate(schema, LABEL, _is_label, statistics.is_one_hot),
        ]

    def fit(self, source: Source) -> Mapping[str, Any]:
        image, label = self.fields(source.schema)
        labels, named = source.labels(), source.schema.classes
        counts = statistics.class_counts(source, label) if labels is None else np.bincount(labels)
        if (
            named
            and statistics.is_one_hot(source.schema.fields[label])
            and len(named) != len(counts)
        ):
            raise UserError(
                f"'{label}' has {len(counts)} columns, and the data names {len(named)} classes "
                f"({abridged(named, 6)}). Correct the list of classes."
            )
        classes = list(named) or [str(index) for index in range(len(counts))]
        if len(classes) < 2:
            raise UserError(f"The data has only the class '{classes[0]}'. Classifying needs two.")
        counts = np.pad(counts, (0, max(0, len(classes) - len(counts))))
        if unseen := [name for name, count in zip(classes, counts, strict=False) if not count]:
            say(f"These classes have no training examples: {abridged(unseen, 8)}")
        scale = _pixel_range(source, image)
        sample = source.select([image]).examples(range(min(32, len(source))))
        sizes = np.array([decode.size_of(_in_8_bits(x[image], scale).numpy()) for x in sample])
        own_size: Any = int(np.clip(np.median(sizes.min(axis=1)), *_AUTO_SIZES))
        if self.sides and not self.image_size:
            height, width = own_size = sizing.model_size(sizes, *self.sides)
            say(f"Chosen from the data: the model takes {width}x{height} pixels.")
        if self.balance == "auto":
            how = "equally often" if self._balance(counts) else "as often as they occur"
            span = f"{counts[counts > 0].min():,} to {counts.max():,}"
            say(f"Chosen from the data: the classes, of {span} examples, are drawn {how}.")
        if left := [name for name in _AUTO if getattr(self, name) == "auto"]:
            most = _majority(counts)
            why = "no class is" if most is None else f"{classes[most]} is"
            chosen = ", ".join(f"{name} = {_AUTO[name][most is not None]!r}" for name in left)
            say(f"Chosen from the data, since {why} most of it: {chosen}.")
        return {"classes": classes, "counts": counts.tolist(), "image_size": own_size} | scale

    def check(self, source: Source) -> None:
        image, label = self.fields(source.schema)
        if not (is_image_field(field := source.schema.fields[image]) or is_picture_shaped(field)):
            raise UserError(
                f"'{image}' is {field} an example. Images must be encoded, or arrays of shape "
                "(N, H, W), (N, H, W, C) or (N, C, H, W) with up to 4 channels."
            )
        if source.labels() is None:
            statistics.class_counts(source, label, len(self.classes))
        self._weights()
        _ = self._normal

    def _chosen(self, setting: str) -> Any:
        if (given := getattr(self, setting)) != "auto":
            return given
        return _AUTO[setting][_majority(self.fitted["counts"]) is not None]

    def _balance(self, counts: np.ndarray) -> float:
        if self.balance != "auto":
            return self.balance
        return float(not self.class_weights and counts.max() >= _UNEVEN * counts[counts > 0].min())

    def weigh_examples(self, source: Source) -> np.ndarray | None:
        if not (power := self._balance(counts := np.array(self.fitted["counts"]))):
            return None
        if (labels := source.labels()) is None:
            labels = statistics.class_of_each(source, self.fields(self.schema)[1])
        return counts[labels] ** -float(power)

    def examples_to_train_on(self, examples: int) -> int:
        return sizing.examples_to_train_on(examples, _EPOCHS, _EXAMPLES)

    @property
    def classes(self) -> list[str]:
        return self.fitted["classes"]

    @property
    def shape(self) -> tuple[int, int]:
        """The (height, width) that the model takes."""
        height, width = np.broadcast_to(self.image_size or self.fitted["image_size"], 2).tolist()
        return height, width

    @property
    def size(self) -> int:
        return min(self.shape)

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        image, label = (example[name] for name in self.fields(self.schema))
        if statistics.is_one_hot(self.schema.fields[self.fields(self.schema)[1]]):
            label = tf.argmax(tf.cast(label, tf.float32))
        image, target = _in_8_bits(image, self.fitted), tf.cast(tf.reshape(label, []), tf.int32)
        if seed is None:
            return self._pixels(
                image, Look(self.size, self._evaluation_window, rounds=True)
            ), target
        draws = tf.random.stateless_uniform([transforms.CROP_DRAWS + 4], seed)
        crop, light, flips = tf.split(draws, [transforms.CROP_DRAWS, 2, 2])
        shape = *map(self._chosen, ("min_crop_area", "max_crop_aspect")), self.eval_crop is None
        look = Look(
            self.size,
            lambda size: transforms.random_window(size, crop, *shape),
            lighting=self.lighting,
            light_draws=light,
            flips=transforms.choose_flips(
                flips, self._chosen("flip_vertical"), self.flip_horizontal
            ),
        )
        return self._pixels(image, look), target

    def _evaluation_window(self, size: tf.Tensor) -> tf.Tensor:
        if self.eval_crop is None:
            return transforms.whole(size)
        return transforms.centre_square(size, self.eval_crop)

    def _pixels(self, image: tf.Tensor, look: Look) -> tf.Tensor:
        if self.interpolation == "bilinear" and self.size == max(self.shape):
            return render(image, look)[0]
        if self.interpolation == "bilinear":  # The native kernel makes only squares.
            crop, _ = decode.decode_crop(image, look.window, max(self.shape))
            return graph_rendering.finish(graph_rendering.resize(crop, self.shape), look)
        crop, _ = decode.decode_crop(image, look.window)
        pixels = tf.image.resize(crop, self.shape, "bicubic", antialias=True)
        return graph_rendering.finish(tf.clip_by_value(pixels, 0, 255), look)

    def build_model(self) -> tf_keras.Model:
        images = tf_keras.Input([*self.shape, 3], dtype=tf.uint8)
        pixels, is_free = normalize_pixels(images), not self.pretrained_head
        if is_free and self._chosen("even_exposure"):
            pixels = pooling.Standardized()(pixels)
        head = backbones.feature_maps(self.backbone, pixels), len(self.classes), self.dropout
        if is_free and self._chosen("pooling") == "strongest":
            normal = _majority(self.fitted["counts"])
            return tf_keras.Model(images, pooling.by_strongest(*head, normal))
        return tf_keras.Model(images, pooling.by_mean(*head))

    def initialize(self, model: Any) -> None:
        if self.pretrained:
            pretrained.load(model, self.pretrained, self.pretrained_head)

    def losses(self, targets: tf.Tensor, outputs: tf.Tensor) -> PerExample:
        count, smoothing = len(self.classes), self.label_smoothing
        wanted = tf.one_hot(targets, count) * (1 - smoothing) + smoothing / count
        loss = tf.nn.softmax_cross_entropy_with_logits(wanted, outputs)
        weights = self._weights()
        return {"cross_entropy": loss if weights is None else loss * tf.gather(weights, targets)}

    def _weights(self) -> np.ndarray | None:
        """Each class's weight, scaled so that the mean over training examples is 1."""
        if self.class_weights is None:
            return None
        counts = np.array(self.fitted["counts"])
        if isinstance(self.class_weights, str):
            weights = 1 / np.maximum(counts, 1)
        else:
            given = {str(name): weight for name, weight in self.class_weights.items()}
            for name in given.keys() - set(self.classes):
                raise UserError(
                    f"class_weights has no class '{name}'. {suggest(name, self.classes)}"
                )
            weights = np.array([given.get(name, 1.0) for name in self.classes])
        return (weights / np.average(weights, weights=counts)).astype(np.float32)

    def metrics(self, targets: tf.Tensor, outputs: tf.Tensor) -> PerExample:
        found = {"accuracy": tf.argmax(outputs, axis=1, output_type=tf.int32) == targets}
        if 1 < self.top_k < len(self.classes):
            # Not `in_top_k`, which counts ties as hits: a dead model would score 100%.
            best = tf.math.top_k(outputs, self.top_k).indices
            found[f"top_{self.top_k}_accuracy"] = tf.reduce_any(best == targets[:, None], axis=1)
        return found

    def observe(self, targets: tf.Tensor, outputs: tf.Tensor) -> PerExample:
        chances = tf.nn.softmax(outputs)
        return {
            "true": targets,
            "predicted": tf.argmax(outputs, axis=1, output_type=tf.int32),
            "score": tf.reduce_max(chances, axis=1),
            "true_score": tf.gather(chances, targets, batch_dims=1),
            "alarm_score": self._alarm_score(chances),
        }

    @property
    def _normal(self) -> int:
        given = self.fitted.get("threshold", {}).get("normal_class", self.normal_class)
        if given is None:
            return int(np.argmax(self.fitted.get("counts", 0)))
        if (name := str(given)) not in self.classes:
            raise UserError(f"normal_class is '{name}'. {suggest(name, self.classes)}")
        return self.classes.index(name)

    @property
    def _has_normal(self) -> bool:
        is_mostly_one = _majority(self.fitted.get("counts", [0])) is not None
        return self.normal_class is not None or is_mostly_one

    def _alarm_score(self, chances: tf.Tensor) -> tf.Tensor:
        """As a sum, since one less the normal class's chance would round a small score away."""
        return tf.reduce_sum(chances * (np.arange(len(self.classes)) != self._normal), axis=1)

    def choose_threshold(
        self, validate: Callable[[], Observed], recall: float, normal_class: str | None
    ) -> Mapping[str, Any]:
        if normal_class is not None:
            self.fitted = {**self.fitted, "threshold": {"normal_class": normal_class}}
        elif not self._has_normal:
            raise UserError(
                f"Which of {abridged(self.classes, 8)} needs no alarm? None is most of the data. "
                "Name it with --normal_class."
            )
        normal, observed = self.classes[self._normal], validate()
        chosen = alarms.choose(observed["alarm_score"], observed["true"] != self._normal, recall)
        found, false = alarms.in_words(chosen)
        say(
            f"The export raises an alarm where the chance of any class but {normal} is at least "
            f"{chosen['value']:.3g}. On validation, which chose that, it finds {found}, and is a "
            f"false alarm for {false}."
        )
        return {"normal_class": normal, **chosen}

    @without_the_model
    def summarize(self, observed: Observed, source: Source | None) -> Mapping[str, Any]:
        return confusion.summarize(observed["true"], observed["predicted"], self.classes)

    def resummarizer(self, observed: Observed, source: Source | None) -> Resummarize | None:
        if not observed.keys() >= {"true", "predicted"}:  # A subclass observes other things.
            return None
        pair = observed["true"], observed["predicted"]
        return lambda times: {"mean_recall": confusion.mean_recall(*pair, times)}

    def suspect_exhibits(self, observed: Observed, source: Source) -> Sequence[Exhibit]:
        if "true_score" not in observed:
            return []

        def reason(nth: int) -> str:
            true, predicted = (self.classes[observed[x][nth]] for x in ("true", "predicted"))
            other = f", more like {predicted} ({observed['score'][nth]:.0%})" * (predicted != true)
            return f"labelled {true} ({observed['true_score'][nth]:.0%}){other}"

        return suspects.exhibits(
            -observed["true_score"], source, reason, lambda _, x: self._picture(x)
        )

    def _picture(self, example: Example) -> np.ndarray:
        return decode.decode(_in_8_bits(example[self.fields(self.schema)[0]], self.fitted)).numpy()

    def exhibits(self, observed: Observed, source: Source | None) -> Sequence[Exhibit]:
        true, predicted, score = observed["true"], observed["predicted"], observed["score"]
        tables = confusion.tables(true, predicted, self.classes)
        is_defect = true != self._normal
        if self._has_normal and "alarm_score" in observed and 0 < is_defect.mean() < 1:
            tables.append(
                alarms.table(observed["alarm_score"], is_defect, self.classes[self._normal])
            )
        wrong = np.flatnonzero(true != predicted)
        worst = wrong[np.argsort(-score[wrong], kind="stable")][:_MISTAKES_SHOWN].tolist()
        if source is None or not worst:
            return tables
        pictures = [
            (
                self._picture(example),
                f"{self.classes[true[i]]}, taken for {self.classes[predicted[i]]} "
                f"({score[i]:.0%})\n{name}",
            )
            for i, example, name in zip(
                worst, source.examples(worst), source.names(worst), strict=True
            )
        ]
        return [*tables, Gallery("The most confident mistakes", pictures)]

    def postprocess(self, outputs: tf.Tensor) -> PerExample:
        probabilities = tf.nn.softmax(outputs)
        return {
            "label": tf.gather(self.classes, tf.argmax(outputs, axis=1)),
            "score": tf.reduce_max(probabilities, axis=1),
            "probabilities": probabilities,
            **self._alarm(probabilities),
        }

    def _alarm(self, probabilities: tf.Tensor) -> PerExample:
        if "value" not in self.fitted.get("threshold", {}):
            return {}
        score = self._alarm_score(probabilities)
        return {"alarm": score >= self.fitted["threshold"]["value"], "alarm_score": score}

    def portable_model(self, model: Callable[[Any], Any]) -> Portable:
        def answer(pixels: tf.Tensor) -> PerExample:
            logits = model(pixels)
            with tf.name_scope(UNQUANTIZED):
                return {"probabilities": (chances := tf.nn.softmax(logits)), **self._alarm(chances)}

        def logits(run: Callable[[np.ndarray], Observed], pixels: np.ndarray) -> np.ndarray:
            return np.log(run(pixels)["probabilities"] + 1e-30)

        whole = "the whole image" if self.eval_crop is None else f"the centre {self.eval_crop:g}"
        return Portable(self.shape, answer, logits, {"pixels": f"{whole}, stretched to fit"})

    def serving_specs(self) -> Mapping[str, tf.TensorSpec]:
        image = self.fields(self.schema)[0]
        return {**super().serving_specs(), image: tf.TensorSpec([], tf.string)}

    def cheaper_variants(self) -> Sequence[Variant]:
        return sizing.smaller_input_variants(self)

    def printed_tables(self, summary: Mapping[str, Any]) -> Sequence[Table]:
        return confusion.printed_tables(summary)

    def preview(self, features: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, str]:
        return features, self.classes[targets]


def _majority(counts: Sequence[int] | np.ndarray) -> int | None:
    return int(np.argmax(counts)) if max(counts) > sum(counts) * _MOSTLY else None


def _is_label(field: Field) -> bool:
    return field.dtype != "string" and field.shape in ((), (1,))


def _pixel_range(source: Source, name: str) -> dict[str, PixelRange]:
    """For `fitted`, if the images are arrays of other numbers than bytes."""
    if (dtype := source.schema.fields[name].dtype) in ("string", "uint8"):
        return {}
    lowest, highest = statistics.extremes(source, name)
    if (
        found := depth.range_of_array(lowest, highest, "float" in dtype or dtype == "bool")
    ) is None:
        raise UserError(
            f"'{name}' has values from {lowest:.3g} to {highest:.3g}, as if it were normalised. "
            "Save its pixels as they were: from 0 to 255, from 0 to 1, or from -1 to 1."
        )
    say(
        f"'{name}' has values from {lowest:.4g} to {highest:.4g}. {found[0]} is black, and "
        f"{found[1]} white."
    )
    return {"pixel_range": found}


def _in_8_bits(image: Any, fitted: Mapping[str, Any]) -> tf.Tensor:
    if (image := tf.convert_to_tensor(image)).dtype in (tf.string, tf.uint8):
        return image
    if "pixel_range" not in fitted:
        raise UserError(
            f"The model was trained on 8-bit images, and these are {image.dtype.name}. Save them "
            "as uint8."
        )
    return depth.to_8_bits(image, fitted["pixel_range"])


def _only_candidate(schema: Schema, name: str, *forms: Callable[[Field], bool]) -> str:
    """The field of that name, or else the only array that could be it, in the likeliest form."""
    plain = {n: field for n, field in schema.fields.items() if field.raw or not field.key}
    arrays = next(filter(None, ([n for n in plain if fits(plain[n])] for fits in forms)), [])
    if name in schema.fields or len(arrays) == 1:
        return name if name in schema.fields else arrays[0]
    found = abridged(f"'{other}' ({field})" for other, field in schema.fields.items())
    keyed = any(field.key and not field.raw for field in schema.fields.values())
    setting = f"RecordFields.{name}" if keyed else f"ImageClassification.{name}_field"
    raise UserError(
        f"Cannot tell which field is the {name}. The data has {found}. "
        f"Boxes need detect.gin. Otherwise name it: --gin_bindings=\"{setting} = 'NAME'\""
    )
