"""How whatever made a run's task and settings takes part in the run."""

from collections.abc import Mapping
from typing import Any


class Configuration:
    """What made the task and the settings. The command line subclasses it for gin.

    This base class stands for a Python program, which has nothing to store.

    Attributes:
        started_at: When the job began by `time.monotonic`, if that was before the call of `train`.
    """

    started_at: float | None = None

    def require_place_in(self, model_dir: str) -> None:
        """Refuses if `save` would replace a file of the user's."""

    def values(self) -> Mapping[str, Any]:
        """Further settings for the run's history. It is called once the model is built."""
        return {}

    def save(self, model_dir: str) -> None:
        """Stores the configuration in the run's folder."""

    def mention_unread(self) -> None:
        """Tells the user of settings that nothing has read by the start of training."""
