"""Which settings held for which steps of a run."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from data_io.storage import files
from trainer.store import fingerprints
from trainer.store.changes import changes
from trainer.store.fingerprints import Behaviour

# The names in a `Behaviour`, as messages give them.
PREPROCESS, AUGMENTATION = "preprocess", "preprocess in training"
TRAINING_INPUT, VALIDATION_INPUT = "input_fn in training", "input_fn in validation"
LOSSES, POSTPROCESS, METRIC = "losses", "postprocess", "metric "
REAL_TRIAL = "validation examples"


@dataclasses.dataclass(frozen=True)
class Period:
    """It lasts until the next one, or to the run's end."""

    after: int  # Its first step is the next.
    settings: dict[str, Any]
    task: dict[str, Any]  # The settings of the task and its parts. Version 1 has none.
    total_steps: int
    monitor: str
    validation: dict[str, Any]  # Identifies the validation data.
    trained_on: int | None = None  # How many of its examples the training data has too.
    scores_its_start: bool = False  # Whether the evaluation of step `after` was still to be made.
    workers: int | None = None  # These three are since version 3.
    behaviour: Behaviour = dataclasses.field(default_factory=dict)
    scoring_revision: int = 0  # How often the task has changed what the monitored figure means.

    @property
    def yardstick(self) -> tuple[str, str]:
        """What the best checkpoint is best by."""
        if self.scoring_revision:
            return self.monitor, files.digest([self.validation, self.scoring_revision])
        return self.monitor, files.digest(self.validation)

    def behaviour_on(self, validation: dict[str, Any]) -> Behaviour:
        """Without what was measured on other validation data."""
        if validation == self.validation:
            return self.behaviour
        return {
            name: {trial: result for trial, result in trials.items() if trial != REAL_TRIAL}
            for name, trials in self.behaviour.items()
            if name != VALIDATION_INPUT
        }

    def changed_behaviour(self, before: "Period") -> list[str]:
        return fingerprints.differing(before.behaviour_on(self.validation), self.behaviour)

    def following(self, before: "Period") -> "Period":
        """With the `scoring_revision` that it has after that one."""
        monitored = METRIC + self.monitor.partition(":")[2]
        scoring = {PREPROCESS, VALIDATION_INPUT, LOSSES, monitored}
        is_revised = not scoring.isdisjoint(self.changed_behaviour(before))
        return dataclasses.replace(self, scoring_revision=before.scoring_revision + is_revised)

    def changes_from(self, before: "Period") -> list[str]:
        return [*changes(before.settings, self.settings), *self.scoring_changes_from(before)]

    def optimization_changes_from(self, before: "Period") -> list[str]:
        names = ("optimization", "objectives")
        then, now = ({name: x.settings[name] for name in names} for x in (before, self))
        return list(changes(then, now))

    def scoring_changes_from(self, before: "Period") -> Iterator[str]:
        """Those that could give a checkpoint another score."""
        # A run from Python shows fewer of its task's settings than one from gin.
        yield from changes(self.task | before.task, before.task | self.task)
        yield from changes(before.monitor, self.monitor, ("monitored figure",))
        yield from changes(before.validation, self.validation, ("validation",))
        for name in self.changed_behaviour(before):
            if name != POSTPROCESS:
                yield f"the task's {name}: it gives other results"


def scoring(history: Sequence[Period], step: int) -> Period:
    """The period in which `step` was evaluated."""
    begun = (
        period for period in reversed(history) if period.after - period.scores_its_start < step
    )
    return next(begun, history[0])


def before(history: Sequence[Period], now: Period) -> list[Period]:
    """Without the periods that `now` replaces, since none of their work was saved."""
    return [x for x in history if (x.after, now.scores_its_start) < (now.after, x.scores_its_start)]


def continued(history: Sequence[Period], now: Period) -> list[Period]:
    kept = before(history, now)
    if not kept or now.changes_from(kept[-1]):
        return [*kept, now]
    return [*kept[:-1], completed(kept[-1], now)]


def completed(period: Period, now: Period) -> Period:
    """With what `now` knows besides, and its `postprocess`, which no step or score depends on."""
    behaviour = now.behaviour | period.behaviour
    if POSTPROCESS in now.behaviour:
        behaviour[POSTPROCESS] = now.behaviour[POSTPROCESS]
    return dataclasses.replace(
        period, task=now.task | period.task, workers=now.workers, behaviour=behaviour
    )
