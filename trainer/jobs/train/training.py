"""Starting or resuming a run in its folder."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.dataset import Data
from data_io.hints import accepting_doubts
from data_io.storage import files, remote
from tasks.base import Task
from trainer.cluster import workers
from trainer.cluster.signals import StopRequest
from trainer.cluster.strategy import Cluster, Hardware, connect
from trainer.engine.evaluation import intervals
from trainer.engine.hook_states import match_states_to_hooks
from trainer.engine.hooks import (
    Hook,
    HookRunner,
    describe_rate_adjustments,
    name_hooks,
    refuse_evaluation_hooks,
)
from trainer.engine.input import file_caches
from trainer.engine.input.resumable_iterator import ResumableIterator
from trainer.engine.loop import Loop
from trainer.engine.loop_schedule import LoopSchedule
from trainer.engine.profiling import Profiler
from trainer.engine.run_log import RunLog
from trainer.engine.saving import Saver
from trainer.jobs.evaluate import loading
from trainer.jobs.evaluate.evaluation import exhibits_of
from trainer.jobs.setup import memory, sources
from trainer.jobs.setup.assembly import Assembly, settings_for
from trainer.jobs.train import resuming, starting
from trainer.model.building import preserving_global_state
from trainer.reporting import report
from trainer.reporting.log import ChiefLog
from trainer.settings import Settings
from trainer.store import record, run_folder
from trainer.store.checkpoints import Checkpoints
from trainer.store.examples import Examples
from trainer.store.iterator_states import IteratorStates
from trainer.store.record import RunRecord


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What `train` returns.

    Attributes:
        model: The Keras model, with the best checkpoint's weights. `export` writes the same ones.
        step: The last step that was trained.
        best_step: The step of the best checkpoint, or None if none was evaluated.
        metrics: The best checkpoint's validation metrics. It is empty without validation data.
    """

    model: Any  # With the best checkpoint's weights, which are those that `export` writes.
    step: int  # The last one.
    best_step: int | None
    metrics: dict[str, Any]  # The best checkpoint's validation figures.


@preserving_global_state()
def train(
    task: Task,
    data: Data | None,
    model_dir: str | os.PathLike[str],
    settings: Settings,
    *,
    eval_data: Data | None = None,
    hardware: Hardware = Hardware(),  # noqa: B008
    hooks: Sequence[Hook] = (),
    on_start: Callable[[str], None] | None = None,
    configuration: starting.Configuration = starting.Configuration(),  # noqa: B008
) -> Outcome:
    """Trains a task, evaluates it as it goes, and writes a report. Call it again to resume.

    Everything is checked before anything is written to `model_dir`. A run that is already
    finished trains no further, and gives the same outcome again.

    Args:
        task: What to train: the model, the preprocessing, the losses and the metrics.
        data: A path, a DataFrame, a dict of arrays or a `tf.data.Dataset`. Pass None for a task
            that reads its own data in `input_fn`.
        model_dir: The run's folder, on this machine or in a bucket. If it holds a checkpoint, the
            run goes on from the newest one.
        settings: The run's length, batch size, optimizer and so on.
        eval_data: What to validate on. The default is the validation split of `data`, or else a
            part that is held out from training.
        hardware: Where to run. The default is to use what this machine or its cluster has.
        hooks: Functions to call after each loop of steps, evaluation and save, and at the end.
        on_start: The command line's callback. The chief calls it with the run's folder, once the
            run has been accepted.
        configuration: How the command line keeps its gin config with the run. A Python program
            leaves it out.

    Returns:
        The model with the best checkpoint's weights, and that checkpoint's validation metrics.

    Raises:
        UserError: If the task, the data or the settings cannot be used, or if `model_dir` holds a
            different run. The message names the cause and the fix.
        StorageError: If a file cannot be read or written.
        Diverged: If a loss, a gradient or a weight is not finite.
        Stopped: If a signal stopped the run. It has been saved, and can be resumed.
    """
    folder, named_hooks, cluster = (
        record.run_folder(model_dir),
        name_hooks(hooks),
        connect(hardware),
    )
    say("; this is ".join(filter(None, [f"Running on {cluster.description}", cluster.role])))
    with contextlib.ExitStack() as stack:
        stack.enter_context(cluster.coordinating())
        stack.callback(file_caches.remove_all)
        settings.replica_batch(cluster.replicas)
        configuration.require_place_in(folder)
        run_folder.require_ours(folder)
        earlier = RunRecord.load(folder) if Checkpoints(folder).steps() else None
        settings = settings_for(task, settings, earlier)
        data, eval_data = sources.or_own(task, data, eval_data)
        with workers.sharing_the_cache(cluster):
            opened = _open_sources(task, data, eval_data, folder, settings, earlier)
        _require_reachable(opened, data, eval_data, folder, settings, cluster)
        if cluster.is_chief:
            refusal = f"Another trainer is using {folder}. Stop it, or choose another model_dir."
            stack.enter_context(files.locked(folder, refusal))
        workers.require_shared(cluster, folder)
        start = starting.prepare(
            task, opened, (data, eval_data), folder, settings, cluster, configuration
        )
        parts, run, progress = start.parts, start.run, start.progress
        if start.evaluator is None:
            refuse_evaluation_hooks(named_hooks)
        progress = match_states_to_hooks(progress, named_hooks)

        log = _open_folder(folder, start, configuration) if cluster.is_chief else RunLog()
        stack.callback(log.close)
        if on_start and cluster.is_chief:
            on_start(folder)
        timetable = LoopSchedule(parts.settings, parts.total_steps)
        model = loading.Twin(task, folder, run, parts.state)
        iterator = _resumable_iterator(parts, folder, progress.step, start.is_idle)
        keep = run.settings["keep_checkpoints"]
        loop = Loop(
            schedule=timetable,
            monitor=run.monitor,
            cluster=cluster,
            trainer=parts.trainer(progress.step, iterator, last_step=parts.total_steps),
            evaluator=start.evaluator,
            saver=Saver(parts.state, folder, keep, cluster, parts.probe, log, iterator),
            log=log,
            profiler=Profiler(cluster, folder, *timetable.profiled_steps),
            hooks=HookRunner(named_hooks, cluster, parts.state, log, parts.total_steps, model),
            progress=progress,
        )
        _announce(parts, loop, run.history[-1].trained_on)

        def in_flight() -> range:
            step, batch = loop.progress.step, settings.global_batch_size
            return range(step * batch, (step + settings.steps_per_loop) * batch)

        with (
            memory.advising(parts.microbatch),
            sources.naming_bad_examples(parts.sources, parts.order, in_flight),
        ):
            with StopRequest() as stop:
                loop.run(stop)
            return _conclude(folder, parts, loop, run)


def _open_sources(
    task: Task,
    data: Data | None,
    eval_data: Data | None,
    folder: str,
    settings: Settings,
    earlier: RunRecord | None,
) -> sources.Sources:
    if earlier is None:
        return sources.open_sources(task, data, eval_data, settings)
    with accepting_doubts():
        return sources.open_sources(
            task, data, eval_data, settings, earlier.rules, Examples.load(folder)
        )


def _resumable_iterator(
    parts: Assembly, folder: str, step: int, is_idle: bool
) -> ResumableIterator | None:
    """None where the step alone says where to go on. Input that runs elsewhere skips to there."""
    runs_elsewhere = parts.cluster.remote_input or parts.settings.input.service
    if is_idle or runs_elsewhere or not parts.feed.plan.skips_to_start:
        return None
    saved = IteratorStates(folder).load(step, parts.cluster.index)
    return ResumableIterator(parts.feed, parts.plan(step), parts.cluster, saved)


def _require_reachable(
    opened: sources.Sources,
    data: Data | None,
    eval_data: Data | None,
    folder: str,
    settings: Settings,
    cluster: Cluster,
) -> None:
    """All that other machines will read or write."""
    if opened.datasets and (cluster.remote_input or settings.input.service):
        raise UserError(
            "A tf.data.Dataset was made for this process, and a TPU pod or the tf.data service "
            "runs its input elsewhere. Make the dataset in the task's `input_fn`."
        )
    if opened.train is not None:
        sources.require_reachable(opened.train, settings, data, cluster.remote_input)
    if not cluster.remote_input:
        return
    if opened.validation is not None:
        given = data if eval_data is None else eval_data
        sources.require_reachable(opened.validation, settings, given, remote_hosts=True)
    if settings.profile_steps and not remote.is_bucket(folder):
        raise UserError(
            f"A pod's hosts write their own traces, and cannot reach {folder} on this machine. "
            "Put model_dir in a bucket, or drop --profile."
        )


def _open_folder(
    folder: str, start: starting.Start, configuration: starting.Configuration
) -> RunLog:
    run, progress = start.run, start.progress
    files.remove_partial(folder)
    if start.replaces_a_run:
        say(f"The run has no checkpoint left. Its log is kept in {run_folder.set_aside(folder)}.")
    Checkpoints(folder).set_aside_after(progress.step)
    IteratorStates(folder).remove_after(progress.step)
    run.save(folder)
    if start.examples:
        start.examples.save(folder)
    if start.is_idle:
        return RunLog()
    configuration.save(folder)
    batch = run.settings["global_batch_size"]
    return ChiefLog(folder, progress.step, run.total_steps, batch, progress.unscored)


def _announce(parts: Assembly, loop: Loop, trained_on: int | None) -> None:
    step, train, validation = loop.progress.step, parts.sources.train, parts.sources.validation
    if not parts.cluster.is_chief:
        return
    if loop.finished:
        more = (
            "TRAIN_STEPS"
            if loop.progress.is_final(parts.total_steps, None)
            else "Settings.patience"
        )
        say(f"This run finished at step {step:,}. Raise {more} to continue it.")
        return
    if train is not None:
        scored = "no" if validation is None else f"{len(validation):,}"
        say(f"Data: {len(train):,} training and {scored} validation examples")
    if validation is not None and trained_on:
        say(
            f"{trained_on:,} of the {len(validation):,} validation examples are in the training "
            "data too, so their scores say little about new data."
        )
    weights = sum(w.shape.num_elements() for w in parts.state.network.trainable.values())
    pieces = f", in microbatches of {parts.microbatch}" if parts.microbatches > 1 else ""
    start = f"Resuming after step {step:,}" if step else "Starting"
    say(
        f"{start}: {weights:,} weights, "
        f"{parts.total_steps:,} steps of {parts.settings.global_batch_size} examples{pieces}"
    )
    for notice in describe_rate_adjustments(loop.progress):
        say(notice)


def _conclude(folder: str, parts: Assembly, loop: Loop, run: RunRecord) -> Outcome:
    """Leaves the best weights in the model, and writes the report."""
    store, state = Checkpoints(folder), parts.state
    loop.log.flush()
    parts.cluster.exchange([0])  # The chief has saved.
    progress = resuming.with_sound_best(folder, loop.progress, run.history)
    best = store.choose(progress.best_step or "latest")
    newest = store.read(progress.step, only_progress=True).progress
    if parts.cluster.is_chief and newest.best_step != progress.best_step:
        store.amend(progress)
    best.load_into(state.network)
    state.averages.reset()
    evaluation = loop.best_evaluation if progress.best_step == loop.progress.best_step else None
    if evaluation is None and loop.evaluator:
        evaluation = loop.evaluator.run().require_finite()
    if parts.cluster.is_chief:
        if progress.stopped_of == parts.total_steps:
            say(f"A hook stopped the run at step {progress.step:,}.")
        elif progress.step < parts.total_steps:
            say(f"Stopped early: no new best in {progress.evaluations_since_best} evaluations.")
        source = loop.evaluator.source if loop.evaluator else None
        exhibits, spread = exhibits_of(parts.task, evaluation, source) if evaluation else ([], None)
        path = report.write(folder, best.progress.step, exhibits)
        name = loop.monitor.name
        score, found = evaluation and evaluation.figures.get(name), ""
        if score is not None:
            found = f" Best validation {name}: {score:.4g}, at step {best.progress.step:,}."
        if spread and (bounds := spread.bounds.get(name)):
            found += (
                f" Over {spread.basis}, its 95% interval is {intervals.format_bounds(bounds)}, and "
                "those also chose the step."
            )
        if trained_on := run.history[-1].trained_on:
            found += f" It was trained on {trained_on:,} of those examples."
        say(f"Done.{found} Report: {path}")
    figures, loop.progress = evaluation.figures if evaluation else {}, progress
    loop.end(figures)
    return Outcome(state.network.model, progress.step, progress.best_step, figures)
