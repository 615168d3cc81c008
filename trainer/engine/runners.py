"""Orbit runners. They also work under a stock `orbit.Controller`."""

import contextlib
import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any

import orbit
import tensorflow as tf

from data_io import pipeline
from data_io.base.optional import with_defaults
from data_io.base.parallel import core_count
from data_io.pipeline import PADDING, Batch
from tasks.base import Task, is_without_the_model
from tasks.protocols import (
    CustomLosses,
)
from trainer import internals
from trainer.cluster.strategy import gather, loop_device, on_devices
from trainer.engine import passes, steps
from trainer.engine.evaluation.aggregation import Evaluation, Rows, Tally
from trainer.engine.input.feeding import Feed, distribute
from trainer.engine.state import TrainState
from trainer.model import scores
from trainer.model.network import Network
from trainer.model.objectives import Aim

__all__ = ["Evaluation", "Evaluator", "Rows", "Trainer"]

_BYTES_A_LOOP = 32 << 20  # Of evaluation's rows, which wait on the device until its loop ends.
_MOST_STEPS_A_LOOP = 1000


class Trainer(orbit.StandardTrainer):
    """Runs many steps in one call, in a loop on the device."""

    def __init__(
        self,
        *,
        task: Task,
        state: TrainState,
        dataset: Any,
        figure_names: Sequence[str],
        global_batch: int,
        microbatches: int,
        xla: bool = False,
    ) -> None:
        super().__init__(dataset)
        self._state, self._turns = state, passes.turns(task, state.network)
        self._holds_batches = passes.sees_batches_twice(task, state.network)
        self._passes = passes.Passes(
            task, state, len(figure_names), global_batch, microbatches, xla
        )
        self._names = [*(aim.figure("gradient_norm") for aim in state.network.aims), *figure_names]
        with tf.device(loop_device(state.strategy)):
            self._sums = tf.Variable(tf.zeros([len(self._names)], tf.float64))
            self._last_step = tf.Variable(0, dtype=tf.int64)
            self._first_bad_steps = tf.Variable([0, 0], dtype=tf.int64)
            self._waited = tf.Variable(0, dtype=tf.float64)
        # In the last loop, the first step at which each was not finite, or 0.
        self.first_bad_loss = self.first_bad_gradient = 0
        self.seconds_waited = 0.0  # For input, in the last loop.

    def train_step(self, iterator: Any) -> None:
        held = self._next(iterator) if self._holds_batches else None
        results = []
        for aims in self._turns:
            update = functools.partial(self._update, aims)
            means, step = self._passes.run(lambda: held or self._next(iterator), aims, update)
            results.append(means)
        if len(results) > 1:  # Each turn's norm, and the figures from before the first update.
            means = tf.concat([*(one[:1] for one in results), results[0][1:]], 0)
        self._sums.assign_add(tf.cast(means, tf.float64))
        self._last_step.assign(step)
        loss, gradient_norms = means[-1], means[: len(self._state.updaters)]
        is_bad = ~tf.math.is_finite([loss, tf.reduce_sum(gradient_norms)])
        is_first = is_bad & (self._first_bad_steps == 0)
        self._first_bad_steps.assign(tf.where(is_first, step, self._first_bad_steps))

    def _update(self, aims: Sequence[Aim], gradients: steps.Tensors) -> tuple[tf.Tensor, tf.Tensor]:
        """The figures, and the number of steps that are then done."""
        means = steps.apply(self._state, gradients, aims)
        if aims[-1].name == self._state.network.aims[-1].name:
            self._state.advance()
        # Or the MLIR bridge may find this result in the midst of an earlier TPU program.
        with tf.control_dependencies([means]):
            return means, tf.identity(self._state.step.read_value())

    def _next(self, iterator: Any) -> Batch:
        # A pass of a loop starts when the one before has ended, so the devices are idle by now.
        # The MLIR bridge would reject a timestamp that waits for a TPU program in the same pass.
        asked = tf.timestamp()
        with tf.control_dependencies([asked]):
            batch = next(iterator)
        with tf.control_dependencies(self._state.strategy.experimental_local_results(batch.tags)):
            self._waited.assign_add(tf.maximum((arrived := tf.timestamp()) - asked, 0))
        if not isinstance(batch.tags, tf.Tensor) or core_count() > 1:
            return batch
        with tf.control_dependencies(
            [arrived]
        ):  # Or the one thread reads the clock after the step.
            return tf.nest.map_structure(tf.identity, batch, expand_composites=True)

    def create_train_loop_fn(self) -> Callable[[Any, tf.Tensor], Any]:
        step = internals.with_autograph(self.train_step)  # A subclass may need it.

        def run(iterator: Any, count: tf.Tensor) -> tuple[tf.Tensor, ...]:
            for total in (self._sums, self._waited, self._first_bad_steps):
                total.assign(tf.zeros_like(total))

            def one_step(done: tf.Tensor) -> list[tf.Tensor]:
                with tf.name_scope(""):  # As in Orbit's own loop, which AutoGraph must rewrite.
                    step(iterator)
                return [done + 1]

            tf.while_loop(lambda done: done < count, one_step, [tf.zeros_like(count)])
            self._state.merge_statistics()
            means = self._sums / tf.cast(count, tf.float64)
            return means, self._last_step + 0, self._waited + 0, self._first_bad_steps + 0

        compiled = on_devices(self._state.strategy, run, autograph=False)

        def run_and_keep(iterator: Any, count: tf.Tensor) -> None:
            self._results = [value.numpy().tolist() for value in compiled(iterator, count)]

        return run_and_keep

    def end_input(self) -> None:
        """Stops the input's threads. The next `train` starts `train_dataset` from its beginning."""
        internals.drop_iterator(self)

    def train_loop_end(self) -> dict[str, float]:
        means, step, self.seconds_waited, first_bad_steps = self._results
        self.first_bad_loss, self.first_bad_gradient = first_bad_steps
        figures = scores.divided(dict(zip(self._names, means, strict=True)))
        norms = {name: figures.pop(name) for name in self._names[: len(self._state.updaters)]}
        rates = {
            updater.aim.figure("learning_rate"): updater.rate_on_host(step - 1)
            for updater in self._state.updaters.values()
        }
        return {"loss": figures["loss"], **figures, **norms, **rates}


class Evaluator(orbit.AbstractEvaluator):
    """Counts every example once. Every worker gets the same result."""

    def __init__(
        self,
        *,
        task: Task,
        network: Network,
        strategy: tf.distribute.Strategy,
        plan: pipeline.Plan,
        weights: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
        steps_per_loop: int = _MOST_STEPS_A_LOOP,
        global_batch: int = 1,
    ) -> None:
        self._task, self._network, self._strategy = task, network, strategy
        self._weights, self._global_batch = weights, global_batch
        self._steps_per_loop = min(steps_per_loop, _MOST_STEPS_A_LOOP)
        self._dataset = None
        self.feed = Feed.of(task, plan)
        self._plan = self.feed.plan if self.feed else plan
        # None if the examples have no numbers, by which to tell that each came once.
        self.source = None if self.feed is None else self.feed.source
        self._tally = Tally(task, network, self.source, global_batch)
        self._step = tf.function(self._gathered_step)
        self._loop = on_devices(strategy, self._many_steps)

    def evaluate(self, num_steps: tf.Tensor | int = -1) -> dict[str, float]:
        """For Orbit, whose summaries take only numbers. It always makes one whole pass."""
        return {
            name: value
            for name, value in self.run().require_finite().figures.items()
            if isinstance(value, int | float)
        }

    def rehearse(self) -> None:
        """Traces its step now, so that a fault in that comes to light before any training."""
        self._step.get_concrete_function(self._new_iterator())

    def _new_iterator(self) -> Any:
        if self._dataset is None:
            self._dataset = distribute(self._strategy, self._task, self._plan)
        return iter(self._dataset)

    def run(self) -> Evaluation:
        return self.summarize(list(self.loops()))

    def loops(self) -> Generator[Rows, None, None]:
        """One pass, as the rows of each loop on the devices. It may be closed between two."""
        iterator, source = self._new_iterator(), self.source
        left = tf.constant(tf.int64.max if source is None else len(source), tf.int64)
        self._tally.start()
        with self._weights():
            while left > 0:
                rows, left = self._loop(iterator, left)
                yield self._tally.take(rows)

    @property
    def summarizes_apart(self) -> bool:
        """Whether `summarize` may run while the variables change."""
        return (
            is_without_the_model(self._task.summarize)
            and not with_defaults(self._task, CustomLosses).whole_batch
        )

    def summarize(self, parts: Sequence[Rows]) -> Evaluation:
        """From the rows of a whole pass, on the host alone."""
        with (
            self._weights()
            if with_defaults(self._task, CustomLosses).whole_batch
            else contextlib.nullcontext()
        ):
            return self._tally.conclude(parts)

    def _many_steps(self, iterator: Any, left: tf.Tensor) -> tuple[dict[str, Any], tf.Tensor]:
        """The rows of many steps, and how many examples are then left."""
        one_step = self._step.get_concrete_function(iterator).structured_outputs
        kinds = tf.nest.flatten(one_step)
        step_bytes = sum((kind.shape.num_elements() or 1) * kind.dtype.size for kind in kinds)
        most_steps = max(1, min(self._steps_per_loop, _BYTES_A_LOOP // step_bytes))
        columns = [tf.TensorArray(kind.dtype, 0, dynamic_size=True) for kind in kinds]
        done = tf.constant(0)
        while done < most_steps and left > 0:
            rows = self._step(iterator)
            pairs = zip(columns, tf.nest.flatten(rows), strict=True)
            columns = [column.write(done, values) for column, values in pairs]
            real = tf.math.count_nonzero(rows["tags"] != PADDING)
            # A task's own data has no known length. It has ended when a step is all padding.
            done, left = done + 1, tf.where(real > 0, left - real, real)
        return tf.nest.pack_sequence_as(one_step, [column.concat() for column in columns]), left

    def _gathered_step(self, iterator: Any) -> dict[str, Any]:
        def evaluate(batch: Batch) -> dict[str, Any]:
            measured = self._tally.measured
            return steps.evaluate(self._task, self._network, batch, self._global_batch, measured)

        rows = self._strategy.run(evaluate, (next(iterator),))
        return tf.nest.map_structure(lambda values: gather(self._strategy, values), rows)
