"""time_spent.json: where a run's wall time has gone, over all of its starts."""

import contextlib
import enum
import json
import os
from collections.abc import Mapping

from data_io.base.console import say
from data_io.storage import files, ownership, versioned

TIME_SPENT = "time_spent.json"
TIME_SPENT_VERSION = 1
_SECONDS = "seconds_by_activity"


class Activity(str, enum.Enum):
    """What the chief's main thread is doing. The names are stored, and the values are shown."""

    TRAINING = "steps that were kept"
    STARTING = "starting"
    INPUT = "waiting for input"
    EVALUATING = "evaluating"
    SAVING = "saving"
    REPEATED = "steps done twice"
    OTHER = "logging and hooks"


def save(model_dir: str, seconds: Mapping[Activity, float]) -> None:
    content = {_SECONDS: {activity.name: seconds[activity] for activity in Activity}}
    versioned.write_versioned(os.path.join(model_dir, TIME_SPENT), TIME_SPENT_VERSION, content)


def load(model_dir: str) -> dict[Activity, float]:
    """Returns zeros if the file is missing or damaged, which is no reason to stop a run."""
    path = os.path.join(model_dir, TIME_SPENT)
    if ownership.has_content(path):
        try:
            stored = json.loads(files.read_bytes(path))
            versioned.require_version(path, int(stored["version"]), TIME_SPENT_VERSION)
            return {activity: float(stored[_SECONDS][activity.name]) for activity in Activity}
        except (ValueError, LookupError, TypeError):
            say(f"{path} is damaged, so goodput leaves out the run's earlier starts.")
    return dict.fromkeys(Activity, 0.0)


def is_foreign(path: str) -> bool:
    """Whether the file is one of the user's that has the same name."""
    with contextlib.suppress(FileNotFoundError):
        content = files.read_bytes(path)
        return bool(content) and _SECONDS.encode() not in content
    return False
