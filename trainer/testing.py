"""Unit tests of a task, on the trainer's own step and with no run folder.

Import it before any TensorFlow op runs. It splits the CPU in two, so that there can be replicas.
"""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.console import silenced
from data_io.base.errors import UserError
from data_io.dataset import Data, DataOptions
from tasks.base import Task
from trainer.cluster.strategy import Hardware, connect, single_replica
from trainer.engine.input.feeding import on_one_host
from trainer.jobs.check.batch_gradients import gradient_function
from trainer.jobs.setup.assembly import Assembly, assemble
from trainer.jobs.setup.sources import open_sources
from trainer.jobs.train import initial_weights
from trainer.model.building import preserving_global_state
from trainer.settings import Optimization, Settings
from trainer.store import checkpoints

__all__ = ["Step", "assert_resumes_exactly", "assert_same_on_any_topology", "step", "weights_after"]

# SGD, because Adam makes a whole step of any rounding error in a gradient of nearly zero.
SMALL = Settings(
    train_steps=10,
    global_batch_size=8,
    optimization=Optimization("sgd", 0.01, "constant", warmup=0).with_given(()),
    data=DataOptions(holdout=0),
)
TOPOLOGIES = ((2, 1), (1, 4), (2, 2))  # Replicas and microbatches, to compare with one of each.
Arrays = dict[str, np.ndarray]

# If it is too late to split the CPU, the first test that asks for replicas says so.
with contextlib.suppress(UserError):
    connect(Hardware(cpu_replicas=2))


@dataclasses.dataclass(frozen=True)
class Step:
    """A run's first step, up to its update. All values are in NumPy.

    Attributes:
        features: The model's inputs for the global batch.
        targets: The targets for the global batch.
        weights: The initial value of each variable, by name.
        gradients: The gradient of each trainable variable, before any clipping or decay.
        figures: The `loss`, its terms if there are several, and the task's metrics.
    """

    features: Any
    targets: Any
    weights: Arrays
    gradients: Arrays
    figures: dict[str, float]

    @property
    def loss(self) -> float:
        """The loss of the global batch."""
        return self.figures["loss"]


@preserving_global_state()
def step(
    task: Task,
    data: Data | None,
    settings: Settings = SMALL,
    *,
    replicas: int = 1,
    microbatches: int = 1,
) -> Step:
    """Computes the loss and the gradients of a run's first step, and applies nothing.

    Args:
        task: The task to test. A copy of it is used.
        data: The training data, as for `train`.
        settings: The default is plain SGD on batches of 8, with nothing held out.
        replicas: How many replicas share each batch: 1 or 2.
        microbatches: Into how many microbatches each replica cuts its part.

    Raises:
        UserError: If the batch cannot be cut up evenly, or `train` would refuse the task.
    """
    assembly = _assemble_copy(task, data, settings, replicas, microbatches)
    plan = dataclasses.replace(assembly.plan(), batch_size=settings.global_batch_size)
    batch = next(iter(on_one_host(assembly.task, plan)))
    weights = _weights_of(assembly)
    features, targets = tf.nest.map_structure(np.asarray, (batch.features, batch.targets))
    gradients, metrics = gradient_function(assembly)(batch)
    return Step(features, targets, weights, gradients, metrics)


@preserving_global_state()
def weights_after(
    task: Task,
    data: Data | None,
    settings: Settings = SMALL,
    *,
    steps: int = 3,
    replicas: int = 1,
    microbatches: int = 1,
) -> Arrays:
    """Trains for a few steps, and returns the value of each variable by name.

    Args:
        task: The task to test. A copy of it is used.
        data: The training data, as for `train`.
        settings: The default is plain SGD on batches of 8, with nothing held out.
        steps: How many steps to train.
        replicas: How many replicas share each batch: 1 or 2.
        microbatches: Into how many microbatches each replica cuts its part.

    Raises:
        UserError: If the batch cannot be cut up evenly, or `train` would refuse the task.
    """
    assembly = _assemble_copy(task, data, settings, replicas, microbatches)
    assembly.trainer().train(tf.constant(steps))
    return _weights_of(assembly)


def assert_same_on_any_topology(
    task: Task,
    data: Data | None,
    settings: Settings = SMALL,
    *,
    steps: int = 3,
    tolerance: float = 1e-5,
    topologies: Sequence[tuple[int, int]] = TOPOLOGIES,
) -> None:
    """Asserts that training gives the same weights with any replicas and microbatches.

    Args:
        task: The task to test. A copy of it is used.
        data: The training data, as for `train`.
        settings: The default is plain SGD on batches of 8, with nothing held out.
        steps: How many steps to train on each topology.
        tolerance: The largest absolute difference that any weight may have.
        topologies: Pairs of replicas and microbatches. Each is compared with one of each.

    Raises:
        AssertionError: If a weight differs or is not finite. The message names the variable.
    """
    if settings.virtual_batch_size is None:  # One that each of the microbatches can hold.
        sizes = [settings.global_batch_size // math.prod(topology) for topology in topologies]
        settings = dataclasses.replace(settings, virtual_batch_size=math.gcd(*sizes) or None)
    expected = weights_after(task, data, settings, steps=steps)
    for replicas, microbatches in topologies:
        actual = weights_after(
            task, data, settings, steps=steps, replicas=replicas, microbatches=microbatches
        )
        situation = f"On {replicas} replicas x {microbatches} microbatches"
        _assert_close(expected, actual, tolerance, situation)


@preserving_global_state()
def assert_resumes_exactly(
    task: Task, data: Data | None, settings: Settings = SMALL, *, steps: int = 4
) -> None:
    """Asserts that a run that is resumed halfway ends exactly as an unbroken one does.

    Halfway, a new model takes over all that a checkpoint would hold.

    Args:
        task: The task to test. A copy of it is used.
        data: The training data, as for `train`.
        settings: The default is plain SGD on batches of 8, with nothing held out.
        steps: How many steps to train in all.

    Raises:
        AssertionError: If a variable of the model or the optimizer differs or is not finite.
    """
    halfway = steps // 2
    unbroken = _assemble_copy(task, data, settings)
    trainer = unbroken.trainer()
    trainer.train(tf.constant(halfway))
    saved_values = unbroken.state.values()
    trainer.train(tf.constant(steps - halfway))

    resumed = _assemble_copy(task, data, settings)
    checkpoints.assign_exactly(resumed.state.variables(), saved_values, "The first model")
    resumed.trainer(halfway).train(tf.constant(steps - halfway))
    _assert_close(unbroken.state.values(), resumed.state.values(), 0, "After a resume")


def _assemble_copy(
    task: Task, data: Data | None, settings: Settings, replicas: int = 1, microbatches: int = 1
) -> Assembly:
    """Builds a copy of the task as a new run would, and prints nothing."""
    task = copy.copy(task)
    batch_size = settings.global_batch_size
    if batch_size % (replicas * microbatches):
        raise UserError(
            f"A global batch of {batch_size} has no {replicas} x {microbatches} equal parts. Set "
            "global_batch_size to a multiple of that."
        )
    settings = dataclasses.replace(settings, microbatch_size=batch_size // replicas // microbatches)
    cluster = connect(Hardware(cpu_replicas=replicas)) if replicas > 1 else single_replica()
    initialize = initial_weights.initializer(task, settings.init_from)
    with silenced():
        sources = open_sources(task, data, None, settings)
        return assemble(task, sources, settings, cluster, initialize=initialize)


def _weights_of(assembly: Assembly) -> Arrays:
    return {name: variable.numpy() for name, variable in assembly.network.variables.items()}


def _assert_close(
    expected: Mapping[str, Any], actual: Mapping[str, Any], tolerance: float, situation: str
) -> None:
    for name, values in expected.items():
        if not np.isfinite(values).all():
            raise AssertionError(f"{name} is not finite.")
        difference = np.abs(np.subtract(values, actual[name], dtype=float)).max(initial=0)
        if np.isnan(difference) or difference > tolerance:
            raise AssertionError(
                f"{situation}, {name} differs by {difference:.3g}. `lockstep check` may name the "
                "cause."
            )
