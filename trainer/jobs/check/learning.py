"""Whether the model can learn at all."""

import time
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from data_io.base.errors import abridged
from data_io.pipeline import Batch
from trainer.engine.gradients import choose_gradient_method
from trainer.jobs.check.rehearsal import Failed, Rehearsal
from trainer.model.scores import score_batch
from trainer.store import checkpoints

_MOST_STEPS, _MOST_BATCHES = 20, 8
_LEAST_STEPS, _SECONDS = 3, 5
_LOWER = "Lower LEARNING_RATE, unless the gradients are at fault."


def for_a_while(batches: Iterable[Batch], least: int = 1) -> Iterator[Batch]:
    """A heavy model gets few. The first includes its trace, and is not timed."""
    deadline = 0.0
    for nth, batch in enumerate(batches):
        if nth >= least and time.monotonic() > deadline:
            return
        yield batch
        deadline = deadline or time.monotonic() + _SECONDS


def loss(job: Rehearsal) -> str:
    """By the run's own first steps, on one batch with the same randomness each time."""
    batch, state = next(job.batches(1)), job.parts.state
    start = state.values()
    trainer = job.parts.trainer(dataset=tf.data.Dataset.from_tensors(batch).repeat())
    losses: list[float] = []
    for _ in for_a_while([batch] * _MOST_STEPS, _LEAST_STEPS):
        figures = trainer.train(tf.constant(1))
        if not np.isfinite(figures["loss"]):
            checkpoints.assign(state.variables(), start, "")  # For the other checks.
            bad = [name for name, value in figures.items() if not np.isfinite(value)]
            fix = (
                _LOWER
                if losses
                else "Look for a log or a root of a negative number, or a division."
            )
            raise Failed(f"Not finite at step {len(losses) + 1}: {abridged(bad)}. {fix}")
        losses.append(figures["loss"])
    course = f"from {losses[0]:.4g} to {min(losses[1:]):.4g} in {len(losses)} steps on one batch"
    if len(state.network.objectives) > 1:  # They may pull against each other, as a GAN's do.
        return f"It stays finite, {course}."
    if min(losses[1:]) >= losses[0]:
        raise Failed(f"It does not fall: {course}. {_LOWER}")
    return f"It falls {course}."


def gradients(job: Rehearsal) -> str:
    """After some steps: a layer that starts at zero passes no gradient at first."""
    network, unconnected = job.parts.state.network, list[str]()

    @tf.function
    def largest(batch: Batch) -> dict[str, tf.Tensor]:
        with network.seeding(batch, training=True):
            found = (_of_its_step if network.adapter else _of_the_losses)(job, batch)
        unconnected[:] = [name for name in network.trainable if found[name] is None]
        dense = {name: tf.convert_to_tensor(x) for name, x in found.items() if x is not None}
        return {name: tf.norm(x, 1) for name, x in dense.items()}

    # A bias can have a gradient of zero by rights, as that of attention's keys has.
    still = {name for name, x in network.trainable.items() if x.shape.rank > 1}
    for batch in job.batches(_MOST_BATCHES):
        sizes = {name: float(size) for name, size in largest(batch).items()}
        if unconnected:
            raise Failed(
                f"The loss has no gradient for {abridged(unconnected, 5)}. Look for an output that "
                "no loss uses, for stop_gradient, rounding or argmax, or freeze them."
            )
        if bad := [name for name, size in sizes.items() if not np.isfinite(size)]:
            raise Failed(
                f"They are not finite for {abridged(bad, 5)}. Look for a root or a norm of zero."
            )
        if not (still := {name for name in still if not sizes[name]}):
            return f"Each of {len(sizes):,} trainable variables gets one."
    raise Failed(
        f"They are zero on {_MOST_BATCHES} batches for {abridged(sorted(still), 5)}. Look for dead "
        "units, or a factor of zero."
    )


def _of_the_losses(job: Rehearsal, batch: Batch) -> dict[str, tf.Tensor | None]:
    network, found = job.parts.state.network, dict[str, tf.Tensor | None]()
    with tf.GradientTape(persistent=True) as tape:
        terms = score_batch(job.task, batch, network(batch.features, training=True)).terms
        own = sum(network.model_losses(True, 1))
    for aim in network.objectives:
        losses = [own, *tf.nest.flatten([terms[name] for name in aim.terms])]
        found |= tape.gradient(losses, {x: network.trainable[x] for x in aim.variables})
    return found


def _of_its_step(job: Rehearsal, batch: Batch) -> dict[str, tf.Tensor | None]:
    network = job.parts.state.network
    method = choose_gradient_method(job.task, network, batch.tags.shape[0])
    return method.compute_gradients(network.objectives, batch).gradients
