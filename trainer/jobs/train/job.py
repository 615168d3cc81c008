"""The first stage of `train`: opening the data, and checking that every machine can reach it."""

import contextlib
import dataclasses
from collections.abc import Mapping

from data_io.base.errors import UserError
from data_io.base.json_values import json_round_trip
from data_io.dataset import Data, DataOptions
from data_io.hints import accepting_ambiguity
from data_io.storage import gfile
from tasks.base import Task, row_format_of
from trainer import validation_sets
from trainer.cluster import workers
from trainer.cluster.coordination import Cluster
from trainer.jobs.setup.reachability import require_reachable, require_reachable_cache
from trainer.jobs.setup.sources import (
    Sources,
    data_identity,
    data_path,
    leaves_out_trained,
    open_sources,
    with_default_data,
)
from trainer.jobs.setup.task_setup import rules_of, with_adapter_optimization
from trainer.jobs.train import initial_weights
from trainer.jobs.train.configuration import Configuration
from trainer.settings import Settings
from trainer.store import run_folder
from trainer.store.checkpoints import Checkpoints
from trainer.store.examples import RunExamples
from trainer.store.record import RunRecord
from trainer.validation_sets import EvalData


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """What `train` was asked to do, with the data opened."""

    task: Task
    data: Data | None
    eval_sets: Mapping[str, Data]  # As `validation_sets.by_split` gives them.
    sources: Sources
    examples: RunExamples | None
    folder: str
    settings: Settings
    cluster: Cluster
    configuration: Configuration

    @property
    def input_runs_elsewhere(self) -> bool:
        """Whether the input pipeline runs on a pod's hosts or in the tf.data service."""
        return bool(self.cluster.remote_input or self.settings.input.service)


def open_job(
    task: Task,
    data: Data | None,
    eval_data: EvalData | None,
    folder: str,
    settings: Settings,
    cluster: Cluster,
    configuration: Configuration,
) -> TrainingJob:
    """Opens the data. If `folder` holds a run, the data is read just as that run read it."""
    # Opening can take long, so these refusals come first.
    settings.replica_batch(cluster.replicas)
    configuration.require_place_in(folder)
    run_folder.require_ours(folder)

    stored_run = load_resumable_run(folder)
    settings = with_adapter_optimization(task, settings, stored_run)
    if stored_run:
        settings = _with_holdout_of(stored_run, settings)
    data, eval_data = with_default_data(task, data, eval_data)
    eval_sets = validation_sets.by_split(eval_data, settings.monitor)
    examples = RunExamples.load(folder) if stored_run else None
    with workers.sharing_data_work(cluster):
        with accepting_ambiguity() if stored_run else contextlib.nullcontext():
            sources = open_sources(task, data, eval_data, settings, stored_run, examples)
        examples = examples or _list_examples(task, sources, settings, stored_run)
        # Other data than the run's is refused later, together with any other differences.
        is_other_data = stored_run is not None and not _has_data(stored_run, sources)
        if (
            examples
            and leaves_out_trained(settings.data, rules_of(stored_run))
            and not is_other_data
        ):
            # A program that hands over training examples, or names one path twice, means just that.
            splits_that_may_overlap = [
                split
                for split in eval_sets
                if data_path(eval_sets[split]) in (None, data_path(data))
            ]
            sources = sources.without_trained(examples, splits_that_may_overlap)
    if sources.train is not None:
        task.schema = sources.train.schema

    job = TrainingJob(
        task=task,
        data=data,
        eval_sets=eval_sets,
        sources=sources,
        examples=examples,
        folder=folder,
        settings=settings,
        cluster=cluster,
        configuration=configuration,
    )
    _require_all_reachable(job)
    return job


def _has_data(run: RunRecord, sources: Sources) -> bool:
    return json_round_trip(data_identity(sources.train))["data"] == run.identity["data"]


def _with_holdout_of(run: RunRecord, settings: Settings) -> Settings:
    """Fills in how the run chose its validation examples, where this start does not say."""
    stored = run.stored_settings().data
    kept = {
        name: getattr(stored, name)
        for name in ("group", "holdout_by", "score_trained_examples")
        if getattr(settings.data, name) == getattr(DataOptions, name) != getattr(stored, name)
    }
    if not kept:
        return settings
    return dataclasses.replace(settings, data=dataclasses.replace(settings.data, **kept))


def _list_examples(
    task: Task, sources: Sources, settings: Settings, stored_run: RunRecord | None
) -> RunExamples | None:
    """A new run also counts as trained on the examples that its initial weights have seen."""
    if sources.train is not None:
        sources.train.check()
    examples = sources.examples(task)
    if not examples or not settings.init_from or stored_run:
        return examples
    inherited = initial_weights.examples_behind(settings.init_from)
    if examples.unlisted is None:
        return examples.with_those_of(inherited)
    # Such a run stores no digests, so a resume could not leave the same examples out.
    unseen_parts = filter(None, map(examples.unseen_part_of, sources.validations.values()))
    count = sum(map(inherited.count_in, unseen_parts)) if inherited else 0
    if count and not settings.data.score_trained_examples:
        raise UserError(
            f"{settings.init_from} was trained on {count:,} of the validation examples. Give "
            "others, or pass --score_trained_examples."
        )
    return examples


def load_resumable_run(folder: str) -> RunRecord | None:
    """Returns the record of the run in `folder`, if it has a checkpoint to resume from."""
    return RunRecord.load(folder) if Checkpoints(folder).steps() else None


def _require_all_reachable(job: TrainingJob) -> None:
    """Refuses a job in which other machines could not read or write what they must."""
    sources = job.sources
    is_on_pod = job.cluster.remote_input
    if sources.datasets and job.input_runs_elsewhere:
        raise UserError(
            "A tf.data.Dataset was made for this process, and a TPU pod or the tf.data service "
            "runs its input elsewhere. Make the dataset in the task's `input_fn`."
        )
    reads_cached_rows = row_format_of(job.task) is not None
    if reads_cached_rows:
        require_reachable_cache(job.settings, remote_hosts=is_on_pod)
    elif sources.train is not None:
        require_reachable(sources.train, job.settings, job.data, remote_hosts=is_on_pod)
    if not is_on_pod:
        return

    if not reads_cached_rows:
        for split, validation in sources.validations.items():
            data = job.eval_sets.get(split, job.data)
            require_reachable(validation, job.settings, data, remote_hosts=True)
    if job.settings.profile_steps and not gfile.is_in_gcs(job.folder):
        raise UserError(
            f"A pod's hosts write their own traces, and cannot reach {job.folder} on this machine. "
            "Put model_dir in a bucket, or drop --profile."
        )
