"""Builds a stored run's model and optimizers on this machine, as they were before some step."""

import dataclasses
import itertools
import math

import tensorflow as tf

from data_io.base.console import progress, say
from data_io.base.errors import UserError
from data_io.dataset import Data
from tasks.base import Task
from trainer.cluster.strategy import single_replica
from trainer.engine.input.own_input import hosts_overlap
from trainer.jobs.evaluate.scored_data import stored_sources
from trainer.jobs.rewind.past_run import PastRun, Stretch
from trainer.jobs.setup.assembly import Assembly, assemble
from trainer.jobs.setup.sources import Sources, open_sources
from trainer.jobs.train import initial_weights, resume, run_description
from trainer.metric_values import RATE_ADJUSTMENTS
from trainer.settings import Settings
from trainer.store import fingerprints, history, record

_FUNCTIONS_OF_TRAINING = (history.AUGMENTATION, history.TRAINING_INPUT, history.LOSSES)


def assembly_before(
    step: int, past: PastRun, task: Task, data: Data | None, settings: Settings | None
) -> Assembly:
    """Loads the checkpoint before `step`, and trains on up to that step. It calls no hook.

    Raises:
        UserError: If the task or the data is not what the run had for those steps.
    """
    saved_step = past.checkpoint_step_up_to(step - 1)
    origin = f"the checkpoint of step {saved_step:,}" if saved_step else "the initial weights"
    say(f"Starting from {origin}. Steps to train before step {step:,}: {step - 1 - saved_step:,}")
    if isinstance(data, tf.data.Dataset):
        sources = open_sources(task, data, None, Settings())
    else:
        sources = Sources(stored_sources(task, past.record, past.folder, data).train)

    assembly: Assembly | None = None
    rates = {}
    for stretch in past.stretches(saved_step, step):
        earlier = assembly
        period_settings = past.settings_in(stretch.period, task, settings)
        assembly = _assemble(past, stretch, task, sources, period_settings)
        if earlier:
            resume.assign_state(assembly, earlier.state.values(), past.folder)
        elif saved_step:
            rates = resume.restore(past.folder, assembly, past.record, saved_step).rates
        assembly.state.adjust_rates(rates | _rates_after(past, stretch.after))
        _train(assembly, past, stretch.after, min(stretch.last_step, step - 1))
    assert assembly
    return assembly


def _assemble(
    past: PastRun, stretch: Stretch, task: Task, sources: Sources, settings: Settings
) -> Assembly:
    cluster = single_replica()
    run = dataclasses.replace(past.record, settings=stretch.period.settings)
    settings = dataclasses.replace(settings, profile_steps=None)
    if run.microbatch["reason"]["on"] != cluster.description:  # Hold what one replica held.
        size = math.lcm(run.microbatch["size"], run.settings["virtual_batch_size"] or 1)
        settings = dataclasses.replace(settings, microbatch_size=size, xla=False)

    if stretch.after:
        assembly = assemble(task, sources, settings, cluster, run)
    else:
        initialize = initial_weights.initializer(task, settings.init_from)
        assembly = assemble(task, sources, settings, cluster, initialize=initialize)
    identity = run_description.job_identity(task, sources, settings) | assembly.identity
    record.require_same(past.folder, run.identity, identity)
    _require_same_training(past, stretch, assembly)
    return assembly


def _require_same_training(past: PastRun, stretch: Stretch, assembly: Assembly) -> None:
    period = stretch.period
    training_input = assembly.training_input
    workers = period.workers or 1
    has_own_shards = training_input.has_own_dataset and workers > 1
    had_unordered_service = (
        period.settings["input"]["service"] and not assembly.network.virtual_batch_size
    )
    if had_unordered_service or (has_own_shards and not hosts_overlap(training_input, workers)):
        raise UserError(
            f"The batches of {past.folder} came from a service, or from the shards that its "
            "input_fn made for each worker. One machine cannot make them again."
        )

    now = run_description.fingerprint_run(assembly, evaluator=None)
    changed = fingerprints.changed_functions(period.behaviour, now)
    if changed := [name for name in changed if name in _FUNCTIONS_OF_TRAINING]:
        raise UserError(
            f"The task's {' and '.join(changed)} gave other results at step {stretch.after + 1:,} "
            f"of {past.folder}. Restore the code and the settings that it then had."
        )


def _rates_after(past: PastRun, step: int) -> dict[str, list[float]]:
    """What hooks had made of the learning rates when the step after this one began."""
    lines = [line for line in past.lines if RATE_ADJUSTMENTS in line and line["step"] <= step]
    return lines[-1][RATE_ADJUSTMENTS] if lines else {}


def _train(assembly: Assembly, past: PastRun, after: int, last_step: int) -> None:
    """Goes through the run's own loops, so that each can be compared with the log."""
    if after == last_step:
        return
    loops = past.loops
    pauses = [after, *(step for step in loops if after < step < last_step), last_step]
    spans = list(itertools.pairwise(pauses))
    trainer = assembly.trainer(after, last_step=last_step)
    for start, end in progress(
        spans, "Training", last_step - after, "steps", lambda x: x[1] - x[0]
    ):
        loss = trainer.train(tf.constant(end - start))["loss"]
        if end in loops and (start in loops or start == 0):
            past.require_logged_loss(end, loss, loops[end]["loss"])
        assembly.state.adjust_rates(_rates_after(past, end))
    trainer.end_input()
