"""`evaluate`, which scores a checkpoint of a stored run."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from data_io import user_datasets
from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from data_io.base.splits import VALIDATION, split_named
from data_io.dataset import Data
from data_io.pipeline import Plan
from data_io.sources import subsets
from data_io.sources.options import InputOptions
from data_io.sources.source import Source
from tasks.base import Task, has_own_input, row_format_of
from tasks.exhibits import Exhibit
from tasks.protocols import Reporting
from trainer.cluster import workers
from trainer.cluster.coordination import Cluster
from trainer.cluster.strategy import Hardware, connect
from trainer.engine.evaluation import intervals
from trainer.engine.evaluation.aggregation import Evaluation
from trainer.engine.input import own_input
from trainer.engine.input.sequences import open_rows_for
from trainer.engine.input.task_input import TaskInput, inspect_input
from trainer.engine.runners import Evaluator
from trainer.jobs.evaluate import scored_data, stored_model, task_changes
from trainer.jobs.evaluate.scored_data import OWN_VALIDATION, ScoredData
from trainer.jobs.setup import agreement, behaviour, pods
from trainer.jobs.setup.bad_examples import naming_bad_examples
from trainer.jobs.setup.reachability import require_reachable, require_reachable_cache
from trainer.jobs.setup.sources import adapt_dataset, data_identity
from trainer.model.building import preserving_global_state
from trainer.settings import Settings
from trainer.store import record
from trainer.store.checkpoints import Checkpoint, Checkpoints
from trainer.store.fingerprints import Behaviour
from trainer.store.history import VALIDATION_INPUT
from trainer.store.record import RunRecord

_MAX_EXAMPLES_SEARCHED_FOR_WRONG_LABELS = 20_000


@preserving_global_state()
def evaluate(
    task: Task,
    model_dir: str | os.PathLike[str],
    data: Data | None = None,
    *,
    split: str | None = None,
    checkpoint: str | int = "best",
    hardware: Hardware = Hardware(),  # noqa: B008
    encoding: str | None = None,
) -> dict[str, Any]:
    """Scores a checkpoint of a run. Each example counts exactly once, on any hardware.

    Args:
        task: The task that the run was trained with.
        model_dir: The run's folder.
        data: What to score. The default is the data that the run was trained and validated on.
        split: Which split of the data to score, such as "test". The default is validation.
            "validation/NAME" is one of the run's named validation sets.
        checkpoint: "best", "latest" or the number of a step.
        hardware: Where to run. It need not be what the run was trained on.
        encoding: How the text files of `data` were saved, if not as UTF-8.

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
    folder = record.resolve_model_dir(model_dir)
    chosen_checkpoint = Checkpoints(folder).choose(checkpoint)
    return Scorer(task, folder, data, split, connect(hardware), encoding).results(chosen_checkpoint)


class Scorer:
    """Scores any of a run's checkpoints on the same examples, with a model that is built once.

    Attributes:
        source: The examples. It is None if they come from a dataset.
        scored: A description of them for the user.
        trained_on: How many of them the run trained on, or None if that is not known.
    """

    def __init__(
        self,
        task: Task,
        folder: str,
        data: Data | None,
        split: str | None,
        cluster: Cluster,
        encoding: str | None = None,
    ) -> None:
        """Builds the model and opens the examples. The arguments are as for `evaluate`.

        Raises:
            UserError: If the task is not the run's, or the examples cannot be found or used.
        """
        self._task = task
        self._folder = folder
        self._encoding = encoding
        self._cluster = cluster
        with cluster.coordinating():
            self._run = run = RunRecord.load(folder)
            self._model = stored_model.rebuild_model(task, folder, run, cluster)

            split_name = split_named((split or VALIDATION).partition("/")[0]) or str(split)
            self.source, self.scored = self._find_examples(data, split, split_name)
            self._input = self._inspect_input(data, split_name)
            self._check_source(data)
            self.trained_on = scored_data.count_trained_on(task, run, folder, data, self.source)
            if not self._scores_own_validation:
                scored_data.warn_of_trained_groups(task, run, folder, self.source)

            self._behaviour = self._fingerprint_task(data)
            if cluster.workers > 1:
                examples = {VALIDATION_INPUT: behaviour.fingerprint_input(self._input)}
                agreement.require_same_evaluation(cluster, data_identity(self.source), examples)
        self._evaluator = self._make_evaluator(self.source)

    @property
    def model(self) -> Any:
        """The Keras model, with the weights that were scored last."""
        return self._model.network.model

    def score(self, checkpoint: Checkpoint, other_source: Source | None = None) -> Evaluation:
        """Evaluates a checkpoint on this scorer's examples, or on `other_source`.

        Raises:
            UserError: If the task no longer computes what it did when the checkpoint was trained.
        """
        evaluator = self._evaluator if other_source is None else self._make_evaluator(other_source)
        with self._cluster.coordinating(), naming_bad_examples(other_source or self.source):
            self._model.load(checkpoint)
            step = checkpoint.progress.step
            task_changes.require_unchanged(self._task, self._run, step, self._behaviour)
            return evaluator.run().require_finite()

    def results(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Scores a checkpoint, and returns the results as `evaluate` does."""
        evaluation = self.score(checkpoint)
        progress = checkpoint.progress
        uncertainty = intervals.bootstrap(self._task, evaluation, self._evaluator.source)
        return {
            "step": progress.step,
            **evaluation.metrics,
            "scored": self.scored,
            "trained_on": self.trained_on,
            "chose_checkpoint": self._scores_own_validation and progress.best_step == progress.step,
            "intervals": uncertainty.bounds,
            "groups": uncertainty.groups,
        }

    def report_sections(self, checkpoint: Checkpoint) -> Sequence[Exhibit]:
        """Scores a checkpoint, and returns the tables and plots of its report."""
        evaluation = self.score(checkpoint)
        source = self._evaluator.source
        uncertainty = intervals.bootstrap(self._task, evaluation, source)
        return report_sections(self._task, evaluation, source, uncertainty)

    def suspect_sections(self, checkpoint: Checkpoint, train: Source) -> Sequence[Exhibit]:
        """Returns report sections on the training examples that the model disagrees with most."""
        method = getattr(type(self._task), "suspect_exhibits", None)
        if method in (None, Reporting.suspect_exhibits):
            return []
        limit = _MAX_EXAMPLES_SEARCHED_FOR_WRONG_LABELS
        if len(train) > limit:
            say(f"Looking for wrong labels among {limit:,} of the training examples.")
            train = subsets.sample(train, limit)
        self._task.check(train)
        rows = open_rows_for(self._task, train)
        observed = self.score(checkpoint, rows).observed
        return with_defaults(self._task, Reporting).suspect_exhibits(observed, rows)

    @property
    def _scores_own_validation(self) -> bool:
        return self.scored == OWN_VALIDATION

    def _find_examples(self, data: Data | None, split: str | None, split_name: str) -> ScoredData:
        if isinstance(data, tf.data.Dataset):
            if split is not None:
                raise UserError("A tf.data.Dataset has no splits. Drop `split`.")
            user_datasets.require_an_end(data)
            return ScoredData(None, "the dataset given")

        task_reads_its_own_data = not self._run.schema.fields and has_own_input(self._task)
        if task_reads_its_own_data and data is not None:
            raise own_input.unused_data(self._task, "--data")
        if task_reads_its_own_data and split_name != VALIDATION:
            return ScoredData(None, f"the {split_name} split of the task's input_fn")
        with workers.sharing_data_work(self._cluster):
            return scored_data.find_examples(
                self._task, self._run, self._folder, data, split, self._encoding
            )

    def _inspect_input(self, data: Data | None, split_name: str) -> TaskInput:
        """Plans the input pipeline, and refuses one that would not give the examples asked for."""
        options = InputOptions()
        if self._cluster.remote_input:
            options = pods.fit_input_options(options)
        plan = Plan.for_evaluation(
            self.source,
            self._run.microbatch["size"],
            options,
            dataset=adapt_dataset(self._task, data) if isinstance(data, tf.data.Dataset) else None,
            split=split_name,
            run_seed=self._run.settings["seed"],
        )

        is_validation = split_name == VALIDATION
        try:
            with workers.sharing_data_work(self._cluster):
                task_input = inspect_input(self._task, plan)
        except (LookupError, FileNotFoundError):  # As when the task looks the split's name up.
            if is_validation:
                raise
            task_input = None
        if task_input is None:
            if is_validation:
                problem = "has no validation data. Pass --data or --split."
            else:
                problem = f"has no split '{split_name}'. Drop --split."
            raise UserError(f"The run in {self._folder} {problem}")

        if task_input.has_own_dataset:
            own_input.require_repeatable(task_input)
            if data is not None:
                own_input.require_use_of_data(task_input, "--data")
            elif not is_validation and own_input.ignores_data(task_input):
                own_input.require_split(task_input)
        return task_input

    def _check_source(self, data: Data | None) -> None:
        if self.source is None:
            return
        if data is None:
            data = self._run.eval_data or self._run.data
        is_on_pod = self._cluster.remote_input
        if row_format_of(self._task):
            require_reachable_cache(Settings(), remote_hosts=is_on_pod)
        else:
            require_reachable(self.source, Settings(), data, remote_hosts=is_on_pod)
        self.source.check()
        self._task.check(self.source)

    def _fingerprint_task(self, data: Data | None) -> Behaviour:
        """Fingerprints the task on the run's own validation data, whatever is being scored."""
        if self._scores_own_validation:
            validation = self.source
        else:
            validation = task_changes.validation_if_readable(self._task, self._run, self._folder)
        fingerprints = self._model.behaviour(validation)
        if not fingerprints:
            return fingerprints
        if self._scores_own_validation:
            fingerprints[VALIDATION_INPUT] = behaviour.fingerprint_input(self._input)
        elif self._input.has_own_dataset and data is None:
            fingerprints[VALIDATION_INPUT] = behaviour.fingerprint_validation_input(self._input)
        return fingerprints

    def _make_evaluator(self, source: Source | None) -> Evaluator:
        return Evaluator(
            task=self._task,
            network=self._model.network,
            strategy=self._cluster.strategy,
            plan=dataclasses.replace(self._input.plan, source=source),
            global_batch_size=int(self._run.settings["global_batch_size"]),
        )


def report_sections(
    task: Task, evaluation: Evaluation, source: Source | None, uncertainty: intervals.Intervals
) -> list[Exhibit]:
    """The tables and plots that a report shows of the best checkpoint's validation."""
    sections: list[Exhibit] = []
    if uncertainty.bounds:
        title = "Scores on the examples that also chose this checkpoint"
        sections.append(uncertainty.table(title, evaluation.metrics))
    sections += with_defaults(task, Reporting).exhibits(evaluation.observed, source)
    return sections
