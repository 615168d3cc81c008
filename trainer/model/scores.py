"""Calls a task's `losses` and `metrics`, and checks that each gives a value for every example."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.internals import with_autograph
from data_io.base.optional import with_defaults
from data_io.pipeline import Batch
from tasks.base import Task
from tasks.objectives import Weighted
from tasks.protocols import CustomLosses
from trainer.metric_values import prefix_reserved_names

Structure = TypeVar("Structure")


class WeightedSum(NamedTuple):
    """A `Weighted` as a numerator and a denominator, which add up over any batches."""

    total: tf.Tensor
    weight: tf.Tensor


Score: TypeAlias = tf.Tensor | WeightedSum  # A loss term or a metric, in float32.


class Scores(NamedTuple):
    """A task's loss terms and metrics, by the names that the task gave them."""

    terms: dict[str, Score]
    metrics: dict[str, Score]

    @property
    def weighted_terms(self) -> dict[str, WeightedSum]:
        return {name: term for name, term in self.terms.items() if isinstance(term, WeightedSum)}

    def logged(self) -> dict[str, Score]:
        """What the log shows beside the loss: its terms if there are several, and the metrics."""
        terms = self.terms if len(self.terms) > 1 else {}
        return prefix_reserved_names({**terms, **self.metrics})


def score_batch(task: Task, batch: Batch, outputs: Any) -> Scores:
    """Returns the task's loss terms and metrics, each with a value for every example.

    Raises:
        UserError: If the task returns anything else.
    """
    scores = []
    for name in ("losses", "metrics"):
        method = getattr(task, name)
        features = {"features": batch.features} if asks_for_features(method) else {}
        returned = with_autograph(method)(batch.targets, outputs, **features)
        scores.append(_as_scores(task, name, returned, batch))
    return Scores(*scores)


def asks_for_features(method: Callable[..., Any]) -> bool:
    """Whether a task's `losses` or `metrics` has a third parameter that is called `features`.

    Raises:
        UserError: If it needs a third argument by another name.
    """
    parameters = list(inspect.signature(method).parameters.values())
    if len(parameters) < 3:
        return False
    third = parameters[2]
    is_required = third.default is third.empty and third.kind is third.POSITIONAL_OR_KEYWORD
    if is_required and third.name != "features":
        raise UserError(
            f"{method.__qualname__} has the parameter '{third.name}'. To get the model's input, "
            "call it `features`."
        )
    return third.name == "features"


def pack(scalars: Any) -> tf.Tensor:
    """A structure of scalars as one vector, which one op can all-reduce or accumulate."""
    return tf.stack(tf.nest.flatten(scalars))


def unpack(vector: tf.Tensor, structure: Structure) -> Structure:
    """Undoes `pack`."""
    return tf.nest.pack_sequence_as(structure, tf.unstack(vector))


def divide_by_weights(scores: Mapping[str, Any]) -> dict[str, float]:
    """Turns each `WeightedSum` of numbers into its mean. With no weight at all, that is NaN."""
    return {
        name: score.total / (score.weight or math.nan) if isinstance(score, WeightedSum) else score
        for name, score in scores.items()
    }


def require_rows(where: str, name: str, values: Any, batch: Batch) -> None:
    """Raises UserError unless the first axis of `values` is the batch."""
    shape = getattr(values, "shape", None)
    if shape is None or not shape.rank or not shape[:1].is_compatible_with(batch.tags.shape):
        raise UserError(
            f"{where} gives '{name}' the shape {shape} for a batch of {batch.tags.shape[0]}. It "
            "needs tensors whose first axis is the batch."
        )


def _as_scores(task: Task, method_name: str, returned: Any, batch: Batch) -> dict[str, Score]:
    where = f"{type(task).__name__}.{method_name}"
    if not isinstance(returned, Mapping):
        raise UserError(f"{where} must return a dict of named tensors, such as {{'name': values}}.")
    allows_scalars = with_defaults(task, CustomLosses).whole_batch
    scores: dict[str, Score] = {}
    for name, value in returned.items():
        if isinstance(value, Weighted):
            scores[name] = _sum_within_examples(where, name, value, batch)
            continue
        if hasattr(value, "update_state"):
            raise UserError(f"{where} gives a Keras metric. Return it from `keras_metrics`.")
        value = tf.cast(value, tf.float32)
        if allows_scalars and value.shape.rank == 0:
            value = tf.fill(batch.tags.shape, value)
        if not value.shape.is_compatible_with(batch.tags.shape):
            raise UserError(
                f"{where} gives '{name}' the shape {value.shape} for a batch of "
                f"{batch.tags.shape[0]}. Return one value per example: reduce over the other axes, "
                "and not over the batch. For a mean over tokens or pixels, return tasks.Weighted."
            )
        scores[name] = value
    return scores


def _sum_within_examples(where: str, name: str, weighted: Weighted, batch: Batch) -> WeightedSum:
    values = tf.cast(weighted.values, tf.float32)
    weights = tf.cast(weighted.weights, tf.float32)
    require_rows(where, name, values, batch)
    if not _matches_first_axes(weights.shape, values.shape):
        raise UserError(
            f"{where} weighs '{name}', of shape {values.shape}, by weights of shape "
            f"{weights.shape}. Give them its shape, or its first axes."
        )
    new_axes = [tf.newaxis] * (values.shape.rank - weights.shape.rank)
    weights = weights[(..., *new_axes)] + tf.zeros_like(values)
    axes = list(range(1, values.shape.rank))
    # A value that has no weight counts for nothing, even if it is NaN.
    total = tf.reduce_sum(tf.math.multiply_no_nan(values, weights), axes)
    return WeightedSum(total, tf.reduce_sum(weights, axes))


def _matches_first_axes(weights: tf.TensorShape, values: tf.TensorShape) -> bool:
    if weights.rank > values.rank:
        return False
    return all(
        weight_size in (value_size, 1, None) or value_size is None
        for weight_size, value_size in zip(weights, values, strict=False)
    )
