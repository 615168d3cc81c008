"""`replay`, which does one step of a stored run again, and shows what happened in it."""

import collections
import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from data_io.dataset import Data
from data_io.sequences.options import Buckets
from data_io.sources import subsets
from tasks.base import Task, row_format_of
from trainer.engine import determinism
from trainer.jobs.rewind import eager_pass, nonfinite_op, restoring
from trainer.jobs.rewind.past_run import PastRun
from trainer.jobs.rewind.repeatability import require_as_logged
from trainer.jobs.rewind.step_parts import StepParts
from trainer.model.building import preserving_global_state
from trainer.settings import Settings
from trainer.store import record


@dataclasses.dataclass(frozen=True)
class ReplayedExample:
    """One example of a step that was replayed.

    Attributes:
        index: Its number in its split of the data, from 0, with any held-out examples counted. For
            packed sequences it is that of the row. None if the task reads its own data.
        name: Its file or its row.
        loss: The sum of its `terms`.
        terms: Its value of each term of the loss. Their mean over the examples is the step's.
    """

    index: int | None
    name: str
    loss: float
    terms: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Replay:
    """What `replay` returns.

    Attributes:
        step: The step.
        loss: That of its global batch.
        gradient_norm: That of the whole gradient, before any clipping.
        gradient_norm_by_layer: The same for each layer, the greatest first.
        first_nonfinite_op: Where the loss or the gradient stops being finite. None if both are.
        examples: All of the step's examples, the worst first.
    """

    step: int
    loss: float
    gradient_norm: float
    gradient_norm_by_layer: dict[str, float]
    first_nonfinite_op: str | None
    examples: list[ReplayedExample]


@preserving_global_state()
def replay(
    task: Task,
    model_dir: str | os.PathLike[str],
    step: int,
    *,
    data: Data | None = None,
    settings: Settings | None = None,
    eager: bool = False,
) -> Replay:
    """Does one step of a run again, on one replica of this machine. It writes nothing to the run.

    It first trains up to that step from the checkpoint before it, or from the initial weights.

    Args:
        task: The task that the run was trained with.
        model_dir: The run's folder.
        step: The step, counted from 1.
        data: The run's data, if it has moved or has no path.
        settings: The run's settings, if it has an optimizer object or a schedule of your own.
        eager: Whether to run the task's code once more without a graph, the worst example first.
            `breakpoint()` stops only then.

    Raises:
        UserError: If the run has no such step, or the task or the data is not what it had.
        RunFailed: If the steps that it trains do not give what the run's log has.
    """
    past = PastRun(record.resolve_model_dir(model_dir))
    step = past.checked_step(step)
    is_bitwise = past.record.settings["bitwise"]
    if is_bitwise:
        determinism.fix_thread_count()

    with ignoring_breakpoints(), determinism.deterministic(is_bitwise):
        parts = StepParts(restoring.assembly_before(step, past, task, data, settings), step)
        loss, norm_by_variable = parts.totals()
        for line in past.loops.values():
            if line.get("max_loss_step") == step:
                require_as_logged(past, step, {"loss": loss}, {"loss": line["max_loss"]})

        terms = parts.example_losses()
        worst_rows = _rows_worst_first(parts, sum(terms.values(), np.zeros(1)))
        norm = math.hypot(*norm_by_variable.values())
        result = Replay(
            step=step,
            loss=loss,
            gradient_norm=norm,
            gradient_norm_by_layer=_by_layer(norm_by_variable),
            first_nonfinite_op=None
            if math.isfinite(loss + norm)
            else nonfinite_op.describe_first(parts),
            examples=_describe_examples(parts, terms, worst_rows),
        )
    if eager:
        eager_pass.run(parts, worst_rows)
    return result


@contextlib.contextmanager
def ignoring_breakpoints() -> Iterator[None]:
    """In a trace a `breakpoint()` would stop many times, and show no values."""
    hook = sys.breakpointhook
    sys.breakpointhook = lambda *args, **kwargs: None
    try:
        yield
    finally:
        sys.breakpointhook = hook


def _rows_worst_first(parts: StepParts, losses: np.ndarray) -> np.ndarray:
    """BatchNorm spreads a NaN over its virtual batch, so the greatest input then breaks the tie."""
    greatest_input = np.zeros(len(losses))
    for values in tf.nest.flatten((parts.batch.features, parts.batch.targets)):
        if values.dtype.is_floating:
            magnitudes = np.abs(np.asarray(values, float)).reshape(len(losses), -1)
            greatest_input = np.maximum(greatest_input, magnitudes.max(axis=1, initial=0))
    return np.lexsort((-_nonfinite_as_inf(greatest_input), -_nonfinite_as_inf(losses)))


def _nonfinite_as_inf(values: np.ndarray | float) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.inf)


def _by_layer(norm_by_variable: Mapping[str, float]) -> dict[str, float]:
    norms: dict[str, float] = collections.defaultdict(float)
    for name, norm in norm_by_variable.items():
        layer = name.rpartition("/")[0] or name
        norms[layer] = math.hypot(norms[layer], norm)
    return dict(sorted(norms.items(), key=lambda item: -float(_nonfinite_as_inf(item[1]))))


def _describe_examples(
    parts: StepParts, terms: Mapping[str, np.ndarray], rows: np.ndarray
) -> list[ReplayedExample]:
    assembly = parts.assembly
    names = [f"example {row} of the batch" for row in rows]
    indexes: list[int | None] = [None] * len(rows)
    source = assembly.training_input.source
    if source is not None and assembly.order:
        positions = parts.batch.tags.numpy()[rows]
        names = assembly.names_at(positions)
        in_source = assembly.order.indexes(tf.constant(positions)).numpy()
        if isinstance(row_format_of(assembly.task), Buckets):  # It has a row for each example.
            source = assembly.sources.train or source
        indexes = subsets.indexes_in_the_data(source, in_source).tolist()

    examples = []
    for row, index, name in zip(rows, indexes, names, strict=True):
        own_terms = {term: float(values[row]) for term, values in terms.items()}
        examples.append(ReplayedExample(index, name, sum(own_terms.values()), own_terms))
    return examples
