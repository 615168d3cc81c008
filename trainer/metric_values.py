"""Figures, the named results of a step or an evaluation, as they may be logged and printed."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

# What Lockstep itself puts beside a task's figures.
OWN_NAMES = frozenset(
    {"step", "split", "loss", "model_loss", "examples", "scored", "trained_on"}
    | {"intervals", "groups", "chose_checkpoint"}
    | {"learning_rate", "gradient_norm", "examples_per_second", "input_wait"}
)


def named_apart(figures: Mapping[str, Any], own: frozenset[str] = OWN_NAMES) -> dict[str, Any]:
    """A task's figures, with `task/` before any name that would replace one of Lockstep's."""
    return {f"task/{name}" if name in own else name: value for name, value in figures.items()}


def plain(value: Any) -> Any:
    """As strict JSON can hold it. NaN and infinity are no result, and become None."""
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "__array__"):
        return plain(np.asarray(value).tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value.decode(errors="replace") if isinstance(value, bytes) else value
