"""A task's model, built and traced once: the names of its figures, and what identifies it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from data_io.base.text import as_json
from data_io.pipeline import Batch
from tasks.adapter import Stepped
from tasks.base import Task
from tasks.protocols import (
    CustomLosses,
)
from trainer.model import graphs, lookup_tables, objectives, scores, survey, tracing, variables
from trainer.model.network import Network
from trainer.model.scores import Scores

# A subclassed model may call these directly, where no layer's settings would show a change.
_ACTIVATIONS = {"Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus", "Erf"}
_TABLE_READS, _TABLE_WRITES = {"LookupTableFindV2"}, {"LookupTableInsertV2", "LookupTableRemoveV2"}


@dataclasses.dataclass(frozen=True)
class Blueprint:
    figure_names: list[str]
    stateful_ops: list[str]
    identity: dict[str, Any]
    output_spec: Any = None  # Of the model in training, with None for the batch size.
    left_out: Sequence[str] = ()  # Trainable variables that a legacy run neither trains nor saves.


def task_identity(task: Task) -> dict[str, Any]:
    """What must match a stored run before the task can be given that run's fitted values."""
    return as_json({"task": type(task).__name__, "task's": task.identity()})


def draw(task: Task, network: Network, spec: Batch, strategy: tf.distribute.Strategy) -> Blueprint:
    """Also completes the network."""
    seen: list[Scores] = []  # Those of training come first.
    output_specs: list[Any] = []
    handed: set[int] = set()  # The variables for which an adapter's step gives a gradient.

    def figures(batch: Batch, outputs: Any) -> list[tf.Tensor]:
        seen.append(Scores.of(task, batch, outputs))
        output_specs.append(None if network.adapter else _spec_of(outputs, batch.tags.shape[0]))
        if isinstance(outputs, Stepped):
            handed.update(variables.identity(variable) for _, variable in outputs.gradients)
        return [tf.add_n(tf.nest.flatten(seen[-1].terms))]

    found = survey.complete(network, spec, strategy, figures)
    terms, metrics = seen[0]
    if network.adapter:  # Its optimizer would not decay the others either.
        pairs = network.trainable.items()
        network.trainable = {name: x for name, x in pairs if variables.identity(x) in handed}
    network.has_weighted_terms = bool(seen[0].weighted_terms)
    network.aims, network.followers = objectives.resolve(
        task, network.model, list(terms), network.in_order_of_making(), list(network.trainable)
    )
    for follower in network.followers:
        network.trainable.pop(follower.variable, None)
    _require_trainable(task, network)
    # In training, a weighted term is a plain number by the time that it is logged.
    names = [*scores.in_a_row(Scores(dict.fromkeys(terms), metrics).shown()), "loss"]
    types = graphs.op_types(found.traced)
    if types & _TABLE_WRITES and network.rules.refuses_lookup_table_writes:
        raise UserError(
            "The step writes to a lookup table, and no checkpoint would hold its entries. Keep "
            "them in a variable, or fill the table in `build_model`."
        )
    identity = {
        "features": tracing.spec_to_json(spec.features),
        "targets": tracing.spec_to_json(spec.targets),
        "model": {"layer": network.describe_layers(), "activations": sorted(types & _ACTIVATIONS)},
        "lookup tables": lookup_tables.digests(found.traced) if types & _TABLE_READS else [],
    }
    unpinned = graphs.unpinned_randomness(found.traced)
    return Blueprint(names, unpinned, as_json(identity), output_specs[0], found.left_out)


def _spec_of(outputs: Any, batch_size: int) -> Any:
    def one(tensor: tf.Tensor) -> tf.TensorSpec:
        shape = [None if size == batch_size else size for size in tensor.shape or ()]
        return tf.TensorSpec(shape, tensor.dtype)

    return tf.nest.map_structure(one, outputs)


def _require_trainable(task: Task, network: Network) -> None:
    name = type(task).__name__
    if not network.trainable:
        raise UserError(f"The model of {name} has nothing to train. Unfreeze a layer.")
    if (
        with_defaults(task, CustomLosses).whole_batch
        and network.survey(training=True).mixes_examples
    ):
        raise UserError(
            f"The model of {name} compares or pools the examples of a batch, and sees only a "
            "microbatch. Return a row for each example, and compare them in `losses`."
        )
