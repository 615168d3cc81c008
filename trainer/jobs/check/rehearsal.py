"""A job at a small batch, and as many further copies of its model as the checks need."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from data_io.dataset import Data
from data_io.pipeline import Batch
from tasks.base import Task
from trainer.cluster import strategy
from trainer.cluster.strategy import Cluster
from trainer.engine.input.feeding import on_one_host
from trainer.jobs.setup import sampling, sources
from trainer.jobs.setup.assembly import Assembly, assemble, settings_for
from trainer.jobs.train import recording, resuming
from trainer.model.network import Network
from trainer.settings import Settings
from trainer.store.progress import Progress

BATCH = 8


class Failed(Exception):
    """The message names the cause."""


class NotRun(Exception):
    """The message says why."""


class Rehearsal:
    def __init__(
        self, task: Task | Callable[[], Task], data: Data | None, settings: Settings, scratch: str
    ) -> None:
        """A function that makes the task shows faults of its constructor too."""
        self._task, self.asked, self.scratch = task, settings, scratch
        self.task = self.new_task()
        self.sources = opened = sources.open_sources(self.task, data, None, settings)
        self.settings = dataclasses.replace(
            settings_for(self.task, settings),
            train_steps=sampling.total_steps(self.task, opened.train, settings),
            global_batch_size=BATCH,
            microbatch_size=None,
            precision="float32",
            xla=False,
            input=dataclasses.replace(settings.input, cache_bytes=0, service=None),
        )

    def new_task(self) -> Task:
        return copy.copy(self._task) if isinstance(self._task, Task) else self._task()

    def build(self) -> None:
        def initialize(network: Network) -> None:
            resuming.initialize(self.task, self.settings.init_from, network)

        self.parts = assemble(
            self.task, self.sources, self.settings, strategy.local(), None, initialize
        )
        identity = recording.identity(self.task, self.sources, self.settings)
        periods = [recording.period(self.parts, Progress(), {}, None, {})]
        self.record = recording.new_record(self.parts, identity, periods, None, None, None, None)

    def again(
        self,
        cluster: Cluster | None = None,
        prepare: Callable[[Network], None] | None = None,
        **changes: Any,
    ) -> Assembly:
        """As a resume would build it, before it restores the weights."""
        settings = dataclasses.replace(self.settings, **changes)
        where = cluster or strategy.local()
        return assemble(self.new_task(), self.sources, settings, where, self.record, prepare)

    def dataset(self, step: int = 0) -> tf.data.Dataset:
        return on_one_host(self.task, self.parts.plan(step))

    def batches(self, count: int, step: int = 0) -> Iterator[Batch]:
        return itertools.islice(self.dataset(step), count)
