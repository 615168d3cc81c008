"""unlogged_steps.json: the figures of the steps before a branch that parts within a loop.

The branch logs that loop when it has done the rest, so its line and its hooks' event are whole.
"""

import os
from typing import Any, NamedTuple

from data_io.storage import files, versioned

UNLOGGED_STEPS = "unlogged_steps.json"
UNLOGGED_STEPS_VERSION = 1


class UnloggedSteps(NamedTuple):
    last_step: int
    metric_names: list[str]
    columns: list[list[Any]]  # As `StepTable` has them, each with an entry for each step.


def save(model_dir: str, steps: UnloggedSteps) -> None:
    path = os.path.join(model_dir, UNLOGGED_STEPS)
    versioned.write_versioned(path, UNLOGGED_STEPS_VERSION, steps._asdict())


def load(model_dir: str, last_step: int) -> UnloggedSteps | None:
    """Returns None unless a loop was cut after that very step."""
    path = os.path.join(model_dir, UNLOGGED_STEPS)
    if not files.exists(path):
        return None
    with versioned.reporting_damage(path):
        steps = UnloggedSteps(**versioned.read_versioned(path, UNLOGGED_STEPS_VERSION))
    return steps if steps.last_step == last_step else None
