"""The interface through which the loop reports. `reporting.log` implements it for the chief."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.store.metrics import LogLine
from trainer.store.time_spent import Activity


class LoopSeconds(NamedTuple):
    """How long one loop of steps took."""

    total: float
    before_first_step: float  # Tracing and compiling, in the first loop of a start.
    input_wait: float


class WorkerUsage(NamedTuple):
    """What one worker used in one loop."""

    step_seconds: float  # The mean of a step, without the time in the gradients' all-reduce.
    input_wait: float  # As a fraction of the loop's time.
    peak_memory_bytes: int | None  # Since the process began.


class RunLog:
    """A log that writes nothing, as every worker but the chief has.

    Attributes:
        newest_lines: The lines of metrics.jsonl that this start has logged at its newest step.
    """

    newest_lines: Sequence[LogLine] = ()

    def spending(self, activity: Activity) -> contextlib.AbstractContextManager[None]:
        """Returns a context whose time is booked to the activity."""
        return contextlib.nullcontext()

    def train(
        self,
        step: int,
        metrics: Mapping[str, Any],
        examples: int,
        seconds: LoopSeconds,
        usage_by_worker: Mapping[str, WorkerUsage],
    ) -> Mapping[str, float]:
        """Logs a loop that ended at `step`, and returns the figures of its speed."""
        return {}

    def validation(self, step: int, split: str, metrics: Mapping[str, Any], is_best: bool) -> None:
        """Logs an evaluation of one validation set."""

    def hook(
        self, step: int, after: str, metrics: Mapping[str, Any], images: Mapping[str, np.ndarray]
    ) -> None:
        """Logs what a hook gave `Event.log` and `Event.log_image`, `after` that kind of event."""

    def rates(self, step: int, after: str, adjustments: Mapping[str, Sequence[float]]) -> None:
        """Logs each objective's `RateAdjustment`, when a hook has changed any."""

    def flush(self) -> None:
        """Writes all that has been logged, or raises."""

    def stop_clock(self) -> None:
        """Stores the times for the last time, so that a report shows them as they stay."""

    def try_flush(self) -> None:
        """Like `flush`, but if the storage fails, keeps the lines for the next try."""

    def close(self) -> None:
        """Ends the log, however the run has ended."""
