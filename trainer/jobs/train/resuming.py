"""Where a start begins: with new weights, or from the checkpoints of an earlier one."""

import dataclasses
import os
from collections.abc import Mapping, Sequence

import numpy as np

from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from data_io.base.splits import VALIDATION
from data_io.storage import files
from tasks.base import Task
from tasks.protocols import (
    Starting,
)
from trainer.jobs.setup.assembly import Assembly
from trainer.model import variables
from trainer.model.layers import adapted_layers
from trainer.model.network import Network
from trainer.monitor import Monitor
from trainer.store import checkpoints, history, record
from trainer.store.checkpoints import Checkpoints, Progress
from trainer.store.history import Period
from trainer.store.metrics import read_lines
from trainer.store.outputs import object_checkpoints
from trainer.store.record import RunRecord

_OTHER_STEP = "Name one that it has, or the run's folder for its best."


def locate(origin: str) -> tuple[str, str]:
    """The folder of the run that `init_from` names, and which of its checkpoints."""
    return checkpoints.locate(record.run_folder(origin))


def initialize(task: Task, origin: str | None, network: Network) -> None:
    """`origin` is a run, or a checkpoint of Model Garden's, whose weights to start from."""
    if origin is None:
        task.initialize(network.model)
        return
    folder, which = locate(origin)
    is_run = files.exists(os.path.join(folder, record.RECORD))
    if not is_run and (prefix := object_checkpoints.find(origin)):
        found = object_checkpoints.read(prefix, network.model)
        places = {name: variables.identity(x) for name, x in network.variables.items()}
        stored = {name: found[place] for name, place in places.items() if place in found}
        with_defaults(task, Starting).initialize_from_run(
            network.variables, stored, prefix, same_classes=True
        )
        return
    fix = "Run its training command again, which chooses another as the best."
    stored = Checkpoints(folder).choose(which, fix if which == "best" else _OTHER_STEP).weights()
    classes = task.schema.classes
    if not (same_classes := RunRecord.load(folder).schema.classes == classes):
        sizes = {len(classes), 1} if len(classes) == 2 else {len(classes)}
        last = set(
            map(id, variables.output_layer_variables(network.variables_in_order_of_use, sizes))
        )
        stored = {
            n: x
            for n, x in stored.items()
            if id(network.variables.get(n)) not in last or x.shape != network.variables[n].shape
        }
    with_defaults(task, Starting).initialize_from_run(
        network.variables, stored, origin, same_classes
    )
    _take_vocabularies(network, stored, RunRecord.load(folder).adapted_layers.get("model", {}))


def _take_vocabularies(
    network: Network, weights: Mapping[str, np.ndarray], states: adapted_layers.States
) -> None:
    """Each row of a loaded embedding belongs to a word of the other run's vocabulary."""
    layers = adapted_layers.in_model(network.layers)
    is_resized = any(
        weights[name].shape[:1] != tuple(variable.shape[:1])
        and weights[name].shape[1:] == tuple(variable.shape[1:])
        for name, variable in network.variables.items()
        if name in weights and variable.shape.rank == 2
    )
    if is_resized:  # The model is sized by its vocabulary, and such an embedding starts afresh.
        adapted_layers.restore_if_same_size(layers, states)
    else:
        adapted_layers.restore(layers, states)


def restore(folder: str, parts: Assembly, earlier: RunRecord) -> Progress:
    record.require_same(folder, earlier.identity, parts.model_info.identity)
    checkpoint = Checkpoints(folder).choose("latest")
    variables = parts.state.variables()
    # The loss scale belongs to float16 alone, and precision may change between starts.
    values = {
        n: v for n, v in checkpoint.values.items() if n in variables or "loss_scale/" not in n
    }
    variables = {n: v for n, v in variables.items() if n in values or "loss_scale/" not in n}
    checkpoints.assign(variables, values, checkpoint.path)
    parts.state.network.refresh_constants()
    with parts.state.averaged():
        parts.probe.verify(checkpoint.proof, checkpoint.path)
    progress = checkpoint.progress
    yardstick = progress.yardstick or earlier.history[0].yardstick  # Version 1 stored none.
    return dataclasses.replace(progress, yardstick=yardstick)


def require_steps_for_changes(
    folder: str, progress: Progress, earlier: RunRecord, now: Period, is_idle: bool
) -> None:
    """A record must not show settings that no step was run with."""
    if now.total_steps < progress.step:
        raise UserError(
            f"The run in {folder} is at step {progress.step:,}, past the {now.total_steps:,} steps "
            "that are now set. Set at least as many, or train in a new model_dir."
        )
    is_over = progress.measured_by(now.yardstick).is_final(
        now.total_steps, now.settings["patience"]
    )
    before = history.before(earlier.history, now)[-1]
    # An evaluation that is still to come may have failed for want of such a change.
    found = [] if progress.unscored else list(now.scoring_changes_from(before))
    if not is_idle:  # The record is written anew.
        found += now.optimization_changes_from(before)
    if is_over and found:
        lines = [f"The run in {folder} has no step left for these changes to apply to:", *found]
        raise UserError(
            "\n  ".join(lines) + "\nRaise TRAIN_STEPS to go on with them, or train in a new "
            "model_dir. `lockstep evaluate --data` scores other data."
        )


def protect_existing_checkpoints(
    folder: str, progress: Progress, last: Period, now: Period
) -> Progress:
    """Saves that follow other settings, or a finished run's end, delete no earlier checkpoint."""
    had_finished = progress.is_final(last.total_steps, last.settings["patience"])
    keeps_fewer = now.settings["keep_checkpoints"] < last.settings["keep_checkpoints"]
    if not (had_finished or keeps_fewer):
        return progress
    return progress.keeping(step for step in Checkpoints(folder).steps() if step <= progress.step)


def with_sound_best(folder: str, progress: Progress, periods: Sequence[Period]) -> Progress:
    """Without a best, or with a damaged one, the best that is left by the log takes its place."""
    store, best = Checkpoints(folder), progress.best_step
    if best is not None and store.sound(best):
        return progress
    ranked, kept = [], set(store.steps()) - {best}
    for line in read_lines(folder):
        step, period = line["step"], history.scoring(periods, line["step"])
        is_scored = line["split"] == VALIDATION and step + progress.unscored <= progress.step
        if is_scored and step in kept and period.yardstick == progress.yardstick:
            ranked.append((Monitor.parse(period.monitor).rank(line), -step))
    sound = ((rank, -step) for rank, step in sorted(ranked, reverse=True) if store.sound(-step))
    rank, step = next(sound, (None, None))
    if best is not None:
        instead = f"Step {step:,} is the best that is left." if step else "No other was scored."
        say(f"The best checkpoint, {store.path(best)}, is damaged or missing. {instead}")
    return progress.with_best(step, rank, progress.evaluations_since_best)
