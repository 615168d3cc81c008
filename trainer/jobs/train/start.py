"""All that a start works out and checks, before it writes anything to the run's folder."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from data_io.base.errors import UserError
from data_io.base.json_values import json_round_trip
from data_io.base.optional import with_defaults
from tasks.base import Task
from tasks.protocols import KerasMetrics
from trainer import validation_sets
from trainer.engine.hooks.calls import refuse_evaluation_hooks
from trainer.engine.hooks.events import Hook
from trainer.engine.hooks.states import match_states_to_hooks
from trainer.engine.input import own_input
from trainer.engine.runners import Evaluator
from trainer.jobs.setup import agreement, memory
from trainer.jobs.setup.assembly import Assembly
from trainer.jobs.setup.bad_examples import naming_bad_examples
from trainer.jobs.setup.sources import data_identity
from trainer.jobs.train import resume, run_description
from trainer.jobs.train.branch_target import BranchTarget, require_whole_branch
from trainer.jobs.train.job import TrainingJob, load_resumable_run
from trainer.store import history, record, run_folder
from trainer.store.examples import RunExamples
from trainer.store.metrics import read_lines
from trainer.store.progress import Progress
from trainer.store.record import Parent, RunRecord


@dataclasses.dataclass(frozen=True)
class FolderContents:
    """What earlier starts have left in the run's folder."""

    run: RunRecord | None  # Only if it has a checkpoint to resume from.
    examples: RunExamples | None  # Of that run.
    emptied_run: RunRecord | None  # A run whose checkpoints have all been deleted.
    unsaved_run: RunRecord | None = None  # One that was killed, or failed, before its first save.


@dataclasses.dataclass(frozen=True)
class Start:
    """Where this start begins, and what it is to write to the run's folder."""

    evaluators: Mapping[str, Evaluator]
    progress: Progress
    run: RunRecord
    unsaved_examples: RunExamples | None
    is_idle: bool  # The run is over, so its record, config and log stay as they are.
    replaces_emptied_run: bool


def read_folder(folder: str) -> FolderContents:
    """Call it with the folder locked, so that no other trainer changes what it returns."""
    if run := load_resumable_run(folder):
        return FolderContents(run, RunExamples.load(folder), emptied_run=None)
    if emptied_run := run_folder.run_that_lost_its_checkpoints(folder):
        return FolderContents(None, None, emptied_run)
    with contextlib.suppress(UserError):  # There is none.
        return FolderContents(None, None, None, unsaved_run=RunRecord.load(folder))
    return FolderContents(None, None, None)


def checked_identity(job: TrainingJob, stored: FolderContents) -> dict[str, Any]:
    """Returns the job's identity, having checked that all workers and any stored run share it."""
    identity = run_description.job_identity(job.task, job.sources, job.settings)
    validation_identity = data_identity(job.sources.validation)
    validation_identity |= run_description.other_validations_identity(job.sources)
    agreement.require_same_job(job.cluster, job.settings, identity, validation_identity)
    if run := stored.run or stored.emptied_run:
        record.require_same(job.folder, run.identity, identity)
    return identity


def prepare_start(
    job: TrainingJob,
    assembly: Assembly,
    stored: FolderContents,
    identity: dict[str, Any],
    hooks: Mapping[str, Hook],
    branch_target: BranchTarget | None,
) -> Start:
    """Restores the stored run if there is one, and makes the last checks before training.

    Raises:
        UserError: If the run could not be evaluated, if the workers disagree, or if the changes
            since the last start cannot be applied.
    """
    folder = job.folder
    progress = resume.restore(folder, assembly, stored.run) if stored.run else Progress()
    evaluators = assembly.evaluators()
    evaluator = next(iter(evaluators.values()), None)  # It picks the best checkpoint.
    _require_sound_evaluation(job, assembly, list(evaluators.values()))
    if stored.run:
        is_owed = resume.owes_evaluation(folder, progress, assembly.total_steps)
        progress = dataclasses.replace(progress, needs_evaluation=is_owed and evaluator is not None)

    # Describe the run as it is from now on.
    fingerprints = run_description.fingerprint_run(assembly, evaluator)
    period = run_description.new_period(
        assembly,
        progress,
        configured_values=job.configuration.values(),
        examples=job.examples,
        fingerprints=fingerprints,
    )
    if branch_target:
        branch_target.require_as_in_parent(assembly, period)
    elif earlier := stored.run or stored.emptied_run or stored.unsaved_run:
        require_whole_branch(folder, earlier.parent, progress.step)
    if stored.run:
        period = period.following(resume.last_saved_period(stored.run, period))
    run = run_description.new_record(
        assembly,
        identity,
        history.extend_history(stored.run.history if stored.run else [], period),
        data=job.data,
        eval_sets=job.eval_sets,
        stored_run=stored.run,
        evaluator=evaluator,
    )
    run.id, run.parent = _id_and_parent(run, stored, branch_target)
    if stored.run:
        run.initial_weight_norms = stored.run.initial_weight_norms
    else:
        run.initial_weight_norms = run_description.weight_norms(assembly)
    agreement.require_same_run(assembly, run, fingerprints, progress.step)

    # Compare it with the run as it was.
    is_idle = False
    if stored.run:
        resumed = resume.Resume(folder, assembly, stored.run, progress, period)
        progress = resumed.accept_changes(run.history)
        is_idle = resumed.is_idle
        if is_idle:
            run = _idle_record(stored.run, run, period)
    if not is_idle:
        run.starts.append(progress.step)

    if evaluator is None:
        refuse_evaluation_hooks(hooks)
    return Start(
        evaluators=evaluators,
        progress=match_states_to_hooks(progress.with_criterion(period.best_criterion), hooks),
        run=run,
        unsaved_examples=None if stored.examples else job.examples,
        is_idle=is_idle,
        replaces_emptied_run=stored.emptied_run is not None,
    )


def _id_and_parent(
    run: RunRecord, stored: FolderContents, branch_target: BranchTarget | None
) -> tuple[str, Parent | None]:
    """A run keeps its id from its very first start on, even if that saved no checkpoint."""
    earlier = stored.run
    if stored.unsaved_run and stored.unsaved_run.identity == json_round_trip(run.identity):
        earlier = stored.unsaved_run
    run_id = earlier.id if earlier and earlier.id else record.new_id()
    if branch_target:
        return run_id, branch_target.parent
    return run_id, stored.run.parent if stored.run else None


def _idle_record(stored_run: RunRecord, new_run: RunRecord, period: history.Period) -> RunRecord:
    """A finished run's record takes only the data's new place, and what no step depends on."""
    *earlier_periods, last_period = stored_run.history
    return dataclasses.replace(
        stored_run,
        data=new_run.data,
        eval_data=new_run.eval_data,
        named_eval_data=new_run.named_eval_data,
        id=new_run.id,
        history=[*earlier_periods, history.merge_periods(last_period, period)],
    )


def _require_sound_evaluation(
    job: TrainingJob, assembly: Assembly, evaluators: Sequence[Evaluator]
) -> None:
    """Refuses now what would otherwise fail or mislead at the first evaluation."""
    if not evaluators:
        return
    for evaluator in evaluators:
        if evaluator.feed and evaluator.feed.has_own_dataset:
            own_input.require_repeatable(evaluator.feed)
            if job.eval_sets:
                own_input.require_use_of_data(evaluator.feed, "--eval_data")
    with (
        memory.explaining_out_of_memory(assembly.microbatch_size),
        naming_bad_examples(job.sources.validation),
    ):
        if assembly.network.adapter:
            evaluators[0].trace()
        _require_monitored_metric(job.folder, assembly, evaluators[0])


def _require_monitored_metric(folder: str, assembly: Assembly, evaluator: Evaluator) -> None:
    """Only an evaluation shows what `summarize` gives, so a new name in the settings costs one."""
    task = assembly.task
    monitor = run_description.monitor_of(assembly)
    known_names = _known_metric_names(assembly)
    if type(task).summarize is Task.summarize:
        # The names of the sets are for the suggestion, in case one of those is misspelt.
        set_names = filter(None, map(validation_sets.name_of, assembly.sources.validation_splits))
        monitor.require_among({*known_names, *(f"{x}/{y}" for x in set_names for y in known_names)})
    elif monitor.name not in known_names and monitor.name != task.monitor:
        split = assembly.sources.validation_splits[0]
        logged = [line for line in read_lines(folder) if line["split"] == split]
        is_logged = bool(logged) and monitor.name in logged[-1]
        metrics = logged[-1] if is_logged else evaluator.run().require_finite().metrics
        monitor.rank(metrics)  # It refuses a metric that is missing, or is not a number.


def _known_metric_names(assembly: Assembly) -> set[str]:
    network = assembly.network
    keras_metrics = with_defaults(assembly.task, KerasMetrics).keras_metrics()
    candidates = ["step", "examples", *network.info.training_metrics, *keras_metrics]
    names = {name for name in candidates if name.isprintable()}
    if network.inference_facts.has_model_losses:
        names.add("model_loss")
    return names
