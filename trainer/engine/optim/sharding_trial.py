"""Finds out whether a user's optimizer can update slices, by trying it on small tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from trainer.cluster.placement import on_devices
from trainer.engine.optim import optimizers
from trainer.engine.optim.sharding import Sharding, variable_like
from trainer.internals import keras_optimizers
from trainer.model import variables
from trainer.settings import Optimization

_MAX_AXIS_LENGTH = 5
_STEPS = 3
_RATE = 0.1
_TOLERANCE = 1e-3  # Relative to the size of the update.


def require_same_updates(
    options: Optimization, weights: Mapping[str, Any], sharding: Sharding
) -> None:
    """Refuses an optimizer that gives slices other updates than it gives whole tensors.

    Every worker must call this, within the strategy's scope.
    """
    whole = _changes_in_trial(options, weights, Sharding())
    try:
        sliced = _changes_in_trial(options, weights, sharding)
    except (ValueError, TypeError, RuntimeError) as error:
        raise cannot_be_sliced(options, f"it fails on a slice ({error})") from error
    for name, expected in whole.items():
        difference = np.linalg.norm(sliced[name] - expected)
        if not difference <= _TOLERANCE * np.linalg.norm(expected) + 1e-6:
            raise cannot_be_sliced(options, f"it then gives {name} another update")


def cannot_be_sliced(options: Optimization, cause: str) -> UserError:
    return UserError(
        f"The optimizer {optimizers.display_name(options)} cannot work on slices of the weights: "
        f"{cause}. Use another, such as 'adamw' or 'lamb', or drop Settings.shard_optimizer."
    )


def _changes_in_trial(
    options: Optimization, weights: Mapping[str, Any], sharding: Sharding
) -> dict[str, np.ndarray]:
    """Updates a small random stand-in for each weight, of the same name and rank."""
    strategy = tf.distribute.get_strategy()
    random = np.random.default_rng(0)

    def random_like(weight: Any) -> tf.Tensor:
        shape = [min(length, _MAX_AXIS_LENGTH) for length in weight.shape]
        return tf.constant(random.normal(size=shape), weight.dtype)

    initial = {name: random_like(weight) for name, weight in weights.items()}
    stand_ins = {name: variable_like(weights[name], value) for name, value in initial.items()}
    optimized = {name: sharding.variable_for_slice(each) for name, each in stand_ins.items()}
    whole = {name: variables.unwrapped(each) for name, each in stand_ins.items()}
    slices = {name: variables.unwrapped(each) for name, each in optimized.items()}
    optimizer = optimizers.make_optimizer(options, lambda: tf.constant(_RATE), whole.values())
    keras_optimizers.build_optimizer(optimizer, list(optimized.values()))

    def update(gradients: Mapping[str, tf.Tensor]) -> tf.Tensor:
        pairs = [(sharding.own_slice(gradients[name]), optimized[name]) for name in optimized]
        with sharding.updating(whole, slices), sharding.summing_norms(slices):
            optimizers.apply_summed_gradients(optimizer, pairs)
        return tf.zeros([])  # A TPU program needs a result.

    def update_on_replicas(gradients: Mapping[str, tf.Tensor]) -> None:
        strategy.run(update, (gradients,))

    step = on_devices(strategy, update_on_replicas, autograph=False)
    for _ in range(_STEPS):
        step({name: random_like(weight) for name, weight in weights.items()})
    return {name: whole[name].numpy() - initial[name].numpy() for name in whole}
