"""Reads metrics.jsonl. A line that Lockstep did not write is kept in the file, and ignored."""

import contextlib
import json
import os
from typing import Any

from data_io.base.splits import TRAIN, VALIDATION
from data_io.storage import files

METRICS = "metrics.jsonl"
HOOKS = "hooks"  # The `split` of the lines that hooks log.
RATES = "rates"  # That of a line with the `adjustments` that a hook has made to the learning rates.
LogLine = dict[str, Any]
_LINE_START = b'{"step": '
_REQUIRED_NUMBERS = {
    TRAIN: ("examples", "examples_per_second", "input_wait"),
    VALIDATION: ("examples",),
    HOOKS: (),
    RATES: (),
}


def read_lines(model_dir: str) -> list[LogLine]:
    """Lockstep's own lines of the log, parsed."""
    parsed = map(_parse, _raw_lines(model_dir))
    return [line for line in parsed if line is not None]


def is_validation(line: LogLine) -> bool:
    """Whether the line has the scores of any validation set."""
    return _kind_of(line) == VALIDATION


def _kind_of(line: LogLine) -> str:
    """The split of a named validation set is `validation/NAME`."""
    return str(line["split"]).partition("/")[0]


def text_up_to(model_dir: str, step: int, needs_evaluation: bool) -> bytes:
    """The log without the lines of all that a resume from `step` will do again."""

    def will_be_repeated(line: LogLine) -> bool:
        if line["step"] != step:
            return line["step"] > step
        is_of_evaluation = is_validation(line) or line.get("after") == "evaluation"
        return needs_evaluation and is_of_evaluation

    kept = []
    for raw_line in _raw_lines(model_dir):
        line = _parse(raw_line)
        if line is None or not will_be_repeated(line):
            kept.append(raw_line + b"\n")
    return b"".join(kept)


def _raw_lines(model_dir: str) -> list[bytes]:
    """Without a last line of Lockstep's that a kill has cut short."""
    path = os.path.join(model_dir, METRICS)
    content = files.read_bytes(path) if files.exists(path) else b""
    *whole_lines, rest = content.split(b"\n")
    starts_like_ours = _LINE_START.startswith(rest[: len(_LINE_START)])
    if starts_like_ours and not rest.endswith(b"}"):
        return whole_lines
    return [*whole_lines, rest]


def _parse(raw_line: bytes) -> LogLine | None:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        line = json.loads(raw_line)
        numbers = [line[name] for name in _REQUIRED_NUMBERS[_kind_of(line)]]
        if type(line["step"]) is int and all(isinstance(value, int | float) for value in numbers):
            return line
    return None
