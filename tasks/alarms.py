"""A threshold on the chance that an example is not of the normal class."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from data_io.base.errors import UserError
from tasks.exhibits import Table

_SHOWN = (0.8, 0.9, 0.95, 0.99)
_SLACK = 1e-4  # Of the threshold, so that another runtime's rounding loses no alarm.


def choose(scores: np.ndarray, is_defect: np.ndarray, recall: float) -> dict[str, Any]:
    """The highest threshold that finds so large a share of the defects, and what it does."""
    defects, sound = np.sort(scores[is_defect])[::-1], scores[~is_defect]
    if not len(defects) or not len(sound):
        raise UserError(
            "A threshold needs validation examples of the normal class and of others. Hold out "
            "more, or give --eval_data."
        )
    value = float(defects[math.ceil(round(recall * len(defects), 6)) - 1]) * (1 - _SLACK)
    return {
        "value": value,
        "wanted_recall": recall,
        "found": int((defects >= value).sum()),
        "defects": len(defects),
        "false_alarms": int((sound >= value).sum()),
        "sound": len(sound),
    }


def in_words(chosen: dict[str, Any]) -> Sequence[str]:
    """The defects that are found, and the false alarms."""
    pairs = (chosen["found"], chosen["defects"]), (chosen["false_alarms"], chosen["sound"])
    return [f"{part:,} of {whole:,} ({part / whole:.1%})" for part, whole in pairs]


def table(scores: np.ndarray, is_defect: np.ndarray, normal: str) -> Table:
    each = (choose(scores, is_defect, recall) for recall in _SHOWN)
    rows = [[f"{x['wanted_recall']:g}", f"{x['value']:.3g}", *in_words(x)] for x in each]
    header = ["export --recall", "threshold", "found", "false alarms"]
    return Table(f"Alarms for whatever is not {normal}", header, rows)
