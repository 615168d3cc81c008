"""At which steps the host takes over from the devices, and what is then due."""

import dataclasses
import math

from trainer.settings import Settings
from trainer.store.progress import Progress


@dataclasses.dataclass(frozen=True)
class LoopSchedule:
    """The intervals of `settings`, for a run of `total_steps`."""

    settings: Settings
    total_steps: int
    branch_step: int | None = None  # Where this start is to stop, if it is making a branch.

    @property
    def _eval_every(self) -> int | None:
        assert self.settings.eval_every != "auto"  # The task has chosen by now.
        return self.settings.eval_every

    @property
    def profiled_steps(self) -> tuple[int, int]:
        """The first and the last step for the profiler to trace. Both are 0 if there are none."""
        first, last = self.settings.profile_steps or (0, 0)
        return first, min(last, self.total_steps)

    def next_pause(self, steps_done: int) -> int:
        """The last step of the next loop on the devices."""
        return min(self.next_scheduled_pause(steps_done), self.branch_step or self.total_steps)

    def next_scheduled_pause(self, steps_done: int) -> int:
        """These fall on multiples of the intervals, so are the same wherever a run was resumed."""
        settings = self.settings
        intervals = [settings.steps_per_loop, self._eval_every]
        intervals += [settings.checkpoint_every, settings.keep_every]
        multiples = [(steps_done // interval + 1) * interval for interval in intervals if interval]
        first_profiled, last_profiled = self.profiled_steps
        boundaries = (first_profiled - 1, last_profiled, self.total_steps)
        return min(multiples + [step for step in boundaries if step > steps_done])

    def is_over(self, progress: Progress) -> bool:
        """Whether training has reached its last step, or was stopped by patience or a hook."""
        return progress.is_final(self.total_steps, self.settings.patience)

    def is_evaluation_due(self, progress: Progress) -> bool:
        return _is_multiple(progress.step, self._eval_every) or self.is_over(progress)

    def is_save_due(self, progress: Progress) -> bool:
        return (
            _is_multiple(progress.step, self.settings.checkpoint_every)
            or self.is_kept_for_good(progress.step)
            or progress.step in (progress.best_step, self.branch_step)
            or self.is_over(progress)
        )

    def is_kept_for_good(self, step: int) -> bool:
        return _is_multiple(step, self.settings.keep_every)

    def is_save_overdue(self, seconds_since_save: float) -> bool:
        return seconds_since_save >= (self.settings.checkpoint_seconds or math.inf)


def _is_multiple(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
