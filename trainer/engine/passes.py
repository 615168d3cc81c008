"""The passes over a global batch's microbatches that give its gradient.

Their loops are outside `strategy.run`, because synchronised BatchNorm cannot run in one within it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from data_io.base.optional import with_defaults
from data_io.pipeline import Batch
from tasks.base import Task
from tasks.protocols import (
    CustomLosses,
)
from trainer.cluster import replicas
from trainer.engine import sharing, steps
from trainer.engine.sharing import Whole
from trainer.engine.state import TrainState
from trainer.model.network import Network
from trainer.model.objectives import Aim

T = TypeVar("T")


def looks_first(task: Task, network: Network) -> bool:
    """Whether a microbatch's gradient depends on the rest of the global batch."""
    return with_defaults(task, CustomLosses).whole_batch or network.has_weighted_terms


def turns(task: Task, network: Network) -> list[Sequence[Aim]]:
    """The aims of each gradient that a step takes."""
    return (
        [[aim] for aim in network.aims]
        if with_defaults(task, CustomLosses).in_turn
        else [network.aims]
    )


def sees_batches_twice(task: Task, network: Network) -> bool:
    """If so, a replica is fed all of its share at once, and cuts the microbatches from that."""
    return looks_first(task, network) or len(turns(task, network)) > 1


class Passes:
    def __init__(
        self,
        task: Task,
        state: TrainState,
        figures: int,
        global_batch: int,
        microbatches: int,
        xla: bool = False,
    ) -> None:
        self._task, self._state, self._xla = task, state, xla
        self._global_batch, self._count = global_batch, microbatches
        self._size = global_batch // microbatches // state.strategy.num_replicas_in_sync
        self._looks = looks_first(task, state.network)
        # Replicas cannot meet within what XLA compiles.
        self._is_single = microbatches == 1 and not (self._looks and xla)
        if not self._is_single:
            with state.strategy.scope():
                weights = state.network.trainable
                self._totals = {name: _total(x.shape, x.dtype) for name, x in weights.items()}
                self._figures = _total([figures], tf.float32)

    def run(
        self, feed: Callable[[], Batch], aims: Sequence[Aim], then: Callable[[steps.Tensors], T]
    ) -> T:
        """What `then` makes of the first replica's `steps.gradients`, summed over its microbatches.

        `feed` gives each replica either its next microbatch, or each time the whole of its share.
        """
        strategy, gradients = self._state.strategy, self._compiled(self._gradients, aims)
        if self._is_single:

            def whole_step(batch: Batch) -> T:
                return then(gradients(batch, None))

            return strategy.experimental_local_results(strategy.run(whole_step, (feed(),)))[0]

        totals = [*(self._totals[name] for aim in aims for name in aim.variables), self._figures]

        def add(batch: Batch, whole: Whole, nth: tf.Tensor) -> tf.Tensor:
            own = whole._replace(by_row=self._microbatch(whole.by_row, nth))
            return steps.accumulate(totals, gradients(self._microbatch(batch, nth), own))

        def finish() -> T:
            return then(steps.drain(totals))

        rewind = self._rewinder(self._state.network.advancing)
        whole = self._look(feed(), rewind) if self._looks else Whole({}, {})

        def one_pass(nth: tf.Tensor, nothing: Any) -> Any:
            rewind()  # So that they advance once a step, as they do without microbatches.
            strategy.run(add, (feed(), whole, nth))
            return nothing

        self._fold(one_pass, ())
        return strategy.experimental_local_results(strategy.run(finish))[0]

    def _gradients(self, aims: Sequence[Aim], batch: Batch, whole: Whole | None) -> steps.Tensors:
        network, scale = self._state.network, self._state.loss_scale.factor()
        return steps.gradients(self._task, network, batch, self._global_batch, scale, aims, whole)

    def _look(self, share: Batch, rewind: Callable[[], None]) -> Whole:
        """A forward pass that leaves no trace. Pinned randomness makes the next one the same."""
        network, strategy = self._state.network, self._state.strategy
        way = sharing.of(self._task, network, self._global_batch)
        restore = self._rewinder([x for x in network.own_variables if not x.trainable])

        def forward(batch: Batch) -> Any:
            with network.pinned(batch, True, self._global_batch):
                return way.needed(way.rows(batch, network(batch.features, training=True)))

        def of_microbatch(share: Batch, nth: tf.Tensor) -> Any:
            return self._compiled(forward)(self._microbatch(share, nth))

        @tf.function
        def look(share: Batch, nth: tf.Tensor) -> Any:
            return strategy.run(of_microbatch, (share, nth))

        def begin() -> Any:
            return tf.nest.map_structure(self._blank_share, kinds)

        def shift(held: Any, new: Any) -> Any:
            return tf.nest.map_structure(lambda a, b: tf.concat([a[self._size :], b], 0), held, new)

        traced = look.get_concrete_function(share, tf.TensorSpec([], tf.int32))
        kinds = strategy.experimental_local_results(traced.structured_outputs)[0]

        def one_pass(nth: tf.Tensor, rows: Any) -> Any:
            rows = strategy.run(shift, (rows, traced(share, nth)))
            rewind()
            return rows

        rows = self._fold(one_pass, strategy.run(begin))
        restore()
        return strategy.run(way.whole, (share, rows))

    def _fold(self, one_pass: Callable[[tf.Tensor, T], T], start: T) -> T:
        """A loop in the graph, over the microbatches' numbers."""
        return tf.while_loop(
            lambda nth, _: nth < self._count,
            lambda nth, carried: (nth + 1, one_pass(nth, carried)),
            (tf.constant(0), start),
        )[1]

    def _rewinder(self, variables: Sequence[tf.Variable]) -> Callable[[], None]:
        """A function that gives these variables the values that they have now."""
        strategy = self._state.strategy

        def read() -> steps.Tensors:
            return [variable.read_value() for variable in variables]

        def write(values: steps.Tensors) -> None:
            replicas.assign(variables, values)

        if not variables:
            return lambda: None
        values = strategy.run(read)
        return lambda: strategy.run(write, (values,))

    def _blank_share(self, like: tf.Tensor) -> tf.Tensor:
        return tf.zeros([self._size * self._count, *like.shape[1:]], like.dtype)

    def _microbatch(self, rows: T, nth: tf.Tensor) -> T:
        flat = tf.nest.flatten(rows)
        return replicas.piece(rows, nth, flat[0].shape[0] // self._size) if flat else rows

    def _compiled(self, function: Callable[..., T], *first: Any) -> Callable[..., T]:
        bound = functools.partial(function, *first)
        return tf.function(lambda *args: bound(*args), jit_compile=True) if self._xla else bound


def _total(shape: Sequence[int], dtype: tf.DType) -> tf.Variable:
    return tf.Variable(
        tf.zeros(shape, dtype),
        trainable=False,
        synchronization=tf.VariableSynchronization.ON_READ,  # One for each replica.
        aggregation=tf.VariableAggregation.SUM,
    )
