"""The interface through which the loop reports. `reporting.log` implements it for the chief."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from trainer.store.time_spent import Activity


class LoopSeconds(NamedTuple):
    """How long one loop of steps took."""

    total: float
    before_first_step: float  # Tracing and compiling, in the first loop of a start.
    input_wait: float


class RunLog:
    """A log that writes nothing, as every worker but the chief has."""

    def spending(self, activity: Activity) -> contextlib.AbstractContextManager[None]:
        """Returns a context whose time is booked to the activity."""
        return contextlib.nullcontext()

    def train(
        self, step: int, metrics: Mapping[str, float], examples: int, seconds: LoopSeconds
    ) -> None:
        """Logs a loop that ended at `step`."""

    def validation(self, step: int, metrics: Mapping[str, Any], is_best: bool) -> None:
        """Logs an evaluation."""

    def hook(
        self, step: int, after: str, metrics: Mapping[str, Any], images: Mapping[str, np.ndarray]
    ) -> None:
        """Logs what a hook gave `Event.log` and `Event.log_image`, `after` that kind of event."""

    def flush(self) -> None:
        """Writes all that has been logged, or raises."""

    def stop_clock(self) -> None:
        """Stores the times for the last time, so that a report shows them as they stay."""

    def try_flush(self) -> None:
        """Like `flush`, but if the storage fails, keeps the lines for the next try."""

    def close(self) -> None:
        """Ends the log, however the run has ended."""
