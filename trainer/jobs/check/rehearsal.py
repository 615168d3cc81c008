"""What the checks work on: a job at a small batch, of whose model they can build more copies.

Each check is a function of a `Rehearsal`. It returns a sentence on what it found, or raises
`CheckFailed` or `CheckNotRun`.
"""

import copy
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from data_io.dataset import Data
from data_io.pipeline import Batch
from tasks.base import Task
from trainer.cluster import strategy
from trainer.cluster.coordination import Cluster
from trainer.engine.input.feeding import on_one_host
from trainer.jobs.setup import sampling
from trainer.jobs.setup.assembly import Assembly, assemble
from trainer.jobs.setup.sources import open_sources
from trainer.jobs.setup.task_setup import with_adapter_optimization
from trainer.jobs.train import initial_weights, run_description
from trainer.settings import Settings
from trainer.store.progress import Progress
from trainer.store.record import RunRecord
from trainer.validation_sets import EvalData

BATCH_SIZE = 8
VIRTUAL_BATCH_SIZE = 4
_TIME_LIMIT_SECONDS = 5


class CheckFailed(Exception):
    """A check found a fault. The message names the cause."""


class CheckNotRun(Exception):
    """A check cannot be made on this job or this machine. The message says why."""


class Rehearsal:
    """A job cut down to small batches in float32, on one replica. Making one opens the data.

    Attributes:
        real_settings: The settings of the real run.
        settings: Those of the rehearsal.
        scratch: A folder for checkpoints and exports, which the caller deletes.
        assembly: The model and its optimizers. `build` sets it.
        record: What a run would store of that model. `build` sets it.
    """

    assembly: Assembly
    record: RunRecord

    def __init__(
        self,
        task: Task | Callable[[], Task],
        data: Data | None,
        settings: Settings,
        scratch: str,
        eval_data: EvalData | None = None,
    ) -> None:
        self._task_or_factory = task
        self.real_settings = settings
        self.scratch = scratch
        self.task = self.new_task()
        self.sources = open_sources(self.task, data, eval_data, settings)
        if self.sources.train is not None:
            self.task.schema = self.sources.train.schema
        self.settings = dataclasses.replace(
            with_adapter_optimization(self.task, settings),
            train_steps=sampling.total_steps(self.task, self.sources.train, settings),
            global_batch_size=BATCH_SIZE,
            virtual_batch_size=VIRTUAL_BATCH_SIZE,
            microbatch_size=None,
            bitwise=False,
            precision="float32",
            xla=False,
            input=dataclasses.replace(settings.input, cache_bytes=0, service=None),
        )

    def new_task(self) -> Task:
        if isinstance(self._task_or_factory, Task):
            return copy.copy(self._task_or_factory)
        return self._task_or_factory()

    def build(self) -> None:
        """Builds the model as a new run would."""
        initialize = initial_weights.initializer(self.task, self.settings.init_from)
        self.assembly = assemble(
            self.task, self.sources, self.settings, strategy.single_replica(), initialize=initialize
        )
        identity = run_description.job_identity(self.task, self.sources, self.settings)
        period = run_description.new_period(
            self.assembly, Progress(), configured_values={}, examples=None, fingerprints={}
        )
        self.record = run_description.new_record(self.assembly, identity, [period])

    def build_copy(self, cluster: Cluster | None = None, **changed_settings: Any) -> Assembly:
        """Builds the model again with a new task, as a resume would before restoring weights."""
        settings = dataclasses.replace(self.settings, **changed_settings)
        cluster = cluster or strategy.single_replica()
        # The copy is to have whichever virtual batch the check asks for.
        stored_settings = self.record.settings | {"virtual_batch_size": settings.virtual_batch_size}
        record = dataclasses.replace(self.record, settings=stored_settings)
        return assemble(self.new_task(), self.sources, settings, cluster, record)

    def dataset(self, step: int = 0) -> tf.data.Dataset:
        """The training batches that follow `step`."""
        plan = dataclasses.replace(self.assembly.plan(step), batch_size=BATCH_SIZE)
        return on_one_host(self.task, plan)

    def batches(self, count: int, step: int = 0) -> Iterator[Batch]:
        return itertools.islice(self.dataset(step), count)


def within_time_limit(batches: Iterable[Batch], at_least: int = 1) -> Iterator[Batch]:
    """Yields batches for a few seconds of the caller's work, so a heavy model gets only a few.

    The work on the first batch includes tracing, and is not timed.
    """
    deadline = 0.0
    for index, batch in enumerate(batches):
        if index >= at_least and time.monotonic() > deadline:
            return
        yield batch
        if index == 0:
            deadline = time.monotonic() + _TIME_LIMIT_SECONDS
