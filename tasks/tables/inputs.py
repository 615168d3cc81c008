"""A table's input columns: what is fitted to them, and how they enter the model."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from data_io import images
from data_io.images.rendering import Look, render
from data_io.permutation import below, mix
from data_io.schema import Example, Field, Schema
from data_io.sources.source import Source
from tasks import transforms
from tasks.models.layers import Backbone, normalize_pixels
from tasks.tables import layers, spelling

_MOST_BINS, _ROWS_A_BIN = 48, 64
_FEATURES, _WIDTHS = 512, (2, 16)  # About so many in all, and within these for each column.
_MOST_CATEGORIES = 100_000  # Of a column. Rarer ones share the place of the unseen.
_UNSEEN, _GAP, _FIRST = range(3)  # A column's rows in the embedding table.
_DRAWS = 1 << 20
_FAR = 1e15  # Its square is a float32.
_DAY, _YEAR = 86_400, 365.2425
_IMAGE_SIDES = (16, 64)
_NO_IMAGE = images.encode(images.from_array(np.zeros((1, 1, 3), np.uint8)), "PNG")


def fit(source: Source, sample: Example, names: Sequence[str]) -> dict[str, Any]:
    """Categories are counted over all of the `source`. For the rest, a `sample` of it will do."""
    fields = source.schema.select(names).fields
    counts = spelling.count(source, [name for name in names if fields[name].family == "category"])
    fitted: dict[str, Any] = {}
    for name, field in fields.items():
        if field.family == "category":
            gaps = counts[name].pop("", 0)
            kept = [pair for pair in counts[name].items() if pair[1] > 1][:_MOST_CATEGORIES]
            values, times = zip(*kept, strict=True) if kept else ((), ())
            fitted[name] = {"values": values, "counts": times, "gaps": gaps}
        elif field.family == "image":
            sides = [min(images.open_header(x).size) for x in filter(None, sample[name][:64])]
            fitted[name] = {"side": int(np.clip(np.median(sides or 0), *_IMAGE_SIDES))}
        elif field.family == "list":
            pairs = [_middle_and_spread(place[~np.isnan(place)]) for place in sample[name].T]
            fitted[name] = dict(zip(("middle", "spread"), zip(*pairs, strict=True), strict=True))
        else:
            known = sample[name][~np.isnan(sample[name])]
            fitted[name] = {"parts": [_fit_number(part) for part in _parts(known, field)]}
    return fitted


def _parts(values: Any, field: Field) -> list[Any]:
    """A date is also a time of the year, a day of the week, and a time of the day."""
    if field.family != "date":
        return [values]
    days = values // _DAY
    return [values, days % _YEAR, (days + 3) % 7, values % _DAY]


def _middle_and_spread(values: np.ndarray) -> tuple[float, float]:
    """Neither is moved by a few wild values."""
    if not len(values):
        return 0.0, 1.0
    low, middle, high = np.quantile(values, [0.16, 0.5, 0.84]).tolist()
    apart = np.abs(values - middle)
    return middle, (high - low) / 2 or (float(np.median(apart[apart > 0])) if apart.any() else 1.0)


def _fit_number(values: np.ndarray) -> dict[str, Any]:
    middle, spread = _middle_and_spread(values)
    bins = int(np.clip(len(values) // _ROWS_A_BIN, 2, _MOST_BINS))
    knots = np.unique(values)
    if len(knots) > bins + 1:
        knots = np.quantile(values, np.linspace(0, 1, bins + 1))
    scaled = np.clip((knots - middle) / spread, -_FAR, _FAR).astype(np.float32)
    distinct = np.unique(np.where(np.abs(scaled) < 1 / _FAR, 0, scaled))
    return {"middle": middle, "spread": spread, "knots": distinct.tolist() or [0.0]}


def _scaled(values: tf.Tensor, middle: Any, spread: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """And where the gaps are. The middle comes off in float64, or timestamps would be rounded."""
    scaled = (values - np.array(middle)) * (1 / np.array(spread))
    is_gap = tf.math.is_nan(scaled := tf.cast(scaled, tf.float32))
    return tf.clip_by_value(tf.where(is_gap, 0.0, scaled), -_FAR, _FAR), is_gap


@dataclasses.dataclass(frozen=True)
class Inputs:
    """All columns of a sort travel as one tensor, so a wide table takes no more ops in a step."""

    schema: Schema
    fitted: Mapping[str, Any]
    backbone: Backbone
    image_size: int | None

    def of(self, *families: str) -> dict[str, Field]:
        fields = self.schema.fields
        return {
            name: fields[name] for name in sorted(self.fitted) if fields[name].family in families
        }

    @functools.cached_property
    def _numbers(self) -> list[Mapping[str, Any]]:
        names = self.of("number", "boolean", "date")
        return [part for name in names for part in self.fitted[name]["parts"]]

    def known(self) -> dict[str, Any]:
        """The categories of training, and the least and the greatest of its numbers."""
        ranges = {}
        for name in self.of("number"):
            (own,) = self.fitted[name]["parts"]
            ranges[name] = [own["middle"] + own["spread"] * own["knots"][end] for end in (0, -1)]
        fields = self.of("category")
        categories = {name: (fields[name].kind, self.fitted[name]["values"]) for name in fields}
        return {"categories": categories, "ranges": ranges}

    def features(self, rows: Example, seeds: tf.Tensor | None) -> dict[str, tf.Tensor]:
        """Of many rows at once, but for their images."""
        features = {}
        if fields := self.of("number", "boolean", "date"):
            numbers = ((spelling.as_numbers(rows[x], x, f), f) for x, f in fields.items())
            stacked = tf.transpose(tf.stack([part for x in numbers for part in _parts(*x)]))
            scale = ([part[name] for part in self._numbers] for name in ("middle", "spread"))
            features["numbers"], features["gaps"] = _scaled(stacked, *scale)
        if self.of("category"):
            features["categories"] = self._categories(rows, seeds)
        for nth, name in enumerate(self.of("list")):
            scaled, is_gap = _scaled(rows[name], **self.fitted[name])
            share = tf.reduce_mean(tf.cast(is_gap, tf.float32), axis=1, keepdims=True)
            features[f"list{nth}"] = tf.concat([layers.softly_clipped(scaled), share], axis=1)
        return features

    def _categories(self, rows: Example, seeds: tf.Tensor | None) -> tf.Tensor:
        columns, firsts, chances = [], [], list[float]()
        for name, field in self.of("category").items():
            known = spelling.known_names((own := self.fitted[name])["values"], field)
            # A gap that training never met is as good as unseen.
            slots = [
                _UNSEEN,
                *[_GAP if own["gaps"] else _UNSEEN] * (len(known) - len(own["values"])),
            ]
            slots += range(_FIRST, _FIRST + len(own["values"]))
            place = spelling.places(spelling.plain(rows[name], field), known)
            columns.append(tf.gather(np.array(slots, np.int32) + len(chances), place + 1))
            firsts.append(len(chances))
            chances += [0.0, *(1 / (1 + count) for count in (own["gaps"], *own["counts"]))]
        found = tf.stack(columns, axis=1)
        if seeds is None:
            return found
        # The rarer a value, the more often it passes for unseen, which teaches the model that case.
        draws = below(mix(tf.cast(seeds[:, :1], tf.int64), np.arange(len(firsts))), _DRAWS)
        limits = (np.array(chances) * _DRAWS).astype(np.int64)
        return tf.where(draws < tf.gather(limits, found), firsts, found)

    def pictures(self, row: Example) -> dict[str, tf.Tensor]:
        """Of one row. Nothing is cropped, since size and place may be what is asked for."""
        features = {}
        for nth, name in enumerate(self.of("image")):
            is_gap = row[name] == ""
            look = Look(self._side(name), transforms.whole, rounds=True)
            features[f"image{nth}"] = render(tf.where(is_gap, _NO_IMAGE, row[name]), look)[0]
            features[f"no_image{nth}"] = is_gap[None]
        return features

    def _side(self, name: str) -> int:
        return self.image_size or self.fitted[name]["side"]

    def layers(self) -> tuple[dict[str, tf.Tensor], dict[str, tf.Tensor]]:
        """The model's inputs, and the [batch, size] features that they lead to."""
        inputs, embedded = {}, {}

        def take(name: str, shape: Sequence[int], dtype: tf.DType = tf.float32) -> tf.Tensor:
            inputs[name] = tf_keras.Input(shape, name=name, dtype=dtype)
            return inputs[name]

        categories = [self.fitted[name]["values"] for name in self.of("category")]
        width = int(np.clip(_FEATURES // max(1, len(self._numbers) + len(categories)), *_WIDTHS))
        if count := len(self._numbers):
            given = take("numbers", [count]), tf.cast(take("gaps", [count], tf.bool), tf.float32)
            knots = [part["knots"] for part in self._numbers]
            embedded["numbers"] = layers.Numbers(knots, width, name="curves")(given)
        if categories:
            rows = sum(_FIRST + len(values) for values in categories)
            embed = layers.Categories(rows, max(4, width), name="embeddings")
            embedded["categories"] = embed(take("categories", [len(categories)], tf.int32))
        for nth, field in enumerate(self.of("list").values()):
            embedded[f"list{nth}"] = take(f"list{nth}", [(field.shape[0] or 0) + 1])
        for nth, name in enumerate(self.of("image")):
            pixels = normalize_pixels(take(f"image{nth}", [*[self._side(name)] * 2, 3], tf.uint8))
            # A model of its own for each column, or their layers' names would clash.
            start = tf_keras.Input(pixels.shape[1:])
            last = self.backbone(start)[-1]
            pooled = tf.concat([tf.reduce_mean(last, [1, 2]), tf.reduce_max(last, [1, 2])], axis=1)
            embedded[f"image{nth}"] = tf_keras.Model(start, pooled, name=f"backbone{nth}")(pixels)
            embedded[f"no_image{nth}"] = take(f"no_image{nth}", [1], tf.bool)
        dtype = tf_keras.mixed_precision.global_policy().compute_dtype
        return inputs, {name: tf.cast(values, dtype) for name, values in embedded.items()}
