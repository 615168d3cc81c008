"""Traces a model and its losses once, to learn what the model's own lists do not say.

The trace uses a prime batch size that no axis of the inputs or the variables has, so that the batch
axis of a tensor stands out.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from data_io.base.optional import with_defaults
from data_io.pipeline import Batch, blank_batch
from tasks.adapter import RecordedStep
from tasks.base import Task
from tasks.protocols import CustomLosses
from trainer.internals import tf_tracing
from trainer.model import graphs, tracing, variables
from trainer.model.building import BuiltModel
from trainer.model.example_mixing import ExampleMixing, Kind
from trainer.model.layers import batch_norm
from trainer.model.randomness.seeded_ops import RandomOp
from trainer.model.scores import Scores, score_batch


@dataclasses.dataclass(frozen=True, kw_only=True)
class TraceFacts:
    """What one trace, of training or of inference, showed. It holds no part of the graph."""

    random_ops: Sequence[RandomOp] = ()
    has_random_scores: bool = False  # Whether any of those is in `losses` or `metrics`.

    # The model's own losses, from `add_loss` and regularizers.
    has_model_losses: bool = False
    per_example_losses: Sequence[int] = ()  # Indexes of those that have a row for each example.
    has_batch_mean_losses: bool = False  # Whether any of the others depends on the examples.

    # The outputs, flattened.
    shared_outputs: Sequence[int] = ()  # Indexes of those that have no row for each example.
    outputs_mix_examples: bool = False  # Whether one is neither such rows nor a constant.

    # What looks across the examples of a batch.
    has_batch_norm: bool = False  # Of the kind that `layers.batch_norm` supports.
    mixing_op: str | None = None  # Names any other op that does, or a variable that it sets.

    # The variables that a call of the model assigns.
    assigned_variables: Sequence[tf.Variable] = ()  # All, whether or not the model lists them.
    assigned_names: Sequence[str] = ()  # The listed ones, apart from BatchNorm's.
    # Those of all, BatchNorm's included, whose new values depend on the examples.
    statistics: Sequence[tf.Variable] = ()
    can_average_statistics: bool = True  # Not integers, nor a queue that is written in part.

    # Only for another library's step.
    has_sparse_gradients: bool = False

    @property
    def looks_across_examples(self) -> bool:
        return self.has_batch_norm or bool(self.mixing_op)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trace:
    """A traced forward pass, with the first replica's symbolic tensors."""

    function: graphs.Traced
    facts: TraceFacts
    batch_size: int
    outputs: Any
    scores: Scores
    model_losses: list[tf.Tensor]

    @property
    def losses(self) -> list[tf.Tensor]:
        """The task's terms, and the model's own losses."""
        return [*tf.nest.flatten(self.scores.terms), *self.model_losses]


def trace_forward(
    task: Task,
    built: BuiltModel,
    spec: Batch,
    strategy: tf.distribute.Strategy,
    training: bool,
    with_scores: bool = True,
) -> Trace:
    """Traces the model, `losses` and `metrics` within `strategy.run`. It runs nothing.

    Without `with_scores` it traces the model alone, also for an adapter.
    """
    size = tracing.unusual_size([*tf.nest.flatten(spec), *built.created_variables])
    by_replica: list[dict[str, Any]] = []

    def forward() -> None:
        batch = blank_batch(spec, size)._replace(tags=tf.constant(np.arange(size)))
        with (
            built.seeding(batch, training) as seed_context,
            batch_norm.virtual_batch_scope(size, layout=None) as norm_calls,
            tf_tracing.recording_weight_gradients() as weight_gradients,
        ):
            if with_scores:
                outputs = built.outputs_for_losses(batch, training)
            else:
                outputs = built(batch.features, training)
            model_losses = [tf.convert_to_tensor(loss) for loss in built.model.losses]
            model_random_op_count = len(seed_context.random_ops)
            scores = score_batch(task, batch, outputs) if with_scores else Scores({}, {})

        if by_replica:  # The first replica stands for all.
            return
        results = _results_to_follow(task, outputs, scores, model_losses, size)
        mixing = _follow_examples(batch, norm_calls, weight_gradients)
        facts = _about_model_losses(batch, model_losses) | _about_assignments(built, mixing)
        if isinstance(outputs, RecordedStep):
            is_sparse = (isinstance(each, tf.IndexedSlices) for each, _ in outputs.gradients)
            facts["has_sparse_gradients"] = any(is_sparse)
        elif with_scores:
            facts |= _about_outputs(batch, outputs)
        mixing_op = (
            mixing.mixing_op(results.per_example, allowed=Kind.PER_EXAMPLE)
            or mixing.mixing_op(results.means, allowed=Kind.MEAN)
            or _first_custom_statistic(facts["statistics"], norm_calls)
        )
        by_replica.append(
            {
                "facts": TraceFacts(
                    random_ops=seed_context.random_ops,
                    has_random_scores=len(seed_context.random_ops) > model_random_op_count,
                    has_batch_norm=bool(norm_calls),
                    mixing_op=mixing_op,
                    **facts,
                ),
                "outputs": outputs,
                "scores": scores,
                "model_losses": model_losses,
            }
        )

    def forward_on_replicas() -> None:  # Not a lambda: a TPU program is named after its caller.
        by_replica.clear()  # `tf.function` may trace twice.
        strategy.run(forward)

    function = tracing.trace(forward_on_replicas)
    return Trace(function=function, batch_size=size, **by_replica[0])


def _depends_on_features(tensors: Sequence[tf.Tensor], batch: Batch) -> bool:
    feature_ops = {tensor.op for tensor in tf.nest.flatten(batch.features)}
    return not feature_ops.isdisjoint(graphs.ancestors(tensors))


def _about_model_losses(batch: Batch, losses: Sequence[tf.Tensor]) -> dict[str, Any]:
    size = batch.tags.shape[0]
    per_example = [i for i, loss in enumerate(losses) if loss.shape.rank and loss.shape[0] == size]
    others = [loss for i, loss in enumerate(losses) if i not in per_example]
    return {
        "has_model_losses": bool(losses),
        "per_example_losses": per_example,
        "has_batch_mean_losses": _depends_on_features(others, batch),
    }


def _about_outputs(batch: Batch, outputs: Any) -> dict[str, Any]:
    size = batch.tags.shape[0]
    tensors = tf.nest.flatten(outputs)
    shared = [i for i, tensor in enumerate(tensors) if tensor.shape[:1] != [size]]
    has_second_batch_axis = any(
        tensor.shape.rank and size in tensor.shape[1:] for tensor in tensors
    )
    pools_examples = _depends_on_features([tensors[i] for i in shared], batch)
    return {
        "shared_outputs": shared,
        "outputs_mix_examples": has_second_batch_axis or pools_examples,
    }


class _Results(NamedTuple):
    """What a step gives, by what it must be if batches may be cut up freely."""

    per_example: list[tf.Tensor]
    means: list[tf.Tensor]


def _results_to_follow(
    task: Task,
    outputs: Any,
    scores: Scores,
    model_losses: Sequence[tf.Tensor],
    size: int,
) -> _Results:
    if isinstance(outputs, RecordedStep):
        gradients = [_values_of(gradient) for gradient, _ in outputs.gradients]
        # Training's metrics are only logged, and are not worth a slower step.
        others = gradients or [dict(outputs.metrics), dict(outputs.metric_inputs)]
        return _Results([], tf.nest.flatten([scores.terms, others]))
    # A whole-batch loss gets the global batch, so only the model's own mixing matters.
    is_scored_by_example = scores.terms and not with_defaults(task, CustomLosses).whole_batch
    rows = scores if is_scored_by_example else outputs
    loss_rows = [loss for loss in model_losses if loss.shape[:1] == [size]]
    batch_losses = [tf.reduce_sum(loss) for loss in model_losses if loss.shape[:1] != [size]]
    return _Results(list(filter(tf.is_tensor, tf.nest.flatten([rows, loss_rows]))), batch_losses)


def _follow_examples(
    batch: Batch,
    norm_calls: Sequence[batch_norm.NormCall],
    weight_gradients: Sequence[tuple[Any, Any]],
) -> ExampleMixing:
    """BatchNorm has a path of its own, and the gradient of a mean over examples is such a mean."""
    overrides = {call.outputs.ref(): [call.inputs] for call in norm_calls}
    for target, gradients in weight_gradients:
        losses = tf.nest.flatten(target)
        if all(loss.shape.rank == 0 for loss in losses):
            for gradient in filter(tf.is_tensor, tf.nest.flatten(gradients)):
                overrides[_values_of(gradient).ref()] = losses
    rows = tf.nest.flatten((batch.seeds, batch.features, batch.targets))
    return ExampleMixing.from_batch(rows, overrides)


def _values_of(gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _first_custom_statistic(
    statistics: Sequence[tf.Variable], norm_calls: Sequence[batch_norm.NormCall]
) -> str | None:
    of_norms = variables.identities(each for call in norm_calls for each in call.layer.variables)
    others = (each.name for each in statistics if variables.identity(each) not in of_norms)
    return next(others, None)


def _about_assignments(built: BuiltModel, mixing: ExampleMixing) -> dict[str, Any]:
    """Goes by all ops that have been traced so far."""
    assignments = list(graphs.writes(tf.compat.v1.get_default_graph().get_operations()))
    from_examples = [
        (op, handle) for op, handle in assignments if mixing.of(*op.inputs).kind > Kind.CONSTANT
    ]

    def variables_of(assignments: Sequence[tuple[tf.Operation, tf.Tensor]]) -> list[tf.Variable]:
        handles = {id(handle) for _, handle in assignments}
        return [
            variable
            for variable in built.created_variables
            if not handles.isdisjoint(map(id, tf_tracing.handles(variable)))
        ]

    statistics = variables_of(from_examples)
    name_of_handle = _names_of_rewindable_handles(built)
    names = {name_of_handle.get(id(handle)) for _, handle in assignments}
    return {
        "assigned_variables": variables_of(assignments),
        "assigned_names": sorted(name for name in names if name),
        "statistics": statistics,
        "can_average_statistics": all(variable.dtype.is_floating for variable in statistics)
        and not any(graphs.writes_in_part(op) for op, _ in from_examples),
    }


def _names_of_rewindable_handles(built: BuiltModel) -> dict[int, str]:
    """By the id of each handle, the listed variables that may be reset between microbatches."""
    if not built.rules.seeds_every_random_op:  # Its generators must advance with each microbatch.
        return {}
    norm_variables = variables.identities(
        variable for norm in built.batch_norms() for variable in norm.variables
    )
    current_names = variables.by_name(built.model.variables)
    return {
        id(handle): name
        for name, variable in built.listed_variables.items()
        if name in current_names and variables.identity(variable) not in norm_variables
        for handle in tf_tracing.handles(variable)
    }
