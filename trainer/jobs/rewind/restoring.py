"""Builds a stored run's model and optimizers on this machine, as they were before some step."""

import dataclasses
import itertools
import math

import tensorflow as tf

from data_io.base.console import progress, say
from data_io.dataset import Data
from tasks.base import Task
from trainer.cluster.strategy import single_replica
from trainer.jobs.evaluate.scored_data import stored_sources
from trainer.jobs.rewind.past_run import PastRun, StepRange
from trainer.jobs.rewind.past_settings import settings_in
from trainer.jobs.rewind.repeatability import require_as_logged, require_repeatable
from trainer.jobs.setup.assembly import Assembly, assemble
from trainer.jobs.setup.sources import Sources, open_sources
from trainer.jobs.train import initial_weights, resume, run_description
from trainer.metric_values import to_strict_json
from trainer.settings import Settings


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
    for steps in past.ranges_by_period(saved_step, step):
        earlier = assembly
        period_settings = settings_in(past, steps.period, task, settings)
        assembly = _assemble(past, steps, task, sources, period_settings)
        if earlier:
            resume.assign_state(assembly, earlier.state.values(), past.folder)
        elif saved_step:
            rates = resume.restore(past.folder, assembly, past.record, saved_step).rates
        assembly.state.adjust_rates(rates | past.rates_after(steps.after))
        _train(assembly, past, range(steps.after + 1, min(steps.last_step + 1, step)))
    assert assembly
    return assembly


def _assemble(
    past: PastRun, steps: StepRange, task: Task, sources: Sources, settings: Settings
) -> Assembly:
    cluster = single_replica()
    run = dataclasses.replace(past.record, settings=steps.period.settings)
    settings = dataclasses.replace(settings, profile_steps=None)
    if run.hardware != cluster.description:  # Hold what one replica held.
        size = math.lcm(run.microbatch["size"], run.settings["virtual_batch_size"] or 1)
        settings = dataclasses.replace(settings, microbatch_size=size, xla=False)

    if steps.after:
        assembly = assemble(task, sources, settings, cluster, run)
    else:
        initialize = initial_weights.initializer(task, settings.init_from)
        assembly = assemble(task, sources, settings, cluster, initialize=initialize)
    require_repeatable(past, steps, assembly, run_description.fingerprint_run(assembly, None))
    return assembly


def _train(assembly: Assembly, past: PastRun, steps: range) -> None:
    """Goes through the run's own loops, so that each can be compared with the log."""
    if not steps:
        return
    starts = {steps.start, *(loop.stop for loop in past.loops if loop.stop in steps)}
    loops = [range(*ends) for ends in itertools.pairwise([*sorted(starts), steps.stop])]
    trainer = assembly.trainer(steps.start - 1, last_step=steps[-1])
    for loop in progress(loops, "Training", len(steps), "steps", size_of=len):
        figures = to_strict_json(trainer.train(tf.constant(len(loop))))
        require_as_logged(past, loop[-1], figures, past.loops.get(loop, {}))
        assembly.state.adjust_rates(past.rates_after(loop[-1]))
    trainer.end_input()
