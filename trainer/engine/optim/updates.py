"""One objective's optimizer, with what surrounds it: clipping, decay, groups and constraints."""

import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.internals import with_autograph
from trainer.cluster import replicas
from trainer.engine.optim import optimizers, sharding_trial
from trainer.engine.optim.groups import Number, ParameterGroups, is_always
from trainer.engine.optim.loss_scale import scaled, values_of
from trainer.engine.optim.sharding import Sharding
from trainer.internals import keras_optimizers, tf_tracing
from trainer.model import variables
from trainer.model.network import Network
from trainer.model.objectives import ResolvedObjective
from trainer.settings import Optimization

Gradients = dict[str, tf.Tensor]  # By their variables' names. An embedding's may be IndexedSlices.
_MAX_DENSE_EMBEDDING_SIZE = 1 << 16  # Up to this many numbers, a dense update is as quick.
# The optimizers whose weight decay Lockstep applies. Any other applies its own.
_COUPLED_DECAY = ("sgd", "lars")
_DECOUPLED_DECAY = ("adamw",)


class RateAdjustment(NamedTuple):
    """What hooks have made of the learning rate: it is `schedule * factor + offset`."""

    factor: float = 1.0
    offset: float = 0.0


class Updater:
    """Updates the variables of one objective. Make it within the strategy's scope."""

    def __init__(
        self,
        objective: ResolvedObjective,
        network: Network,
        options: Optimization,
        total_steps: int,
        sharding: Sharding,
        keeps_sparse_gradients: bool = False,
    ) -> None:
        """Creates the optimizer and its variables.

        With `keeps_sparse_gradients`, it gets the rows of an embedding's gradient as they came.

        Raises:
            UserError: If the optimizer cannot decay weights as the options say, or be sharded.
        """
        self.objective = objective
        self.options = options
        self.weights = {name: network.trainable[name] for name in objective.variables}
        self._step = network.step
        self._sharding = sharding
        self._keeps_sparse_gradients = keeps_sparse_gradients
        self._groups = ParameterGroups(options.groups, total_steps, network.step)
        self._applies_weight_decay = options.optimizer in (*_COUPLED_DECAY, *_DECOUPLED_DECAY)
        self._require_decay_by_group_is_possible()

        self._schedule = optimizers.schedule_of(options, total_steps)
        # Called op by op, a schedule takes a millisecond.
        self._schedule_in_graph = tf.function(self._schedule, autograph=False)
        self._adjustment = RateAdjustment()
        self._adjustment_variable = tf.Variable(list(self._adjustment), trainable=False)

        with variables.recording_creations() as self._optimizer_variables:
            self._optimizer = optimizers.make_optimizer(options, self.rate, self.weights.values())
        weights = self._weights_as_the_optimizer_takes_them(network)
        # What the optimizer updates: the weights themselves, or with sharding a slice of each.
        self._optimized = {name: sharding.variable_for_slice(weights[name]) for name in weights}
        self._slices = {name: variables.unwrapped(each) for name, each in self._optimized.items()}
        self._copy_decay_exclusions(network)
        with (
            variables.recording_creations() as slots,
            variables.recording_colocations() as self._primary_of_slot,
        ):
            keras_optimizers.build_optimizer(self._optimizer, list(self._optimized.values()))
        self._optimizer_variables += slots
        if sharding.is_sharded and not isinstance(options.optimizer, str):
            self._require_slots_like_slices()
            sharding_trial.require_same_updates(options, weights, sharding)

        # An optimizer applies the constraints of the variables that it is given. Slices have none.
        taken = {name: weight.constraint for name, weight in weights.items() if weight.constraint}
        self._constraints_of_sliced_weights = taken if sharding.is_sharded else {}
        self._constraints_unknown_to_the_optimizer = {
            name: constraint
            for name, constraint in network.constraints.items()
            if name in weights and name not in taken
        }

    # The step calls these three, in this order.

    def prepare_for_all_reduce(self, gradients: Mapping[str, tf.Tensor]) -> Gradients:
        """This objective's gradients, of which only large embeddings' stay sparse."""
        is_compiled = tf_tracing.is_being_compiled()
        selected = {}
        for name, weight in self.weights.items():
            gradient = gradients[name]
            is_large = np.prod(weight.shape) > _MAX_DENSE_EMBEDDING_SIZE
            may_stay_sparse = (
                (is_large or self._keeps_sparse_gradients)
                and not is_compiled
                and replicas.can_all_reduce(gradient)
            )
            selected[name] = gradient if may_stay_sparse else tf.convert_to_tensor(gradient)
        return selected

    def clip(
        self, gradients: Gradients, is_finite: tf.Tensor | bool
    ) -> tuple[Gradients, tf.Tensor]:
        """Returns this objective's gradients clipped by their norm, and that norm from before.

        The norm of an update that the loss scale skips is given as 0.
        """
        gradients = {name: gradients[name] for name in self.weights}
        deduplicated = {name: _sum_duplicate_rows(gradients[name]) for name in self.weights}
        norm = self._global_norm(deduplicated)
        if not self._keeps_sparse_gradients:
            gradients = deduplicated
        if self.options.clip_norm:
            # `norm - norm` is NaN if the norm is infinite, so that such a step is noticed.
            factor = tf.minimum(self.options.clip_norm / norm, 1.0) + (norm - norm)
            gradients = {name: scaled(gradient, factor) for name, gradient in gradients.items()}
        return gradients, norm if is_finite is True else tf.where(is_finite, norm, 0.0)

    def apply(self, gradients: Gradients, is_allowed: tf.Tensor | bool) -> None:
        """Updates the weights, if that is allowed and the objective is due."""
        is_due = self.is_due()
        condition = is_allowed if is_due is True else is_due & is_allowed
        replicas.run_if(condition, self._update_weights, gradients)

    def is_due(self) -> tf.Tensor | bool:
        """Whether the present step updates this objective."""
        return self.objective.every == 1 or (self._step + 1) % self.objective.every == 0

    def is_frozen(self, name: str) -> tf.Tensor | bool:
        """Whether a group freezes this variable at the present step."""
        return self._groups.rate_factor(name) == 0

    # The learning rate, and the optimizer's state.

    def rate(self) -> tf.Tensor:
        """The learning rate of the present step, in a graph."""
        factor, offset = tf.unstack(self._adjustment_variable.read_value())
        return self._schedule(self._step.read_value()) * factor + offset

    def rate_on_host(self, step: int, adjustment: Sequence[float] | None = None) -> float:
        """The learning rate after `step` steps, by default with the present adjustment."""
        factor, offset = adjustment or self._adjustment
        return float(self._schedule_in_graph(tf.constant(step, tf.int64))) * factor + offset

    def adjust_rate(self, adjustment: RateAdjustment) -> None:
        if adjustment != self._adjustment:
            self._adjustment = adjustment
            self._adjustment_variable.assign(list(adjustment))

    def variables(self) -> dict[str, Any]:
        """The optimizer's state, by the names in a checkpoint."""
        saved = {}
        for name, variable in self._state_variables().items():
            weight_name = self._weight_behind(variable)
            whole_shape = self.weights[weight_name].shape if weight_name else ()
            saved[name] = self._sharding.as_saved(variable, whole_shape)
        return saved

    def _state_variables(self) -> dict[str, tf.Variable]:
        prefix = self.objective.qualify("optimizer") + "/"
        if not isinstance(self.options.optimizer, str):
            state = keras_optimizers.state_variables(self._optimizer, self._optimizer_variables)
            return variables.by_name(state, prefix)
        named = {f"{prefix}iterations": self._optimizer.iterations}
        for slot in self._optimizer.get_slot_names():
            for name, weight in self._optimized.items():
                named[f"{prefix}{slot}/{name}"] = self._optimizer.get_slot(weight, slot)
        return named

    def _weight_behind(self, slot: tf.Variable) -> str | None:
        """The name of the weight that a variable of the optimizer's belongs to, if to any."""
        return self._name_by_identity.get(self._primary_of_slot.get(variables.identity(slot), 0))

    @functools.cached_property
    def _name_by_identity(self) -> dict[int, str]:
        return {variables.identity(each): name for name, each in self._slices.items()}

    # Setting the optimizer up.

    def _require_decay_by_group_is_possible(self) -> None:
        is_asked_for = any(group.weight_decay is not None for group in self.options.groups)
        if is_asked_for and not self._applies_weight_decay:
            raise UserError(
                f"{optimizers.display_name(self.options)} decays weights itself, so a group cannot "
                "have its own weight_decay. Use 'sgd', 'adamw' or 'lars', or the optimizer's own "
                "exclusions."
            )

    def _require_slots_like_slices(self) -> None:
        """The trial's small tensors may not show state that only large ones get."""
        for name, variable in self._state_variables().items():
            weight_name = self._weight_behind(variable)
            if variable.shape != (self._slices[weight_name].shape if weight_name else ()):
                cause = f"{name} is neither one number, nor a number for each of a weight's"
                raise sharding_trial.cannot_be_sliced(self.options, cause)

    def _weights_as_the_optimizer_takes_them(self, network: Network) -> dict[str, Any]:
        """Keras 3's optimizers may ask for attributes that only its own variables have."""
        if not isinstance(self._optimizer, keras.Optimizer):
            return self.weights
        wrappers = {variables.identity(wrapper): wrapper for wrapper in network.model.variables}
        return {
            name: wrappers.get(variables.identity(weight), weight)
            for name, weight in self.weights.items()
        }

    def _copy_decay_exclusions(self, network: Network) -> None:
        """A compiled optimizer names the variables of the model that it was compiled with."""
        compiled_optimizer = getattr(network.model, "optimizer", None)
        if (
            network.adapter
            and compiled_optimizer
            and self.options.optimizer is network.adapter.optimization().get("optimizer")
        ):
            keras_optimizers.copy_decay_exclusions(compiled_optimizer, self._optimizer)
        if keras_optimizers.excludes_other_variables(
            self._optimizer, list(network.variables.values())
        ):
            raise UserError(
                "The optimizer's exclude_from_weight_decay has variables of another model than "
                "the one that was built. Use var_names in place of var_list."
            )
        pairs = [(self.weights[name], each) for name, each in self._slices.items()]
        keras_optimizers.move_decay_exclusions(self._optimizer, pairs)

    # The update.

    def _global_norm(self, gradients: Gradients) -> tf.Tensor:
        """The norm of all gradients but those of variables that a group freezes at this step."""
        half_squares = {}
        for name, gradient in gradients.items():
            half_square = tf.cast(tf.nn.l2_loss(values_of(gradient)), tf.float32)
            rate_factor = self._groups.rate_factor(name)
            if not is_always(rate_factor, 1):
                half_square = tf.where(rate_factor > 0, half_square, 0.0)
            half_squares[name] = half_square
        return tf.sqrt(2 * self._sharding.add_up(half_squares, self.weights))

    def _update_weights(self, gradients: Gradients) -> None:
        rate_factors = {name: self._groups.rate_factor(name) for name in self.weights}
        values_before = {
            name: self.weights[name].read_value()
            for name, factor in rate_factors.items()
            if not is_always(factor, 1)
        }
        with self._sharding.updating(self.weights, self._slices):
            self._update_slices(gradients)
        self._constrain(self._constraints_of_sliced_weights)

        # Scaling the change is the one way to give a group its own rate that any optimizer allows.
        rescaled = [
            _interpolate(before, self.weights[name].read_value(), rate_factors[name])
            for name, before in values_before.items()
        ]
        replicas.assign([self.weights[name] for name in values_before], rescaled)
        self._constrain(self._constraints_unknown_to_the_optimizer)

    def _update_slices(self, gradients: Gradients) -> None:
        gradients = {name: self._dense_if_needed(name, value) for name, value in gradients.items()}
        gradients = self._apply_weight_decay(gradients)
        pairs = [(gradients[name], weight) for name, weight in self._optimized.items()]
        with self._sharding.summing_norms(self._slices):
            optimizers.apply_summed_gradients(self._optimizer, pairs)

    def _constrain(self, constraints: Mapping[str, Any]) -> None:
        constrained = [
            with_autograph(constraint)(self.weights[name].read_value())
            for name, constraint in constraints.items()
        ]
        replicas.assign([self.weights[name] for name in constraints], constrained)

    def _apply_weight_decay(self, gradients: Gradients) -> Gradients:
        """SGD adds it to the gradients, as the ImageNet recipe does. AdamW shrinks the weights."""
        decays = {name: self._weight_decay(name) for name in self.weights}
        values = {name: self._read(name) for name in decays if not is_always(decays[name], 0)}
        if not values:
            return gradients
        if self.options.optimizer in _COUPLED_DECAY:
            return gradients | {
                name: gradients[name] + scaled(value, decays[name])
                for name, value in values.items()
            }
        rate = self.rate()
        self._assign(
            {name: value - scaled(value, rate * decays[name]) for name, value in values.items()}
        )
        return gradients

    def _weight_decay(self, name: str) -> Number:
        if not self._applies_weight_decay:
            return 0.0
        is_decayed = optimizers.is_decayed_by_default(self.weights[name])
        return self._groups.weight_decay(name, self.options.weight_decay if is_decayed else 0.0)

    def _dense_if_needed(self, name: str, gradient: tf.Tensor) -> tf.Tensor:
        """A gradient stays sparse only if that gives the same weights as a dense one."""
        stays_sparse = (
            isinstance(gradient, tf.IndexedSlices)
            and is_always(self._weight_decay(name), 0)
            and (self._keeps_sparse_gradients or self._sparse_update_equals_dense)
        )
        return gradient if stays_sparse else tf.convert_to_tensor(gradient)

    @functools.cached_property
    def _sparse_update_equals_dense(self) -> bool:
        with ThreadPoolExecutor(1) as pool:  # A new thread is in no graph and in no strategy.
            return pool.submit(optimizers.sparse_update_equals_dense, self.options).result()

    def _read(self, name: str) -> tf.Tensor:
        return self._slices[name].read_value()

    def _assign(self, values: dict[str, tf.Tensor]) -> None:
        replicas.assign([self._slices[name] for name in values], list(values.values()))


def _interpolate(start: tf.Tensor, end: tf.Tensor, fraction: Number) -> tf.Tensor:
    return start + tf.math.multiply_no_nan(end - start, tf.cast(fraction, start.dtype))


def _sum_duplicate_rows(gradient: tf.Tensor) -> tf.Tensor:
    """A row that several examples looked up has a slice for each, which optimizers would square."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows, segment_ids = tf.unique(gradient.indices)
    values = tf.math.unsorted_segment_sum(gradient.values, segment_ids, tf.size(rows))
    return tf.IndexedSlices(values, rows, gradient.dense_shape)
