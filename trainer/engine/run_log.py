"""The interface through which the loop reports. `reporting.log` implements it for the chief."""

from collections.abc import Mapping
from typing import Any

import numpy as np


class RunLog:
    """A log that writes nothing, as every worker but the chief has."""

    def train(
        self, step: int, metrics: Mapping[str, float], examples: int, seconds: float, waited: float
    ) -> None:
        """Logs a loop that ended at `step`. Of its `seconds`, `waited` were spent on input."""

    def validation(self, step: int, metrics: Mapping[str, Any], is_best: bool) -> None:
        """Logs an evaluation."""

    def hook(
        self, step: int, after: str, metrics: Mapping[str, Any], images: Mapping[str, np.ndarray]
    ) -> None:
        """Logs what a hook gave `Event.log` and `Event.log_image`, `after` that kind of event."""

    def flush(self) -> None:
        """Writes all that has been logged, or raises."""

    def try_flush(self) -> None:
        """Like `flush`, but if the storage fails, keeps the lines for the next try."""

    def close(self) -> None:
        """Ends the log, however the run has ended."""
