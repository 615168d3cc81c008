"""The loops that run on the devices, as Orbit runners. A stock `orbit.Controller` can run them."""

import contextlib
import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np
import orbit
import tensorflow as tf

from data_io import pipeline
from data_io.base.internals import with_autograph
from data_io.pipeline import PADDING, Batch
from data_io.virtual_batches import BatchLayout
from tasks.base import Task, is_without_the_model
from trainer.cluster.placement import gather_from_replicas, on_devices, widened
from trainer.engine import steps
from trainer.engine.determinism import deterministic
from trainer.engine.evaluation import batching
from trainer.engine.evaluation.aggregation import Aggregator, Evaluation
from trainer.engine.evaluation.eval_step import EvalOutput, eval_step
from trainer.engine.gradients import choose_gradient_method
from trainer.engine.input.feeding import distribute
from trainer.engine.input.input_clock import InputClock
from trainer.engine.input.resumable_iterator import ResumableIterator
from trainer.engine.input.sequences import TrainingRows, with_trimmed_batches
from trainer.engine.input.task_input import inspect_input
from trainer.engine.microbatches import Microbatches, ReplicaCall
from trainer.engine.spikes import skipping
from trainer.engine.state import TrainState
from trainer.engine.step_table import LoopSummary, StepTable
from trainer.internals import tf_runtime
from trainer.model.network import Network
from trainer.model.objectives import ResolvedObjective
from trainer.store.unlogged_steps import UnloggedSteps

_MAX_EVAL_BYTES_PER_LOOP = 32 << 20  # Results wait on the device until their loop ends.
_MAX_EVAL_STEPS_PER_LOOP = 1000


class Trainer(orbit.StandardTrainer):
    """Runs many training steps in one call, in a `tf.while_loop` beside the devices.

    Attributes:
        summary: The `LoopSummary` of the newest call of `train`.
        unlogged_steps: Any steps that the next call is to report together with its own.
    """

    summary: LoopSummary
    unlogged_steps: UnloggedSteps | None = None

    def __init__(
        self,
        *,
        task: Task,
        state: TrainState,
        dataset: Any,
        global_batch_size: int,
        microbatch_count: int,
        xla: bool = False,
        layout: BatchLayout | None = None,
        microbatches_at_once: int = 1,
        rows: TrainingRows | None = None,
    ) -> None:
        """Makes the loop's own variables. Nothing is traced until the first call of `train`.

        Args:
            task: Gives the losses and the metrics.
            state: The weights and the optimizers.
            dataset: A distributed dataset of batches, as `Microbatches` takes them.
            global_batch_size: The number of examples in one update.
            microbatch_count: Into how many parts each replica splits its examples.
            xla: Whether to compile forward, loss and backward with XLA.
            layout: How `dataset` deals out the virtual batches. None if that makes no difference.
            microbatches_at_once: How many may run side by side, where memory allows.
            rows: What `dataset` is made of, if the task has sequences.
        """
        super().__init__(dataset)
        self._state = state
        self._rows = rows
        self._strategy = state.strategy
        method = choose_gradient_method(
            task, state.network, global_batch_size, state.loss_scale, layout, microbatch_count
        )
        self._summation = method.summation
        # A TPU sums and updates in one program, which XLA can then overlap and shard.
        is_on_tpu = isinstance(state.strategy, tf.distribute.TPUStrategy)
        sharded_state = state if state.sharding.is_sharded and not is_on_tpu else None
        self._microbatches = Microbatches(
            method, state.strategy, microbatch_count, xla, microbatches_at_once, sharded_state
        )

        can_skip = state.skip_steps_over is not None
        self._undone_by_a_skip = state.network.training_facts.assigned_variables if can_skip else ()
        self._clock = InputClock(state.strategy)
        self._table = StepTable(state, global_batch_size)

    @contextlib.contextmanager
    def running(self, step_count: int) -> Generator[None, None, None]:
        """Wraps a call of `train`, to give it a deadline. A task's own input needs it on GPUs."""
        may_skip_for_hours = False
        if isinstance(self.train_dataset, ResumableIterator):
            may_skip_for_hours = self.train_dataset.may_have_to_skip
            self.train_dataset.allow_steps(step_count)
        with self._clock.watched(has_deadline=not may_skip_for_hours):
            yield

    def train_step(self, iterator: Any, whole_batch: Batch | None = None) -> None:
        """Trains on one global batch. `steps.train_step` is what each replica does.

        `whole_batch` has all of each replica's examples of this step, if they are read already.
        """
        network = self._state.network
        if whole_batch is None and self._rows and self._rows.has_buckets:
            train_on = functools.partial(Trainer.train_step, self, iterator)
            self._rows.train_in_its_bucket(
                self._strategy, self._clock.next_batch(iterator), train_on
            )
            return
        if whole_batch is None and network.reuses_batches:
            whole_batch = self._clock.next_batch(iterator)

        def next_batch() -> Batch:
            return whole_batch or self._clock.next_batch(iterator)

        results = []
        for objectives in network.update_groups:
            undo_forward_if = skipping.conditional_restorer(self._strategy, self._undone_by_a_skip)
            gradient_call = self._microbatches.prepare_gradient_call(objectives, next_batch)
            replica_step = self._replica_step(objectives, gradient_call)
            per_replica = self._strategy.run(replica_step, gradient_call.args)
            undo_forward_if(per_replica.is_skipped)
            results.append(self._strategy.experimental_local_results(per_replica)[0])
        self._table.append(results)

    def _replica_step(
        self, objectives: Sequence[ResolvedObjective], gradient_call: ReplicaCall
    ) -> Callable[..., steps.StepResult]:
        def replica_step(*args: Any) -> steps.StepResult:
            return steps.train_step(
                self._state,
                objectives,
                functools.partial(gradient_call.function, *args),
                self._summation,
                gradient_call.is_all_reduced,
            )

        return replica_step

    def create_train_loop_fn(self) -> Callable[[Any, tf.Tensor], Any]:
        """Like Orbit's own loop, but without AutoGraph, which would slow every start down."""
        train_step = with_autograph(self.train_step)  # A subclass may need it.

        def train_loop(iterator: Any, step_count: tf.Tensor) -> tf.Tensor:
            started_at = tf.timestamp()
            self._clock.reset()
            self._table.begin(step_count)

            def loop_body(index: tf.Tensor) -> list[tf.Tensor]:
                with tf.name_scope(""):  # As in Orbit's loop.
                    train_step(iterator)
                return [index + 1]

            tf.while_loop(lambda index: index < step_count, loop_body, [tf.zeros_like(step_count)])
            self._state.synchronize_statistics()
            # Orbit drops this result. But Grappler skips some optimisations for a function that
            # returns nothing, and the last bits of a run would then differ.
            return self._table.end(started_at, self._clock.seconds_waited())

        loop = on_devices(self._strategy, train_loop, autograph=False)
        return deterministic(self._state.network.is_bitwise)(loop)

    def train_loop_end(self) -> dict[str, float]:
        """Returns what is logged for the loop: its means and maxima, and the learning rates."""
        self.summary = self._table.read()
        if self.unlogged_steps:
            self.summary = self.summary.preceded_by(self.unlogged_steps)
            self.unlogged_steps = None
        step_numbers = self.summary.steps.step
        steps_done = range(step_numbers[0] - 1, step_numbers[-1])

        logged = self.summary.means() | self.summary.maxima()
        for updater in self._state.updaters.values():
            rate = updater.rate_on_host(steps_done[-1])
            logged[updater.objective.qualify("learning_rate")] = rate
        # A branch may have turned skipping off in the middle of this loop.
        skipped_count = int(self.summary.steps.is_skipped.sum())
        if skipped_count or self._state.skip_steps_over is not None:
            logged["skipped_count"] = skipped_count
        if self._rows:
            logged["real_share"] = self._rows.real_share(steps_done)
        return logged

    def end_input(self) -> None:
        """Stops the input's threads. The next `train` starts `train_dataset` from its beginning."""
        tf_runtime.drop_iterator(self)


class Evaluator(orbit.AbstractEvaluator):
    """Scores every example of a split exactly once. Every worker gets the same result.

    Attributes:
        feed: What the task's `input_fn` yields for evaluation.
        source: The examples, or None if they have no indexes by which to count them.
    """

    def __init__(
        self,
        *,
        task: Task,
        network: Network,
        strategy: tf.distribute.Strategy,
        plan: pipeline.Plan,
        weights: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
        steps_per_loop: int = _MAX_EVAL_STEPS_PER_LOOP,
        global_batch_size: int = 1,
    ) -> None:
        """Reads no data yet.

        Args:
            task: Gives the losses and the metrics.
            network: The model to score.
            strategy: The strategy under which `network` was built.
            plan: Which examples to read, and in what batches.
            weights: A context manager that puts the weights to score in the model.
            steps_per_loop: The most steps that run before the host gets their results.
            global_batch_size: That of training, for losses that depend on it.
        """
        self._task = task
        self._network = network
        self._strategy = strategy
        self._weights = weights
        self._global_batch_size = global_batch_size
        self._steps_per_loop = min(steps_per_loop, _MAX_EVAL_STEPS_PER_LOOP)
        self._dataset = None
        self._output_dtypes: Any = None  # Those of an `EvalOutput`. Tracing the step sets them.
        self.feed = inspect_input(task, plan)
        self.source = self.feed.source if self.feed else None
        # This makes the host's metrics, so it must come before any trace within the strategy.
        self._aggregator = Aggregator(task, network, self.source, global_batch_size)
        self._batching = batching.Batching(plan)
        if self.feed:
            self._batching = batching.choose_batching(self.feed, network, strategy)
        self._clock = InputClock(strategy)
        self._step = tf.function(self._gathered_step)
        self._loop = deterministic(network.is_bitwise)(on_devices(strategy, self._eval_loop))

    def evaluate(self, num_steps: tf.Tensor | int = -1) -> dict[str, float]:
        """Makes one whole pass, and returns the metrics that are numbers, as Orbit expects."""
        metrics = self.run().require_finite().metrics
        return {name: value for name, value in metrics.items() if isinstance(value, int | float)}

    def run(self) -> Evaluation:
        """Makes one whole pass, and computes its metrics."""
        return self.summarize(list(self.loops()))

    def trace(self) -> None:
        """Traces the step now, so that a fault in it comes to light before any training."""
        with deterministic(self._network.is_bitwise):
            self._step.get_concrete_function(self._new_iterator())

    def loops(self) -> Generator[EvalOutput, None, None]:
        """Makes one pass, and yields each device loop's results. It may be closed between two."""
        iterator = self._new_iterator()
        size = tf.int64.max if self.source is None else len(self.source)
        remaining = tf.constant(size, tf.int64)
        self._aggregator.reset()
        with self._weights():
            while remaining > 0:
                with self._clock.watched():
                    output, remaining = self._loop(iterator, remaining)
                    output = tf.nest.map_structure(_as_array, output, self._output_dtypes)
                yield self._aggregator.consume(output)

    @property
    def can_summarize_during_training(self) -> bool:
        """Whether `summarize` may run while the variables change."""
        reads_no_variable = is_without_the_model(self._task.summarize)
        return reads_no_variable and not self._network.has_whole_batch_loss

    def summarize(self, outputs: Sequence[EvalOutput]) -> Evaluation:
        """Computes the metrics on the host, from all that `loops` yielded."""
        needs_weights = self._network.has_whole_batch_loss
        with self._weights() if needs_weights else contextlib.nullcontext():
            return self._aggregator.summarize(outputs)

    def _new_iterator(self) -> Any:
        if self._dataset is None:
            self._dataset = distribute(self._strategy, self._task, self._batching.plan)
        return iter(self._dataset)

    def _eval_loop(self, iterator: Any, remaining: tf.Tensor) -> tuple[EvalOutput, tf.Tensor]:
        """Returns the results of many steps, and how many examples then remain."""
        structure = self._step.get_concrete_function(iterator).structured_outputs
        specs = tf.nest.flatten(structure)
        step_bytes = sum((spec.shape.num_elements() or 1) * spec.dtype.size for spec in specs)
        max_steps = max(1, min(self._steps_per_loop, _MAX_EVAL_BYTES_PER_LOOP // step_bytes))

        columns = [tf.TensorArray(spec.dtype, 0, dynamic_size=True) for spec in specs]
        index = tf.constant(0)
        while index < max_steps and remaining > 0:
            output = self._step(iterator)
            pairs = zip(columns, tf.nest.flatten(output), strict=True)
            columns = [column.write(index, values) for column, values in pairs]
            real_count = tf.math.count_nonzero(output.tags != PADDING)
            # A task's own data has no known length. It has ended when a step is all padding.
            remaining = tf.where(real_count > 0, remaining - real_count, real_count)
            index += 1
        concatenated = [column.concat() for column in columns]
        return tf.nest.pack_sequence_as(structure, concatenated), remaining

    def _gathered_step(self, iterator: Any) -> EvalOutput:
        def replica_step(batch: Batch) -> EvalOutput:
            metric_names = self._aggregator.keras_metric_names
            return eval_step(
                self._task, self._network, batch, self._global_batch_size, metric_names
            )

        step = batching.with_short_batch(replica_step, self._batching.short_size)
        step = with_trimmed_batches(step, self._task, self.source)

        def step_with_wide_types(batch: Batch) -> EvalOutput:
            output = step(batch)
            self._output_dtypes = tf.nest.map_structure(lambda rows: rows.dtype, output)
            return tf.nest.map_structure(functools.partial(widened, self._strategy), output)

        per_replica = self._strategy.run(step_with_wide_types, (self._clock.next_batch(iterator),))
        return tf.nest.map_structure(
            lambda values: gather_from_replicas(self._strategy, values), per_replica
        )


def _as_array(rows: tf.Tensor, dtype: tf.DType) -> np.ndarray:
    return rows.numpy().astype(dtype.as_numpy_dtype, copy=False)
