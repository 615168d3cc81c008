"""metrics.jsonl, TensorBoard and the console, kept in step."""

import json
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from data_io.base.console import say
from data_io.base.errors import StorageError
from data_io.base.splits import TRAIN, VALIDATION
from data_io.storage import files
from trainer.engine.background import Errand
from trainer.engine.run_log import RunLog
from trainer.metric_values import named_apart, plain
from trainer.reporting import events
from trainer.reporting.journal import Journal
from trainer.reporting.progress import ProgressDisplay
from trainer.store.metrics import HOOKS, METRICS, read_lines, text_up_to

__all__ = ["METRICS", "ChiefLog", "read_lines"]

_SECONDS_BETWEEN_UPLOADS = 60  # A bucket takes the whole log each time.
_HIGH_WAIT = 0.25
_SECONDS_BEFORE_ADVICE = 10


class ChiefLog(RunLog):
    def __init__(
        self,
        model_dir: str,
        start: int,
        total_steps: int,
        global_batch: int,
        unscored: bool = False,
    ) -> None:
        """Drops the lines after `start`, since those steps will run again."""
        self._global_batch = global_batch
        kept = text_up_to(model_dir, start, unscored)
        self._metrics = Journal(os.path.join(model_dir, METRICS), kept)
        self._metrics.write()
        self._folder, self._start = os.path.join(model_dir, "tensorboard"), start
        self._boards = {split: self._new_board(split) for split in (TRAIN, VALIDATION)}
        self._pause = 0 if files.is_local(model_dir) else _SECONDS_BETWEEN_UPLOADS
        self._written_at, self._is_failing = -math.inf, False
        self._lock = threading.Lock()  # Saves flush the log from a thread of their own.
        self._writing: Errand[None] | None = None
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

    def hook(
        self, step: int, after: str, figures: Mapping[str, Any], images: Mapping[str, np.ndarray]
    ) -> None:
        if HOOKS not in self._boards:
            self._boards[HOOKS] = self._new_board(HOOKS)
        for name, pixels in images.items():
            self._boards[HOOKS].add(events.image(step, name, pixels))
        if figures:
            self._write(step, HOOKS, {"after": after, **named_apart(figures, frozenset({"after"}))})

    def _new_board(self, split: str) -> Journal:
        path = os.path.join(self._folder, split, events.file_name())
        return Journal(path, events.opening(self._start + 1))

    def _write(self, step: int, split: str, figures: Mapping[str, Any]) -> None:
        line = json.dumps({"step": step, "split": split, **plain(figures)}, default=str)
        self._metrics.add(line.encode() + b"\n")
        self._boards[split].add(events.scalars(step, figures))
        is_free = self._writing is None or self._writing.is_over
        if is_free and time.monotonic() - self._written_at >= self._pause:
            self._writing = Errand(lambda: self._attempt(self._write_files))

    def _write_files(self) -> None:
        journals = self._metrics, *self._boards.values()
        with self._lock:
            self._written_at = time.monotonic()
            for journal in journals:
                journal.write()

    def flush(self) -> None:
        """Returns once every line is safely stored."""
        self._write_files()
        files.sync(self._metrics.path)

    def try_flush(self) -> None:
        self._attempt(self.flush)

    def _attempt(self, write: Callable[[], None]) -> None:
        """Training is worth more than its log, whose lines wait in memory for the next attempt."""
        try:
            write()
        except (StorageError, OSError) as error:
            if not self._is_failing:
                cause = error.fault if isinstance(error, StorageError) else error
                say(f"The log cannot be written just now ({cause}). Its lines are kept.")
            self._is_failing = True
        else:
            self._is_failing = False

    def close(self) -> None:
        self._display.close()
        if self._writing:
            self._writing.result()
        self.try_flush()
