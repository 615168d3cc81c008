"""`train`, which starts or resumes a run in its folder."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence

from data_io.base.console import say
from data_io.dataset import Data
from data_io.order import Bucketed
from data_io.storage import files
from tasks.base import Task
from trainer import validation_sets
from trainer.cluster import roles, workers
from trainer.cluster.peak_flops import peak_flops_per_second
from trainer.cluster.signals import StopRequest
from trainer.cluster.strategy import Hardware, connect
from trainer.engine import determinism
from trainer.engine.evaluation import intervals
from trainer.engine.evaluation.aggregation import Evaluation
from trainer.engine.hooks.calls import HookRunner, name_hooks
from trainer.engine.hooks.events import Hook, HookedRun
from trainer.engine.input import file_caches
from trainer.engine.input.resumable_iterator import ResumableIterator
from trainer.engine.loop import Loop
from trainer.engine.loop_schedule import LoopSchedule
from trainer.engine.performance.profiling import Profiler
from trainer.engine.run_log import RunLog
from trainer.engine.saving import Saver
from trainer.engine.spikes.divergence import DivergenceDetector
from trainer.jobs.evaluate.evaluation import report_sections
from trainer.jobs.evaluate.loading import ModelCopy
from trainer.jobs.setup import memory
from trainer.jobs.setup.assembly import Assembly, assemble
from trainer.jobs.setup.bad_examples import naming_bad_examples
from trainer.jobs.train import announcements, evaluator_role, initial_weights, resume
from trainer.jobs.train.branch_target import BranchTarget
from trainer.jobs.train.configuration import Configuration
from trainer.jobs.train.job import TrainingJob, open_job
from trainer.jobs.train.outcome import Outcome
from trainer.jobs.train.start import Start, checked_identity, prepare_start, read_folder
from trainer.model.building import preserving_global_state
from trainer.reporting import report
from trainer.reporting.log import ChiefLog, FlopCounts
from trainer.settings import Settings
from trainer.store import record, run_folder, unlogged_steps
from trainer.store.checkpoints import Checkpoints
from trainer.store.iterator_states import IteratorStates
from trainer.store.record import RunRecord
from trainer.validation_sets import EvalData


@preserving_global_state()
def train(
    task: Task,
    data: Data | None,
    model_dir: str | os.PathLike[str],
    settings: Settings,
    *,
    eval_data: EvalData | None = None,
    hardware: Hardware = Hardware(),  # noqa: B008
    hooks: Sequence[Hook] = (),
    configuration: Configuration = Configuration(),  # noqa: B008
    branch_target: BranchTarget | None = None,
) -> Outcome:
    """Trains a task, evaluates it as it goes, and writes a report. Call it again to resume.

    Until all checks have passed, `model_dir` gets nothing but a lock. A run that is already
    finished trains no further, and gives the same outcome again. If TF_CONFIG makes this process an
    evaluator, it trains nothing, and prints the scores of each checkpoint until the run ends.

    Args:
        task: What to train: the model, the preprocessing, the losses and the metrics.
        data: A path, a DataFrame, a dict of arrays or a `tf.data.Dataset`. Pass None for a task
            that reads its own data in `input_fn`.
        model_dir: The run's folder, on this machine or in a bucket. If it holds a checkpoint, the
            run goes on from the newest one.
        settings: The run's length, batch size, optimizer and so on.
        eval_data: What to validate on. The default is the validation split of `data`, or else a
            part that is held out from training. A dict of names and data gives several sets.
        hardware: Where to run. The default is to use what this machine or its cluster has.
        hooks: Functions to call after each loop of steps, evaluation and save, and at the end.
        configuration: How the command line keeps its gin config with the run. A Python program
            leaves it out.
        branch_target: For the use of `branch`.

    Returns:
        The model with the best checkpoint's weights, and that checkpoint's validation metrics.

    Raises:
        UserError: If the task, the data or the settings cannot be used, or if `model_dir` holds a
            different run. The message names the cause and the fix.
        StorageError: If a file cannot be read or written.
        Diverged: If a loss, a gradient or a weight is not finite.
        Stopped: If a signal stopped the run. It has been saved, and can be resumed.
    """
    started_at = configuration.started_at or time.monotonic()
    folder = record.resolve_model_dir(model_dir)
    named_hooks = name_hooks(hooks)
    if settings.bitwise:
        determinism.fix_thread_count()
    cluster = connect(hardware)
    if settings.bitwise and cluster.device == "CPU":
        determinism.require_fixed_thread_count()
    say(announcements.describe_hardware(cluster))
    if roles.is_evaluator():
        eval_sets = validation_sets.by_split(eval_data, settings.monitor)
        return evaluator_role.follow_run(task, data, eval_sets, folder, cluster)

    with contextlib.ExitStack() as stack:
        stack.enter_context(cluster.coordinating())
        stack.callback(file_caches.remove_all)

        # Open the data, and see what the folder holds.
        job = open_job(task, data, eval_data, folder, settings, cluster, configuration)
        refusal = f"Another trainer is using {folder}. Stop it, or choose another model_dir."
        stack.enter_context(workers.locking(cluster, folder, refusal))
        stored = read_folder(folder)
        identity = checked_identity(job, stored)

        # Build the model and the optimizers.
        initialize = None if stored.run else initial_weights.initializer(task, settings.init_from)
        assembly = assemble(task, job.sources, job.settings, cluster, stored.run, initialize)

        # Restore the stored run, and check this job against it.
        start = prepare_start(job, assembly, stored, identity, named_hooks, branch_target)

        # The job is accepted, so the chief may now write to the folder.
        log = _record_start(job, assembly, start, started_at) if cluster.is_chief else RunLog()
        stack.callback(log.close)
        if cluster.is_chief:
            configuration.mention_unread()

        # Train, evaluate and save until the run ends.
        loop = _make_loop(job, assembly, start, log, named_hooks, branch_target)
        _announce_start(assembly, loop, start.run)
        stack.enter_context(loop.hooks.reporting_failure(lambda: loop.progress))
        stack.enter_context(_explaining_failures(job, assembly, loop))
        with StopRequest() as stop:
            loop.run(stop)

        # Load the best checkpoint, and write the report. A branch is not at its end.
        if branch_target:
            cluster.barrier()  # After it, the chief has saved.
            outcome = Outcome(assembly.network.model, loop.progress.step, None, {})
        else:
            outcome = _conclude(folder, assembly, loop, start.run)
        cluster.wait_before_exit()
        return outcome


def _record_start(job: TrainingJob, assembly: Assembly, start: Start, started_at: float) -> RunLog:
    """Clears away what is ahead of the starting step, saves the record, and opens the log."""
    folder = job.folder
    step = start.progress.step
    files.remove_partial(folder)
    if start.replaces_emptied_run:
        old_log_folder = run_folder.set_aside(folder)
        say(f"The run has no checkpoint left. Its log is kept in {old_log_folder}.")
    Checkpoints(folder).set_aside_after(step)
    IteratorStates(folder).remove_after(step)

    start.run.save(folder)
    if start.unsaved_examples:
        start.unsaved_examples.save(folder)
    if start.is_idle:
        return RunLog()
    job.configuration.save(folder)
    network = assembly.network
    peak = peak_flops_per_second(job.cluster, network.precision)
    # The count is for rows of the full length, which buckets seldom have.
    flops = None if isinstance(assembly.order, Bucketed) else network.info.flops_per_example
    return ChiefLog(
        folder,
        step,
        start.run.total_steps,
        start.run.settings["global_batch_size"],
        start.progress.needs_evaluation,
        started_at,
        FlopCounts(flops, peak),
    )


def _make_loop(
    job: TrainingJob,
    assembly: Assembly,
    start: Start,
    log: RunLog,
    hooks: Mapping[str, Hook],
    branch_target: BranchTarget | None,
) -> Loop:
    folder = job.folder
    cluster = job.cluster
    state = assembly.state
    schedule = LoopSchedule(
        assembly.settings,
        assembly.total_steps,
        branch_target.last_step if branch_target else None,
    )
    hooked_run = HookedRun(
        folder, start.run, state, log, ModelCopy(job.task, folder, start.run, state)
    )
    names_at = assembly.names_at if assembly.training_input.keeps_order else None
    profiled_steps = (0, 0) if branch_target else schedule.profiled_steps
    iterator = _resumable_iterator(job, assembly, start)
    runner = assembly.trainer(start.progress.step, iterator, last_step=assembly.total_steps)
    if start.run.parent:
        runner.unlogged_steps = unlogged_steps.load(folder, start.progress.step)
    checkpoints_to_keep = start.run.settings["keep_checkpoints"]
    return Loop(
        schedule=schedule,
        monitor=start.run.monitor,
        cluster=cluster,
        trainer=runner,
        evaluators=start.evaluators,
        divergence_detector=DivergenceDetector(
            state, assembly.settings.global_batch_size, assembly.total_steps, names_at
        ),
        saver=Saver(state, folder, checkpoints_to_keep, cluster, assembly.probe, log, iterator),
        log=log,
        profiler=Profiler(cluster, folder, *profiled_steps),
        hooks=HookRunner(hooks, cluster, hooked_run),
        progress=start.progress,
    )


def _resumable_iterator(
    job: TrainingJob, assembly: Assembly, start: Start
) -> ResumableIterator | None:
    """Returns an iterator whose state is saved with each checkpoint, for input that cannot seek.

    Other input needs none, since the step alone says where to go on. Input that runs on other
    machines cannot have one, and skips ahead to that place.
    """
    training_input = assembly.training_input
    if start.is_idle or job.input_runs_elsewhere or not training_input.plan.skips_to_start:
        return None
    step = start.progress.step
    saved_state = IteratorStates(job.folder).load(step, job.cluster.index)
    batches_per_step = 1 if assembly.network.reuses_batches else assembly.microbatch_count
    plan = assembly.plan(step)
    return ResumableIterator(training_input, plan, job.cluster, saved_state, batches_per_step)


def _announce_start(assembly: Assembly, loop: Loop, run: RunRecord) -> None:
    if assembly.cluster.is_chief:
        for line in announcements.describe_start(assembly, loop, run.history[-1].trained_on):
            say(line)


@contextlib.contextmanager
def _explaining_failures(job: TrainingJob, assembly: Assembly, loop: Loop) -> Iterator[None]:
    """Turns TensorFlow's errors about memory and input into ones with a cause and a fix."""

    def positions_in_flight() -> range:
        batch_size = job.settings.global_batch_size
        first = loop.progress.step * batch_size
        return range(first, first + job.settings.steps_per_loop * batch_size)

    with (
        memory.explaining_out_of_memory(assembly.microbatch_size),
        naming_bad_examples(
            *job.sources.validations.values(),
            train=assembly.training_input.source,
            order=assembly.order,
            positions_in_flight=positions_in_flight,
        ),
    ):
        yield


def _conclude(folder: str, assembly: Assembly, loop: Loop, run: RunRecord) -> Outcome:
    """Leaves the best weights in the model, writes the report, and calls the hooks a last time."""
    cluster = assembly.cluster
    store = Checkpoints(folder)
    loop.log.flush()
    loop.log.stop_clock()
    cluster.barrier()  # After it, the chief has saved.

    progress = resume.with_sound_best(folder, loop.progress, run.history)
    best = store.choose(progress.best_step or "latest")
    saved_progress = store.read_progress(progress.step)
    if cluster.is_chief and saved_progress.best_step != progress.best_step:
        store.amend(progress)
    best.load_into(assembly.network)
    assembly.state.averages.copy_from_weights()  # So that an evaluation uses the loaded weights.

    evaluation = loop.best_evaluation if progress.best_step == loop.progress.best_step else None
    if evaluation is None and loop.evaluator:
        evaluation = loop.evaluator.run().require_finite()
    loop.progress = progress
    if cluster.is_chief:
        if reason := announcements.describe_early_stop(progress, assembly.total_steps):
            say(reason)
        _write_report(folder, assembly.task, loop, run, best.progress.step, evaluation)

    metrics = evaluation.metrics if evaluation else {}
    loop.end(metrics)
    return Outcome(assembly.network.model, progress.step, progress.best_step, metrics)


def _write_report(
    folder: str, task: Task, loop: Loop, run: RunRecord, step: int, evaluation: Evaluation | None
) -> None:
    """Writes the report on the checkpoint of `step`, and prints the run's last line."""
    sections = []
    sentences = ["Done."]
    if evaluation:
        source = loop.evaluator.source if loop.evaluator else None
        uncertainty = intervals.bootstrap(task, evaluation, source)
        sections = report_sections(task, evaluation, source, uncertainty)
        metric = loop.monitor.name
        value = evaluation.metrics.get(metric)
        sentences += announcements.describe_best(metric, value, step, uncertainty)
    if trained_on := run.history[-1].trained_on:
        sentences.append(f"It was trained on {trained_on:,} of those examples.")
    path = report.write(folder, step, sections)
    say(f"{' '.join(sentences)} Report: {path}")
