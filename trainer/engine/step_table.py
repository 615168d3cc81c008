"""A row for each step of a loop. The device writes the rows, and the host reads them all at once.

So the host sees every step's loss, and the device works out no mean and no maximum.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.cluster.placement import loop_device
from trainer.engine import steps
from trainer.engine.spikes import example_flags
from trainer.engine.state import TrainState
from trainer.model import scores
from trainer.store.unlogged_steps import UnloggedSteps


class StepRow(NamedTuple):
    """What one step reported. On the host, each value is an array with an entry for each step."""

    step: Any
    metrics: dict[str, Any]  # As in `StepResult`, from before the step's first update.
    trainer_metrics: dict[str, Any]
    is_skipped: Any  # Whether `Settings.skip_steps_over` left out any of its updates.
    all_reduce_seconds: Any
    nonfinite_examples: Any  # The only vector. It must come last.


class LoopSummary(NamedTuple):
    """What one call of `Trainer.train` did."""

    steps: StepRow
    started_at: float  # In seconds since 1970, once the loop had been traced.
    input_wait_seconds: float

    @property
    def losses(self) -> np.ndarray:
        return self.steps.metrics["loss"]

    @property
    def gradient_norms(self) -> np.ndarray:
        """Those of all objectives together."""
        metrics = self.steps.trainer_metrics
        names = [name for name in metrics if name.partition("/")[0] == "gradient_norm"]
        return np.linalg.norm([metrics[name] for name in names], axis=0)

    def means(self) -> dict[str, float]:
        """The mean of each metric. Skipped steps, which may be NaN, count only if all are such."""
        is_counted = ~self.steps.is_skipped
        if not is_counted.any():
            is_counted = self.steps.is_skipped
        metrics, trainer_metrics = tf.nest.map_structure(
            lambda values: sum(values[is_counted].tolist()) / int(is_counted.sum()),
            (self.steps.metrics, self.steps.trainer_metrics),
        )
        return {"loss": metrics["loss"], **scores.divide_by_weights(metrics), **trainer_metrics}

    def maxima(self) -> dict[str, float]:
        """The greatest loss and gradient norm, each with its step. NaN counts as the greatest."""
        maxima = {}
        for name, values in (("max_loss", self.losses), ("max_gradient_norm", self.gradient_norms)):
            maxima[name] = float(values.max())
            maxima[f"{name}_step"] = int(self.steps.step[values.argmax()])
        return maxima

    def to_unlogged(self) -> UnloggedSteps:
        columns = [column.tolist() for column in tf.nest.flatten(self.steps)]
        return UnloggedSteps(int(self.steps.step[-1]), sorted(self.steps.metrics), columns)

    def preceded_by(self, earlier: UnloggedSteps) -> "LoopSummary":
        """Adds the steps before these, unless the task now has other metrics than it had then."""
        columns = tf.nest.flatten(self.steps)
        if (earlier.metric_names, len(earlier.columns)) != (
            sorted(self.steps.metrics),
            len(columns),
        ):
            return self
        joined = [np.concatenate(pair) for pair in zip(earlier.columns, columns, strict=True)]
        return self._replace(steps=tf.nest.pack_sequence_as(self.steps, joined))


class StepTable:
    """Call `begin`, `append` and `end` in the loop's graph, and then `read` on the host."""

    def __init__(self, state: TrainState, global_batch_size: int) -> None:
        trainer_metrics = dict.fromkeys(steps.trainer_metric_names(state), 0.0)
        self._row_structure = StepRow(
            0, state.network.info.training_metrics, trainer_metrics, 0, 0, ()
        )
        self._scalar_count = len(tf.nest.flatten(self._row_structure))
        self._width = self._scalar_count + example_flags.float_count(global_batch_size)
        with tf.device(loop_device(state.strategy)):
            no_rows = tf.zeros([0, self._width], tf.float64)
            self._rows = tf.Variable(no_rows, shape=[None, self._width])
            self._row_count = tf.Variable(0, dtype=tf.int64)
            # Holds a whole `LoopSummary`, so that the host reads from a pod once a loop.
            self._packed = tf.Variable([], shape=[None], dtype=tf.float64)

    def begin(self, step_count: tf.Tensor) -> None:
        self._rows.assign(tf.zeros([step_count, self._width], tf.float64))
        self._row_count.assign(0)

    def append(self, results: Sequence[steps.StepResult]) -> None:
        """Takes a step's result for each update group."""
        # The columns are the fields of `StepRow`, in order. The two `()` are added below.
        first, last = results[0], results[-1]
        row = StepRow(
            step=(),  # It is too large for the float32 of the others.
            metrics=first.metrics,
            trainer_metrics={k: v for each in results for k, v in each.trainer_metrics.items()},
            is_skipped=tf.add_n([tf.cast(each.is_skipped, tf.float32) for each in results]),
            all_reduce_seconds=tf.add_n([each.all_reduce_seconds for each in results]),
            nonfinite_examples=(),
        )
        parts = [tf.reshape(last.steps_done, [1]), scores.pack(row), first.nonfinite_examples]
        values = tf.concat([tf.cast(part, tf.float64) for part in parts], 0)
        self._rows.scatter_update(tf.IndexedSlices(values, self._row_count.read_value()))
        self._row_count.assign_add(1)

    def end(self, started_at: tf.Tensor, input_wait_seconds: tf.Tensor) -> tf.Tensor:
        packed = tf.concat([[started_at, input_wait_seconds], tf.reshape(self._rows, [-1])], 0)
        self._packed.assign(packed)
        return packed

    def read(self) -> LoopSummary:
        packed = self._packed.numpy()
        table = packed[2:].reshape(-1, self._width)
        scalars, flags = np.split(table, [self._scalar_count], axis=1)
        columns = tf.nest.pack_sequence_as(self._row_structure, list(scalars.T))
        columns = columns._replace(
            step=columns.step.astype(np.int64),
            is_skipped=columns.is_skipped > 0,
            nonfinite_examples=flags,
        )
        return LoopSummary(columns, *packed[:2].tolist())
