"""What a run's folder says of its earlier steps, and how to reach one from a checkpoint."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from data_io.base.errors import RunFailed, UserError, abridged
from data_io.base.json_values import json_round_trip
from data_io.base.splits import TRAIN
from data_io.dataset import DataOptions
from data_io.sources.options import InputOptions
from data_io.sources.tfrecord.schemas import RecordFields
from tasks.base import Task
from trainer.engine.input.own_input import hosts_overlap
from trainer.jobs.setup.assembly import Assembly
from trainer.jobs.setup.task_setup import with_adapter_optimization
from trainer.jobs.setup.virtual_batches import default_size
from trainer.jobs.train import run_description
from trainer.metric_values import RATE_ADJUSTMENTS
from trainer.rules import Rules
from trainer.settings import Group, Optimization, Settings
from trainer.store import fingerprints, history, record
from trainer.store.checkpoints import Checkpoints
from trainer.store.fingerprints import Behaviour
from trainer.store.history import Period
from trainer.store.metrics import LogLine, read_lines
from trainer.store.record import RunRecord

# Rounding differs between machines, and grows over many steps. Another run differs by more.
_LOSS_TOLERANCES = {"rel_tol": 0.05, "abs_tol": 1e-3}
_RATE_TOLERANCES = {"rel_tol": 1e-3, "abs_tol": 1e-9}
_WEIGHT_TOLERANCE = 1e-5
_FUNCTIONS_OF_TRAINING = (history.AUGMENTATION, history.TRAINING_INPUT, history.LOSSES)


class StepRange(NamedTuple):
    """Some consecutive steps of one period."""

    period: Period
    after: int
    last_step: int


class PastRun:
    """A stored run, which is only read.

    Attributes:
        folder: The run's folder.
        record: Its run.json.
        lines: Those of its log.
        checkpoints: Its checkpoints.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.record = RunRecord.load(folder)
        self.lines = read_lines(folder)
        self.checkpoints = Checkpoints(folder)

    @functools.cached_property
    def loops(self) -> dict[range, LogLine]:
        """The log's line for each loop of training, by the loop's steps."""
        lines = [line for line in self.lines if line["split"] == TRAIN]
        steps_before = [0, *(line["step"] for line in lines)]
        pairs = zip(steps_before, lines, strict=False)
        return {range(before + 1, line["step"] + 1): line for before, line in pairs}

    def checked_step(self, step: float) -> int:
        """Returns the step as an int, since one from a DataFrame is a NumPy number.

        Raises:
            UserError: Unless the run has come that far.
        """
        last_step = max(
            [0, *(steps[-1] for steps in self.loops if steps), *self.checkpoints.steps()]
        )
        has_ended = last_step in self.checkpoints.steps() and self.checkpoints.read_progress(
            last_step
        ).is_final(self.record.total_steps, self.record.settings["patience"])
        if not has_ended:  # The loop in which a run diverges or is killed is not in its log.
            last_step += self.record.settings["steps_per_loop"]
        last_step = min(last_step, self.record.total_steps)
        if not 1 <= step <= last_step or step != int(step):
            raise UserError(
                f"{self.folder} has no step {step:,}. Give one from 1 to {last_step:,}."
            )
        return int(step)

    def checkpoint_step_up_to(self, step: int) -> int:
        """Returns that of the last sound checkpoint, or 0 to begin with the initial weights.

        Raises:
            UserError: If there is none, and a new run would not begin as this one did.
        """
        earlier_steps = [each for each in self.checkpoints.steps() if each <= step]
        found = next(filter(self.checkpoints.is_sound, reversed(earlier_steps)), 0)
        own_rules, new_rules = json_round_trip([vars(self.record.rules), vars(Rules())])
        if not found and own_rules != new_rules:
            raise UserError(
                f"{self.folder} has no checkpoint up to step {step:,}, and it began with an "
                "earlier release. Give a step after its oldest checkpoint."
            )
        return found

    def ranges_by_period(self, after: int, last_step: int) -> Iterator[StepRange]:
        """Cuts some steps up wherever the run's settings changed."""
        ends = [*(period.after for period in self.record.history[1:]), last_step]
        for period, end in zip(self.record.history, ends, strict=True):
            steps = StepRange(period, max(after, period.after), min(end, last_step))
            if steps.after < steps.last_step:
                yield steps

    def settings_in(self, period: Period, task: Task, given: Settings | None) -> Settings:
        """Returns a period's settings. `given` supplies those that run.json can only describe.

        Raises:
            UserError: If it lacks an optimizer or a function that the run had.
        """
        given = with_adapter_optimization(task, given or Settings(), self.record)
        stored = period.settings | {"input": period.settings["input"] | {"service": None}}
        if stored["virtual_batch_size"] == default_size(stored["global_batch_size"]):
            # With a smaller MICROBATCH_SIZE, the default is allowed and a given size is refused.
            stored["virtual_batch_size"] = None
        objectives = {
            name: given.objectives.get(name, Optimization()) for name in stored["objectives"]
        }
        given = dataclasses.replace(given, objectives=objectives)
        try:
            return _with_stored_values(given, json_round_trip(given.to_json()), stored)
        except UserError as error:
            raise UserError(
                f"After step {period.after:,}, {self.folder} had a setting that no file holds, "
                "such as an optimizer object. In Python, pass the `settings` that it then had. "
                f"({error.message})"
            ) from error

    def require_repeatable(self, steps: StepRange, assembly: Assembly, now: Behaviour) -> None:
        """Raises UserError unless `assembly`, whose task behaves as `now`, can repeat the steps."""
        period = steps.period
        identity = run_description.job_identity(assembly.task, assembly.sources, assembly.settings)
        record.require_same(self.folder, self.record.identity, identity | assembly.identity)

        if steps.after == 0 and assembly.cluster.is_chief:
            self._require_same_initial_weights(assembly)

        training_input = assembly.training_input
        workers = period.workers or 1
        has_other_shards = (
            training_input.has_own_dataset
            and workers != assembly.cluster.workers
            and not hosts_overlap(training_input, max(workers, assembly.cluster.workers))
        )
        if has_other_shards:
            raise UserError(
                f"The task's input_fn makes a shard for each worker, and {self.folder} had "
                f"{workers}. Only that many can make its batches again."
            )
        if period.settings["input"]["service"] and not self.record.rules.has_virtual_batches:
            raise UserError(f"The order of {self.folder} came from a service, and is unknown.")

        changed = fingerprints.changed_functions(period.behaviour, now)
        if changed := [name for name in changed if name in _FUNCTIONS_OF_TRAINING]:
            raise UserError(
                f"The task's {' and '.join(changed)} gave other results at step "
                f"{steps.after + 1:,} of {self.folder}. Restore the code and the settings that it "
                "then had."
            )

    def _require_same_initial_weights(self, assembly: Assembly) -> None:
        """Pretrained weights, `init_from` or a teacher may have changed since the run began."""
        norms = run_description.weight_norms(assembly)
        changed = [
            name
            for name, norm in self.record.initial_weight_norms.items()
            if not np.isclose(norm, norms.get(name, math.nan), rtol=_WEIGHT_TOLERANCE)
        ]
        if changed:
            raise UserError(
                f"{self.folder} began with other values of {abridged(changed, 3)}. Restore what "
                "the task loads them from, or give a step after the run's oldest checkpoint."
            )

    def rates_after(self, step: int) -> dict[str, list[float]]:
        """What hooks had made of the learning rates when the step after this one began."""
        lines = [line for line in self.lines if RATE_ADJUSTMENTS in line and line["step"] <= step]
        return lines[-1][RATE_ADJUSTMENTS] if lines else {}

    def require_as_logged(self, step: int, figures: Mapping[str, Any], logged: LogLine) -> None:
        """Raises RunFailed unless the loss and the learning rates are the log's, up to rounding."""
        for name in figures.keys() & logged.keys():
            is_rate = name.partition("/")[0] == "learning_rate"
            if not (is_rate or name == "loss") or None in (figures[name], logged[name]):
                continue
            tolerances = _RATE_TOLERANCES if is_rate else _LOSS_TOLERANCES
            if not math.isclose(figures[name], logged[name], **tolerances):
                raise RunFailed(
                    f"The steps do not repeat. At step {step:,} the {name} is {figures[name]:.4g}, "
                    f"where {self.folder} logged {logged[name]:.4g}. Restore the code, the hooks "
                    "and any initial weights that it had, or choose a step nearer a checkpoint."
                )


def _with_stored_values(value: Any, value_json: Any, stored_json: Any) -> Any:
    """Keeps each part of `value` whose JSON is the stored one, and rebuilds the others."""
    if value_json == stored_json:
        return value
    if isinstance(value, Settings | Optimization | DataOptions | InputOptions | RecordFields):
        fields = {
            name: _with_stored_values(getattr(value, name), value_json[name], stored_json[name])
            for name in stored_json
            if value_json[name] != stored_json[name]
        }
        if "groups" in fields:
            fields["groups"] = [Group(**group) for group in stored_json["groups"]]
        return dataclasses.replace(value, **fields)
    if hasattr(value, "from_config") and isinstance(stored_json, dict):  # An optimizer object.
        changed = {k: v for k, v in stored_json.items() if v != value_json.get(k)}
        if all(isinstance(each, int | float) for each in changed.values()):
            return type(value).from_config(value.get_config() | changed)
    if isinstance(value, Mapping) and value.keys() == stored_json.keys():
        return {
            name: _with_stored_values(value[name], value_json[name], stored_json[name])
            for name in stored_json
        }
    return tuple(stored_json) if isinstance(stored_json, list) else stored_json
