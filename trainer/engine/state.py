"""All the variables of a run: weights, their averages, the optimizer's state and the step.

In a graph, they are touched only within `strategy.run`: a TPU's variables allow no other way.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError, suggest
from tasks.objectives import GardenAverage
from trainer.cluster import replicas
from trainer.cluster.strategy import on_devices
from trainer.engine.optim import groups, schedules
from trainer.engine.optim.loss_scale import LossScale, NoLossScale
from trainer.engine.optim.updates import Updater
from trainer.model.network import Network
from trainer.settings import Optimization
from trainer.store.checkpoints import AVERAGES, WEIGHTS


class TrainState:
    def __init__(
        self,
        network: Network,
        strategy: tf.distribute.Strategy,
        options: Optimization,
        total_steps: int,
        scale_loss: bool = False,
        by_objective: Mapping[str, Optimization] | None = None,
        updates_a_step: int = 1,
    ) -> None:
        self.network, self.strategy, self.step = network, strategy, network.step
        chosen = _options_by_aim(network, options, by_objective or {})
        with strategy.scope():
            self.updaters = {
                aim.name: Updater(aim, network, chosen[aim.name], total_steps)
                for aim in network.aims
            }
            self.loss_scale = LossScale(strategy, updates_a_step) if scale_loss else NoLossScale()
            self._ema_decays = {
                name: decay
                for aim in network.aims
                if (decay := chosen[aim.name].ema_decay)
                for name in (*aim.variables, *_statistics(network, decay))
            }
            self.averages = {
                name: tf.Variable(_first_average(network.variables[name], decay), trainable=False)
                for name, decay in self._ema_decays.items()
            }
        changing = {x.decay for x in network.followers if callable(x.decay)}
        self._schedules = {x: schedules.of_function(x, total_steps) for x in changing}
        for follower in network.followers:
            start = strategy.experimental_local_results(network.variables[follower.of])[0]
            network.variables[follower.variable].assign(start.numpy())
        self._swap = on_devices(strategy, self._swap_averages)

    def variables(self) -> dict[str, tf.Variable]:
        """By their names in a checkpoint."""
        named = {"step": self.step}
        named |= {WEIGHTS + name: variable for name, variable in self.network.variables.items()}
        named |= {AVERAGES + name: variable for name, variable in self.averages.items()}
        for updater in self.updaters.values():
            named |= updater.variables()
        return named | self.loss_scale.variables()

    def adjust_rates(self, adjustments: Mapping[str, Sequence[float]]) -> None:
        for name, adjustment in adjustments.items():
            self.updaters[name].adjust(adjustment)

    def values(self) -> dict[str, np.ndarray]:
        """As they are now, on the host, and read-only.

        On a CPU nothing is copied yet: TensorFlow copies a buffer that it shares before it writes.
        """
        local = self.strategy.experimental_local_results
        return {name: np.asarray(local(x)[0].value()) for name, x in self.variables().items()}

    @functools.cached_property
    def constants(self) -> set[str]:
        """The names of those that training leaves as they are. A mask may hold infinities."""
        network = self.network
        changing = {id(x) for x in (*network.trainable.values(), *network.survey(True).changed)}
        following = {follower.variable for follower in network.followers}
        return {
            WEIGHTS + name
            for name, variable in network.variables.items()
            if id(variable) not in changing and name not in following
        }

    def reset_averages(self) -> None:
        for name, average in self.averages.items():
            average.assign(tf.convert_to_tensor(self.network.variables[name]))

    def advance(self) -> None:
        """Ends a step. Call it within `strategy.run`, after the updates."""

        def on_all_replicas(_: tf.distribute.Strategy) -> None:
            self.update_averages()
            self.step.assign_add(1)

        self._follow()
        self._average_statistics()
        tf.distribute.get_replica_context().merge_call(on_all_replicas)

    def _follow(self) -> None:
        named, followers, values = self.network.variables, self.network.followers, []
        decays = {
            function: schedule(self.step.read_value())
            for function, schedule in self._schedules.items()
        }
        for follower in followers:
            own, aim = (named[name].read_value() for name in (follower.variable, follower.of))
            kept = tf.cast(
                decays[follower.decay] if callable(follower.decay) else follower.decay, own.dtype
            )
            values.append(aim + kept * (own - aim) if own.dtype.is_floating else aim)
        replicas.assign([named[follower.variable] for follower in followers], values)

    def _moves(self) -> dict[str, tf.Tensor]:
        """How far each average goes towards its variable in this step."""
        done = tf.cast(self.step.read_value(), tf.float32)
        by_rule = {rule: 1 - _kept(rule, done) for rule in dict.fromkeys(self._ema_decays.values())}
        return {name: by_rule[rule] for name, rule in self._ema_decays.items()}

    def update_averages(self) -> None:
        for name, move in self._moves().items() if self.averages else ():
            if name in self.network.trainable:
                self.strategy.extended.update(
                    self.averages[name],
                    lambda mean, weight, move: mean.assign_sub(
                        tf.cast(move, mean.dtype) * (mean - weight)
                    ),
                    (self.network.trainable[name], move),
                )

    @property
    def _averaged_statistics(self) -> list[str]:
        return [name for name in self.averages if name not in self.network.trainable]

    def _average_statistics(self) -> None:
        """Each replica may have its own, and their mean is what is averaged."""
        if not (names := self._averaged_statistics):
            return
        sums = replicas.summed([self.network.variables[name].read_value() for name in names])
        moves, count, values = self._moves(), self.strategy.num_replicas_in_sync, []
        for name, total in zip(names, sums, strict=True):
            mean = self.averages[name].read_value()
            values.append(mean - moves[name] * (mean - total / count))
        replicas.assign([self.averages[name] for name in names], values)

    def merge_statistics(self) -> None:
        """Gives every replica the mean of what each keeps for itself, as BatchNorm's statistics.

        Then evaluation, the checkpoint and the run after a resume all see the same ones.
        """
        network, count = self.network, self.strategy.num_replicas_in_sync
        on_read = [x for x in network.own_variables if _is_synchronized_on_read(x)]
        # Keras 3 writes each replica's copy of an ordinary mirrored variable.
        mirrored = [
            variable
            for variable in network.survey(training=True).changed
            if not _is_synchronized_on_read(variable)
            and variable.aggregation == tf.VariableAggregation.NONE
            and (variable.dtype.is_floating or variable.dtype in (tf.int32, tf.int64))
        ]

        def means(variables: Sequence[tf.Variable]) -> list[tf.Tensor]:
            # Reading such a variable across replicas gives their mean, but not in a TPU program.
            values = [tf.cast(x.read_value(), replicas.carrier(x.dtype)) for x in variables]
            pairs = zip(variables, replicas.summed(values), strict=True)
            return [tf.cast(total / count, variable.dtype) for variable, total in pairs]

        def merge() -> None:
            for variable, mean in zip(on_read, means(on_read), strict=True):
                variable.assign(mean)
            replicas.assign(mirrored, means(mirrored))

        if (on_read or mirrored) and count > 1:
            self.strategy.run(merge)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Puts the averaged weights in the model for a while."""
        if not self.averages:
            yield
            return
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap_averages(self) -> None:
        def swap_weights(_: tf.distribute.Strategy) -> None:
            for name in filter(self.network.trainable.__contains__, self.averages):
                weight, average = self.network.trainable[name], self.averages[name]
                held = tf.identity(tf.convert_to_tensor(weight))
                weight.assign(tf.convert_to_tensor(average))
                average.assign(held)

        def swap() -> None:
            tf.distribute.get_replica_context().merge_call(swap_weights)
            names = self._averaged_statistics
            own, averages = (
                [x[name] for name in names] for x in (self.network.variables, self.averages)
            )
            replicas.assign([*own, *averages], [x.read_value() for x in (*averages, *own)])

        self.strategy.run(swap)


def _is_synchronized_on_read(variable: tf.Variable) -> bool:
    return variable.synchronization == tf.VariableSynchronization.ON_READ


def _kept(rule: float | GardenAverage, done: tf.Tensor) -> tf.Tensor:
    """An average forgets faster at first, or it would stay near the random start for long."""
    if isinstance(rule, GardenAverage):
        return rule.kept(done)
    return tf.minimum(rule, (1 + done) / (10 + done))


def _first_average(variable: tf.Variable, rule: float | GardenAverage) -> tf.Tensor:
    value = tf.convert_to_tensor(variable)
    return tf.zeros_like(value) if isinstance(rule, GardenAverage) else value


def _statistics(network: Network, rule: float | GardenAverage) -> list[str]:
    """The variables that are averaged though they are not trained."""
    if not (isinstance(rule, GardenAverage) and rule.of_all):
        return []
    others = (name for name in network.variables if name not in network.trainable)
    return [name for name in others if network.variables[name].dtype == tf.float32]


def _options_by_aim(
    network: Network, usual: Optimization, own: Mapping[str, Optimization]
) -> dict[str, Optimization]:
    chosen = {aim.name: own.get(aim.name, usual) for aim in network.aims}
    for name in own.keys() - chosen.keys():
        fix = suggest(name, chosen) if any(chosen) else "Set Settings.optimization."
        raise UserError(f"Settings.objectives names '{name}', and the task has no such one. {fix}")
    for options in chosen.values():
        groups.require_members(options.groups, list(network.trainable))
    return chosen
