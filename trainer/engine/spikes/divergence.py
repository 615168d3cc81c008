"""Ends a run whose steps have gone wrong, and says which step, loss term and examples did."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from data_io.base.errors import abridged
from trainer.engine.spikes import example_flags
from trainer.engine.state import TrainState
from trainer.engine.step_table import LoopSummary, StepRow
from trainer.engine.summation import MAX_BITWISE_GRADIENT
from trainer.metric_values import prefix_reserved_names
from trainer.store.progress import Progress

_MAX_SKIPS_IN_A_ROW = 100
_EXAMPLES_NAMED = 8
_USUAL_FIX = "Lower LEARNING_RATE, or set Optimization.clip_norm."
_FIX_FOR_SOME_EXAMPLES = "If the data is at fault, correct it, or set Settings.skip_steps_over."
_FIX_FOR_SKIPS = "Raise Settings.skip_steps_over, or lower LEARNING_RATE."


class Divergence(NamedTuple):
    """Why a run cannot go on."""

    cause: str
    step: int
    fix: str = _USUAL_FIX


@dataclasses.dataclass(frozen=True)
class DivergenceDetector:
    """Judges the steps of a loop."""

    state: TrainState
    global_batch_size: int
    total_steps: int
    # From positions in the run's order to the names of their examples. None if those are unknown.
    names_at: Callable[[np.ndarray], Sequence[str]] | None

    def find(self, summary: LoopSummary, before: Progress) -> Divergence | None:
        """Returns the loop's first fault. A step that was skipped has done no harm."""
        steps = summary.steps
        is_finite = np.isfinite(summary.losses) & np.isfinite(summary.gradient_norms)
        is_bad = ~is_finite & ~steps.is_skipped
        if is_bad.any():
            row = tf.nest.map_structure(operator.itemgetter(is_bad.argmax()), steps)
            if math.isfinite(row.metrics["loss"]):
                return self._nonfinite_gradient(row.step)
            return self._nonfinite_loss(row)

        for step, count in count_skips_in_a_row(summary, before).items():
            if count >= min(_MAX_SKIPS_IN_A_ROW, self.total_steps):
                cause = f"The {count} updates up to step {step} were all skipped"
                return Divergence(cause, step, _FIX_FOR_SKIPS)

        step = int(steps.step[-1])
        if self.state.loss_scale.skips_every_update(step, step == self.total_steps):
            cause = f"The gradients are not finite at step {step}, so float16 skips every update"
            return Divergence(cause, step)
        return None

    def _nonfinite_gradient(self, step: int) -> Divergence:
        cause = f"The gradient is not finite at step {step}"
        if self.state.network.is_bitwise:
            cause += f", or is beyond the {MAX_BITWISE_GRADIENT:.0g} that bitwise sums can hold"
        return Divergence(cause, step)

    def _nonfinite_loss(self, row: StepRow) -> Divergence:
        offsets = example_flags.decode(row.nonfinite_examples)
        cause = (
            f"The loss is not finite at step {row.step}, in {self._nonfinite_terms(row, offsets)}"
        )
        if not len(offsets) or self.state.network.adapter:  # An adapter has one loss per batch.
            return Divergence(cause, row.step)
        if len(offsets) == self.global_batch_size > 1:
            return Divergence(f"{cause}, for every example", row.step)

        cause += f", for {len(offsets):,} of {self.global_batch_size:,} examples"
        if self.names_at:
            positions = (row.step - 1) * self.global_batch_size + offsets[:_EXAMPLES_NAMED]
            cause += f": {'; '.join(self.names_at(positions))}"
            if len(offsets) > _EXAMPLES_NAMED:
                cause += " and others"
        return Divergence(cause, row.step, _FIX_FOR_SOME_EXAMPLES)

    def _nonfinite_terms(self, row: StepRow, offsets: np.ndarray) -> str:
        network = self.state.network
        names = list(dict.fromkeys(term for each in network.objectives for term in each.terms))
        if len(names) > 1:  # The metrics then hold each term.
            logged_names = prefix_reserved_names({name: name for name in names})
            names = [
                name for key, name in logged_names.items() if not math.isfinite(row.metrics[key])
            ]
        elif not len(offsets) and network.training_facts.has_model_losses:
            names = []
        if not names:
            return "the model's own losses"
        noun = "term" if len(names) == 1 else "terms"
        return f"the {noun} {abridged([repr(name) for name in names])}"


def count_skips_in_a_row(summary: LoopSummary, before: Progress) -> dict[int, int]:
    """For each step of the loop, how many consecutive steps up to it have skipped an update."""
    steps = summary.steps
    counts = {}
    count = before.skips_in_a_row
    for step, is_skipped in zip(steps.step.tolist(), steps.is_skipped.tolist(), strict=True):
        if step > before.step:  # A branch's first loop also lists steps from before its start.
            count = count + 1 if is_skipped else 0
            counts[step] = count
    return counts
