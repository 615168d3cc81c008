"""The kinds of output for a table's columns, which have missing values, named classes and skew."""

import abc
import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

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
from tasks.tables import text_columns
from tasks.tables.inputs import MAX_MAGNITUDE

_MIN_SKEW_FOR_LOG_SCALE = 1.0
_OUTLIER_DISTANCE = 20  # From a column's usual range, in widths of that range.
_MAX_CLASSES = 10_000
_UNSEEN_CLASS = "(not in training)"


class Baseline(NamedTuple):
    """A constant prediction, which the report compares the model with."""

    description: str
    prediction: Any  # As a row of `predicted`.


class Column(Output):
    """Adds missing values and a baseline to the `Output` that follows it in a subclass's bases."""

    @classmethod
    @abc.abstractmethod
    def fit_column(cls, source: Source, name: str, sample: np.ndarray) -> Mapping[str, Any]:
        """Takes the place of `fit`. `sample` holds some of the column's values."""

    def has_value(self, values: tf.Tensor) -> tf.Tensor:
        if values.dtype == tf.string:
            return values != ""
        return ~tf.reduce_any(tf.math.is_nan(values), axis=list(range(1, values.shape.rank)))

    @abc.abstractmethod
    def describe(self) -> str:
        """Says how the column is learnt, for the notice at the start of a run."""

    @abc.abstractmethod
    def baseline(self) -> Baseline:
        """Returns the best prediction that ignores the inputs."""

    def exhibits(self, true: np.ndarray, predicted: np.ndarray) -> Sequence[Exhibit]:
        return [self._baseline_table(true, predicted), *super().exhibits(true, predicted)]

    def _baseline_table(self, true: np.ndarray, predicted: np.ndarray) -> Table:
        baseline = self.baseline()
        metrics = {self.MEAN_METRIC: self.mean_metric_on_host, **self.SPLIT_METRICS}
        predictions = {
            "The model": predicted,
            f"Always {baseline.description}": np.broadcast_to(baseline.prediction, true.shape),
        }
        rows = [
            [label, *(metric(true, values) for metric in metrics.values())]
            for label, values in predictions.items()
        ]
        return Table(f"{self.name}: against a baseline", ["", *metrics], rows)


class RegressionColumn(Column, Regression):
    """A column of numbers, or of lists of numbers.

    If it is skewed and never negative, `fitted['by_ratio']` is true, and the head gives the
    logarithm of the value's ratio to the mean. The loss is then the Poisson deviance, whose best
    prediction is still the mean. That of the squared error of logarithms is not.
    """

    @classmethod
    def fit_column(cls, source: Source, name: str, sample: np.ndarray) -> Mapping[str, Any]:
        field = _require_family(source, name, "a regression", ("number", "list", "boolean"))
        rows = sample.reshape(len(sample), -1)
        rows = rows[~np.isnan(rows).any(axis=1)]
        if not len(rows):
            raise _no_values_error(name)
        if len(rows) > 1 and not np.ptp(rows, axis=0).any():
            value = rows[0, 0].item()
            raise _constant_error(name, field.words[int(value)] if field.words else value)

        least, most = _outlier_limits(rows)
        if outliers := int(((rows < least) | (rows > most)).any(axis=1).sum()):
            say(
                f"{outliers:,} of {len(rows):,} values of '{name}' lie far beyond the rest. "
                "Training takes them as less extreme, and scores take them as they are."
            )
        clipped = np.clip(rows, least, most)
        mean = clipped.mean(axis=0)
        deviation = np.where(np.ptp(clipped, axis=0), clipped.std(axis=0), 1.0)
        is_skewed = (((clipped - mean) / deviation) ** 3).mean() > _MIN_SKEW_FOR_LOG_SCALE
        # Far from zero, as a timestamp is, ratios would resolve too little.
        is_near_zero = (deviation > mean / 3).all()
        return {
            "mean": mean,
            "deviation": deviation,
            "least": least,
            "most": most,
            "by_ratio": bool(rows.min() >= 0 and is_skewed and is_near_zero and mean.all()),
        }

    def target(self, values: tf.Tensor) -> tf.Tensor:
        target = tf.clip_by_value(super().target(values), -MAX_MAGNITUDE, MAX_MAGNITUDE)
        return tf.where(self.has_value(values)[:, None], target, 0.0)

    def _standardized(self, statistic: str) -> np.ndarray:
        """Returns a fitted statistic as the targets are: in deviations from the mean."""
        from_mean = self._per_unit(statistic) - self._per_unit("mean")
        return (from_mean / self._per_unit("deviation")).astype(np.float32)

    @property
    def _standardized_zero(self) -> np.ndarray:
        return (-self._per_unit("mean") / self._per_unit("deviation")).astype(np.float32)

    @property
    def _max_log_ratio(self) -> np.ndarray:
        return np.log(1 - self._standardized("most") / self._standardized_zero)

    def _standardized_prediction(self, output: tf.Tensor) -> tf.Tensor:
        if not self.fitted["by_ratio"]:
            return output
        return self._standardized_zero * (1 - tf.exp(tf.minimum(output, self._max_log_ratio)))

    def loss(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        target = tf.clip_by_value(target, self._standardized("least"), self._standardized("most"))
        if not self.fitted["by_ratio"]:
            return super().loss(target, output)
        ratio = tf.maximum(1 - target / self._standardized_zero, 0.0)
        predicted_ratio = 1 - self._standardized_prediction(output) / self._standardized_zero
        # Past the highest prediction it goes on as a straight line, and so cannot overflow.
        predicted_ratio *= 1 + tf.nn.relu(output - self._max_log_ratio)
        deviance = tf.math.xlogy(ratio, ratio) - ratio * output - ratio + predicted_ratio
        return 2 * tf.reduce_mean(deviance, axis=1)

    def mean_metric(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        return super().mean_metric(target, self._standardized_prediction(output))

    def observe(self, target: tf.Tensor, output: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return super().observe(target, self._standardized_prediction(output))

    def predictions(self, output: tf.Tensor) -> PerExample:
        if not self.fitted["by_ratio"]:
            return super().predictions(output)
        values = tf.exp(tf.cast(output, tf.float64)) * self._per_unit("mean")
        values = tf.minimum(values, self._per_unit("most"))
        return {self.name: tf.reshape(values, [-1, *self.field.shape])}

    def baseline(self) -> Baseline:
        return Baseline("the mean of training", 0.0)

    def describe(self) -> str:
        if self.fitted["by_ratio"]:
            return "a regression, by ratios since it is skewed"
        return "a regression"


class ClassColumn(Column):
    """A column whose classes are the values that it has in training, in sorted order."""

    @classmethod
    def fit_column(cls, source: Source, name: str, sample: np.ndarray) -> Mapping[str, Any]:
        _require_family(source, name, "a classification", ("category", "boolean", "number"))
        counts = _count_classes(source, name)
        if not counts:
            raise _no_values_error(name)
        if len(counts) < 2:
            raise _constant_error(name, next(iter(counts)))
        rows = sum(counts.values())
        is_mostly_unique = rows > 20 and len(counts) > rows / 2
        if len(counts) > _MAX_CLASSES or is_mostly_unique:
            raise UserError(
                f"'{name}' has {len(counts):,} different values, too many for classes. If it is an "
                "amount, make it a 'regression' in OUTPUTS."
            )
        values = sorted(counts)
        return {"values": values, "counts": [counts[value] for value in values]}

    @property
    def classes(self) -> Sequence[Any]:
        """The classes as the user wrote them: text, a boolean's two words, or numbers."""
        values = self.fitted["values"]
        if self.field.dtype == "string":
            return values
        if self.field.words:
            return self.field.words
        has_fractions = np.any(np.mod(values, 1))
        return values if has_fractions else [int(value) for value in values]

    def _count_unseen_classes(self, source: Source) -> dict[Any, int]:
        def normalized(value: Any) -> Any:
            is_text = isinstance(value, str)
            return text_columns.normalize_name(value, self.field) if is_text else value

        trained_on = set(map(normalized, self.fitted["values"]))
        counts = _count_classes(source, self.name)
        return {value: counts[value] for value in counts if normalized(value) not in trained_on}

    def _class_indexes(self, values: tf.Tensor) -> tf.Tensor:
        """Returns each value's class. One that training lacks gets the index after the last."""
        classes = self.fitted["values"]
        if values.dtype == tf.string:
            names = [text_columns.normalize_name(name, self.field) for name in classes]
            indexes = text_columns.look_up(text_columns.normalize(values, self.field), names)
            return indexes % (len(classes) + 1)  # Wraps NOT_FOUND, which is -1, round to the end.
        padded = tf.constant([*classes, np.inf], tf.float64)
        indexes = tf.searchsorted(padded[:-1], values)
        return tf.where(tf.gather(padded, indexes) == values, indexes, len(classes))

    def _class_names(self, indexes: tf.Tensor) -> tf.Tensor:
        return tf.gather(np.array(self.classes), indexes)

    def baseline(self) -> Baseline:
        commonest = int(np.argmax(self.fitted["counts"]))
        return Baseline(repr(self.classes[commonest]), commonest)


class MultiClassColumn(ClassColumn, Classification):
    """A column of any number of classes. One that training lacks counts as a mistake."""

    def check(self, source: Source) -> None:
        if unseen := self._count_unseen_classes(source):
            say(
                f"{sum(unseen.values()):,} rows have a '{self.name}' that training lacks, and "
                f"count as mistakes: {abridged(unseen, 6)}."
            )

    @property
    def units(self) -> int:
        return len(self.classes)

    def target(self, values: tf.Tensor) -> tf.Tensor:
        return self._class_indexes(values)

    def loss(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        # `one_hot` gives zeros for an unseen class, which the sparse cross-entropy would refuse.
        return -tf.reduce_sum(tf.one_hot(target, self.units) * tf.nn.log_softmax(output), axis=1)

    def predictions(self, output: tf.Tensor) -> PerExample:
        predictions = super().predictions(output)
        return {**predictions, self.name: self._class_names(tf.argmax(output, axis=1))}

    def describe(self) -> str:
        return f"one of {self.units:,} classes ({abridged(self.classes, 8)})"

    def _names_for_report(self, true: np.ndarray) -> list[str]:
        names = [str(name) for name in self.classes]
        if self.units in true:
            names.append(_UNSEEN_CLASS)
        return names


class BinaryColumn(ClassColumn, Binary):
    """A column of two classes. The score is the probability of the second."""

    @classmethod
    def fit_column(cls, source: Source, name: str, sample: np.ndarray) -> Mapping[str, Any]:
        fitted = super().fit_column(source, name, sample)
        if len(fitted["values"]) > 2:
            raise UserError(
                f"'{name}' has the values {abridged(fitted['values'], 6)}, and a binary output has "
                "two. Correct them, or make it a 'classification' in OUTPUTS."
            )
        return fitted

    def check(self, source: Source) -> None:
        if unseen := self._count_unseen_classes(source):
            raise UserError(
                f"'{self.name}' is {abridged(unseen, 6)} in the rows to be scored, and only "
                f"{' or '.join(map(str, self.classes))} in training. Spell both alike."
            )

    def target(self, values: tf.Tensor) -> tf.Tensor:
        return super().target(self._class_indexes(values) == 1)

    def predictions(self, output: tf.Tensor) -> PerExample:
        predictions = super().predictions(output)
        return {**predictions, self.name: self._class_names(predictions[self.name])}

    def exhibits(self, true: np.ndarray, predicted: np.ndarray) -> Sequence[Exhibit]:
        true_classes = np.ravel(true).astype(int)
        predicted_classes = np.ravel(predicted > 0).astype(int)
        names = [str(name) for name in self.classes]
        by_class = confusion.tables(true_classes, predicted_classes, names, f"{self.name}: ")
        return [*super().exhibits(true, predicted), *by_class]

    def describe(self) -> str:
        return "{0} or {1}, whose score is the chance of {1}".format(*self.classes)


class MultiLabelColumn(Column, Binary):
    """A column of lists of zeros and ones."""

    @classmethod
    def fit_column(cls, source: Source, name: str, sample: np.ndarray) -> Mapping[str, Any]:
        _require_family(source, name, "a multi-label classification", ("list",))
        if np.isnan(sample).any(axis=1).all():
            raise _no_values_error(name)
        return {"usual": np.nanmean(sample, axis=0) > 0.5}

    def check(self, source: Source) -> None:
        def is_allowed(values: np.ndarray) -> np.ndarray:
            return np.isin(values, (0, 1)) | np.isnan(values)

        rule = "a multi-label output must be 0 or 1. Correct it, or change the kind"
        statistics.require_rows(source, self.name, is_allowed, rule)

    def target(self, values: tf.Tensor) -> tf.Tensor:
        return super().target(values == 1)

    def baseline(self) -> Baseline:
        return Baseline("each label's commoner answer", self.fitted["usual"])

    def describe(self) -> str:
        return f"{self.units:,} labels of 0 or 1"


def column_class_for(kind: type[Output], field: Field) -> type[Column]:
    """Returns the class that learns a column as this kind of output."""
    if kind is Binary:
        return MultiLabelColumn if field.shape else BinaryColumn
    return RegressionColumn if kind is Regression else MultiClassColumn


def _outlier_limits(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bounds beyond which a value is an outlier, for each element of a row."""
    # The range is that of the distinct values, so that mostly zeros still leave room for the rest.
    usual_ranges = [
        np.quantile(np.unique(values), [0.02, 0.98], method="nearest") for values in rows.T
    ]
    low, high = np.array(usual_ranges).T
    margin = _OUTLIER_DISTANCE * (high - low)
    return low - margin, high + margin


def _count_classes(source: Source, name: str) -> dict[Any, int]:
    """Counts a column's values but for missing ones. It stops early if there are far too many."""
    if source.schema.fields[name].dtype == "string":
        categories = text_columns.count_categories(source, [name])[name]
        return {value: count for value, count in categories.items() if value}
    counts = collections.Counter[float]()
    for _, chunk in source.select([name]).scan():
        values, chunk_counts = np.unique(chunk[name][~np.isnan(chunk[name])], return_counts=True)
        counts.update(dict(zip(values.tolist(), chunk_counts.tolist(), strict=True)))
        if len(counts) > _MAX_CLASSES:
            break
    return counts


def _require_family(source: Source, name: str, problem: str, families: Sequence[str]) -> Field:
    field = source.schema.fields[name]
    if field.family not in families:
        raise UserError(
            f"The column '{name}' is read as {field}, which cannot be the output of {problem}. "
            "Change its kind in OUTPUTS, or say how to read it with --column."
        )
    return field


def _no_values_error(name: str) -> UserError:
    return UserError(f"'{name}' has no value in any training row. Check the name in OUTPUTS.")


def _constant_error(name: str, value: Any) -> UserError:
    return UserError(
        f"'{name}' is always {value!r}, so there is nothing to learn. A gap is no value: if gaps "
        "stand for another answer, fill it in."
    )
