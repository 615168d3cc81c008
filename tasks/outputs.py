"""The kinds of output that `Arrays` can learn, each with its loss, metrics and predictions."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from data_io.schema import Field
from data_io.sources import statistics
from data_io.sources.source import Source
from tasks import confusion
from tasks.exhibits import Exhibit, Scatter
from tasks.protocols import PerExample

# From a whole split's true and predicted values to a number, or None where it is undefined.
SplitMetric = Callable[[np.ndarray, np.ndarray], float | None]


def standardize(values: tf.Tensor, moments: Mapping[str, Any]) -> tf.Tensor:
    """Returns a batch as float32 [batch, size], with zero mean and unit variance."""
    # Timestamps and the like lose their spread if they are rounded before the mean comes off.
    needs_float64 = values.dtype.size > 4 or values.dtype in (tf.int32, tf.uint32)
    dtype = tf.float64 if needs_float64 else tf.float32
    scale = tf.constant(1 / np.array(moments["deviation"]), dtype)
    rows = tf.cast(values if values.shape.rank > 1 else values[:, None], dtype)
    scaled = tf.cast((rows - tf.constant(moments["mean"], dtype)) * scale, tf.float32)
    return tf.reshape(scaled, [-1, math.prod(values.shape[1:])])


def _sklearn_metric(name: str, true: np.ndarray, predicted: np.ndarray, **options: Any) -> float:
    import sklearn.metrics  # Slow to import, and only evaluation needs it.

    return float(getattr(sklearn.metrics, name)(true, predicted, **options))


def _rmse(true: np.ndarray, predicted: np.ndarray) -> float:
    return math.sqrt(np.mean((true - predicted) ** 2, dtype=float))


def _r2(true: np.ndarray, predicted: np.ndarray) -> float | None:
    return _sklearn_metric("r2_score", true, predicted) if len(true) > 1 else None


def _auc(true: np.ndarray, logits: np.ndarray) -> float | None:
    """The mean area under the ROC curve, over the labels that have both values."""
    areas = [
        _sklearn_metric("roc_auc_score", true[:, label], logits[:, label])
        for label in range(true.shape[1])
        if true[:, label].min() < true[:, label].max()
    ]
    return float(np.mean(areas)) if areas else None


def _binary_f1(true: np.ndarray, logits: np.ndarray) -> float:
    return _sklearn_metric("f1_score", true.ravel(), logits.ravel() > 0, zero_division=0)


def _macro_f1(true: np.ndarray, predicted: np.ndarray) -> float:
    return _sklearn_metric("f1_score", true, predicted, average="macro")


class Output(abc.ABC):
    """One output of the model: a dense head, and the field of the data that it learns.

    In the methods, `values` is a batch of that field as stored, `target` is what `target` makes of
    it, and `output` is the head's result. `true` and `predicted` are what `observe` returns,
    gathered over a whole split.
    """

    # The name of the metric that is a mean over examples, and so is logged in training too.
    MEAN_METRIC: ClassVar[str]
    SPLIT_METRICS: ClassVar[Mapping[str, SplitMetric]] = {}

    def __init__(self, name: str, field: Field, fitted: Mapping[str, Any]) -> None:
        self.name = name
        self.field = field
        self.fitted = fitted

    @classmethod
    def fit(cls, source: Source, name: str) -> Mapping[str, Any]:
        """Returns the statistics of the training split that the constructor takes as `fitted`."""
        return {}

    def check(self, source: Source) -> None:  # noqa: B027
        """Raises UserError if a split has values that this kind of output cannot take."""

    def has_value(self, values: tf.Tensor) -> tf.Tensor | None:
        """Returns a mask of the rows that have a value, or None if no value can be missing."""
        return None

    @property
    def units(self) -> int:
        """The width of the head."""
        return self.field.spec.shape.num_elements()

    @abc.abstractmethod
    def target(self, values: tf.Tensor) -> tf.Tensor:
        """Converts stored values to what `loss` compares the head's output with."""

    @abc.abstractmethod
    def loss(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        """Returns the loss of each example."""

    @abc.abstractmethod
    def mean_metric(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        """Returns `MEAN_METRIC` for each example."""

    @abc.abstractmethod
    def mean_metric_on_host(self, true: np.ndarray, predicted: np.ndarray) -> float:
        """Returns `MEAN_METRIC` for a whole split."""

    def resampled_metrics(
        self, true: np.ndarray, predicted: np.ndarray, repeats: np.ndarray
    ) -> Mapping[str, float]:
        """Returns the quick `SPLIT_METRICS` of a bootstrap sample, given each row's `repeats`."""
        return {}

    @abc.abstractmethod
    def predictions(self, output: tf.Tensor) -> PerExample:
        """Returns what the export gives for this output, in the user's units."""

    def observe(self, target: tf.Tensor, output: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the true and the predicted values that evaluation brings to the host."""
        return target, output

    def exhibits(self, true: np.ndarray, predicted: np.ndarray) -> Sequence[Exhibit]:
        """Returns this output's tables and plots for the report."""
        return []


# Runs store the names of the next three classes, in `Arrays.identity`.


class Regression(Output):
    """Numbers, learnt by the squared error of their standardized values."""

    MEAN_METRIC = "mae"
    SPLIT_METRICS: ClassVar[Mapping[str, SplitMetric]] = {"rmse": _rmse, "r2": _r2}

    @classmethod
    def fit(cls, source: Source, name: str) -> Mapping[str, Any]:
        return statistics.moments(source, [name])[name]

    def _per_unit(self, statistic: str) -> np.ndarray:
        """Returns a fitted statistic, with one value for each unit of the head."""
        shape = tuple(self.field.spec.shape) or (1,)
        return np.broadcast_to(self.fitted[statistic], shape).reshape(-1)

    def target(self, values: tf.Tensor) -> tf.Tensor:
        return standardize(values, self.fitted)

    def loss(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.square(output - target), axis=1)

    def mean_metric(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.abs(output - target) * self._per_unit("deviation"), axis=1)

    def mean_metric_on_host(self, true: np.ndarray, predicted: np.ndarray) -> float:
        return float(np.abs(true - predicted).mean(dtype=float))

    def resampled_metrics(
        self, true: np.ndarray, predicted: np.ndarray, repeats: np.ndarray
    ) -> Mapping[str, float]:
        with np.errstate(all="ignore"):  # A sample of few rows may be all alike, or empty.
            weights = repeats / repeats.sum()
            squared_error = weights @ (true - predicted) ** 2
            variance = weights @ (true - weights @ true) ** 2
            r2 = np.mean(1 - squared_error / np.where(variance > 0, variance, np.nan))
        return {"rmse": math.sqrt(squared_error.mean()), "r2": float(r2)}

    def observe(self, target: tf.Tensor, output: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns both in the user's units but less the mean, which float32 might not resolve."""
        deviation = self._per_unit("deviation")
        return target * deviation, output * deviation

    def predictions(self, output: tf.Tensor) -> PerExample:
        values = tf.cast(output, tf.float64) * self._per_unit("deviation") + self._per_unit("mean")
        return {self.name: tf.reshape(values, [-1, *self.field.shape])}

    def exhibits(self, true: np.ndarray, predicted: np.ndarray) -> Sequence[Exhibit]:
        mean = self._per_unit("mean")
        title = f"{self.name}: predicted against true"
        return [Scatter(title, (true + mean).ravel(), (predicted + mean).ravel())]


class Binary(Output):
    """One label that is 0 or 1, or several independent ones."""

    MEAN_METRIC = "accuracy"
    SPLIT_METRICS: ClassVar[Mapping[str, SplitMetric]] = {"auc": _auc, "f1": _binary_f1}

    def check(self, source: Source) -> None:
        rule = "a binary or multi-label output must be 0 or 1. Correct it, or change the kind"
        statistics.require_rows(source, self.name, lambda rows: (rows == 0) | (rows == 1), rule)

    def target(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.cast(values, tf.float32), [-1, self.units])

    def loss(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(target, output), axis=1)

    def mean_metric(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.cast((output > 0) == (target > 0), tf.float32), axis=1)

    def mean_metric_on_host(self, true: np.ndarray, predicted: np.ndarray) -> float:
        return float(np.mean((true > 0) == (predicted > 0)))

    def predictions(self, output: tf.Tensor) -> PerExample:
        logits = tf.reshape(output, [-1, *self.field.shape])
        return {self.name: tf.cast(logits > 0, tf.int64), f"{self.name}_score": tf.sigmoid(logits)}


class Classification(Output):
    """One of several classes, which are numbered from 0."""

    MEAN_METRIC = "accuracy"
    SPLIT_METRICS: ClassVar[Mapping[str, SplitMetric]] = {"f1": _macro_f1}

    @classmethod
    def fit(cls, source: Source, name: str) -> Mapping[str, Any]:
        return {"classes": max(2, len(statistics.class_counts(source, name)))}

    def check(self, source: Source) -> None:
        statistics.class_counts(source, self.name, self.units)  # It refuses any other label.

    @property
    def units(self) -> int:
        return self.fitted["classes"]

    def target(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.cast(values, tf.int32), [-1])

    def loss(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(target, output)

    def mean_metric(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        true, predicted = self.observe(target, output)
        return tf.equal(true, predicted)

    def mean_metric_on_host(self, true: np.ndarray, predicted: np.ndarray) -> float:
        return float(np.mean(true == predicted))

    def observe(self, target: tf.Tensor, output: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return target, tf.argmax(output, axis=1, output_type=tf.int32)

    def predictions(self, output: tf.Tensor) -> PerExample:
        probabilities = tf.nn.softmax(output)
        return {
            self.name: tf.argmax(output, axis=1),
            f"{self.name}_score": tf.reduce_max(probabilities, axis=1),
            f"{self.name}_probabilities": probabilities,
        }

    def exhibits(self, true: np.ndarray, predicted: np.ndarray) -> Sequence[Exhibit]:
        return confusion.tables(true, predicted, self._names_for_report(true), f"{self.name}: ")

    def _names_for_report(self, true: np.ndarray) -> list[str]:
        return [str(index) for index in range(self.units)]


KINDS: Mapping[str, type[Output]] = {
    "regression": Regression,
    "binary": Binary,
    "classification": Classification,
    "multi-label": Binary,
}
