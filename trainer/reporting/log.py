"""metrics.jsonl, TensorBoard and the console, kept in step."""

import json
import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from data_io import files
from data_io.console import say
from data_io.splits import TRAIN, VALIDATION
from trainer.reporting.progress import ProgressDisplay

METRICS = "metrics.jsonl"
_HIGH_WAIT = 0.25
_SECONDS_BEFORE_ADVICE = 10


def read_lines(model_dir: str) -> list[dict[str, Any]]:
    """Every whole line. A killed writer may have left part of another."""
    path = os.path.join(model_dir, METRICS)
    lines = []
    for text in files.read_bytes(path).split(b"\n")[:-1] if tf.io.gfile.exists(path) else ():
        try:
            lines.append(json.loads(text))
        except ValueError:
            continue
    return lines


class RunLog:
    """Does nothing, as on every worker but the chief."""

    def train(
        self, step: int, figures: Mapping[str, float], examples: int, seconds: float, waited: float
    ) -> None:
        pass

    def validation(self, step: int, figures: Mapping[str, Any], is_best: bool) -> None:
        pass

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


class ChiefLog(RunLog):
    def __init__(self, model_dir: str, start: int, total_steps: int, global_batch: int) -> None:
        """Drops the lines after `start`, since those steps will run again."""
        self._path, self._global_batch = os.path.join(model_dir, METRICS), global_batch
        kept = [line for line in read_lines(model_dir) if line["step"] <= start]
        files.write_atomically(self._path, "".join(json.dumps(line) + "\n" for line in kept))
        self._boards = {
            split: tf.summary.create_file_writer(os.path.join(model_dir, "tensorboard", split))
            for split in (TRAIN, VALIDATION)
        }
        for board in self._boards.values():
            # A session start tells TensorBoard to drop the later steps too.
            started = tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START)
            event = tf.compat.v1.Event(step=start + 1, session_log=started)
            tf.raw_ops.ImportEvent(writer=board._resource, event=event.SerializeToString())
        self._display = ProgressDisplay(start, total_steps)
        self._seconds: float | None = None
        self._waited, self._advised = 0.0, False

    def train(
        self, step: int, figures: Mapping[str, float], examples: int, seconds: float, waited: float
    ) -> None:
        speed = {
            "examples_per_second": examples / seconds,
            "input_wait": min(1.0, waited / seconds),
        }
        self._write(step, TRAIN, {**figures, "examples": step * self._global_batch, **speed})
        self._display.train(step, figures, speed["examples_per_second"], self._global_batch)
        if self._seconds is None:  # The first loop includes tracing and filling the buffers.
            self._seconds = 0.0
            return
        self._seconds, self._waited = self._seconds + seconds, self._waited + waited
        share = self._waited / self._seconds
        if share > _HIGH_WAIT and self._seconds > _SECONDS_BEFORE_ADVICE and not self._advised:
            self._advised = True
            say(f"This run waits for input {share:.0%} of the time. `lockstep diagnose` finds why.")

    def validation(self, step: int, figures: Mapping[str, Any], is_best: bool) -> None:
        self._write(step, VALIDATION, figures)
        self._display.validation(step, figures, is_best)

    def _write(self, step: int, split: str, figures: Mapping[str, Any]) -> None:
        line = json.dumps({"step": step, "split": split, **figures}, default=lambda x: x.tolist())
        with files.open_binary(self._path, "ab") as file:
            file.write(line.encode() + b"\n")
        numbers = ((name, x) for name, x in figures.items() if isinstance(x, float))
        values = [tf.compat.v1.Summary.Value(tag=name, simple_value=x) for name, x in numbers]
        with self._boards[split].as_default():
            summary = tf.compat.v1.Summary(value=values).SerializeToString()
            tf.summary.experimental.write_raw_pb(summary, step)

    def flush(self) -> None:
        files.sync(self._path)
        for board in self._boards.values():
            board.flush()

    def close(self) -> None:
        self._display.close()
        self._boards.clear()  # A writer flushes as it is deleted.
