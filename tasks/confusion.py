"""Precision, recall and the confusion matrix, from true and predicted class indexes.

They are counted here because importing scikit-learn would slow down every classifier's run.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tasks.exhibits import Exhibit, Table

# A dense matrix grows with the square of the classes, in every line of metrics.jsonl.
_MAX_CLASSES_IN_MATRIX = 100
_MAX_CLASSES_PRINTED = 20
_CORNER = "true \\ predicted"


def summarize(true: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """Returns `mean_recall`, `per_class` metrics and, for up to 100 classes, `confusion_matrix`.

    Precision is None for a class that is never predicted, and recall for one that is never present.
    The matrix has a row for each true class.
    """
    class_count = len(classes)
    true_counts = np.bincount(true, minlength=class_count).tolist()
    predicted_counts = np.bincount(predicted, minlength=class_count).tolist()
    correct_counts = np.bincount(true[true == predicted], minlength=class_count).tolist()
    per_class = {
        name: {
            "precision": _ratio(correct_counts[index], predicted_counts[index]),
            "recall": _ratio(correct_counts[index], true_counts[index]),
            "examples": true_counts[index],
        }
        for index, name in enumerate(classes)
    }
    summary = {"mean_recall": mean_recall(true, predicted), "per_class": per_class}
    if class_count <= _MAX_CLASSES_IN_MATRIX:
        cells = np.bincount(true * class_count + predicted, minlength=class_count**2)
        summary["confusion_matrix"] = cells.reshape(class_count, class_count).tolist()
    return summary


def _ratio(count: int, total: int) -> float | None:
    return count / total if total else None


def mean_recall(
    true: np.ndarray, predicted: np.ndarray, repeats: np.ndarray | None = None
) -> float:
    """Averages recall over the classes that are present. Each example counts `repeats` times."""
    if repeats is None:
        repeats = np.ones(len(true))
    true_counts = np.bincount(true, repeats)
    correct_counts = np.bincount(true, np.where(true == predicted, repeats, 0))
    is_present = true_counts > 0
    return float(np.mean(correct_counts[is_present] / true_counts[is_present]))


def printed_tables(summary: Mapping[str, Any]) -> list[Table]:
    """Makes tables for a terminal from any summary with `per_class` and `confusion_matrix`."""
    per_class = summary.get("per_class")
    if not per_class:
        return []
    columns = list(dict.fromkeys(column for metrics in per_class.values() for column in metrics))
    rows = [[name, *map(metrics.get, columns)] for name, metrics in per_class.items()]
    printed = [Table("Classes", ["class", *columns], rows)]
    matrix = summary.get("confusion_matrix", ())
    if 0 < len(matrix) <= _MAX_CLASSES_PRINTED:
        # The columns are numbered and not named, to keep them narrow.
        header = [_CORNER, *map(str, range(len(matrix)))]
        labels = [f"{index} {name}" for index, name in enumerate(per_class)]
        rows = [[label, *counts] for label, counts in zip(labels, matrix, strict=True)]
        printed.append(Table("Confusion matrix", header, rows))
    return printed


def tables(
    true: np.ndarray, predicted: np.ndarray, classes: Sequence[str], prefix: str = ""
) -> list[Exhibit]:
    """Makes the report's table of classes and its confusion matrix. `prefix` starts each title."""
    summary = summarize(true, predicted, classes)
    rows = [[name, *metrics.values()] for name, metrics in summary["per_class"].items()]
    header = ["class", "precision", "recall", "examples"]
    sections: list[Exhibit] = [Table(f"{prefix}Classes", header, rows)]
    if matrix := summary.get("confusion_matrix"):
        rows = [[name, *counts] for name, counts in zip(classes, matrix, strict=True)]
        sections.append(Table(f"{prefix}Confusion matrix", [_CORNER, *classes], rows, shaded=True))
    return sections
