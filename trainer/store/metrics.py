"""Reading metrics.jsonl. A line that Lockstep did not write is kept, and means nothing."""

import contextlib
import json
import os
from typing import Any

from data_io.base.splits import TRAIN, VALIDATION
from data_io.storage import files

METRICS = "metrics.jsonl"
HOOKS = "hooks"  # The split of what they log.
Line = dict[str, Any]
_START = b'{"step": '
_NUMBERS = {
    TRAIN: ("examples", "examples_per_second", "input_wait"),
    VALIDATION: ("examples",),
    HOOKS: (),
}


def read_lines(model_dir: str) -> list[Line]:
    return [line for text in _texts(model_dir) if (line := _parse(text))]


def text_up_to(model_dir: str, step: int, unscored: bool) -> bytes:
    """The log without the lines of all that a start after `step` will do again."""

    def stays(line: Line | None) -> bool:
        if not line:
            return True
        is_of_evaluation = line["split"] == VALIDATION or line.get("after") == "evaluation"
        return line["step"] + (unscored and is_of_evaluation) <= step

    return b"".join(text + b"\n" for text in _texts(model_dir) if stays(_parse(text)))


def _texts(model_dir: str) -> list[bytes]:
    path = os.path.join(model_dir, METRICS)
    *whole, rest = (files.read_bytes(path) if files.exists(path) else b"").split(b"\n")
    is_torn = _START.startswith(rest[: len(_START)]) and not rest.endswith(b"}")  # By a kill.
    return whole if is_torn else [*whole, rest]


def _parse(text: bytes) -> Line | None:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        line = json.loads(text)
        numbers = (line[name] for name in _NUMBERS[line["split"]])
        if type(line["step"]) is int and all(isinstance(x, int | float) for x in numbers):
            return line
    return None
