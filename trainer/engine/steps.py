"""What one replica does in a step. Plain functions: no I/O, no gin, no loops over data."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from data_io.base.optional import with_defaults
from data_io.pipeline import PADDING, Batch
from tasks.base import Task
from tasks.protocols import (
    CustomLosses,
)
from trainer.cluster import replicas
from trainer.engine import sharing
from trainer.engine.optim.loss_scale import scaled
from trainer.engine.sharing import Whole
from trainer.engine.state import TrainState
from trainer.model import scores, variables
from trainer.model.network import Network
from trainer.model.objectives import Aim

Tensors = list[tf.Tensor]


def gradients(
    task: Task,
    network: Network,
    batch: Batch,
    global_batch: int,
    scale: tf.Tensor | float = 1.0,
    aims: Sequence[Aim] = (),
    whole: Whole | None = None,
) -> Tensors:
    """This microbatch's share of the gradient of each aim's variables, then of the figures.

    Summed over all microbatches and replicas, these are the gradient of the aim's terms plus the
    model's own losses (times `scale`), and a vector of the figures with the loss last. Without
    `whole`, the replicas' batches must be all of the global batch, if the loss depends on that.
    """
    aims, way = aims or network.aims, sharing.of(task, network, global_batch)
    share = batch.tags.shape[0] / global_batch  # 1 / (replicas * microbatches)
    with network.pinned(batch, True, global_batch):
        if network.adapter:
            return _handed_over(way, batch, aims, share, scale)
        with tf.GradientTape(persistent=len(aims) > 1) as tape:
            rows = way.rows(batch, network(batch.features, training=True))
            with tape.stop_recording():
                whole = whole or way.whole(batch, way.needed(rows))
            shares = way.shares(rows, whole, share)
            own = tf.reduce_mean(sum(network.own_losses(True, global_batch))) * share
            terms: dict[str, tf.Tensor] = shares.terms
            losses = [sum((terms[name] for name in aim.terms), own) * scale for aim in aims]
        found = []
        for aim, loss in zip(aims, losses, strict=True):
            weights = [network.trainable[name] for name in aim.variables]
            found += tape.gradient(loss, weights, unconnected_gradients="zero")
    shown = scores.in_a_row({**shares.shown(), "loss": sum(terms.values(), own)})
    return [*found, tf.stack(list(shown.values()))]


def _handed_over(
    way: sharing.ByExample,
    batch: Batch,
    aims: Sequence[Aim],
    share: float,
    scale: tf.Tensor | float,
) -> Tensors:
    """`gradients`, from an adapter's own step. Its loss holds the model's own already."""
    stepped = way.network.step_on(batch, True, scale)
    given = {variables.identity(variable): x for x, variable in stepped.gradients}
    weights = (way.network.trainable[name] for aim in aims for name in aim.variables)
    found = [given[variables.identity(weight)] for weight in weights]
    if tf.is_tensor(factor := share * scale) or factor != 1:
        found = [scaled(gradient, factor) for gradient in found]
    shares = way.shares(way.rows(batch, stepped), Whole({}, {}), share)
    return [*found, tf.stack(list(scores.in_a_row(shares.shown() | shares.terms).values()))]


def apply(state: TrainState, values: Tensors, aims: Sequence[Aim] = ()) -> tf.Tensor:
    """Sums `gradients`' results over the replicas, and updates.

    Returns the norm of each aim's gradient, followed by the figures.
    """
    updaters = [state.updaters[aim.name] for aim in aims or state.network.aims]
    *given, shown = values
    in_order = iter(given)
    parts = [updater.take(in_order) for updater in updaters]
    parts, shown = replicas.summed((parts, shown))
    # After the sum, an overflow on any replica is seen by all, and all skip the update.
    parts, is_finite = state.loss_scale.undo(parts)
    norms = [x.update(part, is_finite) for x, part in zip(updaters, parts, strict=True)]
    return tf.concat([tf.stack(norms), shown], 0)


def accumulate(totals: Sequence[tf.Variable], values: Tensors) -> tf.Tensor:
    """Adds to this replica's own totals, without talking to the others."""
    dense = map(tf.convert_to_tensor, values)
    added = [total.assign_add(value) for total, value in zip(totals, dense, strict=True)]
    with tf.control_dependencies(added):
        return tf.identity(values[-1])


def drain(totals: Sequence[tf.Variable]) -> Tensors:
    values = [total.read_value() for total in totals]
    for total in totals:
        total.assign(tf.zeros(total.shape, total.dtype))
    return values


def evaluate(
    task: Task, network: Network, batch: Batch, global_batch: int = 1, measured: Sequence[str] = ()
) -> dict[str, Any]:
    """A row for every example, padding included. The host drops the padding by its tag."""
    size, rows = batch.tags.shape[0], dict[str, Any]()
    with network.pinned(batch, training=False):
        outputs = network.outputs_of(batch, training=False)
        if with_defaults(
            task, CustomLosses
        ).whole_batch:  # The host scores it, once it has put the batches together.
            held = batch._replace(features=sharing.as_rows(network, outputs, size))
            rows = {"figures": {"loss": tf.zeros([size])}, "held": held}
        else:
            rows = scores.evaluated(task, batch, outputs, measured)
    if not network.adapter and network.model.losses:
        shown, (by_row, rest) = rows["figures"], network.own_losses(False, global_batch)
        if network.survey(training=False).has_batch_losses:
            rest = _without_padding(network, batch, rest)
        shown["model_loss"] = tf.broadcast_to(by_row + rest, [size])
        if network.rules.validates_with_model_loss:
            shown["loss"] += shown["model_loss"]
    return {"tags": batch.tags, **rows}


def figures(task: Task, batch: Batch, outputs: Any) -> dict[str, tf.Tensor]:
    """Each example's loss, its terms if there are several, and its metrics. None is weighted."""
    return scores.evaluated(task, batch, outputs, ())["figures"]


def _without_padding(network: Network, batch: Batch, mean: tf.Tensor) -> tf.Tensor:
    """The real examples' part of a mean over the batch. Padding is copies of the last example."""
    size = batch.tags.shape[0]
    padding = tf.reduce_sum(tf.cast(batch.tags == PADDING, tf.float32))

    def corrected() -> tf.Tensor:
        copies = tf.nest.map_structure(lambda values: tf.repeat(values[-1:], size, axis=0), batch)
        with network.pinned(copies, training=False):
            network(copies.features, training=False)
        return (size * mean - padding * network.own_losses(False, 1)[1]) / (size - padding)

    return tf.cond((padding > 0) & (padding < size), corrected, lambda: mean)
