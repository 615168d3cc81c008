"""A run's model as plain Keras, on this machine and outside any strategy."""

import copy
import functools
import os
from typing import Any

from tasks.base import Task
from trainer.cluster.strategy import single_replica
from trainer.engine.state import TrainState
from trainer.jobs.evaluate.stored_model import rebuild_model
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
    folder = record.resolve_model_dir(model_dir)
    run = RunRecord.load(folder)
    chosen_checkpoint = Checkpoints(folder).choose(checkpoint)
    stored_model = rebuild_model(task, folder, run, single_replica())
    stored_model.load(chosen_checkpoint)
    return stored_model.network.model


class ModelCopy:
    """Gives hooks a copy of the model that is being trained.

    A single worker can call that copy, and nothing that is done to it harms the run. It is built on
    first use.
    """

    def __init__(self, task: Task, folder: str, run: RunRecord, state: TrainState) -> None:
        self._task = task
        self._folder = folder
        self._run = run
        self._state = state

    def __call__(self) -> Any:
        """Returns the copy with the model's present weights."""
        state = self._state
        for name, variable in state.network.variables.items():
            on_first_replica = state.strategy.experimental_local_results(variable)[0]
            self._network.variables[name].assign(on_first_replica.numpy())
        self._network.refresh_constants()
        return self._network.model

    @functools.cached_property
    def _network(self) -> Network:
        with preserving_global_state():
            task = copy.copy(self._task)  # A task may keep parts of the model that it builds.
            return rebuild_model(task, self._folder, self._run, single_replica()).network
