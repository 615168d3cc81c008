"""`branch`, which makes a new run that is another as it stood at some step.

It copies the checkpoint before that step. `train` then does any steps in between, so that the
evaluations and the hooks are the parent's too.
"""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from data_io.base.console import say
from data_io.base.errors import RunFailed, UserError
from data_io.dataset import Data
from data_io.storage import files
from tasks.base import Task
from trainer.cluster.strategy import Hardware, connect
from trainer.engine import determinism
from trainer.engine.hooks.events import Hook
from trainer.jobs.rewind.past_run import PastRun, StepRange
from trainer.jobs.rewind.past_settings import settings_in
from trainer.jobs.rewind.repeatability import require_as_logged, require_repeatable
from trainer.jobs.setup.assembly import Assembly
from trainer.jobs.train.branch_target import BranchTarget
from trainer.jobs.train.configuration import Configuration
from trainer.jobs.train.training import train
from trainer.monitor import Monitor
from trainer.settings import Settings
from trainer.store import metrics, record
from trainer.store.checkpoints import Checkpoints
from trainer.store.examples import EXAMPLES
from trainer.store.history import Period
from trainer.store.outputs import output_folders
from trainer.store.record import RECORD, Parent, RunRecord
from trainer.store.run_folder import CONFIG
from trainer.store.unlogged_steps import UNLOGGED_STEPS
from trainer.validation_sets import EvalData


def branch(
    task: Task,
    model_dir: str | os.PathLike[str],
    step: int,
    output: str | os.PathLike[str],
    *,
    data: Data | None = None,
    eval_data: EvalData | None = None,
    settings: Settings | None = None,
    hooks: Sequence[Hook] = (),
    hardware: Hardware = Hardware(),  # noqa: B008
    configuration: Configuration = Configuration(),  # noqa: B008
) -> None:
    """Makes a new run that is another as it stood after `step`. `train` can then continue it.

    It writes nothing to the other run. If it is stopped, call it again.

    Args:
        task: The task that the run was trained with.
        model_dir: The run's folder.
        step: The last step that the two runs are to share. It need have no checkpoint.
        output: The folder of the new run, which must be new or empty.
        data: The run's data, if it has moved or has no path.
        eval_data: Likewise, what the run validated on.
        settings: The run's settings, if it has an optimizer object or a schedule of your own.
        hooks: The run's hooks. They are called for any steps that are trained again.
        hardware: Where to train those steps. The run's own hardware gives the same bits.
        configuration: As for `train`. A Python program leaves it out.

    Raises:
        UserError: If the run has no such step, `output` is not empty, or the task, the data or the
            hooks are not those that the run had.
        RunFailed: If the steps that it trains do not give what the run's log has.
    """
    past = PastRun(record.resolve_model_dir(model_dir))
    folder = record.resolve_model_dir(output)
    step = past.checked_step(step)
    parent = Parent(past.folder, past.record.id, step)
    if past.record.settings["bitwise"]:
        determinism.fix_thread_count()
    cluster = connect(hardware)

    with cluster.watching_peers(), cluster.chief_first():
        if not _is_begun(folder, parent):
            output_folders.require_empty(folder)
            if cluster.is_chief and (saved_step := past.checkpoint_step_up_to(step)):
                _copy_run(past, saved_step, folder, parent)
        steps_done = max(Checkpoints(folder).steps(), default=0)

    if steps_done < step:
        _require_parents_hooks(past, hooks)
    for steps in past.ranges_by_period(steps_done, step):
        require_as_in_parent = functools.partial(_require_as_in_parent, past, steps)
        train(
            task,
            past.record.data if data is None else data,
            folder,
            settings_in(past, steps.period, task, settings),
            eval_data=past.record.recorded_eval_data() if eval_data is None else eval_data,
            hardware=hardware,
            hooks=hooks,
            configuration=_ParentsConfiguration(configuration, past.folder),
            branch_target=BranchTarget(parent, steps.last_step, require_as_in_parent),
        )
    if cluster.is_chief:
        try:
            _require_parents_results(PastRun(folder), past, step)
        except RunFailed:  # So that `train` cannot go on from these steps.
            Checkpoints(folder).set_aside_after(past.checkpoint_step_up_to(step))
            raise

    parents_hardware = past.record.hardware
    is_exact = past.record.settings["bitwise"] or parents_hardware == cluster.description
    if steps_done < step and not is_exact:
        say(f"The parent ran on {parents_hardware}, so the two differ by rounding.")


def _is_begun(folder: str, parent: Parent) -> bool:
    """Whether the folder holds this very branch, which has not gone beyond its parent yet."""
    if not files.exists(os.path.join(folder, RECORD)):
        return False
    last_saved_step = max(Checkpoints(folder).steps(), default=0)
    return RunRecord.load(folder).parent == parent and last_saved_step <= parent.step


def _copy_run(past: PastRun, step: int, folder: str, parent: Parent) -> None:
    """Writes the run's folder as it was when the checkpoint of `step` had just been saved."""
    progress = past.checkpoints.read_progress(step)
    periods = [period for period in past.record.history if period.after < step]
    run = dataclasses.replace(
        past.record,
        id=record.new_id(),
        parent=parent,
        history=periods,
        settings=periods[-1].settings,
        total_steps=periods[-1].total_steps,
        monitor=Monitor.parse(periods[-1].monitor),
        validation=periods[-1].validation,
        starts=[start for start in past.record.starts if start < step],
    )
    with output_folders.staged_new(folder) as scratch:
        files.make_folder(scratch)
        run.save(scratch)
        log = metrics.text_up_to(past.folder, step, progress.needs_evaluation)
        files.write_atomically(os.path.join(scratch, metrics.METRICS), log)
        for name in (CONFIG, EXAMPLES, UNLOGGED_STEPS):
            if files.exists(path := os.path.join(past.folder, name)):
                files.fetch(path, os.path.join(scratch, name))
        copies = Checkpoints(scratch)
        for each in set(past.checkpoints.steps()) & {step, progress.best_step}:
            past.checkpoints.copy_to(copies, each)
        copies.point_to(step)


def _require_parents_hooks(past: PastRun, hooks: Sequence[Hook]) -> None:
    """Without a hook that keeps state or sets the rate, the steps would not be the parent's."""
    saved_steps = past.checkpoints.steps()
    with_state = past.checkpoints.read_progress(saved_steps[-1]).hooks if saved_steps else {}
    sets_rates = any(line["split"] == metrics.RATES for line in past.lines)
    if (with_state or sets_rates) and not hooks:
        raise UserError(f"{past.folder} was trained with hooks. Pass them to `branch` too.")


def _require_as_in_parent(past: PastRun, steps: StepRange, assembly: Assembly, now: Period) -> None:
    require_repeatable(past, steps, assembly, now.behaviour)
    if changes := list(now.scoring_changes_from(steps.period)):
        heading = f"This differs from what {past.folder} had at step {steps.last_step:,}:"
        fix = "Restore it, or branch at the step of a checkpoint."
        raise UserError("\n  ".join([heading, *changes]) + f"\n{fix}")


def _require_parents_results(new: PastRun, past: PastRun, step: int) -> None:
    """Other hooks or initial weights than the parent's show only in what the steps give."""
    for loop, line in new.loops.items():
        require_as_logged(past, line["step"], line, past.loops.get(loop, {}))
    # A log of an earlier release has no `max_loss`, and does not say what hooks decided.
    is_known = all("max_loss" in line for line in past.loops.values())
    has_other_rates = is_known and new.rates_after(step) != past.rates_after(step)
    if has_other_rates or new.checkpoints.steps()[-1] != step:
        raise RunFailed(
            f"These hooks set other learning rates than those of {past.folder} did by step "
            f"{step:,}, or stop the run earlier. Give the hooks that it then had."
        )


@dataclasses.dataclass(frozen=True)
class _ParentsConfiguration(Configuration):
    """Gives the branch its parent's config.gin, as it is."""

    loaded: Configuration
    parents_folder: str

    def values(self) -> Mapping[str, Any]:
        return self.loaded.values()

    def save(self, model_dir: str) -> None:
        if files.exists(path := os.path.join(self.parents_folder, CONFIG)):
            files.write_atomically(os.path.join(model_dir, CONFIG), files.read_bytes(path))
