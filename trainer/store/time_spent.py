"""time_spent.json: where a run's wall time has gone, over all of its starts."""

import contextlib
import enum
import os
from collections.abc import Mapping

from data_io.storage import files, ownership, versioned

TIME_SPENT = "time_spent.json"
TIME_SPENT_VERSION = 1
_SECONDS = "seconds_by_activity"


class Activity(str, enum.Enum):
    """What the chief's main thread is doing. The values are stored, and shown in the report."""

    TRAINING = "steps that were kept"
    STARTING = "starting"
    INPUT = "waiting for input"
    EVALUATING = "evaluating"
    SAVING = "saving"
    REPEATED = "steps done twice"
    OTHER = "logging and hooks"


def save(model_dir: str, seconds: Mapping[Activity, float]) -> None:
    content = {_SECONDS: {activity.value: seconds[activity] for activity in Activity}}
    versioned.write_versioned(os.path.join(model_dir, TIME_SPENT), TIME_SPENT_VERSION, content)


def load(model_dir: str) -> dict[Activity, float]:
    """Returns zeros for a run that has no such file."""
    path = os.path.join(model_dir, TIME_SPENT)
    if not ownership.has_content(path):
        return dict.fromkeys(Activity, 0.0)
    stored = versioned.read_versioned(path, TIME_SPENT_VERSION)
    with versioned.reporting_damage(path):
        return {activity: float(stored[_SECONDS][activity.value]) for activity in Activity}


def is_foreign(path: str) -> bool:
    """Whether the file is one of the user's that has the same name."""
    with contextlib.suppress(FileNotFoundError):
        content = files.read_bytes(path)
        return bool(content) and _SECONDS.encode() not in content
    return False
