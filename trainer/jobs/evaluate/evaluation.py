"""Scoring the checkpoints of a run, once or as they appear."""

import dataclasses
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from data_io import pipeline, user_datasets
from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from data_io.base.splits import VALIDATION, split_named
from data_io.dataset import Data
from data_io.sources import holdout
from data_io.sources.source import InputOptions, Source
from tasks.base import Task, has_own_input
from tasks.exhibits import Exhibit
from tasks.protocols import (
    Reporting,
)
from trainer.cluster import workers
from trainer.cluster.strategy import Hardware, connect
from trainer.engine.evaluation import intervals
from trainer.engine.evaluation.aggregation import Evaluation
from trainer.engine.input import own_input
from trainer.engine.input.task_input import TaskInput, inspect_input
from trainer.engine.runners import Evaluator
from trainer.jobs.evaluate import scored_data, task_changes
from trainer.jobs.evaluate.scored_data import stored_sources
from trainer.jobs.setup import agreement, pods, sources
from trainer.jobs.setup.assembly import prepare_task
from trainer.model import building, model_info, tracing
from trainer.model.building import build_model
from trainer.model.layers import adapted_layers
from trainer.model.network import Network, trace_network
from trainer.model.reference_outputs import ModelProbe
from trainer.settings import Settings
from trainer.store import record
from trainer.store.checkpoints import Checkpoint, Checkpoints, Damaged
from trainer.store.fingerprints import Behaviour
from trainer.store.history import VALIDATION_INPUT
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


@building.preserving_global_state()
def evaluate(
    task: Task,
    model_dir: str | os.PathLike[str],
    data: Data | None = None,
    *,
    split: str | None = None,
    checkpoint: str | int = "best",
    hardware: Hardware = Hardware(),  # noqa: B008
) -> dict[str, Any]:
    """Scores a checkpoint of a run. Each example counts exactly once, on any hardware.

    Args:
        task: The task that the run was trained with.
        model_dir: The run's folder.
        data: What to score. The default is the data that the run was trained and validated on.
        split: Which split of the data to score, such as "test". The default is validation.
        checkpoint: "best", "latest" or the number of a step.
        hardware: Where to run. It need not be what the run was trained on.

    Returns:
        The metrics by name. Beside them, `step` is the checkpoint's, and `scored` describes the
        examples. `trained_on` counts those that are in the training data too, or is None if that
        is not known. `chose_checkpoint` says whether these examples made this checkpoint the best.
        `intervals` has the metrics' 95% intervals. If the examples are grouped, those come from
        resampling whole groups, which `groups` counts.

    Raises:
        UserError: If the checkpoint or the data cannot be found, or if the task no longer computes
            what it did when the checkpoint was trained.
    """
    folder = record.run_folder(model_dir)
    chosen = Checkpoints(folder).choose(checkpoint)
    return Scorer(task, folder, data, split, hardware).figures(chosen)


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A stored run's task and model, in float32."""

    task: Task
    run: RunRecord
    network: Network
    spec: pipeline.Batch
    probe: ModelProbe

    def load(self, checkpoint: Checkpoint) -> None:
        """Refuses a model that gives other outputs with these weights than it did."""
        checkpoint.load_into(self.network)
        self.probe.verify(checkpoint.proof, checkpoint.path)

    def behaviour(self, validation: Source | None) -> Behaviour:
        """Empty for a run that stored none to compare with."""
        if not self.run.history[-1].behaviour:
            return {}
        return task_changes.measure(
            self.task, self.network, self.spec, self.network.info, self.probe, validation
        )


def rebuild(
    task: Task, folder: str, run: RunRecord, strategy: tf.distribute.Strategy, device: str = "CPU"
) -> StoredModel:
    """With new weights. Refuses a task whose model has changed."""
    prepare_task(task, sources.Sources(), run)
    record.require_same(folder, run.identity, model_info.task_identity(task))
    pair = [tracing.spec_from_json(run.identity[name]) for name in ("features", "targets")]
    spec = stored = tracing.batch_spec(task, pair, batched=True)
    if features_of(task, run) is Features.PREPROCESSED:
        spec = tracing.preprocessed_spec(task)
        if has_own_input(task) and tracing.spec_to_json(spec.targets) != run.identity["targets"]:
            spec = spec._replace(targets=stored.targets)  # Its wrapper changes them, as mixup does.
    model = build_model(task, spec, strategy, seed=run.settings["seed"], rules=run.rules)
    adapted = run.adapted_layers.get("model", {})
    adapted_layers.restore(adapted_layers.in_model(model.layers), adapted)
    if run.frozen:
        model.freeze(run.frozen)
    network = trace_network(task, model, spec, strategy)
    record.require_same(folder, run.identity, network.info.identity)
    return StoredModel(task, run, network, spec, ModelProbe(network, spec, strategy, device))


def features_of(task: Task, run: RunRecord) -> Features:
    if run.features is Features.UNKNOWN:  # That version took every `input_fn` for the task's own.
        return Features.OWN if has_own_input(task) else Features.PREPROCESSED
    return run.features


class Scorer:
    def __init__(
        self, task: Task, folder: str, data: Data | None, split: str | None, hardware: Hardware
    ) -> None:
        self._task, self._cluster = task, (cluster := connect(hardware))
        self.source: Source | None
        with cluster.coordinating():
            run = RunRecord.load(folder)
            self._model = rebuild(task, folder, run, cluster.strategy, cluster.device)
            feed = self._open(run, folder, data, split)
            is_own = self.scored == scored_data.OWN
            if self.source is not None:
                given = (run.eval_data or run.data) if data is None else data
                sources.require_reachable(self.source, Settings(), given, cluster.remote_input)
                self.source.check()
                task.check(self.source)
            self.trained_on = scored_data.trained_on(task, run, folder, data, self.source)
            if not is_own:
                scored_data.warn_of_seen_groups(task, run, folder, self.source)
            validation = (
                self.source if is_own else task_changes.validation_if_readable(task, run, folder)
            )
            self._behaviour = self._model.behaviour(validation)
            if is_own and self._behaviour:
                self._behaviour[VALIDATION_INPUT] = task_changes.of_input(feed)
            elif self._behaviour and feed.has_own_dataset and data is None:
                self._behaviour[VALIDATION_INPUT] = task_changes.of_validation_input(feed)
            if cluster.workers > 1:
                examples = {VALIDATION_INPUT: task_changes.of_input(feed)}
                agreement.require_same_evaluation(cluster, sources.identity(self.source), examples)
        self._plan, self._global_batch = feed.plan, int(run.settings["global_batch_size"])
        self._evaluator = self._evaluator_of(self.source)

    def _open(self, run: RunRecord, folder: str, data: Data | None, split: str | None) -> TaskInput:
        """Finds the examples to score, and sets `source` and `scored`."""
        task, cluster, dataset = self._task, self._cluster, None
        split_name = split_named(split or VALIDATION) or str(split)
        reads_own_data = not run.schema.fields
        if isinstance(data, tf.data.Dataset):
            if split is not None:
                raise UserError("A tf.data.Dataset has no splits. Drop `split`.")
            user_datasets.require_an_end(data)
            dataset = sources.as_batches(task, data)
            self.source, self.scored = None, "the dataset given"
        elif reads_own_data and has_own_input(task) and data is not None:
            raise own_input.unused_data(task, "--data")
        elif reads_own_data and has_own_input(task) and split_name != VALIDATION:
            self.source, self.scored = None, f"the {split_name} split of the task's input_fn"
        else:
            with workers.sharing_the_cache(cluster):
                self.source, self.scored = scored_data.find(task, run, folder, data, split)
        options = pods.input_options(InputOptions()) if cluster.remote_input else InputOptions()
        plan = pipeline.Plan.for_evaluation(
            self.source,
            run.microbatch["size"],
            options,
            dataset=dataset,
            split=split_name,
            run_seed=run.settings["seed"],
        )
        try:
            feed = inspect_input(task, plan)
        except (LookupError, FileNotFoundError):  # As when the task looks the split's name up.
            if split_name == VALIDATION:
                raise
            feed = None
        if feed is None:
            if split_name != VALIDATION:
                raise UserError(f"The run in {folder} has no split '{split_name}'. Drop --split.")
            raise UserError(f"The run in {folder} has no validation data. Pass --data or --split.")
        if feed.has_own_dataset:
            own_input.require_repeatable(feed)
            if data is not None:
                own_input.require_use_of_data(feed, "--data")
            if data is None and split_name != VALIDATION and own_input.ignores_data(feed):
                own_input.require_split(feed)
        return feed

    def _evaluator_of(self, source: Source | None) -> Evaluator:
        return Evaluator(
            task=self._task,
            network=self._model.network,
            strategy=self._cluster.strategy,
            plan=dataclasses.replace(self._plan, source=source),
            global_batch_size=self._global_batch,
        )

    def exhibits(self, checkpoint: Checkpoint) -> Sequence[Exhibit]:
        return exhibits_of(self._task, self.score(checkpoint), self._evaluator.source)[0]

    def suspects(self, checkpoint: Checkpoint, train: Source) -> Sequence[Exhibit]:
        """The training examples that the model disagrees with most."""
        if getattr(type(self._task), "suspect_exhibits", None) in (
            None,
            Reporting.suspect_exhibits,
        ):
            return []
        if len(train) > _MOST_SUSPECTED:
            say(f"Looking for wrong labels among {_MOST_SUSPECTED:,} of the training examples.")
            train = holdout.sample(train, _MOST_SUSPECTED)
        self._task.check(train)
        return with_defaults(self._task, Reporting).suspect_exhibits(
            self.score(checkpoint, train).observed, train
        )

    def score(self, checkpoint: Checkpoint, other: Source | None = None) -> Evaluation:
        evaluator = self._evaluator if other is None else self._evaluator_of(other)
        with (
            self._cluster.coordinating(),
            sources.naming_bad_examples(sources.Sources(None, other or self.source)),
        ):
            self._model.load(checkpoint)
            step = checkpoint.progress.step
            task_changes.require_unchanged(self._task, self._model.run, step, self._behaviour)
            return evaluator.run().require_finite()

    def figures(self, checkpoint: Checkpoint) -> dict[str, Any]:
        evaluation, progress = self.score(checkpoint), checkpoint.progress
        found = intervals.bootstrap(self._task, evaluation, self._evaluator.source)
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
    found = intervals.bootstrap(task, evaluation, source)
    scores = found.table(
        "Scores on the examples that also chose this checkpoint", evaluation.figures
    )
    return [
        *[scores] * bool(found.bounds),
        *with_defaults(task, Reporting).exhibits(evaluation.observed, source),
    ], found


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
