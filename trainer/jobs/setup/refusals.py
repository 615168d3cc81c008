"""Refusing a run in which part of what the user asked for would silently not happen."""

from collections.abc import Mapping
from typing import Any

from data_io.base import json_values
from data_io.base.errors import UserError, abridged
from trainer.engine.input.task_input import TaskInput
from trainer.model.randomness.augmentation import IN_NUMPY
from trainer.settings import Optimization, Settings
from trainer.store.progress import MAX_KEPT_FOR_GOOD
from trainer.store.record import RunRecord

# Fields of `Optimization`.
_SCHEDULE_FIELDS = ("warmup", "drop_at", "final_learning_rate")
_UPDATE_FIELDS = ("momentum", "beta_2", "epsilon", "weight_decay")
# These ask for nothing, so nothing is lost if they are not used.
_NEUTRAL_VALUES = {"schedule": "constant", "warmup": 0, "final_learning_rate": 0, "weight_decay": 0}


def require_used_optimization(settings: Settings, stored_run: RunRecord | None) -> None:
    """Refuses optimizer settings that the user's own optimizer or schedule would override.

    A stored run may go on with the values that it already had.
    """
    current = json_values.json_round_trip(settings.to_json())
    stored = stored_run.settings if stored_run else {}
    _require_used(settings.optimization, current["optimization"], stored.get("optimization"))
    for name, optimization in settings.objectives.items():
        stored_values = stored.get("objectives", {}).get(name)
        _require_used(optimization, current["objectives"][name], stored_values)


def _require_used(
    optimization: Optimization, values: Mapping[str, Any], stored_values: Mapping[str, Any] | None
) -> None:
    if not isinstance(optimization.optimizer, str):
        overridden = ["learning_rate", "schedule", *_SCHEDULE_FIELDS, *_UPDATE_FIELDS]
        cause = "The optimizer keeps its own rate and decay"
        fix = "Set them in the optimizer, or choose one by name, as in optimizer = 'adamw'."
    elif callable(optimization.schedule):
        overridden = ["learning_rate", *_SCHEDULE_FIELDS]
        cause = "The schedule gives the rate itself"
        fix = "Drop them, or build them into the schedule."
    elif callable(optimization.learning_rate):
        overridden = ["schedule", *_SCHEDULE_FIELDS]
        cause = "learning_rate gives the rate at every step"
        fix = "Drop them, or build them into that function."
    else:
        return

    unused = [
        name
        for name in overridden
        if optimization.is_given(name)
        and values[name] not in (None, _NEUTRAL_VALUES.get(name))
        and (stored_values is None or values[name] != stored_values.get(name))
    ]
    if unused:
        raise UserError(
            f"{cause}, so these settings of Optimization would not be used: "
            f"{abridged(unused)}. {fix}"
        )


def require_few_kept_checkpoints(settings: Settings, total_steps: int) -> None:
    if settings.keep_every and total_steps // settings.keep_every > MAX_KEPT_FOR_GOOD:
        raise UserError(
            f"Settings.keep_every is {settings.keep_every}, which would keep over "
            f"{MAX_KEPT_FOR_GOOD:,} checkpoints. Raise it."
        )


def require_graph_randomness(training_input: TaskInput) -> None:
    """Refuses a `preprocess` whose random numbers would be fixed when it is traced."""
    if IN_NUMPY in training_input.unseeded_ops:
        raise UserError(
            f"{type(training_input.task).__name__}.preprocess draws from np.random, which runs "
            "only once, so every example would get the same augmentation. Draw from tf.random."
        )
