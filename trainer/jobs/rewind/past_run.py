"""What a run's folder says of its earlier steps, and how to reach one from a checkpoint."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from data_io.base.errors import RunFailed, UserError
from data_io.base.json_values import json_round_trip
from data_io.base.splits import TRAIN
from data_io.dataset import DataOptions
from data_io.sources.options import InputOptions
from data_io.sources.tfrecord.schemas import RecordFields
from tasks.base import Task
from trainer.jobs.setup.task_setup import with_adapter_optimization
from trainer.jobs.setup.virtual_batches import default_size
from trainer.rules import Rules
from trainer.settings import Group, Optimization, Settings
from trainer.store.checkpoints import Checkpoints
from trainer.store.history import Period
from trainer.store.metrics import LogLine, read_lines
from trainer.store.record import RunRecord

# Rounding differs between machines, and grows over many steps. Another run differs by more.
_RELATIVE_TOLERANCE = 0.05
_ABSOLUTE_TOLERANCE = 1e-3


class Stretch(NamedTuple):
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

    @property
    def loops(self) -> dict[int, LogLine]:
        """The log's line for each loop of training, by its last step."""
        return {line["step"]: line for line in self.lines if line["split"] == TRAIN}

    def require_reached(self, step: int) -> None:
        """Raises UserError unless the run has come as far as `step`."""
        last_step = max([0, *self.loops, *self.checkpoints.steps()])
        has_ended = last_step in self.checkpoints.steps() and self.checkpoints.read_progress(
            last_step
        ).is_final(self.record.total_steps, self.record.settings["patience"])
        if not has_ended:  # The loop in which a run diverges or is killed is not in its log.
            last_step += self.record.settings["steps_per_loop"]
        last_step = min(last_step, self.record.total_steps)
        if not 1 <= step <= last_step:
            raise UserError(
                f"{self.folder} has no step {step:,}. Give one from 1 to {last_step:,}."
            )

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

    def stretches(self, after: int, last_step: int) -> Iterator[Stretch]:
        """Cuts some steps up wherever the run's settings changed."""
        ends = [*(period.after for period in self.record.history[1:]), last_step]
        for period, end in zip(self.record.history, ends, strict=True):
            stretch = Stretch(period, max(after, period.after), min(end, last_step))
            if stretch.after < stretch.last_step:
                yield stretch

    def settings_in(self, period: Period, task: Task, given: Settings | None) -> Settings:
        """Returns a period's settings. `given` supplies those that run.json can only describe.

        Raises:
            UserError: If it lacks an optimizer or a function that the run had.
        """
        given = with_adapter_optimization(task, given or Settings(), self.record)
        stored = period.settings | {"input": period.settings["input"] | {"service": None}}
        if stored["virtual_batch_size"] == default_size(stored["global_batch_size"]):
            stored["virtual_batch_size"] = None  # One that is given is checked more strictly.
        objectives = {
            name: given.objectives.get(name, Optimization()) for name in stored["objectives"]
        }
        given = dataclasses.replace(given, objectives=objectives)
        try:
            return _restored(given, json_round_trip(given.to_json()), stored)
        except UserError as error:
            raise UserError(
                f"After step {period.after:,}, {self.folder} had an optimizer or a schedule of its "
                "own, which no file holds. In Python, pass the `settings` that it then had."
            ) from error

    def require_logged_loss(self, step: int, loss: float | None, logged: float | None) -> None:
        """Raises RunFailed unless a loss is, up to rounding, the one that the log has."""
        if loss is None or logged is None:  # Steps that were skipped may have none.
            return
        if not math.isclose(loss, logged, rel_tol=_RELATIVE_TOLERANCE, abs_tol=_ABSOLUTE_TOLERANCE):
            raise RunFailed(
                f"The steps do not repeat. At step {step:,} the loss is {loss:.4g}, where "
                f"{self.folder} logged {logged:.4g}. Restore the code and any initial weights "
                "that it had, or choose a step that is closer after a checkpoint."
            )


def _restored(value: Any, described: Any, stored: Any) -> Any:
    """Returns `value` if its JSON, which is `described`, equals `stored`. Or else rebuilds it."""
    if described == stored:
        return value
    if isinstance(value, Settings | Optimization | DataOptions | InputOptions | RecordFields):
        fields = {
            name: _restored(getattr(value, name), described[name], stored[name])
            for name in stored
            if described[name] != stored[name]
        }
        if "groups" in fields:
            fields["groups"] = [Group(**group) for group in stored["groups"]]
        return dataclasses.replace(value, **fields)
    if isinstance(value, Mapping) and value.keys() == stored.keys():
        return {name: _restored(value[name], described[name], stored[name]) for name in stored}
    return tuple(stored) if isinstance(stored, list) else stored
