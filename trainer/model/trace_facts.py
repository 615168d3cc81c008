"""Traces a model and its losses once, to learn what the model's own lists do not say.

The trace uses a prime batch size that no axis of the inputs or the variables has, so that the batch
axis of a tensor stands out.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from data_io.pipeline import Batch, blank_batch
from tasks.base import Task
from trainer.internals import tf_tracing
from trainer.model import graphs, tracing, variables
from trainer.model.building import BuiltModel
from trainer.model.randomness.seeded_ops import RandomOp
from trainer.model.scores import Scores, score_batch


@dataclasses.dataclass(frozen=True, kw_only=True)
class TraceFacts:
    """What one trace, of training or of inference, showed. It holds no part of the graph."""

    random_ops: Sequence[RandomOp] = ()

    # The model's own losses, from `add_loss` and regularizers.
    has_model_losses: bool = False
    per_example_losses: Sequence[int] = ()  # Indexes of those that have a row for each example.
    has_batch_mean_losses: bool = False  # Whether any of the others depends on the examples.

    # The outputs, flattened.
    shared_outputs: Sequence[int] = ()  # Indexes of those that have no row for each example.
    mixes_examples: bool = False  # Whether one is neither a row for each example nor a constant.

    # The variables that a call of the model assigns.
    assigned_variables: Sequence[tf.Variable] = ()  # All, whether or not the model lists them.
    assigned_names: Sequence[str] = ()  # The listed ones, apart from BatchNorm's.
    assigns_from_examples: bool = False  # Whether the values of those depend on the examples.

    # Only for another library's step.
    has_sparse_gradients: bool = False
    divides_loss_by_batch_sum: bool = False  # As by a count of tokens.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trace:
    """A traced forward pass, with the first replica's symbolic tensors."""

    function: graphs.Traced
    facts: TraceFacts
    batch_size: int
    outputs: Any
    scores: Scores
    model_losses: list[tf.Tensor]
    task_loss: tf.Tensor


def trace_forward(
    task: Task, built: BuiltModel, spec: Batch, strategy: tf.distribute.Strategy, training: bool
) -> Trace:
    """Traces the model, `losses` and `metrics` within `strategy.run`. It runs nothing."""
    size = tracing.unusual_size([*tf.nest.flatten(spec), *built.created_variables])
    by_replica: list[dict[str, Any]] = []

    def forward() -> None:
        batch = blank_batch(spec, size)
        with built.seeding(batch, training) as seed_context:
            outputs = built.outputs_for_losses(batch, training)
            model_losses = [tf.convert_to_tensor(loss) for loss in built.model.losses]
            scores = score_batch(task, batch, outputs)
            task_loss = tf.add_n(tf.nest.flatten(scores.terms))

        facts = _about_model_losses(batch, model_losses) | _about_assignments(built, batch)
        if built.adapter:
            facts |= _about_adapter_step(batch, outputs.gradients, task_loss)
        else:
            facts |= _about_outputs(batch, outputs)
        by_replica.append(
            {
                "facts": TraceFacts(random_ops=seed_context.random_ops, **facts),
                "outputs": outputs,
                "scores": scores,
                "model_losses": model_losses,
                "task_loss": task_loss,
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
    return {"shared_outputs": shared, "mixes_examples": has_second_batch_axis or pools_examples}


def _about_adapter_step(
    batch: Batch, gradients: Sequence[tuple[Any, Any]], loss: tf.Tensor
) -> dict[str, Any]:
    inputs = tf.nest.flatten((batch.features, batch.targets))
    is_sparse = (isinstance(gradient, tf.IndexedSlices) for gradient, _ in gradients)
    return {
        "has_sparse_gradients": any(is_sparse),
        "divides_loss_by_batch_sum": graphs.divides_by_a_sum_of(loss, inputs),
    }


def _about_assignments(built: BuiltModel, batch: Batch) -> dict[str, Any]:
    """Goes by all ops that have been traced so far."""
    assignments = list(graphs.writes(tf.compat.v1.get_default_graph().get_operations()))
    assigned_handles = {id(handle) for _, handle in assignments}
    assigned_variables = [
        variable
        for variable in built.created_variables
        if not assigned_handles.isdisjoint(map(id, tf_tracing.handles(variable)))
    ]

    name_of_handle = _names_of_rewindable_handles(built)
    named = [(op, handle) for op, handle in assignments if id(handle) in name_of_handle]
    assigned_values = [tensor for op, _ in named for tensor in op.inputs]
    return {
        "assigned_variables": assigned_variables,
        "assigned_names": sorted({name_of_handle[id(handle)] for _, handle in named}),
        "assigns_from_examples": _depends_on_features(assigned_values, batch),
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
