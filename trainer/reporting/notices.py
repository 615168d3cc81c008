"""What the log remarks on as a run goes: spikes, skipped steps, slow input and a slow worker."""

import collections
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from data_io.base.errors import abridged
from trainer.engine.run_log import LoopSeconds, WorkerUsage
from trainer.store.run_folder import replay_advice

HIGH_INPUT_WAIT = 0.25  # As a fraction of training time.
_SECONDS_BEFORE_ADVICE = 10
_STRAGGLER_FACTOR = 1.25  # Over the median of the other workers.
_SPIKE_FACTOR = 10  # Over the greatest loss of the loops before.
_LOOPS_COMPARED = 10


class StepNotices:
    """Names the steps that stand out."""

    def __init__(self, model_dir: str) -> None:
        self._model_dir = model_dir
        self._recent_maxima: collections.deque[float] = collections.deque(maxlen=_LOOPS_COMPARED)

    def after_loop(self, metrics: Mapping[str, Any]) -> Iterator[str]:
        if skipped_steps := metrics.get("skipped_steps"):
            yield f"Skipped the updates of these steps: {abridged(skipped_steps)}."
            return
        loss, step = metrics["max_loss"], metrics["max_loss_step"]
        usual = max(self._recent_maxima, default=0)
        if 0 < usual < loss / _SPIKE_FACTOR:
            yield (
                f"The loss was {loss:.4g} at step {step:,}, and at most {usual:.4g} in the loops "
                f"before. {replay_advice(self._model_dir, step)}"
            )
        self._recent_maxima.append(loss)


class SpeedNotices:
    """Says once whether the run waits for its input, and once whether for one of its workers."""

    def __init__(self) -> None:
        self._total_seconds = 0.0
        self._input_wait_seconds = 0.0
        self._step_seconds: dict[str, float] = collections.defaultdict(float)  # Summed over loops.
        self._has_named_input = False
        self._has_named_worker = False

    def after_loop(self, seconds: LoopSeconds, usages: Mapping[str, WorkerUsage]) -> Iterator[str]:
        self._total_seconds += seconds.total
        self._input_wait_seconds += seconds.input_wait
        for role, usage in usages.items():
            self._step_seconds[role] += usage.step_seconds
        if self._total_seconds <= _SECONDS_BEFORE_ADVICE:
            return

        fraction = self._input_wait_seconds / self._total_seconds
        if fraction > HIGH_INPUT_WAIT and not self._has_named_input:
            self._has_named_input = True
            yield (
                f"This run waits for input {fraction:.0%} of the time. "
                "`lockstep diagnose` finds why."
            )
        if not self._has_named_worker and (notice := describe_straggler(self._step_seconds)):
            self._has_named_worker = True
            yield notice


def describe_straggler(step_seconds_by_role: Mapping[str, float]) -> str | None:
    """Names the slowest worker, if the others spend much of their time waiting for it."""
    *others, slowest = sorted(step_seconds_by_role, key=step_seconds_by_role.__getitem__)
    usual = statistics.median([step_seconds_by_role[role] for role in others] or [0])
    if not 0 < usual < step_seconds_by_role[slowest] / _STRAGGLER_FACTOR:
        return None
    factor = step_seconds_by_role[slowest] / usual
    return f"The others wait for {slowest}, whose steps take {factor:.1f} times as long as theirs."
