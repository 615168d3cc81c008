"""What a start refuses, because part of what the user asked for would silently not happen."""

from collections.abc import Mapping
from typing import Any

from data_io.base import text
from data_io.base.errors import UserError, abridged
from trainer.engine.input.task_input import TaskInput
from trainer.model.randomness.augmentation import IN_NUMPY
from trainer.settings import Optimization, Settings
from trainer.store.record import RunRecord

_OF_SHAPE = ("warmup", "drop_at", "final_learning_rate")
_OF_UPDATES = ("momentum", "beta_2", "epsilon", "weight_decay")
_OF_NAMED_OPTIMIZERS: tuple[str, ...] = ("learning_rate", "schedule", *_OF_SHAPE, *_OF_UPDATES)
# These ask for nothing, so nothing is lost.
_NEUTRAL = {"schedule": "constant", "warmup": 0, "final_learning_rate": 0, "weight_decay": 0}


def require_used_optimization(settings: Settings, earlier: RunRecord | None) -> None:
    """A stored run may go on with what it already had."""
    now, stored = text.as_json(settings.to_json()), earlier.settings if earlier else {}
    _require_used(settings.optimization, now["optimization"], stored.get("optimization"))
    for name, options in settings.objectives.items():
        _require_used(options, now["objectives"][name], stored.get("objectives", {}).get(name))


def _require_used(
    options: Optimization, values: Mapping[str, Any], stored: Mapping[str, Any] | None
) -> None:
    if not isinstance(options.optimizer, str):
        cause, replaced = "The optimizer keeps its own rate and decay", _OF_NAMED_OPTIMIZERS
        fix = "Set them in the optimizer, or choose one by name, as in optimizer = 'adamw'."
    elif callable(options.schedule):
        cause, replaced = "The schedule gives the rate itself", ("learning_rate", *_OF_SHAPE)
        fix = "Drop them, or build them into the schedule."
    elif callable(options.learning_rate):
        cause, replaced = "learning_rate gives the rate at every step", ("schedule", *_OF_SHAPE)
        fix = "Drop them, or build them into that function."
    else:
        return
    unused = [
        name
        for name in replaced
        if options.is_given(name)
        and values[name] not in (None, _NEUTRAL.get(name))
        and (stored is None or values[name] != stored.get(name))
    ]
    if unused:
        raise UserError(
            f"{cause}, so these settings of Optimization would not be used: "
            f"{abridged(unused)}. {fix}"
        )


def require_graph_randomness(feed: TaskInput) -> None:
    if IN_NUMPY in feed.unseeded_ops:
        raise UserError(
            f"{type(feed.task).__name__}.preprocess draws from np.random, which runs only once, "
            "so every example would get the same augmentation. Draw from tf.random."
        )
