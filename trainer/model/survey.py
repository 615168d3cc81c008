"""Learning by a trace what a model's lists do not say: its draws, losses and variables."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from data_io.pipeline import Batch, blank_batch
from trainer import internals
from trainer.model import graphs, recompute, tracing, variables
from trainer.model.graphs import Traced
from trainer.model.layers import mixed_keras
from trainer.model.network import Network, Survey

# What a step computes from a batch and the model's outputs. The last is the loss.
Figures = Callable[[Batch, Any], Sequence[tf.Tensor]]


@dataclasses.dataclass(frozen=True)
class Findings:
    traced: Traced  # Of training.
    left_out: list[str]  # Variables that a legacy run reads, and neither trains nor saves.


def complete(
    network: Network, spec: Batch, strategy: tf.distribute.Strategy, figures: Figures
) -> Findings:
    """Fills in the network, as it is frozen now."""
    size = tracing.unusual_size([*tf.nest.flatten(spec), *network.made])
    network.surveys.clear()
    with recompute.watching(network.model if network.recomputed else None) as calls:
        traced, losses = _trace(network, spec, size, strategy, figures, training=True)
    if network.recomputed:
        recompute.recompute_blocks(
            network.model, recompute.unsealed(calls, losses, network.rules.seeds_every_random_op)
        )
    # Most models have neither, and save a trace.
    if not network.adapter and (network.survey(True).draws or len(losses) > 1):
        _trace(network, spec, size, strategy, figures, training=False)
    return Findings(traced, _account_for_variables(network, traced))


def _trace(
    network: Network,
    spec: Batch,
    size: int,
    strategy: tf.distribute.Strategy,
    figures: Figures,
    training: bool,
) -> tuple[Traced, list[tf.Tensor]]:
    """Notes the survey. Returns the trace, and one replica's loss and the model's own."""
    found: list[tuple[Survey, list[tf.Tensor]]] = []

    def forward() -> None:
        batch, graph = blank_batch(spec, size), tf.compat.v1.get_default_graph()
        with network.pinned(batch, training) as pinning:
            outputs = network.outputs_of(batch, training)
            own = list(map(tf.convert_to_tensor, network.model.losses))
            loss = figures(batch, outputs)[-1]
        by_row = [nth for nth, x in enumerate(own) if x.shape.rank and x.shape[0] == size]
        behind = graphs.ancestors(x for nth, x in enumerate(own) if nth not in by_row)
        features = {x.op for x in tf.nest.flatten(batch.features)}
        flat = [] if network.adapter else tf.nest.flatten(outputs)
        shared = [nth for nth, x in enumerate(flat) if x.shape[:1] != [size]]
        mixes = any(x.shape.rank and size in x.shape[1:] for x in flat) or bool(
            features & graphs.ancestors(flat[nth] for nth in shared)
        )
        seen = Survey(pinning.draws, bool(own), by_row, bool(features & behind), shared, mixes)
        if network.adapter:
            divides = graphs.divides_by_a_sum_of(loss, tf.nest.flatten(batch[:2]))
            has_slices = any(isinstance(x, tf.IndexedSlices) for x, _ in outputs.gradients)
            seen = dataclasses.replace(seen, divides_by_examples=divides, has_slices=has_slices)
        found.append((_with_writes(seen, network, graph, features), [*own, loss]))

    def on_replicas() -> None:  # Not a lambda: a TPU program takes its name from its caller.
        found.clear()
        strategy.run(forward)

    traced = tracing.trace(on_replicas)
    network.surveys[training], losses = found[0]
    return traced, losses


def _with_writes(
    seen: Survey, network: Network, graph: tf.Graph, features: set[tf.Operation]
) -> Survey:
    norms = {variables.identity(x) for norm in network.batch_norms() for x in norm.variables}
    # A legacy run's generators are not pinned, and must advance with each microbatch.
    own = (
        {} if not network.rules.seeds_every_random_op else variables.named(network.model.variables)
    )
    names = {
        id(handle): name
        for name, variable in network.variables.items()
        if name in own and variables.identity(variable) not in norms
        for handle in internals.handles(variable)
    }
    writes = list(graphs.writes(graph.get_operations()))
    found = [(op, names[id(x)]) for op, x in writes if id(x) in names]
    behind = graphs.ancestors(x for op, _ in found for x in op.inputs)
    written = sorted({name for _, name in found})
    handles = {id(handle) for _, handle in writes}
    changed = [x for x in network.made if not handles.isdisjoint(map(id, internals.handles(x)))]
    return dataclasses.replace(
        seen, written=written, writes_examples=bool(features & behind), changed=changed
    )


def _account_for_variables(network: Network, traced: Traced) -> list[str]:
    model = network.model
    # By identity: freezing a layer changes the order in which the model lists its variables.
    own = set(map(variables.identity, model.variables))
    listed = {name: x for name, x in network.variables.items() if variables.identity(x) in own}
    others = variables.beyond_the_model(traced, [*listed.values(), network.step], network.made)
    left_out = (
        [x.name for x in others.values() if x.trainable]
        if not network.rules.tracks_unlisted_variables
        else []
    )
    others = {} if not network.rules.tracks_unlisted_variables else others
    holders = variables.keras_objects_of(others.values())
    learned = set(map(variables.identity, model.trainable_variables))
    names = [name for name, x in listed.items() if variables.identity(x) in learned]
    network.variables = listed | others
    variables.require_fixed_shapes(network.variables)
    names += variables.trainable_among(others, holders)
    network.trainable = {name: network.variables[name] for name in names}
    network.used = variables.in_order_of_use(traced, network.variables.values())
    wrapped = (x.inner for x in network.layers if isinstance(x, mixed_keras.Keras3Layer))
    constrained = {
        variables.identity(x): x.constraint
        for x in (*model.variables, *holders, *(x for layer in wrapped for x in layer.weights))
        if isinstance(x, keras.Variable) and x.constraint
    }
    network.constraints = {
        name: constrained[variables.identity(x)]
        for name, x in network.trainable.items()
        if variables.identity(x) in constrained
    }
    return left_out
