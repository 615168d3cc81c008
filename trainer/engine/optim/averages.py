"""Exponential moving averages of variables: those that the settings ask for, and the task's own."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

import tensorflow as tf

from tasks.objectives import AveragingRule
from trainer.cluster import replicas
from trainer.cluster.placement import on_devices
from trainer.engine.optim import schedules
from trainer.model.network import Network
from trainer.settings import Optimization


@dataclasses.dataclass(frozen=True)
class _WarmedUpDecay(AveragingRule):
    """The rule for a plain `ema_decay`. Early steps forget faster, to leave the random start."""

    decay: float

    def decay_at(self, step: tf.Tensor) -> tf.Tensor:
        return tf.minimum(self.decay, (1 + step) / (10 + step))


class WeightAverages:
    """The averages that `Optimization.ema_decay` asks for. Make it within the strategy's scope.

    Attributes:
        variables: Each average, by the name of the variable that it follows.
    """

    def __init__(
        self,
        network: Network,
        strategy: tf.distribute.Strategy,
        options_by_objective: Mapping[str, Optimization],
    ) -> None:
        self._network = network
        self._strategy = strategy
        self._rules = _rules_by_variable(network, options_by_objective)
        self.variables = {}
        for name, rule in self._rules.items():
            value = tf.convert_to_tensor(network.variables[name])
            initial_value = tf.zeros_like(value) if rule.starts_at_zero else value
            self.variables[name] = tf.Variable(initial_value, trainable=False)
        self._weight_names = [name for name in self._rules if name in network.trainable]
        self._statistic_names = [name for name in self._rules if name not in network.trainable]
        self._swap = on_devices(strategy, self._swap_with_model)

    def reset(self) -> None:
        """Makes each average equal to its variable."""
        for name, average in self.variables.items():
            average.assign(tf.convert_to_tensor(self._network.variables[name]))

    def update_weights(self) -> None:
        """Moves the averages of the trainable variables. Call it in a cross-replica context."""

        def move(average: tf.Variable, weight: tf.Tensor, fraction: tf.Tensor) -> tf.Tensor:
            return average.assign_sub(tf.cast(fraction, average.dtype) * (average - weight))

        if not self._weight_names:
            return
        fractions = self._fractions_to_move()
        for name in self._weight_names:
            weight = self._network.trainable[name]
            self._strategy.extended.update(self.variables[name], move, (weight, fractions[name]))

    def update_statistics(self) -> None:
        """Moves the other averages towards the replicas' mean. Call it within `strategy.run`."""
        names = self._statistic_names
        if not names:
            return
        means = [self._network.variables[name].read_value() for name in names]
        if not self._network.virtual_batch_size:  # Otherwise the replicas agree already.
            replica_count = self._strategy.num_replicas_in_sync
            means = [total / replica_count for total in replicas.all_reduce_sum(means)]
        fractions = self._fractions_to_move()
        new_values = []
        for name, mean in zip(names, means, strict=True):
            average = self.variables[name].read_value()
            new_values.append(average - fractions[name] * (average - mean))
        replicas.assign([self.variables[name] for name in names], new_values)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Puts the averages in the model for the length of the block."""
        if not self.variables:
            yield
            return
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _fractions_to_move(self) -> dict[str, tf.Tensor]:
        """How far each average goes towards its variable in this step."""
        step = tf.cast(self._network.step.read_value(), tf.float32)
        by_rule = {rule: 1 - rule.decay_at(step) for rule in dict.fromkeys(self._rules.values())}
        return {name: by_rule[rule] for name, rule in self._rules.items()}

    def _swap_with_model(self) -> None:
        def swap_weights(_: tf.distribute.Strategy) -> None:
            for name in self._weight_names:
                weight = self._network.trainable[name]
                weight_value = tf.identity(tf.convert_to_tensor(weight))
                weight.assign(tf.convert_to_tensor(self.variables[name]))
                self.variables[name].assign(weight_value)

        def swap() -> None:
            tf.distribute.get_replica_context().merge_call(swap_weights)
            statistics = [self._network.variables[name] for name in self._statistic_names]
            averages = [self.variables[name] for name in self._statistic_names]
            swapped_values = [variable.read_value() for variable in (*averages, *statistics)]
            replicas.assign([*statistics, *averages], swapped_values)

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
