"""Goodput: the share of a run's wall time that went to steps that were kept."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping

from trainer.store import time_spent
from trainer.store.time_spent import Activity


class Stopwatch:
    """Books each second of this start to one activity, on top of those of earlier starts."""

    def __init__(self, model_dir: str, started_at: float, kept_seconds: float) -> None:
        """Goes on from the stored times.

        Args:
            model_dir: The run's folder.
            started_at: When this start began, by `time.monotonic`.
            kept_seconds: The time of the steps that it resumes from. Any others will be done twice.
        """
        self._seconds = time_spent.load(model_dir)
        self._activity = Activity.STARTING
        self._booked_until = started_at
        self._lock = threading.RLock()  # Another thread stores the times.
        lost_seconds = self._seconds[Activity.TRAINING] - kept_seconds
        self.rebook(lost_seconds, Activity.REPEATED)

    @contextlib.contextmanager
    def spending(self, activity: Activity) -> Iterator[None]:
        """Books the block's time to the activity, except for that of any such block within it."""
        outer = self._switch_to(activity)
        try:
            yield
        finally:
            self._switch_to(Activity.OTHER if outer is Activity.STARTING else outer)

    def rebook(self, seconds: float, activity: Activity) -> None:
        """Moves time that was booked as training to another activity."""
        with self._lock:
            seconds = max(0.0, min(seconds, self._seconds[Activity.TRAINING]))
            self._seconds[Activity.TRAINING] -= seconds
            self._seconds[activity] += seconds

    def seconds(self) -> dict[Activity, float]:
        """The times up to now."""
        with self._lock:
            now = time.monotonic()
            self._seconds[self._activity] += now - self._booked_until
            self._booked_until = now
            return dict(self._seconds)

    def _switch_to(self, activity: Activity) -> Activity:
        with self._lock:
            self.seconds()
            previous = self._activity
            self._activity = activity
            return previous


def goodput(seconds: Mapping[Activity, float]) -> float:
    return seconds[Activity.TRAINING] / sum(seconds.values())
