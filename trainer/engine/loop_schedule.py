"""When the host takes over from the devices, and what is then due."""

import dataclasses
import math

from trainer.settings import Settings
from trainer.store.checkpoints import Progress


@dataclasses.dataclass(frozen=True)
class Timetable:
    settings: Settings
    total_steps: int

    @property
    def _eval_every(self) -> int | None:
        assert self.settings.eval_every != "auto"  # The task has chosen by now.
        return self.settings.eval_every

    def is_over(self, progress: Progress) -> bool:
        return progress.is_final(self.total_steps, self.settings.patience)

    @property
    def profiled(self) -> tuple[int, int]:
        """The first and last step to trace. Zeros for none."""
        first, last = self.settings.profile_steps or (0, 0)
        return first, min(last, self.total_steps)

    def next_pause(self, step: int) -> int:
        """Pauses fall on multiples, so that they are the same wherever the run was resumed."""
        settings, (first, last) = self.settings, self.profiled
        periods = settings.steps_per_loop, self._eval_every, settings.checkpoint_every
        multiples = [(step // period + 1) * period for period in periods if period]
        edges = [edge for edge in (first - 1, last, self.total_steps) if edge > step]
        return min(edges + multiples)

    def evaluates(self, progress: Progress) -> bool:
        return _is_multiple(progress.step, self._eval_every) or self.is_over(progress)

    def saves(self, progress: Progress) -> bool:
        is_due = _is_multiple(progress.step, self.settings.checkpoint_every)
        return is_due or progress.best_step == progress.step or self.is_over(progress)

    def is_save_overdue(self, seconds_since_save: float) -> bool:
        return seconds_since_save >= (self.settings.checkpoint_seconds or math.inf)


def _is_multiple(step: int, period: int | None) -> bool:
    return period is not None and step % period == 0
