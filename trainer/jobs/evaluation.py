"""Scoring the checkpoints of a run, once or as they appear."""

import dataclasses
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from data_io import datasets, pipeline
from data_io.console import say
from data_io.dataset import Data
from data_io.errors import UserError
from data_io.sources import holdout
from data_io.sources.source import InputOptions, Source
from tasks.base import Task
from tasks.exhibits import Exhibit
from trainer.cluster import workers
from trainer.cluster.strategy import Hardware, connect
from trainer.engine import intervals
from trainer.engine.runners import Evaluation, Evaluator
from trainer.jobs import blueprint, pods, scored_data, sources
from trainer.jobs.assembly import has_evaluation, prepare_task
from trainer.jobs.scored_data import stored_sources
from trainer.model import network, tracing
from trainer.model.network import Network
from trainer.model.proof import Prover
from trainer.settings import Settings
from trainer.store import checkpoints, record
from trainer.store.checkpoints import Checkpoint, Checkpoints, Damaged
from trainer.store.record import Features, RunRecord

__all__ = [
    "Scorer",
    "evaluate",
    "features_of",
    "follow",
    "rebuild",
    "stored_sources",
    "wait_for_run",
]

_POLL_SECONDS = 1.0
_MOST_SUSPECTED = 20_000


@network.sparing_the_caller()
def evaluate(
    task: Task,
    model_dir: str | os.PathLike[str],
    data: Data | None = None,
    *,
    split: str | None = None,
    checkpoint: str | int = "best",
    hardware: Hardware = Hardware(),  # noqa: B008
) -> dict[str, Any]:
    """Scores a checkpoint: on the run's own validation data, unless given other data or a split.

    `scored` says what that was, and `trained_on` how many of its examples the training data has.
    """
    folder = record.run_folder(model_dir)
    chosen = Checkpoints(folder).choose(checkpoint)
    return Scorer(task, folder, data, split, hardware).figures(chosen)


def rebuild(
    task: Task, folder: str, run: RunRecord, strategy: tf.distribute.Strategy
) -> tuple[Network, pipeline.Batch]:
    """A stored run's model, in float32 and with new weights. Refuses a task that has changed."""
    prepare_task(task, sources.Sources(), run)
    record.require_same(folder, run.identity, blueprint.task_identity(task))
    pair = [tracing.spec_from_json(run.identity[name]) for name in ("features", "targets")]
    spec = stored = tracing.batch_spec(task, pair, batched=True)
    if features_of(task, run) is Features.PREPROCESSED:
        spec, _ = tracing.input_spec(task, None)
        if task.has_own_input and tracing.spec_to_json(spec.targets) != run.identity["targets"]:
            spec = spec._replace(targets=stored.targets)  # Its wrapper changes them, as mixup does.
    model = network.build(task, spec, strategy, seed=run.settings["seed"], is_legacy=run.is_legacy)
    if run.frozen:
        model.freeze(run.frozen)
    record.require_same(folder, run.identity, blueprint.draw(task, model, spec, strategy).identity)
    return model, spec


def features_of(task: Task, run: RunRecord) -> Features:
    if run.features is Features.UNKNOWN:  # That version took every `input_fn` for the task's own.
        return Features.OWN if task.has_own_input else Features.PREPROCESSED
    return run.features


class Scorer:
    def __init__(
        self, task: Task, folder: str, data: Data | None, split: str | None, hardware: Hardware
    ) -> None:
        self._task, self._cluster = task, (cluster := connect(hardware))
        self.source: Source | None
        with cluster.coordinating():
            run = RunRecord.load(folder)
            self._network, spec = rebuild(task, folder, run, cluster.strategy)
            self._prover = Prover(self._network, spec, cluster.strategy, cluster.device)
            if (own := data if isinstance(data, tf.data.Dataset) else None) is not None:
                datasets.require_an_end(own)
                self.source, self.scored = None, "the dataset given"
            else:
                with workers.sharing_the_cache(cluster):
                    self.source, self.scored = scored_data.find(task, run, folder, data, split)
            options = pods.input_options(InputOptions()) if cluster.remote_input else InputOptions()
            plan = pipeline.Plan.for_evaluation(
                self.source, run.microbatch["size"], options, dataset=own
            )
            if not has_evaluation(task, plan):
                raise UserError(
                    f"The run in {folder} has no validation data. Pass --data or --split."
                )
            if self.source is not None:
                given = (run.eval_data or run.data) if data is None else data
                sources.require_reachable(self.source, Settings(), given, cluster.remote_input)
                self.source.check()
                task.check(self.source)
            self.trained_on = scored_data.trained_on(task, run, folder, data, self.source)
            if self.scored != scored_data.OWN:
                scored_data.warn_of_seen_groups(task, run, folder, self.source)
        self._plan, self._global_batch = plan, int(run.settings["global_batch_size"])
        self._evaluator = self._evaluator_of(self.source)

    def _evaluator_of(self, source: Source | None) -> Evaluator:
        return Evaluator(
            task=self._task,
            network=self._network,
            strategy=self._cluster.strategy,
            plan=dataclasses.replace(self._plan, source=source),
            global_batch=self._global_batch,
        )

    def exhibits(self, checkpoint: Checkpoint) -> Sequence[Exhibit]:
        return exhibits_of(self._task, self.score(checkpoint), self._evaluator.source)[0]

    def suspects(self, checkpoint: Checkpoint, train: Source) -> Sequence[Exhibit]:
        """The training examples that the model disagrees with most."""
        if type(self._task).suspect_exhibits is Task.suspect_exhibits:
            return []
        if len(train) > _MOST_SUSPECTED:
            say(f"Looking for wrong labels among {_MOST_SUSPECTED:,} of the training examples.")
            train = holdout.sample(train, _MOST_SUSPECTED)
        self._task.check(train)
        return self._task.suspect_exhibits(self.score(checkpoint, train).observed, train)

    def score(self, checkpoint: Checkpoint, other: Source | None = None) -> Evaluation:
        evaluator = self._evaluator if other is None else self._evaluator_of(other)
        with (
            self._cluster.coordinating(),
            sources.naming_bad_examples(sources.Sources(None, other or self.source)),
        ):
            checkpoints.assign(self._network.variables, checkpoint.weights(), checkpoint.path)
            self._network.step.assign(checkpoint.progress.step)
            self._prover.verify(checkpoint.proof, checkpoint.path)
            return evaluator.run().require_finite()

    def figures(self, checkpoint: Checkpoint) -> dict[str, Any]:
        evaluation, progress = self.score(checkpoint), checkpoint.progress
        found = intervals.of(self._task, evaluation, self._evaluator.source)
        return {
            "step": progress.step,
            **evaluation.figures,
            "scored": self.scored,
            "trained_on": self.trained_on,
            "chose_checkpoint": self.scored == scored_data.OWN
            and progress.best_step == progress.step,
            "intervals": found.bounds,
            "groups": found.groups,
        }


def exhibits_of(
    task: Task, evaluation: Evaluation, source: Source | None
) -> tuple[list[Exhibit], intervals.Intervals]:
    """Of the best checkpoint's validation."""
    found = intervals.of(task, evaluation, source)
    scores = found.table(
        "Scores on the examples that also chose this checkpoint", evaluation.figures
    )
    return [*[scores] * bool(found.bounds), *task.exhibits(evaluation.observed, source)], found


def wait_for_run(folder: str, patience_seconds: float) -> None:
    deadline = time.monotonic() + patience_seconds
    while not Checkpoints(folder).steps() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def follow(folder: str, patience_seconds: float) -> Iterator[Checkpoint]:
    """The newest checkpoint whenever there is a new one, until the run ends or goes quiet."""
    store, last, deadline = Checkpoints(folder), 0, time.monotonic() + patience_seconds
    while time.monotonic() < deadline:
        newest = max(store.steps(), default=0)
        try:
            checkpoint = store.read(newest) if newest != last else None
        except Damaged:  # The trainer may have just replaced it. A later one will come.
            checkpoint = None
        if checkpoint is None:
            time.sleep(_POLL_SECONDS)
            continue
        yield checkpoint
        last, deadline = newest, time.monotonic() + patience_seconds
        run = RunRecord.load(folder)
        if checkpoint.progress.is_final(run.total_steps, run.settings["patience"]):
            return
