"""Checking that the model can learn at all: its loss falls, and gradients reach every variable."""

import numpy as np
import tensorflow as tf

from data_io.base.errors import abridged
from data_io.pipeline import Batch
from tasks.base import Task
from trainer.engine.gradients import choose_gradient_method
from trainer.jobs.check.rehearsal import CheckFailed, Rehearsal, within_time_limit
from trainer.model.network import Network
from trainer.model.scores import score_batch
from trainer.store import checkpoints

_MIN_STEPS = 3
_MAX_STEPS = 20
_MAX_BATCHES = 8
_LOWER_THE_RATE = "Lower LEARNING_RATE, unless the gradients are at fault."
_FIND_THE_OP = "Look for a log or a root of a negative number, or a division."


def check_loss(rehearsal: Rehearsal) -> str:
    """Takes the run's own first steps on one batch, with the same randomness each time."""
    batch = next(rehearsal.batches(1))
    state = rehearsal.assembly.state
    initial_values = state.values()
    trainer = rehearsal.assembly.trainer(dataset=tf.data.Dataset.from_tensors(batch).repeat())

    losses: list[float] = []
    for _ in within_time_limit([batch] * _MAX_STEPS, at_least=_MIN_STEPS):
        metrics = trainer.train(tf.constant(1))
        if not np.isfinite(metrics["loss"]):
            checkpoints.assign_exactly(
                state.variables(), initial_values, ""
            )  # For the other checks.
            names = [name for name, value in metrics.items() if not np.isfinite(value)]
            fix = _LOWER_THE_RATE if losses else _FIND_THE_OP
            raise CheckFailed(f"Not finite at step {len(losses) + 1}: {abridged(names)}. {fix}")
        losses.append(metrics["loss"])

    lowest = min(losses[1:])
    course = f"from {losses[0]:.4g} to {lowest:.4g} in {len(losses)} steps on one batch"
    if len(state.network.objectives) > 1:  # They may pull against each other, as a GAN's do.
        return f"It stays finite, {course}."
    if lowest >= losses[0]:
        raise CheckFailed(f"It does not fall: {course}. {_LOWER_THE_RATE}")
    return f"It falls {course}."


def check_gradients(rehearsal: Rehearsal) -> str:
    """Checks that each trainable variable gets a finite gradient that is not always zero.

    Run it after some steps, since a layer that starts at zero passes no gradient at first.
    """
    network = rehearsal.assembly.network
    compute_gradients = _gradients_of_adapter_step if network.adapter else _gradients_of_losses

    @tf.function
    def gradient_norms(batch: Batch) -> dict[str, tf.Tensor]:
        with network.seeding(batch, training=True):
            gradients = compute_gradients(rehearsal.task, network, batch)
        return {
            name: tf.norm(tf.convert_to_tensor(gradient), 1)
            for name, gradient in gradients.items()
            if gradient is not None
        }

    # A bias can have a gradient of zero by rights, as that of attention's keys has.
    always_zero = {name for name, variable in network.trainable.items() if variable.shape.rank > 1}
    for batch in rehearsal.batches(_MAX_BATCHES):
        norms = {name: float(norm) for name, norm in gradient_norms(batch).items()}
        if unconnected := [name for name in network.trainable if name not in norms]:
            raise CheckFailed(
                f"The loss has no gradient for {abridged(unconnected, 5)}. Look for an output that "
                "no loss uses, for stop_gradient, rounding or argmax, or freeze them."
            )
        if not_finite := [name for name, norm in norms.items() if not np.isfinite(norm)]:
            raise CheckFailed(
                f"They are not finite for {abridged(not_finite, 5)}. Look for a root or a norm of "
                "zero."
            )
        always_zero = {name for name in always_zero if norms[name] == 0}
        if not always_zero:
            return f"Each of {len(norms):,} trainable variables gets one."
    raise CheckFailed(
        f"They are zero on {_MAX_BATCHES} batches for {abridged(sorted(always_zero), 5)}. Look for "
        "dead units, or a factor of zero."
    )


def _gradients_of_losses(task: Task, network: Network, batch: Batch) -> dict[str, tf.Tensor | None]:
    """Unlike a step's gradients, these are None for a variable that no loss depends on."""
    with tf.GradientTape(persistent=True) as tape:
        terms = score_batch(task, batch, network(batch.features, training=True)).terms
        model_loss = network.model_losses(training=True, global_batch_size=1).total()

    gradients: dict[str, tf.Tensor | None] = {}
    for objective in network.objectives:
        losses = [model_loss, *tf.nest.flatten([terms[name] for name in objective.terms])]
        variables = {name: network.trainable[name] for name in objective.variables}
        gradients |= tape.gradient(losses, variables)
    return gradients


def _gradients_of_adapter_step(
    task: Task, network: Network, batch: Batch
) -> dict[str, tf.Tensor | None]:
    method = choose_gradient_method(task, network, batch.tags.shape[0])
    return method.compute_gradients(network.objectives, batch).gradients
