"""All that a start works out and checks, before it writes anything to the run's folder."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from data_io.base.console import say
from data_io.base.splits import VALIDATION
from data_io.dataset import Data
from tasks.base import Task
from trainer.cluster.strategy import Cluster
from trainer.engine.input import own_input
from trainer.engine.runners import Evaluator
from trainer.jobs.setup import agreement, memory, notices, sources
from trainer.jobs.setup.assembly import Assembly, assemble
from trainer.jobs.train import recording, resuming
from trainer.settings import Settings
from trainer.store import history, record, run_folder
from trainer.store.checkpoints import Checkpoints, Progress
from trainer.store.examples import Examples
from trainer.store.history import Period
from trainer.store.metrics import read_lines
from trainer.store.record import RunRecord


class Configuration:
    """What made the task and the settings. This one stands for a Python program."""

    def require_place_in(self, model_dir: str) -> None:
        """Refuses if `save` would replace a file of the user's."""

    def values(self) -> Mapping[str, Any]:
        """Further settings for the run's history, once the model is built."""
        return {}

    def save(self, model_dir: str) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class Start:
    parts: Assembly
    evaluator: Evaluator | None
    progress: Progress
    run: RunRecord
    examples: Examples | None  # Unless the folder has them already.
    is_idle: bool  # The run is over, so its record, config and log stay as they are.
    replaces_a_run: bool  # One whose checkpoints have been deleted.


def prepare(
    task: Task,
    opened: sources.Sources,
    given: tuple[Data | None, Data | None],
    folder: str,
    settings: Settings,
    cluster: Cluster,
    configuration: Configuration,
) -> Start:
    """`given` is the data and the evaluation data that were `opened`."""
    earlier = RunRecord.load(folder) if Checkpoints(folder).steps() else None
    emptied = None if earlier else run_folder.without_its_checkpoints(folder)
    stored = Examples.load(folder) if earlier else None
    identity = recording.identity(task, opened, settings)
    agreement.require_same_job(cluster, settings, identity, sources.identity(opened.validation))
    if before := earlier or emptied:
        record.require_same(folder, before.identity, identity)
    fresh = None if earlier else functools.partial(resuming.initialize, task, settings.init_from)
    parts = assemble(task, opened, settings, cluster, earlier, fresh)
    progress = resuming.restore(folder, parts, earlier) if earlier else Progress()
    evaluator, examples = parts.evaluator(), opened.examples(stored)
    if examples and settings.init_from and not earlier:
        examples = examples.with_those_of(Examples.load(resuming.locate(settings.init_from)[0]))
    if evaluator:
        _require_sound_input(evaluator, given[1])
        with memory.advising(parts.microbatch), sources.naming_bad_examples(opened):
            if parts.state.network.adapter:
                evaluator.trace()
            recording.require_monitored_figure(folder, parts, evaluator)

    if earlier:
        is_due = progress.unscored or _ends_unscored(folder, progress, parts.total_steps)
        progress = dataclasses.replace(progress, unscored=is_due and evaluator is not None)
    behaviour = recording.behaviour_of(parts, evaluator)
    now = recording.period(parts, progress, configuration.values(), examples, behaviour)
    if earlier:
        now = now.following(_last_saved_period(earlier, now))
    periods = history.continued(earlier.history if earlier else [], now)
    run = recording.new_record(parts, identity, periods, *given, earlier, evaluator)
    agreement.require_same_run(cluster, parts, run, behaviour, progress.step)

    is_idle = earlier is not None and _is_idle(progress, earlier, now)
    if earlier:
        progress = _resumed(folder, parts, progress, earlier, now, periods)
    if earlier and is_idle:
        periods = [*earlier.history[:-1], history.completed(earlier.history[-1], now)]
        run = dataclasses.replace(earlier, data=run.data, eval_data=run.eval_data, history=periods)
    else:
        run.starts.append(progress.step)
    return Start(
        parts=parts,
        evaluator=evaluator,
        progress=progress.measured_by(now.yardstick),
        run=run,
        examples=None if stored else examples,
        is_idle=is_idle,
        replaces_a_run=emptied is not None,
    )


def _last_saved_period(earlier: RunRecord, now: Period) -> Period:
    """The one in which the newest checkpoint was saved."""
    return (history.before(earlier.history, now) or earlier.history)[-1]


def _resumed(
    folder: str,
    parts: Assembly,
    progress: Progress,
    earlier: RunRecord,
    now: Period,
    periods: list[Period],
) -> Progress:
    """Checks and reports what has changed, and returns the progress to go on from."""
    is_idle, last = _is_idle(progress, earlier, now), _last_saved_period(earlier, now)
    resuming.require_steps_for_changes(folder, progress, earlier, now, is_idle)
    if parts.cluster.is_chief:
        _mention_changes(folder, parts, progress, last, now, is_idle)
    if not is_idle:
        progress = resuming.protect_existing_checkpoints(folder, progress, last, now)
    progress = progress.measured_by(now.yardstick)
    return resuming.with_sound_best(folder, progress, earlier.history if is_idle else periods)


def _ends_unscored(folder: str, progress: Progress, total_steps: int) -> bool:
    """As when a run's length is lowered to the step that it was stopped at."""
    scored = (line["step"] for line in read_lines(folder) if line["split"] == VALIDATION)
    return progress.step == total_steps != progress.best_step and progress.step not in scored


def _is_idle(progress: Progress, earlier: RunRecord, now: Period) -> bool:
    if progress.unscored or progress.yardstick != now.yardstick:
        return False
    is_shortened = progress.step == now.total_steps < earlier.total_steps
    has_unsaved_periods = history.before(earlier.history, now) != earlier.history
    is_over = progress.is_final(now.total_steps, now.settings["patience"])
    return is_over and not is_shortened and not has_unsaved_periods


def _require_sound_input(evaluator: Evaluator, eval_data: Data | None) -> None:
    if evaluator.feed and evaluator.feed.has_own_dataset:
        own_input.require_repeatable(evaluator.feed)
        if eval_data is not None:
            own_input.require_use_of_data(evaluator.feed, "--eval_data")


def _mention_changes(
    folder: str, parts: Assembly, progress: Progress, last: Period, now: Period, is_idle: bool
) -> None:
    if history.POSTPROCESS in now.changed_behaviour(last):
        say("The task's postprocess gives other results. Exports will now have the new one.")
    if is_idle:
        for change in now.optimization_changes_from(last):
            say(f"Not applied, since the run has no step left: {change}")
        return
    for change in now.changes_from(last):
        say(f"Changed since the last start: {change}")
    if progress.yardstick != now.yardstick:
        say("The scores no longer compare with earlier ones, so the best is chosen afresh.")
    if now.total_steps != last.total_steps:
        for notice in notices.about_the_new_rates(parts, progress, read_lines(folder)):
            say(notice)
    for notice in notices.about_the_resumed_input(parts, last.workers):
        say(notice)
