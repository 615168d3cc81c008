"""Prepares metrics for logging and printing: names that do not clash, and strict JSON values."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

# What the log says of speed, time and memory. Only these differ between two runs of the same job.
TIMING_NAMES = (
    *("examples_per_second", "input_wait", "flops_per_second", "flops_utilization"),
    *("goodput", "training_seconds", "peak_memory_bytes", "workers"),
)
# What Lockstep itself logs or prints beside a task's metrics.
RESERVED_NAMES = frozenset(
    {"step", "split", "loss", "model_loss", "examples", "scored", "trained_on"}
    | {"intervals", "groups", "chose_checkpoint"}
    | {"learning_rate", "gradient_norm", "real_share", *TIMING_NAMES}
    | {"max_loss", "max_loss_step", "max_gradient_norm", "max_gradient_norm_step"}
    | {"skipped_count", "skipped_steps"}
)


def prefix_reserved_names(
    metrics: Mapping[str, Any], reserved: frozenset[str] = RESERVED_NAMES
) -> dict[str, Any]:
    """A task's metrics, with `task/` before any name that would replace one of Lockstep's."""
    return {f"task/{name}" if name in reserved else name: value for name, value in metrics.items()}


def to_strict_json(value: Any) -> Any:
    """Turns arrays and tensors into lists and numbers. NaN and infinity become None."""
    if isinstance(value, Mapping):
        return {to_strict_json(key): to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_strict_json(item) for item in value]
    if hasattr(value, "__array__"):
        return to_strict_json(np.asarray(value).tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value
