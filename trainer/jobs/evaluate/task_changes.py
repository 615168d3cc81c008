"""Refusing to evaluate or export with a task that no longer does what the run's task did."""

import contextlib

from data_io.base.console import silenced
from data_io.base.errors import UserError
from data_io.sources.source import Source
from tasks.base import Task
from trainer.jobs.evaluate import scored_data
from trainer.store import fingerprints, history
from trainer.store.fingerprints import Behaviour
from trainer.store.history import LOSSES, POSTPROCESS, PREPROCESS, VALIDATION_INPUT
from trainer.store.record import RunRecord


def validation_if_readable(task: Task, run: RunRecord, folder: str) -> Source | None:
    """Returns the run's validation data to try a user's `preprocess` on, if it is at hand.

    The tasks that come with Lockstep need none, since synthetic examples show all that they do.
    """
    if task.preprocess.__module__.startswith("tasks.") or not run.history[-1].behaviour:
        return None
    with contextlib.suppress(UserError, OSError), silenced():
        return scored_data.find_examples(task, run, folder, data=None, split=None).source
    return None


def require_unchanged(task: Task, run: RunRecord, step: int, behaviour: Behaviour) -> None:
    """Refuses a task whose present `behaviour` does not suit the checkpoint of `step`.

    A checkpoint needs the `preprocess` that it was trained with. The task's other functions may be
    those of that time, or the run's latest.
    """
    latest = run.history[-1]
    at_step = history.period_of_evaluation(run.history, step).behaviour_on(latest.validation)
    changed_since_step = fingerprints.changed_functions(at_step, behaviour)
    changed_since_latest = fingerprints.changed_functions(latest.behaviour, behaviour)

    changed = [PREPROCESS] if PREPROCESS in changed_since_step else []
    for name in (VALIDATION_INPUT, LOSSES, POSTPROCESS):
        is_as_at_step = name in at_step and name not in changed_since_step
        if name in changed_since_latest and not is_as_at_step:
            changed.append(name)
    if not changed:
        return

    if changed == [POSTPROCESS]:
        fix = "To keep the new one, run the training command again, which records it."
    else:
        fix = "To go on with the new one, raise TRAIN_STEPS and resume the run."
    raise UserError(
        f"{type(task).__name__}'s {' and '.join(changed)} gave other results when the checkpoint "
        f"of step {step:,} was trained. Restore the task's code, its arguments and the files that "
        f"it reads. {fix}"
    )
