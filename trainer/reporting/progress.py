"""Showing a run's progress: as a bar on a terminal, and as plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping
from typing import Any

import tqdm

from data_io.base.console import printable, say
from trainer.metric_values import to_strict_json

_SECONDS_BETWEEN_LINES = 2
_HIDDEN_METRICS = (
    *("learning_rate", "gradient_norm", "max_loss", "max_gradient_norm"),
    *("trained_on", "groups"),
)


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """Formats the main scalar metrics on one line, as in "loss 0.52  accuracy 0.81"."""
    texts = []
    for name, value in to_strict_json(metrics).items():
        if name.partition("/")[0] in _HIDDEN_METRICS:
            continue
        if value is None:
            texts.append(f"{name} undefined")
        elif isinstance(value, float):
            texts.append(f"{name} {value:.4g}")
    return "  ".join(texts)


class ProgressDisplay:
    """Shows the step, the speed, the time left and the latest metrics."""

    def __init__(self, start_step: int, total_steps: int) -> None:
        self._total_steps = total_steps
        self._bar = tqdm.tqdm(
            total=total_steps,
            initial=start_step,
            disable=not sys.stderr.isatty() or start_step >= total_steps,
            dynamic_ncols=True,
            leave=False,
            bar_format="{n:,}/{total:,} |{bar:16}| {desc}",
        )
        self._first_step_and_time: tuple[int, float] | None = None
        self._last_line_time = 0.0

    def train(
        self, step: int, metrics: Mapping[str, float], examples_per_second: float, global_batch: int
    ) -> None:
        """Shows the result of the training loop that ended at `step`."""
        now = time.monotonic()
        # Timing begins at the end of the first loop, so it includes evaluations but not tracing.
        if self._first_step_and_time is None:
            self._first_step_and_time = (step, now)
        first_step, first_time = self._first_step_and_time
        if step > first_step:
            seconds_per_step = (now - first_time) / (step - first_step)
        else:
            seconds_per_step = global_batch / examples_per_second
        time_left = tqdm.tqdm.format_interval(seconds_per_step * (self._total_steps - step))
        text = f"{examples_per_second:,.0f} examples/s  {time_left} left  {format_metrics(metrics)}"
        if not self._bar.disable:
            self._bar.n = step
            self._bar.set_description_str(printable(text))
        elif now - self._last_line_time >= _SECONDS_BETWEEN_LINES or step == self._total_steps:
            self._last_line_time = now
            say(f"step {step:,}/{self._total_steps:,}  {text}")

    def validation(self, step: int, split: str, metrics: Mapping[str, Any], is_best: bool) -> None:
        """Prints the result of an evaluation."""
        note = f"{metrics['examples']:,} examples"
        if is_best:
            note += ", best so far"
        say(f"step {step:,} {split}  {format_metrics(metrics)}  ({note})")

    def close(self) -> None:
        self._bar.close()
