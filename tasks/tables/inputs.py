"""A table's input columns: the statistics fitted to them, their features and their layers."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from data_io.images import image_files, pixel_arrays
from data_io.images.rendering import Look, render
from data_io.permutation import hash_pair, to_range
from data_io.schema import Example, Field, Schema
from data_io.sources.source import Source
from data_io.tabular import profile
from tasks import transforms
from tasks.models.layers import Backbone, normalize_pixels
from tasks.tables import layers, text_columns
from tasks.tables.encoder import Tensors

MAX_MAGNITUDE = 1e15  # Scaled values are clipped to this, so that their squares fit in float32.

_NUMERIC_FAMILIES = ("number", "boolean", "date")
_MAX_BINS = 48
_MIN_ROWS_PER_BIN = 64
_SECONDS_PER_DAY = 86_400
_DAYS_PER_YEAR = 365.2425
_WEEKDAY_OF_DAY_ZERO = 3  # 1 January 1970 was a Thursday.

# The columns' embeddings are about this wide together, and each has a width within the range.
_TOTAL_WIDTH = 512
_WIDTH_RANGE = (2, 16)
_MIN_CATEGORY_WIDTH = 4

_MAX_CATEGORIES = 100_000  # For each column. Rarer ones count as unseen.
# Each categorical column has a block of rows in the embedding table, laid out like this.
_UNSEEN_ROW = 0
_MISSING_ROW = 1
_FIRST_CATEGORY_ROW = 2
_RANDOM_RANGE = 1 << 20

_IMAGE_SIDE_RANGE = (16, 64)
_IMAGES_TO_MEASURE = 64
_BLANK_IMAGE = image_files.encode_image(
    pixel_arrays.image_from_array(np.zeros((1, 1, 3), np.uint8)), "PNG"
)


def fit_inputs(source: Source, sample: Example, names: Sequence[str]) -> dict[str, Any]:
    """Returns the statistics of each named column, as JSON that the run stores.

    Categories are counted over all of `source`. For the other columns, its `sample` will do.
    """
    fields = source.schema.select(names).fields
    categorical = [name for name in names if fields[name].family == "category"]
    category_counts = text_columns.count_categories(source, categorical)
    fitted = {}
    for name, field in fields.items():
        if field.family == "category":
            fitted[name] = _fit_categories(category_counts[name])
        elif field.family == "image":
            fitted[name] = _fit_images(sample[name])
        elif field.family == "list":
            fitted[name] = _fit_lists(sample[name])
        else:
            components = _numeric_components(_without_missing(sample[name]), field)
            fitted[name] = {"parts": [_fit_numbers(values) for values in components]}
        fitted[name]["row_counts"] = _count_rows(sample[name], field)
    return fitted


def _count_rows(values: np.ndarray, field: Field) -> dict[str, int]:
    """Returns what `predict` needs to know whether missing or new values are usual in a column."""
    is_missing = profile.missing_rows(values)
    counts = {"missing": int(is_missing.sum()), "present": int((~is_missing).sum())}
    if field.family == "category":
        counts["distinct"] = len(set(values[~is_missing]))
    return counts


def _fit_categories(counts: Mapping[str, int]) -> dict[str, Any]:
    repeated = [value for value, count in counts.items() if value and count > 1]
    kept = tuple(repeated[:_MAX_CATEGORIES])
    return {
        "values": kept,
        "counts": tuple(counts[value] for value in kept),
        "gaps": counts.get("", 0),  # The number of missing values.
    }


def _fit_images(encoded_images: np.ndarray) -> dict[str, Any]:
    first_images = encoded_images[:_IMAGES_TO_MEASURE]
    sides = [min(image_files.open_header(image).size) for image in first_images if image]
    return {"side": int(np.clip(np.median(sides or 0), *_IMAGE_SIDE_RANGE))}


def _fit_lists(rows: np.ndarray) -> dict[str, Any]:
    per_element = [_median_and_spread(_without_missing(values)) for values in rows.T]
    medians, spreads = zip(*per_element, strict=True)
    return {"middle": medians, "spread": spreads}


def _fit_numbers(values: np.ndarray) -> dict[str, Any]:
    """Returns a scale, and in that scale the knots for `layers.Numbers`."""
    median, spread = _median_and_spread(values)
    bins = int(np.clip(len(values) // _MIN_ROWS_PER_BIN, 2, _MAX_BINS))
    knots = np.unique(values)
    if len(knots) > bins + 1:
        knots = np.quantile(values, np.linspace(0, 1, bins + 1))
    scaled = np.clip((knots - median) / spread, -MAX_MAGNITUDE, MAX_MAGNITUDE).astype(np.float32)
    distinct = np.unique(np.where(np.abs(scaled) < 1 / MAX_MAGNITUDE, 0, scaled))
    return {"middle": median, "spread": spread, "knots": distinct.tolist() or [0.0]}


def _without_missing(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]


def _median_and_spread(values: np.ndarray) -> tuple[float, float]:
    """Returns stand-ins for the mean and the standard deviation that outliers do not move."""
    if not len(values):
        return 0.0, 1.0
    low, median, high = np.quantile(values, [0.16, 0.5, 0.84]).tolist()
    if spread := (high - low) / 2:
        return median, spread
    distances = np.abs(values - median)  # Most values are the same, so measure the others.
    if distances.any():
        return median, float(np.median(distances[distances > 0]))
    return median, 1.0


def _numeric_components(values: Any, field: Field) -> list[Any]:
    """Returns the values, and for dates also the day of the year, the weekday and the time."""
    if field.family != "date":
        return [values]
    days = values // _SECONDS_PER_DAY
    day_of_year = days % _DAYS_PER_YEAR
    weekday = (days + _WEEKDAY_OF_DAY_ZERO) % 7
    return [values, day_of_year, weekday, values % _SECONDS_PER_DAY]


def _scale(values: tf.Tensor, median: Any, spread: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns scaled float32 values, with zero for missing ones, and the mask of those."""
    # The median comes off in float64, or timestamps would be rounded.
    scaled = tf.cast((values - np.array(median)) * (1 / np.array(spread)), tf.float32)
    is_missing = tf.math.is_nan(scaled)
    scaled = tf.clip_by_value(tf.where(is_missing, 0.0, scaled), -MAX_MAGNITUDE, MAX_MAGNITUDE)
    return scaled, is_missing


@dataclasses.dataclass(frozen=True)
class InputColumns:
    """Makes the features of a table's input columns, and the layers that take them.

    All numeric columns travel as one tensor, and all categorical ones as another, so a wide table
    takes no more ops in a step.
    """

    schema: Schema
    fitted: Mapping[str, Any]  # What `fit_inputs` returned.
    backbone: Backbone
    image_size: int | None

    def fields_of(self, *families: str) -> dict[str, Field]:
        """Returns the input columns of these families, in order of name."""
        fields = self.schema.fields
        return {
            name: fields[name] for name in sorted(self.fitted) if fields[name].family in families
        }

    @functools.cached_property
    def _numeric_statistics(self) -> list[Mapping[str, Any]]:
        """The fitted statistics for each column of the feature `numbers`."""
        names = self.fields_of(*_NUMERIC_FAMILIES)
        return [component for name in names for component in self.fitted[name]["parts"]]

    def _image_side(self, name: str) -> int:
        return self.image_size or self.fitted[name]["side"]

    def training_categories(self) -> dict[str, tuple[str | None, Sequence[str]]]:
        """Returns each categorical column's kind, and the categories that the model knows."""
        fields = self.fields_of("category")
        return {name: (field.kind, self.fitted[name]["values"]) for name, field in fields.items()}

    def training_ranges(self) -> dict[str, list[float]]:
        """Returns the least and the greatest value that each column of numbers had in training."""
        ranges = {}
        for name in self.fields_of("number"):
            (fitted,) = self.fitted[name]["parts"]
            end_knots = fitted["knots"][0], fitted["knots"][-1]
            ranges[name] = [fitted["middle"] + fitted["spread"] * knot for knot in end_knots]
        return ranges

    def training_row_counts(self) -> dict[str, Mapping[str, int]]:
        """Returns how many sampled rows had a value in each column, if the run has stored that."""
        return {name: fitted.get("row_counts", {}) for name, fitted in self.fitted.items()}

    def features(self, rows: Example, seeds: tf.Tensor | None) -> Tensors:
        """Returns the features of a batch of rows, except for their images."""
        features = {}
        if self._numeric_statistics:
            features["numbers"], features["gaps"] = self._scaled_numbers(rows)
        if self.fields_of("category"):
            embedding_rows = self._embedding_rows(rows)
            if seeds is not None:
                embedding_rows = self._hide_rare_categories(embedding_rows, seeds)
            features["categories"] = embedding_rows
        for index, name in enumerate(self.fields_of("list")):
            fitted = self.fitted[name]
            scaled, is_missing = _scale(rows[name], fitted["middle"], fitted["spread"])
            missing_rate = tf.reduce_mean(tf.cast(is_missing, tf.float32), axis=1, keepdims=True)
            features[f"list{index}"] = tf.concat([layers.soft_clip(scaled), missing_rate], axis=1)
        return features

    def _scaled_numbers(self, rows: Example) -> tuple[tf.Tensor, tf.Tensor]:
        components = []
        for name, field in self.fields_of(*_NUMERIC_FAMILIES).items():
            numbers = text_columns.as_numbers(rows[name], name, field)
            components += _numeric_components(numbers, field)
        medians = [fitted["middle"] for fitted in self._numeric_statistics]
        spreads = [fitted["spread"] for fitted in self._numeric_statistics]
        return _scale(tf.transpose(tf.stack(components)), medians, spreads)

    def _embedding_rows(self, rows: Example) -> tf.Tensor:
        """Returns each cell's row in the embedding table, as [batch, categorical columns]."""
        columns = []
        block_start = 0
        for name, field in self.fields_of("category").items():
            categories = self.fitted[name]["values"]
            vocabulary = text_columns.vocabulary(categories, field)
            # If training met no missing value, then one is as good as an unseen category.
            missing_row = _MISSING_ROW if self.fitted[name]["gaps"] else _UNSEEN_ROW
            block_size = _FIRST_CATEGORY_ROW + len(categories)
            row_by_word = [
                _UNSEEN_ROW,  # For the index -1, of a word that is not in the vocabulary.
                *[missing_row] * (len(vocabulary) - len(categories)),
                *range(_FIRST_CATEGORY_ROW, block_size),
            ]
            words = text_columns.look_up(text_columns.normalize(rows[name], field), vocabulary)
            columns.append(tf.gather(np.array(row_by_word, np.int32) + block_start, words + 1))
            block_start += block_size
        return tf.stack(columns, axis=1)

    def _hide_rare_categories(self, embedding_rows: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
        """Passes categories off as unseen, the rarer the more often, to teach the model that."""
        unseen_rows = []
        chance_by_row: list[float] = []
        for name in self.fields_of("category"):
            unseen_rows.append(len(chance_by_row))
            counts = self.fitted[name]["gaps"], *self.fitted[name]["counts"]
            chance_by_row += [0.0, *(1 / (1 + count) for count in counts)]
        hashes = hash_pair(tf.cast(seeds[:, :1], tf.int64), np.arange(len(unseen_rows)))
        random_numbers = to_range(hashes, _RANDOM_RANGE)
        thresholds = (np.array(chance_by_row) * _RANDOM_RANGE).astype(np.int64)
        is_hidden = random_numbers < tf.gather(thresholds, embedding_rows)
        return tf.where(is_hidden, unseen_rows, embedding_rows)

    def image_features(self, row: Example) -> Tensors:
        """Decodes one row's images. None is cropped, as size and place may be what is predicted."""
        features = {}
        for index, name in enumerate(self.fields_of("image")):
            is_missing = row[name] == ""
            look = Look(self._image_side(name), transforms.whole, rounds=True)
            encoded = tf.where(is_missing, _BLANK_IMAGE, row[name])
            features[f"image{index}"] = render(encoded, look)[0]
            features[f"no_image{index}"] = is_missing[None]
        return features

    def build_inputs(self) -> tuple[Tensors, Tensors]:
        """Returns the model's symbolic inputs, and their [batch, size] encodings."""
        inputs = {}
        encoded = {}

        def add_input(name: str, shape: Sequence[int], dtype: tf.DType = tf.float32) -> tf.Tensor:
            inputs[name] = tf_keras.Input(shape, name=name, dtype=dtype)
            return inputs[name]

        knots = [fitted["knots"] for fitted in self._numeric_statistics]
        categories = [self.fitted[name]["values"] for name in self.fields_of("category")]
        width = int(np.clip(_TOTAL_WIDTH // max(1, len(knots) + len(categories)), *_WIDTH_RANGE))
        if knots:
            numbers = add_input("numbers", [len(knots)])
            is_missing = tf.cast(add_input("gaps", [len(knots)], tf.bool), tf.float32)
            encoded["numbers"] = layers.Numbers(knots, width, name="curves")((numbers, is_missing))
        if categories:
            table_rows = sum(_FIRST_CATEGORY_ROW + len(values) for values in categories)
            category_width = max(_MIN_CATEGORY_WIDTH, width)
            embed = layers.Categories(table_rows, category_width, name="embeddings")
            encoded["categories"] = embed(add_input("categories", [len(categories)], tf.int32))
        for index, field in enumerate(self.fields_of("list").values()):
            length = field.shape[0] or 0
            encoded[f"list{index}"] = add_input(f"list{index}", [length + 1])
        for index, name in enumerate(self.fields_of("image")):
            side = self._image_side(name)
            pixels = normalize_pixels(add_input(f"image{index}", [side, side, 3], tf.uint8))
            encoded[f"image{index}"] = self._pooled_backbone(pixels, name=f"backbone{index}")
            encoded[f"no_image{index}"] = add_input(f"no_image{index}", [1], tf.bool)
        dtype = tf_keras.mixed_precision.global_policy().compute_dtype
        return inputs, {name: tf.cast(values, dtype) for name, values in encoded.items()}

    def _pooled_backbone(self, pixels: tf.Tensor, name: str) -> tf.Tensor:
        # Each column's backbone is a model of its own, or their layers' names would clash.
        image = tf_keras.Input(pixels.shape[1:])
        feature_map = self.backbone(image)[-1]
        pooled = [tf.reduce_mean(feature_map, [1, 2]), tf.reduce_max(feature_map, [1, 2])]
        return tf_keras.Model(image, tf.concat(pooled, axis=1), name=name)(pixels)
