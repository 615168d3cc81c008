"""Refusing to evaluate or export with a task that no longer does what the run's did."""

import contextlib
import dataclasses

import numpy as np

from data_io.base.console import hushed
from data_io.base.errors import UserError
from data_io.base.splits import VALIDATION
from data_io.pipeline import Batch
from data_io.sources.source import Source
from tasks.base import Task
from trainer.engine.input import own_input
from trainer.engine.input.task_input import TaskInput
from trainer.jobs.evaluate import scored_data
from trainer.jobs.setup import behaviour
from trainer.model.model_info import ModelInfo
from trainer.model.network import Network
from trainer.model.reference_outputs import ModelProbe
from trainer.store import fingerprints, history
from trainer.store.fingerprints import Behaviour
from trainer.store.history import LOSSES, POSTPROCESS, PREPROCESS, VALIDATION_INPUT
from trainer.store.record import RunRecord


def measure(
    task: Task,
    network: Network,
    spec: Batch,
    drawn: ModelInfo,
    probe: ModelProbe,
    validation: Source | None,
) -> Behaviour:
    """All that needs no training input. `validation` must be the run's own."""
    return {
        PREPROCESS: behaviour.of_preprocess(task, None, validation),
        **behaviour.of_outputs(task, network, spec, drawn.output_spec, probe.output_spec),
    }


def of_input(feed: TaskInput) -> dict[str, fingerprints.Fingerprint]:
    """Of the first examples of a task's own input, or of a user's dataset."""
    if (feed.element_spec is None and feed.plan.dataset is None) or feed.plan.options.service:
        return {}
    examples = feed.first_examples
    if feed.has_own_dataset and not feed.plan.training:  # Their order changes no score.
        examples = [np.sort(values, axis=0) for values in feed.large_sample()]
    arrays = enumerate(zip(examples, feed.is_deterministic, strict=True))
    trials = {str(nth): fingerprints.of([values]) for nth, (values, repeats) in arrays if repeats}
    if feed.has_own_dataset and feed.plan.training and feed.file_stamps:
        trials["file sizes"] = fingerprints.of([sorted(size for size, _ in feed.file_stamps)])
    return trials


def of_validation_input(feed: TaskInput) -> dict[str, fingerprints.Fingerprint]:
    """Given the feed of another split of the task's own, which has the same code."""
    if not own_input.examples_if_any(feed, VALIDATION):
        return {}
    return of_input(
        dataclasses.replace(feed, plan=dataclasses.replace(feed.plan, split=VALIDATION))
    )


def validation_if_readable(task: Task, run: RunRecord, folder: str) -> Source | None:
    """To try a user's `preprocess` on. Made-up examples show all that a shipped one does."""
    if task.preprocess.__module__.startswith("tasks.") or not run.history[-1].behaviour:
        return None
    with contextlib.suppress(UserError, OSError), hushed():
        return scored_data.find(task, run, folder, None, None)[0]
    return None


def require_unchanged(task: Task, run: RunRecord, step: int, now: Behaviour) -> None:
    """For the checkpoint of `step`, which needs the `preprocess` that it was trained with.

    The task's other functions may be those of that time, or the run's latest.
    """
    latest = run.history[-1]
    then = history.scoring(run.history, step).behaviour_on(latest.validation)
    since_then = fingerprints.differing(then, now)
    since_latest = fingerprints.differing(latest.behaviour, now)
    changed = [PREPROCESS] if PREPROCESS in since_then else []
    for name in (VALIDATION_INPUT, LOSSES, POSTPROCESS):
        if name in since_latest and (name in since_then or name not in then):
            changed.append(name)
    if changed:
        raise UserError(_refusal(type(task).__name__, step, changed))


def _refusal(task_name: str, step: int, changed: list[str]) -> str:
    fix = "To go on with the new one, raise TRAIN_STEPS and resume the run."
    if changed == [POSTPROCESS]:
        fix = "To keep the new one, run the training command again, which records it."
    return (
        f"{task_name}'s {' and '.join(changed)} gave other results when the checkpoint of step "
        f"{step:,} was trained. Restore the task's code, its arguments and the files that it "
        f"reads. {fix}"
    )
