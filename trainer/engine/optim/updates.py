"""One aim's optimizer, and what surrounds it: clipping, decay, groups and constraints."""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from trainer import internals
from trainer.cluster import replicas
from trainer.engine.optim import optimizers
from trainer.engine.optim.groups import Groups, Number, is_always
from trainer.engine.optim.loss_scale import scaled
from trainer.model import variables
from trainer.model.network import Network
from trainer.model.objectives import Aim
from trainer.settings import Optimization

Gradients = dict[str, tf.Tensor]  # By their variables' names.
# An adjustment, which hooks set. The rate is the schedule's times the first, plus the second.
AS_SCHEDULED = (1.0, 0.0)
_SMALL_TABLE = 1 << 16  # Up to this many numbers, a dense update is as quick.
_DECAY_IN_GRADIENT, _DECAY_APART = ("sgd", "lars"), ("adamw",)


class Updater:
    """Make it within the strategy's scope."""

    def __init__(self, aim: Aim, network: Network, options: Optimization, total_steps: int) -> None:
        self.aim, self.options, self._step = aim, options, network.step
        self.weights = {name: network.trainable[name] for name in aim.variables}
        # Its own trainer would hand the optimizer a table's slices as they came.
        self._keeps_slices = network.adapter is not None
        self._groups = Groups(options.groups, total_steps, network.step)
        if options.optimizer not in (*_DECAY_IN_GRADIENT, *_DECAY_APART) and any(
            group.weight_decay is not None for group in options.groups
        ):
            raise UserError(
                f"{optimizers.kind(options)} decays weights itself, so a group cannot have its own "
                "weight_decay. Use 'sgd', 'adamw' or 'lars', or the optimizer's own exclusions."
            )
        self._schedule = optimizers.schedule_of(options, total_steps)
        self.adjustment: tuple[float, ...] = AS_SCHEDULED
        self._adjustment = tf.Variable(self.adjustment, trainable=False)
        # Called op by op, it takes a millisecond.
        self._scheduled = tf.function(self._schedule, autograph=False)
        with variables.noting_creations() as self._made:
            self._rule = optimizers.make_optimizer(
                options, lambda: self.rate(self._step), self.weights.values()
            )
            # Keras 3's optimizers may ask for what only its own variables have.
            listed = network.model.variables if isinstance(self._rule, keras.Optimizer) else ()
            own = {variables.identity(x): x for x in listed}
            self._as_given = {n: own.get(variables.identity(x), x) for n, x in self.weights.items()}
            self._keep_decay_exclusions(network)
            internals.build_optimizer(self._rule, list(self._as_given.values()))
        # An optimizer applies the constraints of all variables but the unwrapped ones of Keras 3.
        unwrapped = {n for n, x in self._as_given.items() if not isinstance(x, keras.Variable)}
        self._constraints = {n: x for n, x in network.constraints.items() if n in unwrapped}

    def _keep_decay_exclusions(self, network: Network) -> None:
        adapter, compiled = network.adapter, getattr(network.model, "optimizer", None)
        if (
            adapter
            and compiled
            and self.options.optimizer is adapter.optimization().get("optimizer")
        ):
            internals.copy_decay_exclusions(compiled, self._rule)
        if internals.excludes_other_variables(self._rule, list(network.variables.values())):
            raise UserError(
                "The optimizer's exclude_from_weight_decay has variables of another model than "
                "the one that was built. Use var_names in place of var_list."
            )

    def variables(self) -> dict[str, tf.Variable]:
        """The optimizer's state, by its names in a checkpoint."""
        prefix, rule = self.aim.figure("optimizer") + "/", self._rule
        if not isinstance(self.options.optimizer, str):
            return variables.named(internals.without_settings(rule, self._made), prefix)
        return {f"{prefix}iterations": rule.iterations} | {
            f"{prefix}{slot}/{name}": rule.get_slot(weight, slot)
            for slot in rule.get_slot_names()
            for name, weight in self.weights.items()
        }

    def rate(self, step: tf.Variable) -> tf.Tensor:
        factor, fixed = tf.unstack(self._adjustment.read_value())
        return self._schedule(step.read_value()) * factor + fixed

    def rate_on_host(self, step: int, adjustment: Sequence[float] | None = None) -> float:
        factor, fixed = adjustment or self.adjustment
        return float(self._scheduled(tf.constant(step, tf.int64))) * factor + fixed

    def adjust(self, adjustment: Sequence[float]) -> None:
        if tuple(adjustment) != self.adjustment:
            self.adjustment = tuple(adjustment)
            self._adjustment.assign(adjustment)

    def take(self, gradients: Iterator[tf.Tensor]) -> Gradients:
        """The next gradients, one for each variable. A large table's are summed as slices."""
        taken = dict(zip(self.weights, gradients, strict=False))
        is_compiled = internals.is_being_compiled()
        large = {
            name
            for name, weight in self.weights.items()
            if (np.prod(weight.shape) > _SMALL_TABLE or self._keeps_slices)
            and replicas.can_sum_as_it_is(taken[name])
        }
        return {
            n: x if n in large and not is_compiled else tf.convert_to_tensor(x)
            for n, x in taken.items()
        }

    def update(self, gradients: Gradients, is_finite: tf.Tensor | bool) -> tf.Tensor:
        """From gradients that are summed over the replicas. Returns their norm before clipping."""
        joined = {name: _each_row_once(gradients[name]) for name in self.weights}
        gradients, norm = gradients if self._keeps_slices else joined, self._norm(joined)
        if self.options.clip_norm:
            # NaN if the norm is infinite, so that such a step is not passed over in silence.
            factor = tf.minimum(self.options.clip_norm / norm, 1.0) + (norm - norm)
            gradients = {name: scaled(x, factor) for name, x in gradients.items()}
        is_due = is_finite
        if self.aim.every > 1:
            is_due &= (self._step + 1) % self.aim.every == 0
        replicas.only_if(is_due, self._apply, gradients)
        return norm if is_finite is True else tf.where(is_finite, norm, 0.0)

    def _norm(self, gradients: Gradients) -> tf.Tensor:
        """Without those of frozen variables."""
        halves = []
        for name, gradient in gradients.items():
            half = tf.cast(tf.nn.l2_loss(getattr(gradient, "values", gradient)), tf.float32)
            rate = self._groups.rate(name)
            halves.append(half if is_always(rate, 1) else tf.where(rate > 0, half, 0.0))
        return tf.sqrt(2 * tf.add_n(halves))

    def _apply(self, gradients: Gradients) -> None:
        weights, rates = self.weights, {name: self._groups.rate(name) for name in self.weights}
        before = {n: _read(weights[n]) for n, rate in rates.items() if not is_always(rate, 1)}
        gradients = self._decay({n: self._as_applied(n, x) for n, x in gradients.items()})
        optimizers.apply(self._rule, [(gradients[name], x) for name, x in self._as_given.items()])
        # Scaling the change is the one way to scale the rate that every optimizer allows.
        moved = {
            name: _part_way(x, _read(weights[name]), rates[name]) for name, x in before.items()
        }
        self._assign(moved)
        self._assign(
            {
                n: internals.with_autograph(x)(_read(weights[n]))
                for n, x in self._constraints.items()
            }
        )

    def _decay(self, gradients: Gradients) -> Gradients:
        """SGD's is added to the gradient, as in the standard ImageNet recipe. AdamW's is apart."""
        decays = {name: self._weight_decay(name) for name in self.weights}
        decayed = {n: _read(self.weights[n]) for n, x in decays.items() if not is_always(x, 0)}
        if self.options.optimizer in _DECAY_IN_GRADIENT:
            return gradients | {n: gradients[n] + scaled(x, decays[n]) for n, x in decayed.items()}
        rate = self.rate(self._step) if decayed else 0
        self._assign({name: x - scaled(x, rate * decays[name]) for name, x in decayed.items()})
        return gradients

    def _weight_decay(self, name: str) -> Number:
        if self.options.optimizer not in (*_DECAY_IN_GRADIENT, *_DECAY_APART):
            return 0.0
        usual = self.options.weight_decay * optimizers.decays(self.weights[name])
        return self._groups.weight_decay(name, usual)

    def _assign(self, values: dict[str, tf.Tensor]) -> None:
        replicas.assign([self.weights[name] for name in values], list(values.values()))

    def _as_applied(self, name: str, gradient: tf.Tensor) -> tf.Tensor:
        """Sparse only if that gives the same weights."""
        stays_sparse = (
            isinstance(gradient, tf.IndexedSlices)
            and is_always(self._weight_decay(name), 0)
            and (self._keeps_slices or self._updates_only_touched_rows)
        )
        return gradient if stays_sparse else tf.convert_to_tensor(gradient)

    @functools.cached_property
    def _updates_only_touched_rows(self) -> bool:
        with ThreadPoolExecutor(1) as pool:  # A new thread is in no graph and in no strategy.
            return pool.submit(optimizers.updates_only_touched_rows, self.options).result()


def _read(variable: tf.Variable) -> tf.Tensor:
    return variable.read_value()


def _part_way(start: tf.Tensor, end: tf.Tensor, share: Number) -> tf.Tensor:
    return start + tf.math.multiply_no_nan(end - start, tf.cast(share, start.dtype))


def _each_row_once(gradient: tf.Tensor) -> tf.Tensor:
    """A row that several examples looked up has a slice for each, and optimizers square those."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows, places = tf.unique(gradient.indices)
    values = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
    return tf.IndexedSlices(values, rows, gradient.dense_shape)
