"""The kinds of output that `Arrays` can learn: each one's loss, metrics and answer."""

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

Score = Callable[[np.ndarray, np.ndarray], float | None]
Scores = Mapping[str, float]


def standardize(values: tf.Tensor, moments: Mapping[str, Any]) -> tf.Tensor:
    """A float32 [n, size] batch with zero mean and unit variance."""
    # Timestamps and the like lose their spread if they are rounded before the mean comes off.
    wide = (
        tf.float64 if values.dtype.size > 4 or values.dtype in (tf.int32, tf.uint32) else tf.float32
    )
    scale = tf.constant(1 / np.array(moments["deviation"]), wide)
    rows = tf.cast(values if values.shape.rank > 1 else values[:, None], wide)
    scaled = tf.cast((rows - tf.constant(moments["mean"], wide)) * scale, tf.float32)
    return tf.reshape(scaled, [-1, math.prod(values.shape[1:])])


def _sklearn(name: str, **options: Any) -> Callable[[np.ndarray, np.ndarray], float]:
    def score(true: np.ndarray, predicted: np.ndarray) -> float:
        import sklearn.metrics  # Slow to import, and only evaluation needs it.

        return float(getattr(sklearn.metrics, name)(true, predicted, **options))

    return score


def _auc(true: np.ndarray, logits: np.ndarray) -> float | None:
    varied = [n for n in range(true.shape[1]) if true[:, n].min() < true[:, n].max()]
    areas = [_sklearn("roc_auc_score")(true[:, n], logits[:, n]) for n in varied]
    return float(np.mean(areas)) if areas else None


def _f1(true: np.ndarray, logits: np.ndarray) -> float:
    return _sklearn("f1_score", zero_division=0)(true.ravel(), logits.ravel() > 0)


class Output(abc.ABC):
    """`true` and `predicted` below are what `readable` returns."""

    MEAN: ClassVar[str]  # The metric that is a mean over examples, and so known in training too.
    SCORES: ClassVar[Mapping[str, Score]] = {}  # Those worked out over a whole split.

    def __init__(self, name: str, field: Field, fitted: Mapping[str, Any]) -> None:
        self.name, self.field, self.fitted = name, field, fitted

    @classmethod
    def fit(cls, source: Source, name: str) -> Mapping[str, Any]:
        return {}

    def check(self, source: Source) -> None:  # noqa: B027
        pass

    def known(self, values: tf.Tensor) -> tf.Tensor | None:
        """Which rows have a value, if some may have none."""
        return None

    @property
    def units(self) -> int:
        return self.field.spec.shape.num_elements()

    @abc.abstractmethod
    def target(self, values: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def loss(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def mean_metric(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def mean_of(self, true: np.ndarray, predicted: np.ndarray) -> float:
        """`MEAN`, on the host."""

    def resampled(self, true: np.ndarray, predicted: np.ndarray, times: np.ndarray) -> Scores:
        """Those of `SCORES` that are quick to work out, had each row come so many `times`."""
        return {}

    @abc.abstractmethod
    def answer(self, output: tf.Tensor) -> PerExample: ...

    def readable(self, target: tf.Tensor, output: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return target, output

    def exhibits(self, true: np.ndarray, predicted: np.ndarray) -> Sequence[Exhibit]:
        return []


class Regression(Output):
    MEAN = "mae"
    SCORES: ClassVar[Mapping[str, Score]] = {
        "rmse": lambda true, predicted: math.sqrt(np.mean((true - predicted) ** 2, dtype=float)),
        "r2": lambda true, predicted: (
            _sklearn("r2_score")(true, predicted) if len(true) > 1 else None
        ),
    }

    @classmethod
    def fit(cls, source: Source, name: str) -> Mapping[str, Any]:
        return statistics.moments(source, [name])[name]

    def _flat(self, moment: str) -> np.ndarray:
        return np.broadcast_to(self.fitted[moment], tuple(self.field.spec.shape) or (1,)).reshape(
            -1
        )

    def target(self, values: tf.Tensor) -> tf.Tensor:
        return standardize(values, self.fitted)

    def loss(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.square(output - target), axis=1)

    def mean_metric(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.abs(output - target) * self._flat("deviation"), axis=1)

    def mean_of(self, true: np.ndarray, predicted: np.ndarray) -> float:
        return float(np.abs(true - predicted).mean(dtype=float))

    def resampled(self, true: np.ndarray, predicted: np.ndarray, times: np.ndarray) -> Scores:
        with np.errstate(all="ignore"):  # A few rows may be drawn all alike, or none at all.
            shares = times / times.sum()
            error, spread = shares @ (true - predicted) ** 2, shares @ (true - shares @ true) ** 2
            r2 = np.mean(1 - error / np.where(spread > 0, spread, np.nan))
        return {"rmse": math.sqrt(error.mean()), "r2": float(r2)}

    def readable(self, target: tf.Tensor, output: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """In the user's units, but about the mean, which float32 might not resolve."""
        return target * self._flat("deviation"), output * self._flat("deviation")

    def answer(self, output: tf.Tensor) -> PerExample:
        values = tf.cast(output, tf.float64) * self._flat("deviation") + self._flat("mean")
        return {self.name: tf.reshape(values, [-1, *self.field.shape])}

    def exhibits(self, true: np.ndarray, predicted: np.ndarray) -> Sequence[Exhibit]:
        mean = self._flat("mean")
        title = f"{self.name}: predicted against true"
        return [Scatter(title, (true + mean).ravel(), (predicted + mean).ravel())]


class Binary(Output):
    """One yes-or-no answer, or several independent ones."""

    MEAN = "accuracy"
    SCORES: ClassVar[Mapping[str, Score]] = {"auc": _auc, "f1": _f1}

    def check(self, source: Source) -> None:
        rule = "a binary or multi-label output must be 0 or 1. Correct it, or change the kind"
        statistics.require_rows(source, self.name, lambda x: (x == 0) | (x == 1), rule)

    def target(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.cast(values, tf.float32), [-1, self.units])

    def loss(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(target, output), axis=1)

    def mean_metric(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.cast((output > 0) == (target > 0), tf.float32), axis=1)

    def mean_of(self, true: np.ndarray, predicted: np.ndarray) -> float:
        return float(np.mean((true > 0) == (predicted > 0)))

    def answer(self, output: tf.Tensor) -> PerExample:
        logits = tf.reshape(output, [-1, *self.field.shape])
        return {self.name: tf.cast(logits > 0, tf.int64), f"{self.name}_score": tf.sigmoid(logits)}


class Classification(Output):
    MEAN = "accuracy"
    SCORES: ClassVar[Mapping[str, Score]] = {"f1": _sklearn("f1_score", average="macro")}

    @classmethod
    def fit(cls, source: Source, name: str) -> Mapping[str, Any]:
        return {"classes": max(2, len(statistics.class_counts(source, name)))}

    def check(self, source: Source) -> None:
        statistics.class_counts(source, self.name, self.units)

    @property
    def units(self) -> int:
        return self.fitted["classes"]

    def target(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.cast(values, tf.int32), [-1])

    def loss(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(target, output)

    def mean_metric(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        return tf.equal(*self.readable(target, output))

    def mean_of(self, true: np.ndarray, predicted: np.ndarray) -> float:
        return float(np.mean(true == predicted))

    def readable(self, target: tf.Tensor, output: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return target, tf.argmax(output, axis=1, output_type=tf.int32)

    def answer(self, output: tf.Tensor) -> PerExample:
        probabilities = tf.nn.softmax(output)
        return {
            self.name: tf.argmax(output, axis=1),
            f"{self.name}_score": tf.reduce_max(probabilities, axis=1),
            f"{self.name}_probabilities": probabilities,
        }

    def exhibits(self, true: np.ndarray, predicted: np.ndarray) -> Sequence[Exhibit]:
        return confusion.tables(true, predicted, self.names(true), f"{self.name}: ")

    def names(self, true: np.ndarray) -> list[str]:
        return list(map(str, range(self.units)))


KINDS: Mapping[str, type[Output]] = {
    "regression": Regression,
    "binary": Binary,
    "classification": Classification,
    "multi-label": Binary,
}
