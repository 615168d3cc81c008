"""What a run's folder says of its earlier steps, and how to reach one from a checkpoint."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from data_io.base.errors import UserError
from data_io.base.json_values import json_round_trip
from data_io.base.splits import TRAIN
from trainer.rules import Rules
from trainer.store.checkpoints import Checkpoints
from trainer.store.history import Period
from trainer.store.metrics import RATES, LogLine, read_lines
from trainer.store.record import RunRecord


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
        saved_steps = self.checkpoints.steps()
        last_step = max([0, *(line["step"] for line in self.loops.values()), *saved_steps])
        has_ended = False
        if last_step in saved_steps:
            progress = self.checkpoints.read_progress(last_step)
            has_ended = progress.is_final(self.record.total_steps, self.record.settings["patience"])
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

    def rates_after(self, step: int) -> dict[str, list[float]]:
        """What hooks had made of the learning rates when the step after this one began."""
        lines = [line for line in self.lines if line["split"] == RATES and line["step"] <= step]
        return lines[-1]["adjustments"] if lines else {}
