"""A run's model as plain Keras, on this machine and outside any strategy."""

import copy
import functools
import os
from typing import Any

import tensorflow as tf

from tasks.base import Task
from trainer.engine.state import TrainState
from trainer.jobs.evaluate.evaluation import rebuild
from trainer.model.building import preserving_global_state
from trainer.model.network import Network
from trainer.store import record
from trainer.store.checkpoints import Checkpoints
from trainer.store.record import RunRecord


@preserving_global_state()
def load(task: Task, model_dir: str | os.PathLike[str], *, checkpoint: str | int = "best") -> Any:
    """Returns a run's Keras model in float32, with the weights that `evaluate` scores.

    Args:
        task: The task that the run was trained with.
        model_dir: The run's folder.
        checkpoint: "best", "latest" or the number of a step.

    Raises:
        UserError: If the checkpoint cannot be found, or if the task now builds another model.
    """
    folder, strategy = record.run_folder(model_dir), tf.distribute.get_strategy()
    run, chosen = RunRecord.load(folder), Checkpoints(folder).choose(checkpoint)
    stored = rebuild(task, folder, run, strategy)
    stored.load(chosen)
    return stored.network.model


class Twin:
    """Gives a copy of a model that is being trained. One worker can call it, and cannot harm it."""

    def __init__(self, task: Task, folder: str, run: RunRecord, state: TrainState) -> None:
        self._task, self._folder, self._run, self._state = task, folder, run, state

    @functools.cached_property
    def _network(self) -> Network:
        with preserving_global_state():  # A task may keep parts of the model that it builds.
            task = copy.copy(self._task)
            return rebuild(task, self._folder, self._run, tf.distribute.get_strategy()).network

    def __call__(self) -> Any:
        state = self._state
        for name, variable in (state.network.variables | state.averages.variables).items():
            own = state.strategy.experimental_local_results(variable)[0]
            self._network.variables[name].assign(own.numpy())
        self._network.refresh_constants()
        return self._network.model
