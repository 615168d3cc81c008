"""Gradient accumulation: a replica's examples go through the model a microbatch at a time.

The loops over microbatches are outside `strategy.run`, because BatchNorm cannot exchange its
statistics between replicas from a loop within it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from data_io.pipeline import Batch
from trainer.cluster import replicas
from trainer.engine import steps
from trainer.engine.gradients import GradientMethod
from trainer.engine.loss_reduction import GlobalBatchValues
from trainer.engine.optim.sharding import Sharding
from trainer.engine.state import TrainState
from trainer.engine.summation import Summands
from trainer.model.objectives import ResolvedObjective

T = TypeVar("T")


class ReplicaCall(NamedTuple):
    """A function to call within `strategy.run`, and the per-replica arguments to run it with."""

    function: Callable[..., Summands]
    args: tuple[Any, ...]
    is_all_reduced: bool = False  # Whether the function gives the sum over all replicas.


class Microbatches:
    """Runs a `GradientMethod` over all of a replica's examples of one step."""

    def __init__(
        self,
        method: GradientMethod,
        strategy: tf.distribute.Strategy,
        count: int,
        xla: bool,
        at_once: int = 1,
        sharded_state: TrainState | None = None,
    ) -> None:
        """Of the `count` microbatches, `at_once` may run side by side, which must divide it.

        Given a `sharded_state`, each microbatch is summed over the replicas at once, so that a
        replica accumulates only its slice of the gradients.
        """
        self._sharded_state = sharded_state
        self._at_once = at_once
        self._method = method
        self._network = method.network
        self._strategy = strategy
        self._count = count
        copies = method.layout.copies if method.layout else 1
        self._size = method.global_batch_size * copies // count // strategy.num_replicas_in_sync
        self._xla = xla
        # Replicas cannot exchange values within what XLA compiles, so that takes a separate pass.
        self._accumulates = count > 1 or (xla and self._network.loss_needs_global_batch)
        if self._accumulates:
            sharding = sharded_state.sharding if sharded_state else Sharding()
            weights = self._network.trainable
            shapes = {name: sharding.slice_shape(weight.shape) for name, weight in weights.items()}
            zeros = method.summation.zeros(shapes)
            with strategy.scope():
                self._sums = tf.nest.map_structure(_replica_local_variable, zeros)

    def prepare_gradient_call(
        self, objectives: Sequence[ResolvedObjective], next_batch: Callable[[], Batch]
    ) -> ReplicaCall:
        """Returns the call that gives each replica its contribution to the global batch.

        With one microbatch, that call does the work, so that the whole step is one program on the
        device. With several, they run now, and the call only collects their sum.

        Args:
            objectives: Those whose variables get a gradient.
            next_batch: Gives each replica its next microbatch. If the network `reuses_batches`, it
                gives all of the replica's examples of this step, each time.
        """
        compute_gradients = self._compiled(
            functools.partial(self._method.compute_gradients, objectives)
        )
        if not self._accumulates:
            return ReplicaCall(compute_gradients, (next_batch(),))

        rewind = self._restorer_of(self._network.rewound_variables)
        global_values = GlobalBatchValues()
        if self._network.loss_needs_global_batch:
            global_values = self._exchange_global_values(next_batch(), rewind)

        def accumulate(batch: Batch, values: GlobalBatchValues, index: tf.Tensor) -> tf.Tensor:
            values = values._replace(
                output_gradients=self._microbatch(values.output_gradients, index)
            )
            summands = compute_gradients(self._microbatch(batch, index), values)
            if self._sharded_state:
                summands = steps.all_reduce_and_slice(self._sharded_state, objectives, summands)
            return self._add(summands)

        def accumulate_next(index: tf.Tensor) -> list[tf.Tensor]:
            for _ in range(self._at_once):
                rewind()
                self._strategy.run(accumulate, (next_batch(), global_values, index))
                index += 1
            return [index]

        tf.while_loop(lambda index: index < self._count, accumulate_next, [tf.constant(0)])
        take_sums = functools.partial(self._take_sums, objectives)
        return ReplicaCall(take_sums, (), is_all_reduced=self._sharded_state is not None)

    def _add(self, summands: Summands) -> tf.Tensor:
        """Adds to this replica's own sums, without talking to the other replicas."""
        additions = [
            self._sums.gradients[name].assign_add(tf.convert_to_tensor(gradient))
            for name, gradient in summands.gradients.items()
        ]
        additions.append(self._sums.others.assign_add(summands.others))
        with tf.control_dependencies(additions):  # A TPU program needs a result.
            return tf.identity(summands.others)

    def _take_sums(self, objectives: Sequence[ResolvedObjective]) -> Summands:
        """Returns this replica's sums, and sets them to zero for the next step."""
        gradients = {
            name: _read_and_reset(self._sums.gradients[name])
            for objective in objectives
            for name in objective.variables
        }
        return Summands(gradients, _read_and_reset(self._sums.others))

    def _exchange_global_values(
        self, replica_batch: Batch, rewind: Callable[[], None]
    ) -> GlobalBatchValues:
        """Runs the microbatches forward only, to learn what each needs from the others.

        It changes no variable. Random ops are seeded, so the pass for the gradients repeats it.
        """
        network = self._network
        strategy = self._strategy
        reduction = self._method.reduction
        restore_untrained = self._restorer_of(
            [variable for variable in network.distributed_variables if not variable.trainable]
        )

        def forward(replica_batch: Batch, index: tf.Tensor) -> Any:
            batch = self._microbatch(replica_batch, index)
            with self._method.training_on(batch):
                outputs = network(batch.features, training=True)
                per_example = reduction.per_example(self._method.task, batch, outputs)
                return reduction.values_to_exchange(per_example)

        @tf.function
        def forward_on_replicas(replica_batch: Batch, index: tf.Tensor) -> Any:
            return strategy.run(self._compiled(forward), (replica_batch, index))

        # Traced first, because the loop's variables must have the structure of its results.
        traced = forward_on_replicas.get_concrete_function(
            replica_batch, tf.TensorSpec([], tf.int32)
        )
        microbatch_values = strategy.experimental_local_results(traced.structured_outputs)[0]

        def zeros_for_replica_batch() -> Any:
            row_count = self._size * self._count
            return tf.nest.map_structure(
                lambda rows: tf.zeros([row_count, *rows.shape[1:]], rows.dtype), microbatch_values
            )

        def shift_in(values: Any, new_values: Any) -> Any:
            """Appends a microbatch's rows and drops as many, since a loop's shapes are fixed."""
            return tf.nest.map_structure(
                lambda rows, new: tf.concat([rows[self._size :], new], 0), values, new_values
            )

        def collect_microbatch(index: tf.Tensor, values: Any) -> tuple[tf.Tensor, Any]:
            values = strategy.run(shift_in, (values, traced(replica_batch, index)))
            rewind()
            return index + 1, values

        _, values = tf.while_loop(
            lambda index, _: index < self._count,
            collect_microbatch,
            (tf.constant(0), strategy.run(zeros_for_replica_batch)),
        )
        restore_untrained()
        return strategy.run(reduction.exchange, (replica_batch, values))

    def _restorer_of(self, variables: Sequence[tf.Variable]) -> Callable[[], None]:
        """Returns a function that gives the variables back the values that they have now."""
        if not variables:
            return lambda: None

        def read() -> list[tf.Tensor]:
            return [variable.read_value() for variable in variables]

        def write(values: list[tf.Tensor]) -> None:
            replicas.assign(variables, values)

        values = self._strategy.run(read)
        return lambda: self._strategy.run(write, (values,))

    def _microbatch(self, rows: T, index: tf.Tensor) -> T:
        """The microbatch at `index`. Rows that are a single microbatch are returned as they are."""
        tensors = tf.nest.flatten(rows)
        if not tensors:
            return rows
        return replicas.nth_piece(rows, index, tensors[0].shape[0] // self._size)

    def _compiled(self, function: Callable[..., T]) -> Callable[..., T]:
        if not self._xla:
            return function
        # Given a bare `tf.function`, `strategy.run` would compile all replicas into one program.
        return functools.partial(tf.function(function, jit_compile=True))


def _replica_local_variable(initial_value: tf.Tensor) -> tf.Variable:
    return tf.Variable(
        initial_value,
        trainable=False,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.SUM,
    )


def _read_and_reset(variable: tf.Variable) -> tf.Tensor:
    value = variable.read_value()
    variable.assign(tf.zeros(variable.shape, variable.dtype))
    return value
