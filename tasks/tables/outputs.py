"""The kinds of output, for a table's columns: with gaps, with names for classes, and with skew."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import UserError, abridged
from data_io.schema import Field
from data_io.sources import statistics
from data_io.sources.source import Source
from tasks import confusion
from tasks.exhibits import Exhibit, Table
from tasks.outputs import Binary, Classification, Output, Regression
from tasks.protocols import PerExample
from tasks.tables import spelling

_SKEWED = 1.0
_WILD = 20  # So many times the usual range beyond it.
_MOST_CLASSES = 10_000
_NOT_TRAINED_ON = "(not in training)"


def kind_of(field: Field, sample: np.ndarray) -> str:
    """For an output that the user has only named."""
    values = set(sample[sample != b""] if field.dtype == "string" else sample[~np.isnan(sample)])
    if field.shape:
        return "multi-label" if values <= {0, 1} else "regression"
    if len(values) == 2:
        return "binary"
    return "classification" if field.dtype == "string" else "regression"


def _require(source: Source, name: str, kind: str, *families: str) -> Field:
    if (field := source.schema.fields[name]).family not in families:
        raise UserError(
            f"The column '{name}' is read as {field}, which cannot be the output of {kind}. Change "
            "its kind in OUTPUTS, or say how to read it with --column."
        )
    return field


def _all_gaps(name: str) -> UserError:
    return UserError(f"'{name}' has no value in any training row. Check the name in OUTPUTS.")


def _constant(name: str, value: Any) -> UserError:
    return UserError(
        f"'{name}' is always {value!r}, so there is nothing to learn. A gap is no value: if gaps "
        "stand for another answer, fill it in."
    )


class Column(Output):
    """Each comes before the kind of array that it is most like."""

    @classmethod
    @abc.abstractmethod
    def fit_column(cls, source: Source, name: str, sample: np.ndarray) -> Mapping[str, Any]:
        """`sample` holds some of its values."""

    def known(self, values: tf.Tensor) -> tf.Tensor:
        if values.dtype == tf.string:
            return values != ""
        return ~tf.reduce_any(tf.math.is_nan(values), axis=list(range(1, values.shape.rank)))

    @abc.abstractmethod
    def in_words(self) -> str: ...

    @abc.abstractmethod
    def trivial(self) -> tuple[str, Any]:
        """What one could always answer, in words and as a row of `predicted`."""

    def _against_a_baseline(self, true: np.ndarray, predicted: np.ndarray) -> Table:
        words, always = self.trivial()
        scores = {self.MEAN: self.mean_of, **self.SCORES}
        answers = {"The model": predicted, f"Always {words}": np.broadcast_to(always, true.shape)}
        rows = [[x, *(score(true, answers[x]) for score in scores.values())] for x in answers]
        return Table(f"{self.name}: against a baseline", ["", *scores], rows)

    def exhibits(self, true: np.ndarray, predicted: np.ndarray) -> Sequence[Exhibit]:
        return [self._against_a_baseline(true, predicted), *super().exhibits(true, predicted)]


class Amounts(Column, Regression):
    """A skewed amount that is never negative is learnt on a scale of ratios.

    Its loss is then Poisson's, whose best answer is still the mean. That of logarithms is not.
    """

    @classmethod
    def fit_column(cls, source: Source, name: str, sample: np.ndarray) -> Mapping[str, Any]:
        field = _require(source, name, "a regression", "number", "list", "boolean")
        rows = sample.reshape(len(sample), -1)
        if not len(rows := rows[~np.isnan(rows).any(axis=1)]):
            raise _all_gaps(name)
        if len(rows) > 1 and not np.ptp(rows, axis=0).any():
            raise _constant(
                name, field.words[int(rows[0, 0])] if field.words else rows[0, 0].item()
            )
        low, high = np.array([_usual_range(place) for place in rows.T]).T
        least, most = low - _WILD * (high - low), high + _WILD * (high - low)
        if wild := int(((rows < least) | (rows > most)).any(axis=1).sum()):
            say(
                f"{wild:,} of {len(rows):,} values of '{name}' lie far beyond the rest. Training "
                "takes them as less extreme, and scores take them as they are."
            )
        tame = np.clip(rows, least, most)
        mean, deviation = tame.mean(axis=0), np.where(np.ptp(tame, axis=0), tame.std(axis=0), 1.0)
        skew = (((tame - mean) / deviation) ** 3).mean()
        # Far from zero, as a timestamp is, ratios would resolve too little.
        by_ratio = (
            rows.min() >= 0 and skew > _SKEWED and (deviation > mean / 3).all() and mean.all()
        )
        facts = {"mean": mean, "deviation": deviation, "least": least, "most": most}
        return facts | {"by_ratio": bool(by_ratio)}

    def target(self, values: tf.Tensor) -> tf.Tensor:
        target = tf.clip_by_value(super().target(values), -1e15, 1e15)
        return tf.where(self.known(values)[:, None], target, 0.0)

    def _standard(self, fact: str) -> np.ndarray:
        return ((self._flat(fact) - self._flat("mean")) / self._flat("deviation")).astype("f4")

    @property
    def _zero(self) -> np.ndarray:
        """In deviations from the mean, as the targets are."""
        return (-self._flat("mean") / self._flat("deviation")).astype("f4")

    def _predicted(self, output: tf.Tensor) -> tf.Tensor:
        if not self.fitted["by_ratio"]:
            return output
        highest = np.log(1 - self._standard("most") / self._zero)
        return self._zero * (1 - tf.exp(tf.minimum(output, highest)))

    def loss(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        target = tf.clip_by_value(target, self._standard("least"), self._standard("most"))
        if not self.fitted["by_ratio"]:
            return super().loss(target, output)
        ratio = tf.maximum(1 - target / self._zero, 0.0)
        # Past the highest answer it goes on as a straight line, and so cannot overflow.
        predicted = 1 - self._predicted(output) / self._zero
        predicted *= 1 + tf.nn.relu(output - np.log(1 - self._standard("most") / self._zero))
        deviance = tf.math.xlogy(ratio, ratio) - ratio * output - ratio + predicted
        return 2 * tf.reduce_mean(deviance, axis=1)

    def mean_metric(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        return super().mean_metric(target, self._predicted(output))

    def readable(self, target: tf.Tensor, output: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return super().readable(target, self._predicted(output))

    def answer(self, output: tf.Tensor) -> PerExample:
        if not self.fitted["by_ratio"]:
            return super().answer(output)
        values = tf.exp(tf.cast(output, tf.float64)) * self._flat("mean")
        values = tf.minimum(values, self._flat("most"))
        return {self.name: tf.reshape(values, [-1, *self.field.shape])}

    def trivial(self) -> tuple[str, Any]:
        return "the mean of training", 0.0

    def in_words(self) -> str:
        return "a regression" + ", by ratios since it is skewed" * self.fitted["by_ratio"]


def _usual_range(values: np.ndarray) -> np.ndarray:
    """Of the distinct values, so that mostly zeros still leave room for the others."""
    distinct = np.unique(values)
    return np.quantile(distinct, [0.02, 0.98], method="nearest")


class _Named(Column):
    """Its classes are the values that training has, in their own order."""

    @classmethod
    def fit_column(cls, source: Source, name: str, sample: np.ndarray) -> Mapping[str, Any]:
        _require(source, name, "a classification", "category", "boolean", "number")
        if not (counts := _class_counts(source, name)):
            raise _all_gaps(name)
        if len(counts) < 2:
            raise _constant(name, next(iter(counts)))
        if len(counts) > _MOST_CLASSES or len(counts) > sum(counts.values()) / 2 > 10:
            raise UserError(
                f"'{name}' has {len(counts):,} different values, too many for classes. If it is an "
                "amount, make it a 'regression' in OUTPUTS."
            )
        return {"values": sorted(counts), "counts": [counts[value] for value in sorted(counts)]}

    @property
    def classes(self) -> Sequence[Any]:
        values = self.fitted["values"]
        if self.field.dtype == "string":
            return values
        return self.field.words or (
            list(map(int, values)) if not np.any(np.mod(values, 1)) else values
        )

    def _unknown(self, source: Source) -> dict[Any, int]:
        def plain(value: Any) -> Any:
            return spelling.plain_name(value, self.field) if isinstance(value, str) else value

        known = set(map(plain, self.fitted["values"]))
        return {x: n for x, n in _class_counts(source, self.name).items() if plain(x) not in known}

    def _indexes(self, values: tf.Tensor) -> tf.Tensor:
        """One past the last, for a class that training lacks."""
        known = self.fitted["values"]
        if values.dtype == tf.string:
            names = [spelling.plain_name(name, self.field) for name in known]
            return spelling.places(spelling.plain(values, self.field), names) % (len(known) + 1)
        padded = tf.constant([*known, np.inf], tf.float64)
        nth = tf.searchsorted(padded[:-1], values)
        return tf.where(tf.gather(padded, nth) == values, nth, len(known))

    def _named(self, indexes: tf.Tensor) -> tf.Tensor:
        return tf.gather(np.array(self.classes), indexes)

    def trivial(self) -> tuple[str, Any]:
        commonest = int(np.argmax(self.fitted["counts"]))
        return repr(self.classes[commonest]), commonest


def _class_counts(source: Source, name: str) -> dict[Any, int]:
    if source.schema.fields[name].dtype == "string":
        return {value: n for value, n in spelling.count(source, [name])[name].items() if value}
    counts: dict[float, int] = {}
    for _, chunk in source.select([name]).scan():
        values, times = np.unique(chunk[name][~np.isnan(chunk[name])], return_counts=True)
        for value, count in zip(values.tolist(), times.tolist(), strict=True):
            counts[value] = counts.get(value, 0) + count
        if len(counts) > _MOST_CLASSES:
            break
    return counts


class Classes(_Named, Classification):
    def check(self, source: Source) -> None:
        if unknown := self._unknown(source):
            say(
                f"{sum(unknown.values()):,} rows have a '{self.name}' that training lacks, and "
                f"count as mistakes: {abridged(unknown, 6)}."
            )

    @property
    def units(self) -> int:
        return len(self.classes)

    def target(self, values: tf.Tensor) -> tf.Tensor:
        return self._indexes(values)

    def loss(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        return -tf.reduce_sum(tf.one_hot(target, self.units) * tf.nn.log_softmax(output), axis=1)

    def answer(self, output: tf.Tensor) -> PerExample:
        return {**super().answer(output), self.name: self._named(tf.argmax(output, axis=1))}

    def in_words(self) -> str:
        return f"one of {self.units:,} classes ({abridged(self.classes, 8)})"

    def names(self, true: np.ndarray) -> list[str]:
        return [*map(str, self.classes), *[_NOT_TRAINED_ON] * (self.units in true)]


class YesOrNo(_Named, Binary):
    """The score is the chance of the second class."""

    @classmethod
    def fit_column(cls, source: Source, name: str, sample: np.ndarray) -> Mapping[str, Any]:
        if len((fitted := super().fit_column(source, name, sample))["values"]) > 2:
            raise UserError(
                f"'{name}' has the values {abridged(fitted['values'], 6)}, and a binary output has "
                "two. Correct them, or make it a 'classification' in OUTPUTS."
            )
        return fitted

    def check(self, source: Source) -> None:
        if unknown := self._unknown(source):
            raise UserError(
                f"'{self.name}' is {abridged(unknown, 6)} in the rows to be scored, and only "
                f"{' or '.join(map(str, self.classes))} in training. Spell both alike."
            )

    def target(self, values: tf.Tensor) -> tf.Tensor:
        return super().target(self._indexes(values) == 1)

    def answer(self, output: tf.Tensor) -> PerExample:
        answer = super().answer(output)
        return {**answer, self.name: self._named(answer[self.name])}

    def exhibits(self, true: np.ndarray, predicted: np.ndarray) -> Sequence[Exhibit]:
        pair = np.ravel(true).astype(int), np.ravel(predicted > 0).astype(int)
        by_class = confusion.tables(*pair, list(map(str, self.classes)), f"{self.name}: ")
        return [*super().exhibits(true, predicted), *by_class]

    def in_words(self) -> str:
        return "{0} or {1}, whose score is the chance of {1}".format(*self.classes)


class Labels(Column, Binary):
    """A list of zeros and ones."""

    @classmethod
    def fit_column(cls, source: Source, name: str, sample: np.ndarray) -> Mapping[str, Any]:
        _require(source, name, "a multi-label classification", "list")
        if np.isnan(sample).any(axis=1).all():
            raise _all_gaps(name)
        return {"usual": np.nanmean(sample, axis=0) > 0.5}

    def check(self, source: Source) -> None:
        rule = "a multi-label output must be 0 or 1. Correct it, or change the kind"
        statistics.require_rows(source, self.name, lambda x: np.isin(x, (0, 1)) | np.isnan(x), rule)

    def target(self, values: tf.Tensor) -> tf.Tensor:
        return super().target(values == 1)

    def trivial(self) -> tuple[str, Any]:
        return "each label's commoner answer", self.fitted["usual"]

    def in_words(self) -> str:
        return f"{self.units:,} labels of 0 or 1"


def class_for(kind: type[Output], field: Field) -> type[Column]:
    if kind is Binary:
        return Labels if field.shape else YesOrNo
    return Amounts if kind is Regression else Classes
