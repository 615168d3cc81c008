"""Choosing a threshold on the probability that an example is not of the normal class."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from data_io.base.errors import UserError
from tasks.exhibits import Table

_RECALLS_IN_REPORT = (0.8, 0.9, 0.95, 0.99)
# A threshold is lowered by this fraction, so that another runtime's rounding loses no alarm.
_SLACK = 1e-4


def choose(scores: np.ndarray, is_defect: np.ndarray, recall: float) -> dict[str, Any]:
    """Finds the highest threshold that raises an alarm for the fraction `recall` of the defects.

    Returns:
        The threshold as `value`, with counts of what it does on these examples. Exports store it.

    Raises:
        UserError: If the examples are all normal, or all defects.
    """
    defect_scores = np.sort(scores[is_defect])[::-1]
    normal_scores = scores[~is_defect]
    if not len(defect_scores) or not len(normal_scores):
        raise UserError(
            "A threshold needs validation examples of the normal class and of others. Hold out "
            "more, or give --eval_data."
        )
    defects_to_find = math.ceil(round(recall * len(defect_scores), 6))
    value = float(defect_scores[defects_to_find - 1]) * (1 - _SLACK)
    return {
        "value": value,
        "wanted_recall": recall,
        "found": int((defect_scores >= value).sum()),
        "defects": len(defect_scores),
        "false_alarms": int((normal_scores >= value).sum()),
        "sound": len(normal_scores),
    }


def describe(threshold: Mapping[str, Any], normal_class: str) -> str:
    """Says what an export does with a threshold from `choose`."""
    return (
        f"The export raises an alarm where the chance of any class but {normal_class} is at least "
        f"{threshold['value']:.3g}. On validation, which chose that, it finds "
        f"{_defects_found(threshold)}, and is a false alarm for {_false_alarms(threshold)}."
    )


def table(scores: np.ndarray, is_defect: np.ndarray, normal_class: str) -> Table:
    """Makes the report's table of the thresholds that some usual recalls would give."""
    rows = []
    for recall in _RECALLS_IN_REPORT:
        threshold = choose(scores, is_defect, recall)
        value = f"{threshold['value']:.3g}"
        rows.append([f"{recall:g}", value, _defects_found(threshold), _false_alarms(threshold)])
    header = ["export --recall", "threshold", "found", "false alarms"]
    return Table(f"Alarms for whatever is not {normal_class}", header, rows)


def _defects_found(threshold: Mapping[str, Any]) -> str:
    return _format_fraction(threshold["found"], threshold["defects"])


def _false_alarms(threshold: Mapping[str, Any]) -> str:
    return _format_fraction(threshold["false_alarms"], threshold["sound"])


def _format_fraction(count: int, total: int) -> str:
    return f"{count:,} of {total:,} ({count / total:.1%})"
