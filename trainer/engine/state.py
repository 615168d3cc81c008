"""All the variables of a run: the weights, their averages, the optimizers' state and the step.

Graph code must read and write them inside `strategy.run`, as a TPU's variables require.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError, suggest
from trainer.cluster import replicas
from trainer.engine.optim import groups
from trainer.engine.optim.averages import TaskAverages, WeightAverages
from trainer.engine.optim.loss_scale import DynamicLossScale, LossScale
from trainer.engine.optim.sharding import Sharding, Sliced, SlicedVariable
from trainer.engine.optim.updates import RateAdjustment, Updater
from trainer.model.network import Network
from trainer.settings import Optimization
from trainer.store.bundles import Region
from trainer.store.checkpoints import AVERAGES, WEIGHTS


class TrainState:
    """What training changes, and a checkpoint holds.

    Attributes:
        step: How many steps are done.
        updaters: The optimizer of each objective, by the objective's name.
        loss_scale: The dynamic loss scale under float16, and otherwise one that does nothing.
        averages: The moving averages of the weights, for `Optimization.ema_decay`.
        sharding: Which part of the optimizers' state and of the averages each replica holds.
        skip_steps_over: As in `Settings`.
    """

    def __init__(
        self,
        network: Network,
        strategy: tf.distribute.Strategy,
        optimization: Optimization,
        total_steps: int,
        optimization_by_objective: Mapping[str, Optimization] | None = None,
        keeps_sparse_gradients: bool = False,
        shard_optimizer: bool = False,
        skip_steps_over: float | None = None,
    ) -> None:
        """Creates the optimizers' variables, and starts the averages at the network's weights.

        Raises:
            UserError: If the settings name an objective or a variable that the task lacks.
        """
        self.network = network
        self.strategy = strategy
        self.step = network.step
        self.skip_steps_over = skip_steps_over
        options = _options_by_objective(network, optimization, optimization_by_objective or {})
        is_sharded = shard_optimizer and strategy.num_replicas_in_sync > 1
        if is_sharded and keeps_sparse_gradients:
            raise UserError(
                "With one virtual batch, this model's optimizer gets an embedding's gradient as "
                "sparse rows, which cannot be sliced. Set a smaller VIRTUAL_BATCH_SIZE, or drop "
                "Settings.shard_optimizer."
            )
        self.sharding = Sliced(strategy) if is_sharded else Sharding()
        with strategy.scope():
            self.updaters = {
                objective.name: Updater(
                    objective,
                    network,
                    options[objective.name],
                    total_steps,
                    self.sharding,
                    keeps_sparse_gradients,
                )
                for objective in network.objectives
            }
            self.loss_scale = LossScale()
            if network.precision == "float16":
                updates_per_step = len(network.update_groups)
                self.loss_scale = DynamicLossScale(strategy, updates_per_step, self.sharding)
            self.averages = WeightAverages(network, strategy, options, self.sharding)
        self._task_averages = TaskAverages(network, strategy, total_steps)

    def variables(self) -> dict[str, Any]:
        """Every variable, by its name in a checkpoint. A sharded one is a `SlicedVariable`."""
        named: dict[str, Any] = {"step": self.step}
        named |= {WEIGHTS + name: variable for name, variable in self.network.variables.items()}
        named |= {AVERAGES + name: variable for name, variable in self.averages.variables.items()}
        for updater in self.updaters.values():
            named |= updater.variables()
        return named | self.loss_scale.variables()

    def values(self) -> dict[str, np.ndarray]:
        """The present values of `variables`, as read-only arrays on the host.

        On a CPU nothing is copied yet: TensorFlow copies a shared buffer before it writes to it.
        """

        def value_of(variable: Any) -> np.ndarray:
            if isinstance(variable, SlicedVariable):
                return variable.numpy()
            return np.asarray(self.strategy.experimental_local_results(variable)[0].value())

        return {name: value_of(variable) for name, variable in self.variables().items()}

    @functools.cached_property
    def regions(self) -> dict[str, Region]:
        """For each of the `variables` that is sharded, the part of it that this worker holds."""
        return {
            name: variable.region
            for name, variable in self.variables().items()
            if isinstance(variable, SlicedVariable)
        }

    @functools.cached_property
    def constant_names(self) -> set[str]:
        """The names of the `variables` that training never changes, such as an attention mask."""
        network = self.network
        changing = [*network.trainable.values(), *network.training_facts.assigned_variables]
        changing_ids = set(map(id, changing))
        averaged_names = {average.name for average in network.averaged_variables}
        return {
            WEIGHTS + name
            for name, variable in network.variables.items()
            if id(variable) not in changing_ids and name not in averaged_names
        }

    def adjust_rates(self, adjustments: Mapping[str, Sequence[float]]) -> None:
        """Applies what hooks have decided about each objective's learning rate."""
        for name, adjustment in adjustments.items():
            self.updaters[name].adjust_rate(RateAdjustment(*adjustment))

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that swaps the moving averages, if any, into the model."""
        return self.averages.swapped_in()

    def advance(self) -> None:
        """Ends a step: updates the averages, and counts it. Call it within `strategy.run`."""
        self._task_averages.update()
        self.averages.update()
        tf.distribute.get_replica_context().merge_call(lambda _: self.step.assign_add(1))

    def synchronize_statistics(self) -> None:
        """Sets each per-replica variable, such as BatchNorm's statistics, to the replicas' mean.

        Then evaluation, the checkpoint and the run after a resume all see the same ones. Only a run
        without virtual batches needs that, since any other keeps them equal at each step.
        """
        if self.network.virtual_batch_size:
            return
        on_read = list(filter(_is_synchronized_on_read, self.network.distributed_variables))
        # Keras 3 writes to each replica's copy of an ordinary mirrored variable.
        mirrored = [
            variable
            for variable in self.network.training_facts.assigned_variables
            if not _is_synchronized_on_read(variable)
            and variable.aggregation == tf.VariableAggregation.NONE
            and (variable.dtype.is_floating or variable.dtype in (tf.int32, tf.int64))
        ]

        def synchronize() -> None:
            for variable, mean in zip(on_read, _means_over_replicas(on_read), strict=True):
                variable.assign(mean)
            replicas.assign(mirrored, _means_over_replicas(mirrored))

        if (on_read or mirrored) and self.strategy.num_replicas_in_sync > 1:
            self.strategy.run(synchronize)


def _is_synchronized_on_read(variable: tf.Variable) -> bool:
    return variable.synchronization == tf.VariableSynchronization.ON_READ


def _means_over_replicas(variables: Sequence[tf.Variable]) -> list[tf.Tensor]:
    # A cross-replica read would average an ON_READ variable, but not inside a TPU program.
    replica_count = tf.distribute.get_replica_context().num_replicas_in_sync
    values = [
        tf.cast(variable.read_value(), replicas.transport_dtype(variable.dtype))
        for variable in variables
    ]
    means = []
    for variable, total in zip(variables, replicas.all_reduce_sum(values), strict=True):
        # A float would round a large integer, even if all replicas agree on it.
        divide = tf.truncatediv if total.dtype.is_integer else tf.truediv
        means.append(tf.cast(divide(total, tf.cast(replica_count, total.dtype)), variable.dtype))
    return means


def _options_by_objective(
    network: Network, default: Optimization, overrides: Mapping[str, Optimization]
) -> dict[str, Optimization]:
    names = [objective.name for objective in network.objectives]
    for name in overrides:
        if name not in names:
            has_named_objectives = names != [""]
            fix = suggest(name, names) if has_named_objectives else "Set Settings.optimization."
            raise UserError(
                f"Settings.objectives names '{name}', but the task has no objective of that name. "
                f"{fix}"
            )
    options = {name: overrides.get(name, default) for name in names}
    for optimization in options.values():
        groups.require_members(optimization.groups, list(network.trainable))
    return options
