"""Checks that steps which are trained again are those that the run had."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from data_io.base.errors import RunFailed, UserError, abridged
from trainer.engine.input.own_input import hosts_overlap
from trainer.jobs.rewind.past_run import PastRun, StepRange
from trainer.jobs.setup.assembly import Assembly
from trainer.jobs.train import run_description
from trainer.store import fingerprints, history, record
from trainer.store.fingerprints import Behaviour
from trainer.store.metrics import LogLine

# Rounding differs between machines, and grows over many steps. Another run differs by more.
_LOSS_TOLERANCES = {"rel_tol": 0.05, "abs_tol": 1e-3}
_RATE_TOLERANCES = {"rel_tol": 1e-3, "abs_tol": 1e-9}
_WEIGHT_TOLERANCE = 1e-5
_FUNCTIONS_OF_TRAINING = (history.AUGMENTATION, history.TRAINING_INPUT, history.LOSSES)


def require_repeatable(past: PastRun, steps: StepRange, assembly: Assembly, now: Behaviour) -> None:
    """Raises UserError unless `assembly`, whose task behaves as `now`, can repeat the steps."""
    period = steps.period
    identity = run_description.job_identity(assembly.task, assembly.sources, assembly.settings)
    record.require_same(past.folder, past.record.identity, identity | assembly.identity)

    if steps.after == 0 and assembly.cluster.is_chief:
        _require_same_initial_weights(past, assembly)

    training_input = assembly.training_input
    workers = period.workers or 1
    has_other_shards = (
        training_input.has_own_dataset
        and workers != assembly.cluster.workers
        and not hosts_overlap(training_input, max(workers, assembly.cluster.workers))
    )
    if has_other_shards:
        raise UserError(
            f"The task's input_fn makes a shard for each worker, and {past.folder} had "
            f"{workers}. Only that many can make its batches again."
        )
    if period.settings["input"]["service"] and not past.record.rules.has_virtual_batches:
        raise UserError(f"The order of {past.folder} came from a service, and is unknown.")

    changed = fingerprints.changed_functions(period.behaviour, now)
    if changed := [name for name in changed if name in _FUNCTIONS_OF_TRAINING]:
        raise UserError(
            f"The task's {' and '.join(changed)} gave other results at step "
            f"{steps.after + 1:,} of {past.folder}. Restore the code and the settings that it "
            "then had."
        )


def _require_same_initial_weights(past: PastRun, assembly: Assembly) -> None:
    """Pretrained weights, `init_from` or a teacher may have changed since the run began."""
    norms = run_description.weight_norms(assembly)
    changed = [
        name
        for name, norm in past.record.initial_weight_norms.items()
        if not np.isclose(norm, norms.get(name, math.nan), rtol=_WEIGHT_TOLERANCE)
    ]
    if changed:
        raise UserError(
            f"{past.folder} began with other values of {abridged(changed, 3)}. Restore what "
            "the task loads them from, or give a step after the run's oldest checkpoint."
        )


def require_as_logged(
    past: PastRun, step: int, figures: Mapping[str, Any], logged: LogLine
) -> None:
    """Raises RunFailed unless the loss and the learning rates are the log's, up to rounding."""
    for name in figures.keys() & logged.keys():
        is_rate = name.partition("/")[0] == "learning_rate"
        if not (is_rate or name == "loss") or None in (figures[name], logged[name]):
            continue
        tolerances = _RATE_TOLERANCES if is_rate else _LOSS_TOLERANCES
        if not math.isclose(figures[name], logged[name], **tolerances):
            raise RunFailed(
                f"The steps do not repeat. At step {step:,} the {name} is {figures[name]:.4g}, "
                f"where {past.folder} logged {logged[name]:.4g}. Restore the code, the hooks "
                "and any initial weights that it had, or choose a step nearer a checkpoint."
            )
