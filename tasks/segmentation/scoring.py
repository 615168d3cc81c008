"""IoU and Dice, from the counts of pixels that `network.pixel_counts` gives for each image.

Class 0 is the background. The pixels of all other classes are called marks.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tasks.protocols import Observed


def summarize(observed: Observed, classes: Sequence[str]) -> dict[str, Any]:
    """Returns the mean `dice` and `iou`, and under `per_class` the metrics of each class."""
    once_each = np.ones(len(observed["true"]))
    metrics = _metrics_by_class(observed, once_each)
    per_class = {
        class_name: {name: _none_if_nan(values[index]) for name, values in metrics.items()}
        for index, class_name in enumerate(classes)
    }
    return {**means(observed, once_each), "per_class": per_class}


def means(observed: Observed, repeats: np.ndarray) -> dict[str, float | None]:
    """Averages `dice` and `iou` over the classes of marks, counting images `repeats` times each."""
    metrics = _metrics_by_class(observed, repeats)
    averages = {}
    for name in ("dice", "iou"):
        of_marks = metrics[name][1:]
        known = of_marks[~np.isnan(of_marks)]
        averages[name] = float(known.mean()) if len(known) else None
    return averages


def dice_per_image(observed: Observed) -> np.ndarray:
    """Returns the Dice of each image's marks. It is NaN where none are labelled or predicted."""
    true = observed["true"][:, 1:].sum(axis=1)
    predicted = observed["claimed"][:, 1:].sum(axis=1)
    correct = observed["right"][:, 1:].sum(axis=1)
    with np.errstate(invalid="ignore"):
        return 2 * correct / (true + predicted)


def wrong_pixels(observed: Observed) -> np.ndarray:
    """Returns each image's count of pixels that were given the wrong class."""
    return (observed["true"] - observed["right"]).sum(axis=1)


def _metrics_by_class(observed: Observed, repeats: np.ndarray) -> dict[str, np.ndarray]:
    """Pools the pixels of all images. A class that is neither labelled nor predicted gets NaN."""
    true = repeats @ observed["true"]
    predicted = repeats @ observed["claimed"]
    correct = repeats @ observed["right"]
    with np.errstate(invalid="ignore"):
        return {
            "dice": 2 * correct / (true + predicted),
            "iou": correct / (true + predicted - correct),
            "precision": correct / predicted,
            "recall": correct / true,
            "pixels": true.astype(np.int64),
        }


def _none_if_nan(value: Any) -> float | None:
    return None if np.isnan(value) else value.item()
