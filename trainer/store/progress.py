"""The host's part of a run's state, which each checkpoint holds."""

import dataclasses
import json
import math
from collections.abc import Iterable
from typing import Any

from data_io.storage import files
from trainer.monitor import Rank
from trainer.store import migrations

CHECKPOINT_VERSION = 3
HOOK_STATE_BYTES = 60_000


@dataclasses.dataclass(frozen=True)
class Progress:
    """The input position is `step` times the global batch."""

    step: int = 0
    best_step: int | None = None
    best_rank: Rank | None = None
    evaluations_since_best: int = 0
    unscored: bool = False  # An evaluation is due at this step, and has not been made.
    # What the best is best by: the monitor, and a digest of the validation data. Not in version 1.
    yardstick: tuple[str, str] | None = None
    # Checkpoints that are never deleted: earlier bests, and what earlier settings kept.
    kept_steps: tuple[int, ...] = ()
    hooks: dict[str, Any] = dataclasses.field(default_factory=dict)  # What each remembers.
    hook_signatures: dict[str, str] = dataclasses.field(default_factory=dict)  # By the same names.
    # By objective, if a hook has changed it: a factor of the scheduled rate, and a term to add.
    rates: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    stopped_of: int | None = None  # The run's length when a hook ended it. A longer one goes on.

    def after_evaluation(self, rank: Rank) -> "Progress":
        scored = dataclasses.replace(self, unscored=False)
        if self.best_rank is None or rank > self.best_rank:
            return scored.with_best(self.step, rank)
        return dataclasses.replace(scored, evaluations_since_best=self.evaluations_since_best + 1)

    def with_best(self, step: int | None, rank: Rank | None, since: int = 0) -> "Progress":
        return dataclasses.replace(
            self, best_step=step, best_rank=rank, evaluations_since_best=since
        )

    def measured_by(self, yardstick: tuple[str, str]) -> "Progress":
        """Ranks by different yardsticks cannot be compared, so a new one starts without a best."""
        if yardstick == self.yardstick:
            return self
        unranked = self.with_best(None, None)
        return dataclasses.replace(unranked, yardstick=yardstick, kept_steps=self.steps_to_keep)

    def keeping(self, steps: Iterable[int]) -> "Progress":
        return dataclasses.replace(self, kept_steps=tuple(sorted({*self.kept_steps, *steps})))

    @property
    def steps_to_keep(self) -> tuple[int, ...]:
        return (*self.kept_steps, *filter(None, [self.best_step]))

    def is_final(self, total_steps: int, patience: int | None) -> bool:
        is_stale = self.evaluations_since_best >= (patience or math.inf)
        return self.step >= total_steps or self.stopped_of == total_steps or is_stale

    def to_text(self) -> str:
        return json.dumps({"version": CHECKPOINT_VERSION, **dataclasses.asdict(self)})

    @classmethod
    def from_text(cls, text: bytes, path: str) -> "Progress":
        stored = json.loads(text)
        version = stored.pop("version")
        files.require_version(path, version, CHECKPOINT_VERSION)
        migrations.migrate_progress(stored, version)
        stored |= {name: tuple(x) for name, x in stored.items() if isinstance(x, list)}
        return cls(**stored)
