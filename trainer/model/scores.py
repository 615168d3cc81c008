"""A task's loss terms and metrics, checked, as float32 rows with one for each example."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from data_io.pipeline import Batch
from tasks.base import Task
from tasks.objectives import Weighted
from tasks.protocols import (
    CustomLosses,
    KerasMetrics,
)
from trainer import internals
from trainer.metric_values import named_apart

_WEIGHT = "\0weight"  # Ends the name under which a weighted metric's weight travels.


class Sums(NamedTuple):
    """A `Weighted`, summed within each example. Unlike means, these add up over any batches."""

    total: tf.Tensor
    weight: tf.Tensor


Score: TypeAlias = tf.Tensor | Sums


class Scores(NamedTuple):
    terms: dict[str, Score]
    metrics: dict[str, Score]

    @classmethod
    def of(cls, task: Task, batch: Batch, outputs: Any) -> "Scores":
        losses, metrics = map(internals.with_autograph, (task.losses, task.metrics))
        terms = _checked(task, "losses", losses(batch.targets, outputs), batch)
        return cls(terms, _checked(task, "metrics", metrics(batch.targets, outputs), batch))

    @property
    def weighted_terms(self) -> dict[str, Sums]:
        return {name: term for name, term in self.terms.items() if isinstance(term, Sums)}

    def shown(self) -> dict[str, Score]:
        """The terms if there are several, and the metrics."""
        return named_apart({**(self.terms if len(self.terms) > 1 else {}), **self.metrics})


def in_a_row(figures: Mapping[str, Score]) -> dict[str, tf.Tensor]:
    """With two entries for each `Sums`, which `divided` makes one again."""
    flat: dict[str, tf.Tensor] = {}
    for name, one in figures.items():
        flat |= (
            {name: one.total, name + _WEIGHT: one.weight} if isinstance(one, Sums) else {name: one}
        )
    return flat


def divided(flat: Mapping[str, float]) -> dict[str, float]:
    """A metric that had no weight at all has no value."""
    weights = {name: flat.get(name + _WEIGHT, 1) for name in flat if not name.endswith(_WEIGHT)}
    return {name: flat[name] / (weight or float("nan")) for name, weight in weights.items()}


def evaluated(task: Task, batch: Batch, outputs: Any, measured: Sequence[str]) -> dict[str, Any]:
    """All that the host needs of each example. `measured` names the Keras metric objects."""
    scores, size = Scores.of(task, batch, outputs), tf.shape(batch.tags)
    plain = [term for term in scores.terms.values() if not isinstance(term, Sums)]
    metric_inputs = internals.with_autograph(with_defaults(task, KerasMetrics).metric_inputs)
    inputs = {name: tuple(metric_inputs(name, batch.targets, outputs)) for name in measured}
    for name, arguments in inputs.items():
        for one in arguments:
            _require_rows(f"{type(task).__name__}.metric_inputs", name, one, batch)
    return {
        "figures": {**scores.shown(), "loss": tf.add_n(plain) if plain else tf.zeros(size)},
        "weighted_terms": scores.weighted_terms,  # They join the loss once their weights are known.
        "observed": dict(internals.with_autograph(task.observe)(batch.targets, outputs)),
        "measured": inputs,
    }


def _checked(task: Task, method: str, values: Any, batch: Batch) -> dict[str, Score]:
    where = f"{type(task).__name__}.{method}"
    if not isinstance(values, dict):
        raise UserError(f"{where} must return a dict of named tensors, such as {{'name': values}}.")
    checked: dict[str, Score] = {}
    for name, value in values.items():
        if isinstance(value, Weighted):
            checked[name] = _summed(where, name, value, batch)
            continue
        if hasattr(value, "update_state"):
            raise UserError(f"{where} gives a Keras metric. Return it from `keras_metrics`.")
        value = tf.cast(value, tf.float32)
        if with_defaults(task, CustomLosses).whole_batch and value.shape.rank == 0:
            value = tf.fill(batch.tags.shape, value)
        if not value.shape.is_compatible_with(batch.tags.shape):
            raise UserError(
                f"{where} gives '{name}' the shape {value.shape} for a batch of "
                f"{batch.tags.shape[0]}. Return one value an example: reduce over the other axes, "
                "and not over the batch. For a mean over tokens or pixels, return tasks.Weighted."
            )
        checked[name] = value
    return checked


def _summed(where: str, name: str, given: Weighted, batch: Batch) -> Sums:
    values, weights = (tf.cast(part, tf.float32) for part in given)
    _require_rows(where, name, values, batch)
    rank, own_rank = values.shape.rank, weights.shape.rank
    if own_rank > rank or any(
        own != other and own != 1 and None not in (own, other)
        for own, other in zip(weights.shape, values.shape, strict=False)
    ):
        raise UserError(
            f"{where} weighs '{name}', of shape {values.shape}, by weights of shape "
            f"{weights.shape}. Give them its shape, or its first axes."
        )
    weights = weights[(..., *[None] * (rank - own_rank))] + tf.zeros_like(values)
    axes = list(range(1, rank))
    # What has no weight counts for nothing, even if it is NaN.
    return Sums(
        tf.reduce_sum(tf.math.multiply_no_nan(values, weights), axes), tf.reduce_sum(weights, axes)
    )


def _require_rows(where: str, name: str, values: Any, batch: Batch) -> None:
    shape = getattr(values, "shape", None)
    if shape is None or not shape.rank or not shape[:1].is_compatible_with(batch.tags.shape):
        raise UserError(
            f"{where} gives '{name}' the shape {shape} for a batch of {batch.tags.shape[0]}. It "
            "needs tensors whose first axis is the batch."
        )
