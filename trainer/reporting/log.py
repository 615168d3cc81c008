"""The chief's log, which sends each result to metrics.jsonl, to TensorBoard and to the console."""

import contextlib
import json
import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from data_io.base.console import say
from data_io.base.errors import StorageError, UserError
from data_io.base.splits import TRAIN, VALIDATION
from data_io.storage import files
from trainer.engine import background
from trainer.engine.run_log import LoopSeconds, RunLog, WorkerUsage
from trainer.metric_values import prefix_reserved_names, to_strict_json
from trainer.reporting import events
from trainer.reporting.goodput import Stopwatch, goodput
from trainer.reporting.journal import Journal
from trainer.reporting.notices import SpeedNotices, StepNotices
from trainer.reporting.progress import ProgressDisplay
from trainer.store import time_spent
from trainer.store.metrics import HOOKS, METRICS, RATES, read_lines, text_up_to
from trainer.store.time_spent import Activity

_SECONDS_BETWEEN_UPLOADS = 60  # A bucket takes the whole log each time.


class FlopCounts(NamedTuple):
    """Each is None if it is not known."""

    flops_per_example: float | None
    peak_flops_per_second: float | None

    def rates(self, examples_per_second: float) -> dict[str, float]:
        if not self.flops_per_example:
            return {}
        rate = self.flops_per_example * examples_per_second
        if not self.peak_flops_per_second:
            return {"flops_per_second": rate}
        return {"flops_per_second": rate, "flops_utilization": rate / self.peak_flops_per_second}


class ChiefLog(RunLog):
    """Logs a run. The files are written in the background, and a failed write is tried again."""

    def __init__(
        self,
        model_dir: str,
        start: int,
        total_steps: int,
        global_batch: int,
        needs_evaluation: bool,
        started_at: float,
        arithmetic: FlopCounts,
    ) -> None:
        """Opens the log, and drops its lines after `start`, since those steps will run again.

        Args:
            model_dir: The run's folder.
            start: The step that the run starts or resumes from.
            total_steps: The step at which it will end.
            global_batch: The number of examples in a step.
            needs_evaluation: Whether the evaluation at `start` is still to be done.
            started_at: When this start began, by `time.monotonic`.
            arithmetic: What the rates of floating-point operations are worked out from.
        """
        self._model_dir = model_dir
        self._start = start
        self._arithmetic = arithmetic
        self._global_batch = global_batch
        kept_lines = text_up_to(model_dir, start, needs_evaluation)
        self._metrics_file = Journal(os.path.join(model_dir, METRICS), kept_lines)
        self._metrics_file.write()
        lines = read_lines(model_dir)
        loops = [line for line in lines if line["split"] == TRAIN]
        kept_seconds = loops[-1].get("training_seconds", 0.0) if loops else 0.0
        self._stopwatch = Stopwatch(model_dir, started_at, kept_seconds)
        self._is_first_loop = True
        self._is_clock_stopped = False
        self._tensorboard_folder = os.path.join(model_dir, "tensorboard")
        self._event_files: dict[str, Journal] = {}
        for split in {TRAIN, VALIDATION, *(line["split"] for line in lines)} - {RATES}:
            self._event_file(split)  # Its first event hides the steps that will run again.
        self._display = ProgressDisplay(start, total_steps)
        self._step_notices = StepNotices(model_dir)
        self._speed_notices = SpeedNotices()

        self._seconds_between_writes = 0 if files.is_local(model_dir) else _SECONDS_BETWEEN_UPLOADS
        self._last_write_time = -math.inf
        self._is_failing = False
        self._write_lock = threading.Lock()  # Saves flush the log from a thread of their own.
        self._background_write: Future[None] | None = None
        self._is_closed = threading.Event()
        self._storing_times = background.start(self._store_times_until_closed)

    def spending(self, activity: Activity) -> contextlib.AbstractContextManager[None]:
        return self._stopwatch.spending(activity)

    def train(
        self,
        step: int,
        metrics: Mapping[str, Any],
        examples: int,
        seconds: LoopSeconds,
        usage_by_worker: Mapping[str, WorkerUsage],
    ) -> Mapping[str, float]:
        notices = list(self._step_notices.after_loop(metrics))
        self._stopwatch.rebook(seconds.input_wait, Activity.INPUT)
        step_seconds = seconds.total
        if self._is_first_loop:  # It includes tracing, and filling the input's buffers.
            self._is_first_loop = False
            step_seconds = (seconds.total - seconds.before_first_step) or seconds.total
            self._stopwatch.rebook(seconds.before_first_step, Activity.STARTING)
        else:
            notices += self._speed_notices.after_loop(seconds, usage_by_worker)

        examples_per_second = examples / step_seconds
        seconds_by_activity = self._stopwatch.seconds()
        speed = {
            "examples_per_second": examples_per_second,
            "input_wait": min(1.0, seconds.input_wait / seconds.total),
            **self._arithmetic.rates(examples_per_second),
            "goodput": goodput(seconds_by_activity),
            "training_seconds": seconds_by_activity[Activity.TRAINING],
        }
        line = {**metrics, "examples": step * self._global_batch, **speed}
        if peaks := list(filter(None, (x.peak_memory_bytes for x in usage_by_worker.values()))):
            line["peak_memory_bytes"] = max(peaks)
        if len(usage_by_worker) > 1:
            line["workers"] = {role: usage._asdict() for role, usage in usage_by_worker.items()}
        self._add_line(step, TRAIN, line)
        self._display.train(step, metrics, examples_per_second, self._global_batch)
        for notice in notices:
            say(notice)
        return speed

    def validation(self, step: int, split: str, metrics: Mapping[str, Any], is_best: bool) -> None:
        self._add_line(step, split, metrics)
        self._display.validation(step, split, metrics, is_best)

    def hook(
        self, step: int, after: str, metrics: Mapping[str, Any], images: Mapping[str, np.ndarray]
    ) -> None:
        """Logs the metrics and images that hooks gave after an event."""
        for name, pixels in images.items():
            self._event_file(HOOKS).add(events.encode_picture(step, name, pixels))
        if metrics:
            line = {"after": after, **prefix_reserved_names(metrics, frozenset({"after"}))}
            self._add_line(step, HOOKS, line)

    def rates(self, step: int, after: str, adjustments: Mapping[str, Sequence[float]]) -> None:
        self._add_line(step, RATES, {"after": after, "adjustments": adjustments})

    def flush(self) -> None:
        """Returns once every line is safely stored, or raises StorageError."""
        self._write_files()
        self._store_times()
        files.sync(self._metrics_file.path)

    def stop_clock(self) -> None:
        self._store_times()
        self._is_clock_stopped = True

    def try_flush(self) -> None:
        """Like `flush`, but a failure gives only a notice."""
        self._tolerating_failure(self.flush)

    def close(self) -> None:
        """Removes the progress bar, and stores what it can of the remaining lines."""
        self._display.close()
        self._is_closed.set()
        self._storing_times.result()
        if self._background_write:
            self._background_write.result()
        self.try_flush()

    def _event_file(self, split: str) -> Journal:
        if split not in self._event_files:
            path = os.path.join(self._tensorboard_folder, split, events.new_file_name())
            self._event_files[split] = Journal(path, events.encode_file_start(self._start + 1))
        return self._event_files[split]

    def _add_line(self, step: int, split: str, metrics: Mapping[str, Any]) -> None:
        line = {"step": step, "split": split, **to_strict_json(metrics)}
        self.newest_lines = [*(each for each in self.newest_lines if each["step"] == step), line]
        self._metrics_file.add(json.dumps(line, default=str).encode() + b"\n")
        if split != RATES:
            self._event_file(split).add(events.encode_scalars(step, metrics))
        is_idle = self._background_write is None or self._background_write.done()
        is_due = time.monotonic() - self._last_write_time >= self._seconds_between_writes
        if is_idle and is_due:
            self._background_write = background.start(
                lambda: self._tolerating_failure(self._write_files)
            )

    def _write_files(self) -> None:
        journals = [self._metrics_file, *self._event_files.values()]
        with self._write_lock:
            self._last_write_time = time.monotonic()
            for journal in journals:
                journal.write()

    def _store_times(self) -> None:
        with self._write_lock:
            if not self._is_clock_stopped:
                time_spent.save(self._model_dir, self._stopwatch.seconds())

    def _store_times_until_closed(self) -> None:
        """After a kill, this is what shows how long the start had lasted."""
        while not self._is_closed.wait(max(1, self._seconds_between_writes)):
            with contextlib.suppress(UserError, OSError):  # The log's own writes report that.
                self._store_times()

    def _tolerating_failure(self, write: Callable[[], None]) -> None:
        """Calls `write`. If it fails, training goes on and the lines wait for the next attempt."""
        try:
            write()
        except (StorageError, OSError) as error:
            if not self._is_failing:
                cause = error.fault if isinstance(error, StorageError) else error
                say(f"The log cannot be written just now ({cause}). Its lines are kept.")
            self._is_failing = True
        else:
            self._is_failing = False
