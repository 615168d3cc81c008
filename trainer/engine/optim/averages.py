"""Exponential moving averages of variables: those that the settings ask for, and the task's own."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from tasks.objectives import AveragingRule
from trainer.cluster import replicas
from trainer.cluster.placement import on_devices
from trainer.engine.optim import schedules
from trainer.engine.optim.sharding import Sharding, SlicedVariable
from trainer.model.network import Network
from trainer.settings import Optimization
from trainer.store.bundles import Region


@dataclasses.dataclass(frozen=True)
class _WarmedUpDecay(AveragingRule):
    """The rule for a plain `ema_decay`. Early steps forget faster, to leave the random start."""

    decay: float

    def decay_at(self, step: tf.Tensor) -> tf.Tensor:
        return tf.minimum(self.decay, (1 + step) / (10 + step))


class WeightAverages:
    """The averages that `Optimization.ema_decay` asks for. Make it within the strategy's scope.

    Attributes:
        variables: Each average as a checkpoint has it, by the name of the variable that it follows.
    """

    def __init__(
        self,
        network: Network,
        strategy: tf.distribute.Strategy,
        options_by_objective: Mapping[str, Optimization],
        sharding: Sharding,
    ) -> None:
        self._network = network
        self._strategy = strategy
        self._sharding = sharding
        self._rules = _rules_by_variable(network, options_by_objective)
        self._weight_names = [name for name in self._rules if name in network.trainable]
        self._statistic_names = [name for name in self._rules if name not in network.trainable]
        self._averages = {}
        self.variables = {}
        for name in self._rules:
            variable = network.variables[name]
            held_as = sharding if name in network.trainable else Sharding()
            zeros = tf.zeros(held_as.slice_shape(variable.shape), variable.dtype)
            self._averages[name] = tf.Variable(zeros, trainable=False)
            self.variables[name] = held_as.as_saved(self._averages[name], variable.shape)
        self.initialize()
        self._swap = on_devices(strategy, self._swap_with_model)

    def initialize(self) -> None:
        """Gives each average the value that it has at the start of a run with these weights."""
        self._copy_from_model(name for name in self._rules if not self._rules[name].starts_at_zero)

    def copy_from_weights(self) -> None:
        """Makes each average equal to its variable."""
        self._copy_from_model(self._rules)

    def update(self) -> None:
        """Moves each average towards its variable. Call it within `strategy.run`."""
        if not self._rules:
            return
        fractions = self._fractions_to_move()
        moved = {}
        for name, target in (self._weight_slices() | self._mean_statistics()).items():
            average = self._averages[name].read_value()
            moved[name] = average - tf.cast(fractions[name], average.dtype) * (average - target)
        replicas.assign([self._averages[name] for name in moved], list(moved.values()))

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Puts the averages in the model for the length of the block. All workers must do so."""
        if not self.variables:
            yield
            return
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _copy_from_model(self, names: Iterable[str]) -> None:
        for name in names:
            average = self.variables[name]
            value = tf.convert_to_tensor(self._network.variables[name])
            if isinstance(average, SlicedVariable):
                value = np.asarray(value)[average.region.within(Region.whole(value.shape))]
            average.assign(value)

    def _weight_slices(self) -> dict[str, tf.Tensor]:
        weights = self._network.trainable
        own_slice = self._sharding.own_slice
        return {name: own_slice(weights[name].read_value()) for name in self._weight_names}

    def _statistics(self) -> dict[str, tf.Tensor]:
        return {name: self._network.variables[name].read_value() for name in self._statistic_names}

    def _mean_statistics(self) -> dict[str, tf.Tensor]:
        if self._network.virtual_batch_size:  # The replicas agree already.
            return self._statistics()
        totals = replicas.all_reduce_sum(self._statistics())
        return {name: total / self._strategy.num_replicas_in_sync for name, total in totals.items()}

    def _fractions_to_move(self) -> dict[str, tf.Tensor]:
        """How far each average goes towards its variable in this step."""
        step = tf.cast(self._network.step.read_value(), tf.float32)
        by_rule = {rule: 1 - rule.decay_at(step) for rule in dict.fromkeys(self._rules.values())}
        return {name: by_rule[rule] for name, rule in self._rules.items()}

    def _swap_with_model(self) -> None:
        def swap() -> None:
            in_model = self._network.variables
            for_averages = self._weight_slices() | self._statistics()
            for_model = {name: average.read_value() for name, average in self._averages.items()}
            slices = {name: for_model[name] for name in self._weight_names}
            for_model |= self._sharding.all_gather(slices, in_model)
            for variables, values in ((in_model, for_model), (self._averages, for_averages)):
                replicas.assign([variables[name] for name in values], list(values.values()))

        self._strategy.run(swap)


class TaskAverages:
    """The variables of the task's `MovingAverage`s, such as a teacher that follows its student."""

    def __init__(
        self, network: Network, strategy: tf.distribute.Strategy, total_steps: int
    ) -> None:
        """Gives each the value of the variable that it follows."""
        self._network = network
        self._averages = network.averaged_variables
        decay_functions = {average.decay for average in self._averages if callable(average.decay)}
        self._schedules = {
            function: schedules.from_function(function, total_steps) for function in decay_functions
        }
        for average in self._averages:
            source = strategy.experimental_local_results(network.variables[average.source_name])[0]
            network.variables[average.name].assign(source.numpy())

    def update(self) -> None:
        """Moves each towards the variable that it follows. Call it within `strategy.run`."""
        variables = self._network.variables
        scheduled_decays = {
            function: schedule(self._network.step.read_value())
            for function, schedule in self._schedules.items()
        }
        new_values = []
        for average in self._averages:
            value = variables[average.name].read_value()
            source = variables[average.source_name].read_value()
            if not value.dtype.is_floating:
                new_values.append(source)
                continue
            decay = scheduled_decays[average.decay] if callable(average.decay) else average.decay
            new_values.append(source + tf.cast(decay, value.dtype) * (value - source))
        replicas.assign([variables[average.name] for average in self._averages], new_values)


def _rules_by_variable(
    network: Network, options_by_objective: Mapping[str, Optimization]
) -> dict[str, AveragingRule]:
    statistic_names = [
        name
        for name, variable in network.variables.items()
        if name not in network.trainable and variable.dtype == tf.float32
    ]
    rules: dict[str, AveragingRule] = {}
    for objective in network.objectives:
        decay = options_by_objective[objective.name].ema_decay
        if not decay:
            continue
        rule = decay if isinstance(decay, AveragingRule) else _WarmedUpDecay(decay)
        rules |= dict.fromkeys(objective.variables, rule)
        if rule.averages_statistics:
            rules |= dict.fromkeys(statistic_names, rule)
    return rules
