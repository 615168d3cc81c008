"""The training step of one replica: forward, loss, backward, all-reduce, clip, update.

`runners.Trainer` calls it within `strategy.run`. It does no I/O, and knows nothing of the hardware.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from trainer.cluster import replicas
from trainer.engine.gradients import StepOutput
from trainer.engine.state import TrainState
from trainer.model import scores
from trainer.model.objectives import ResolvedObjective


class StepResult(NamedTuple):
    """What a training step reports about the global batch. It is the same on every replica."""

    metrics: dict[str, scores.Score]  # The loss, its terms if there are several, and the metrics.
    gradient_norms: dict[str, tf.Tensor]  # Before clipping, by the objective's name.
    steps_done: tf.Tensor


def train_step(
    state: TrainState,
    objectives: Sequence[ResolvedObjective],
    forward_and_backward: Callable[[], StepOutput],
) -> StepResult:
    """Trains the variables of `objectives` on one global batch.

    Args:
        state: The weights, the optimizers and the step counter, all of which are updated.
        objectives: One of the network's `update_groups`. Most tasks have a single objective.
        forward_and_backward: Gives this replica's contribution to the gradients and the metrics.
            It is a `GradientMethod`'s `compute_gradients`, or the sum of that over microbatches.
    """
    updaters = [state.updaters[objective.name] for objective in objectives]

    # Forward, loss and backward.
    output = forward_and_backward()

    # All-reduce. Each contribution is already divided by the global batch size, so this is a sum.
    gradients_by_updater = [updater.select(output.gradients) for updater in updaters]
    gradients_by_updater, packed_metrics = replicas.all_reduce_sum(
        (gradients_by_updater, scores.pack(output.metrics))
    )

    # Undo the float16 loss scale. After the sum, all replicas see an overflow on any of them.
    gradients_by_updater, is_finite = state.loss_scale.unscale(gradients_by_updater)

    # Clip and update.
    gradient_norms = {}
    for updater, gradients in zip(updaters, gradients_by_updater, strict=True):
        clipped_gradients, norm = updater.clip(gradients, is_finite)
        updater.apply(clipped_gradients, is_finite)
        gradient_norms[updater.objective.name] = norm

    if objectives[-1] is state.network.objectives[-1]:
        state.advance()  # Updates the moving averages, and counts the step.

    # Without this dependency, the MLIR bridge may place the read within an earlier TPU program.
    with tf.control_dependencies([packed_metrics, *gradient_norms.values()]):
        steps_done = tf.identity(state.step.read_value())
    return StepResult(scores.unpack(packed_metrics, output.metrics), gradient_norms, steps_done)
