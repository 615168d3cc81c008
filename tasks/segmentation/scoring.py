"""IoU and Dice, from each image's counts of pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tasks.protocols import Observed


def _by_class(observed: Observed, times: np.ndarray) -> dict[str, np.ndarray]:
    """NaN for a class that is neither there nor claimed."""
    true, claimed, right = (times @ observed[name] for name in ("true", "claimed", "right"))
    with np.errstate(invalid="ignore"):
        return {
            "dice": 2 * right / (true + claimed),
            "iou": right / (true + claimed - right),
            "precision": right / claimed,
            "recall": right / true,
            "pixels": true.astype(np.int64),
        }


def means(observed: Observed, times: np.ndarray) -> dict[str, float | None]:
    """Over the classes other than the background. Each pools the pixels of all images."""
    found = _by_class(observed, times)
    marks = {name: found[name][1:][~np.isnan(found[name][1:])] for name in ("dice", "iou")}
    return {name: float(values.mean()) if len(values) else None for name, values in marks.items()}


def summarize(observed: Observed, classes: Sequence[str]) -> dict[str, Any]:
    found = _by_class(observed, once := np.ones(len(observed["true"])))
    per_class = {
        name: {key: None if np.isnan(x[nth]) else x[nth].item() for key, x in found.items()}
        for nth, name in enumerate(classes)
    }
    return {**means(observed, once), "per_class": per_class}


def dice_of_each(observed: Observed) -> np.ndarray:
    """Of each image's marks. NaN where there are none, and none are claimed."""
    true, claimed, right = (observed[x][:, 1:].sum(axis=1) for x in ("true", "claimed", "right"))
    with np.errstate(invalid="ignore"):
        return 2 * right / (true + claimed)


def wrong_pixels(observed: Observed) -> np.ndarray:
    return (observed["true"] - observed["right"]).sum(axis=1)
