"""The training step of one replica: forward, loss, backward, all-reduce, clip, update.

`runners.Trainer` calls it within `strategy.run`. It does no I/O, and knows nothing of the hardware.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from trainer.cluster import replicas
from trainer.engine.spikes import skipping
from trainer.engine.state import TrainState
from trainer.engine.summation import Summands, Summation
from trainer.model import scores
from trainer.model.objectives import ResolvedObjective


class StepResult(NamedTuple):
    """What a training step reports about the global batch."""

    metrics: dict[str, scores.Score]  # The loss, its terms if there are several, and the metrics.
    trainer_metrics: dict[str, tf.Tensor]  # Lockstep's own, by the names in `trainer_metric_names`.
    steps_done: tf.Tensor
    nonfinite_examples: tf.Tensor  # Those whose loss is not finite. See `example_flags`.
    is_skipped: tf.Tensor  # Whether an update was left out for the size of its gradient.
    all_reduce_seconds: tf.Tensor  # Only this differs between replicas. It is 0 on a single worker.


def trainer_metric_names(state: TrainState) -> list[str]:
    """The names of the float32 scalars that the step itself reports. The log has their means."""
    return [objective.qualify("gradient_norm") for objective in state.network.objectives]


def train_step(
    state: TrainState,
    objectives: Sequence[ResolvedObjective],
    forward_and_backward: Callable[[], Summands],
    summation: Summation,
    is_all_reduced: bool = False,
) -> StepResult:
    """Trains the variables of `objectives` on one global batch.

    Args:
        state: The weights, the optimizers and the step counter, all of which are updated.
        objectives: One of the network's `update_groups`. Most tasks have a single objective, and so
            one call for each step. A GAN whose objectives are updated in turn has two.
        forward_and_backward: Gives this replica's contribution to the gradients and the metrics.
            It is a `GradientMethod`'s `compute_gradients`, summed over any microbatches.
        summation: What has encoded that contribution.
        is_all_reduced: Whether each microbatch has been through `all_reduce_and_slice`.
    """
    updaters = [state.updaters[objective.name] for objective in objectives]

    # Forward, loss and backward.
    summands = forward_and_backward()

    # All-reduce. Each contribution is already divided by the global batch size, so this is a sum.
    sums = summands if is_all_reduced else all_reduce_and_slice(state, objectives, summands)
    all_reduce_seconds = replicas.seconds_between(summands, sums)
    total = summation.decode(sums)

    # Statistics such as BatchNorm's become the mean of those that the virtual batches gave.
    replicas.assign(summation.statistics, total.statistics)

    # Undo the float16 loss scale. After the sum, all replicas see an overflow on any of them.
    gradients, is_finite = state.loss_scale.unscale(total.gradients)

    # Clip and update.
    trainer_metrics = {}
    is_skipped = tf.constant(False)
    for updater in updaters:
        clipped_gradients, norm = updater.clip(gradients, is_finite)
        is_applied = is_finite
        if state.skip_steps_over is not None:
            is_applied = skipping.is_within_limit(norm, is_finite, state.skip_steps_over)
            is_skipped |= ~is_applied & updater.is_due()
        updater.apply(clipped_gradients, is_applied)
        trainer_metrics[updater.objective.qualify("gradient_norm")] = norm

    is_last_update_group = objectives[-1] is state.network.objectives[-1]
    if is_last_update_group:
        state.advance()  # Updates the moving averages, and counts the step.

    # Without this dependency, the MLIR bridge may place the read within an earlier TPU program.
    with tf.control_dependencies(tf.nest.flatten((total.metrics, trainer_metrics))):
        steps_done = tf.identity(state.step.read_value())
    return StepResult(
        metrics=total.metrics,
        trainer_metrics=trainer_metrics,
        steps_done=steps_done,
        nonfinite_examples=total.nonfinite_examples,
        is_skipped=is_skipped,
        all_reduce_seconds=all_reduce_seconds,
    )


def all_reduce_and_slice(
    state: TrainState, objectives: Sequence[ResolvedObjective], summands: Summands
) -> Summands:
    """Sums over the replicas. With a sharded optimizer, each keeps its slice of the gradients."""
    gradients, others = summands
    for objective in objectives:
        gradients = gradients | state.updaters[objective.name].prepare_for_all_reduce(gradients)
    # A list keeps the layers' order for packing, where a dict would be sorted by name.
    *slices, others = state.sharding.reduce_scatter(list(gradients.values()), others)
    return Summands(dict(zip(gradients, slices, strict=True)), others)
