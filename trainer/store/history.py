"""A run's history: which settings held for which of its steps."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from data_io.base import json_values
from data_io.base.splits import VALIDATION
from trainer.store import fingerprints
from trainer.store.changes import describe_changes
from trainer.store.fingerprints import Behaviour
from trainer.store.metrics import LogLine

# The functions in a `Behaviour`, by the names that run.json and messages give them.
PREPROCESS = "preprocess"
AUGMENTATION = "preprocess in training"
TRAINING_INPUT = "input_fn in training"
VALIDATION_INPUT = "input_fn in validation"
LOSSES = "losses"
POSTPROCESS = "postprocess"
METRIC = "metric "  # The metric's name follows.
REAL_TRIAL = "validation examples"  # The one input to those functions that is not synthetic.


@dataclasses.dataclass(frozen=True)
class Period:
    """Steps for which one set of settings held. It lasts until the next one, or the run's end."""

    after: int  # The step before its first.
    settings: dict[str, Any]
    task: dict[str, Any]  # The settings of the task and its parts, as far as they are known.
    total_steps: int
    monitor: str
    validation: dict[str, Any]  # Identifies the validation data.
    trained_on: int | None = None  # How many validation examples the training data has too.
    scores_its_start: bool = False  # Whether the evaluation of step `after` was still to be made.
    workers: int | None = None
    behaviour: Behaviour = dataclasses.field(default_factory=dict)
    scoring_revision: int = 0  # How often the task has changed what the monitored metric means.
    validation_split: str = VALIDATION  # What the log calls the data that `validation` identifies.
    # Identifies each further validation set, by its split in the log.
    other_validations: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def first_evaluated_step(self) -> int:
        """The first step whose evaluation can belong to this period."""
        return self.after if self.scores_its_start else self.after + 1

    @property
    def best_criterion(self) -> tuple[str, str]:
        """What the best checkpoint is chosen by: the monitor, and a digest of how it is scored."""
        if self.scoring_revision:
            return self.monitor, json_values.json_digest([self.validation, self.scoring_revision])
        return self.monitor, json_values.json_digest(self.validation)

    def behaviour_on(self, validation: dict[str, Any]) -> Behaviour:
        """The part of `behaviour` that still applies, if the validation data is now this."""
        if validation == self.validation:
            return self.behaviour
        return {
            name: {trial: result for trial, result in trials.items() if trial != REAL_TRIAL}
            for name, trials in self.behaviour.items()
            if name != VALIDATION_INPUT
        }

    def changed_behaviour(self, earlier: "Period") -> list[str]:
        """The names of the task's functions that give other results than they did `earlier`."""
        return fingerprints.changed_functions(earlier.behaviour_on(self.validation), self.behaviour)

    def following(self, earlier: "Period") -> "Period":
        """This period, with the `scoring_revision` that it has if it comes after `earlier`."""
        monitored_metric = METRIC + self.monitor.partition(":")[2]
        functions_behind_the_score = {PREPROCESS, VALIDATION_INPUT, LOSSES, monitored_metric}
        revision = earlier.scoring_revision
        if functions_behind_the_score.intersection(self.changed_behaviour(earlier)):
            revision += 1
        return dataclasses.replace(self, scoring_revision=revision)

    def changes_from(self, earlier: "Period") -> list[str]:
        """All differences from `earlier`, in words."""
        changed_settings = describe_changes(earlier.settings, self.settings)
        return [*changed_settings, *self.scoring_changes_from(earlier)]

    def optimization_changes_from(self, earlier: "Period") -> list[str]:
        """The differences in the optimizers' settings, in words."""
        names = ("optimization", "objectives")
        before = {name: earlier.settings[name] for name in names}
        now = {name: self.settings[name] for name in names}
        return list(describe_changes(before, now))

    def scoring_changes_from(self, earlier: "Period") -> Iterator[str]:
        """The differences that could give a checkpoint another score, in words."""
        # A start from Python knows fewer of the task's settings than one from gin, so a setting
        # that only one period has is taken to be unchanged.
        yield from describe_changes(self.task | earlier.task, earlier.task | self.task)
        yield from describe_changes(earlier.monitor, self.monitor, ("monitored metric",))
        yield from describe_changes(earlier.validation, self.validation, ("validation",))
        yield from describe_changes(
            earlier.validation_split, self.validation_split, ("monitored set",)
        )
        monitored = (earlier.validation_split, self.validation_split)
        before, now = (
            {
                split: each
                for split, each in period.other_validations.items()
                if split not in monitored
            }
            for period in (earlier, self)
        )
        yield from describe_changes(before, now)
        for name in self.changed_behaviour(earlier):
            if name != POSTPROCESS:
                yield f"the task's {name}: it gives other results"


def period_of_evaluation(history: Sequence[Period], step: int) -> Period:
    """The period in which `step` was evaluated."""
    for period in reversed(history):
        if period.first_evaluated_step <= step:
            return period
    return history[0]


def chooses_best(history: Sequence[Period], line: LogLine) -> bool:
    """Whether a line of the log is an evaluation of the set that then picked the best step."""
    return line["split"] == period_of_evaluation(history, line["step"]).validation_split


def surviving_periods(history: Sequence[Period], new: Period) -> list[Period]:
    """`history` without the periods that `new` replaces, since none of their work was saved."""

    def has_saved_work(period: Period) -> bool:
        if period.after == new.after:  # It may have saved just the evaluation of that step.
            return period.scores_its_start and not new.scores_its_start
        return period.after < new.after

    return list(filter(has_saved_work, history))


def extend_history(history: Sequence[Period], new: Period) -> list[Period]:
    """The history once `new` has begun. If nothing has changed, the last period simply goes on."""
    periods = surviving_periods(history, new)
    if not periods or new.changes_from(periods[-1]):
        return [*periods, new]
    return [*periods[:-1], merge_periods(periods[-1], new)]


def merge_periods(period: Period, new: Period) -> Period:
    """`period` with what `new` knows besides, and with its `postprocess`, which scores nothing."""
    behaviour = new.behaviour | period.behaviour
    if POSTPROCESS in new.behaviour:
        behaviour[POSTPROCESS] = new.behaviour[POSTPROCESS]
    return dataclasses.replace(
        period, task=new.task | period.task, workers=new.workers, behaviour=behaviour
    )
