"""A progress bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping
from typing import Any

import tqdm

from data_io.base.console import printable, say
from trainer.metric_values import plain

_SECONDS_BETWEEN_LINES = 2
_NOT_SHOWN = ("learning_rate", "gradient_norm", "trained_on", "groups")


def format_figures(figures: Mapping[str, Any]) -> str:
    shown = (
        f"{name} {'undefined' if x is None else format(x, '.4g')}"
        for name, x in plain(figures).items()
        if isinstance(x, float | None) and name.partition("/")[0] not in _NOT_SHOWN
    )
    return "  ".join(shown)


class ProgressDisplay:
    def __init__(self, start: int, total: int) -> None:
        self._total = total
        self._bar = tqdm.tqdm(
            total=total,
            initial=start,
            disable=not sys.stderr.isatty() or start >= total,
            dynamic_ncols=True,
            leave=False,
            bar_format="{n:,}/{total:,} |{bar:16}| {desc}",
        )
        self._first: tuple[int, float] | None = None
        self._last_line = 0.0

    def train(
        self, step: int, figures: Mapping[str, float], speed: float, global_batch: int
    ) -> None:
        now = time.monotonic()
        # From the end of the first loop, so that the estimate has evaluations but not tracing.
        first_step, first_time = self._first = self._first or (step, now)
        pace = (
            (now - first_time) / (step - first_step) if step > first_step else global_batch / speed
        )
        left = tqdm.tqdm.format_interval(pace * (self._total - step))
        text = f"{speed:,.0f} examples/s  {left} left  {format_figures(figures)}"
        if not self._bar.disable:
            self._bar.n = step
            self._bar.set_description_str(printable(text))
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES or step == self._total:
            self._last_line = now
            say(f"step {step:,}/{self._total:,}  {text}")

    def validation(self, step: int, figures: Mapping[str, Any], is_best: bool) -> None:
        count = f"{figures['examples']:,} examples{', best so far' * is_best}"
        say(f"step {step:,} validation  {format_figures(figures)}  ({count})")

    def close(self) -> None:
        self._bar.close()
