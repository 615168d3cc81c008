"""The host's part of a run's state, which each checkpoint holds as JSON."""

import dataclasses
import json
import math
from collections.abc import Iterable
from typing import Any

from data_io.storage import versioned
from trainer.monitor import Rank
from trainer.store import migrations

CHECKPOINT_VERSION = 6
HOOK_STATE_BYTES = 60_000  # The most that all hooks' states may take.
MAX_KEPT_FOR_GOOD = 10_000  # The progress lists them, and must stay small.


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far a run has come. Its input goes on at position `step` times the global batch size."""

    step: int = 0
    skips_in_a_row: int = 0  # How many of the last steps, up to this one, were skipped.

    best_step: int | None = None
    best_rank: Rank | None = None
    evaluations_since_best: int = 0
    needs_evaluation: bool = False  # Whether one is due at this step, and has not been made.
    # What the best was chosen by, as `Period` gives it. None if that is the run's first period's.
    best_criterion: tuple[str, str] | None = None
    # Checkpoints that are never deleted: for `keep_every`, earlier bests, and what earlier
    # settings kept.
    kept_steps: tuple[int, ...] = ()

    hooks: dict[str, Any] = dataclasses.field(default_factory=dict)  # Each hook's state, by name.
    hook_signatures: dict[str, str] = dataclasses.field(default_factory=dict)
    # The `RateAdjustment` of each objective, once a hook has changed any.
    rates: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    # The run's `total_steps` when a hook stopped it. With another length, the run goes on.
    stopped_at_length: int | None = None

    def after_evaluation(self, rank: Rank) -> "Progress":
        """The progress once this step has been evaluated, with that result."""
        evaluated = dataclasses.replace(self, needs_evaluation=False)
        if self.best_rank is None or rank > self.best_rank:
            return evaluated.with_best(self.step, rank)
        return dataclasses.replace(
            evaluated, evaluations_since_best=self.evaluations_since_best + 1
        )

    def with_best(self, step: int | None, rank: Rank | None, since: int = 0) -> "Progress":
        """The progress with another best step, `since` which so many evaluations were made."""
        return dataclasses.replace(
            self, best_step=step, best_rank=rank, evaluations_since_best=since
        )

    def with_criterion(self, criterion: tuple[str, str]) -> "Progress":
        """Ranks by different criteria cannot be compared, so a new one starts without a best."""
        if criterion == self.best_criterion:
            return self
        without_best = self.with_best(None, None)
        return dataclasses.replace(
            without_best, best_criterion=criterion, kept_steps=self.steps_to_keep
        )

    def keeping(self, steps: Iterable[int]) -> "Progress":
        """The progress with these checkpoints marked as never to be deleted."""
        return dataclasses.replace(self, kept_steps=tuple(sorted({*self.kept_steps, *steps})))

    @property
    def steps_to_keep(self) -> tuple[int, ...]:
        return (*self.kept_steps, self.best_step) if self.best_step else self.kept_steps

    def is_final(self, total_steps: int, patience: int | None) -> bool:
        """Whether training is over: by its length, by a hook, or for want of a new best."""
        is_out_of_patience = self.evaluations_since_best >= (patience or math.inf)
        return (
            self.step >= total_steps or self.stopped_at_length == total_steps or is_out_of_patience
        )

    def to_text(self) -> str:
        return json.dumps({"version": CHECKPOINT_VERSION, **dataclasses.asdict(self)})

    @classmethod
    def from_text(cls, text: bytes, path: str) -> "Progress":
        """Parses the text of any version up to this one. `path` is the checkpoint's."""
        stored = json.loads(text)
        version = stored.pop("version")
        versioned.require_version(path, version, CHECKPOINT_VERSION)
        migrations.migrate_progress(stored, version)
        for name, value in stored.items():
            if isinstance(value, list):  # JSON has no tuples.
                stored[name] = tuple(value)
        return cls(**stored)
