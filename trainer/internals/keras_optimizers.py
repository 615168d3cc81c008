"""Private names of the optimizers of Keras 3, of tf_keras, and of its `legacy` package."""

import re
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
import tf_keras
from tf_keras.optimizers import legacy

# Attributes that look like settings and are none. `compile` and `load_model` leave some of them.
_BOOKKEEPING = re.compile(r"_?name$|_self_|_hypers_created$")
_GRADIENT_TRANSFORMERS = "gradient_transformers"  # A setting that holds functions.
_EXCLUDED_VARIABLES = "_exclude_from_weight_decay"
_RATE_VARIABLE = re.compile(r"^(state/)?(current_)?learning_rate:0$")


def has_been_built(optimizer: Any) -> bool:
    return any(vars(optimizer).get(name) for name in ("built", "_built", "_slots"))


def rate_of(optimizer: Any) -> Any:
    """The learning rate as it was given: a number, a variable, a schedule or a function."""
    if isinstance(optimizer, legacy.Optimizer):
        return optimizer._hyper["learning_rate"]
    return optimizer._learning_rate


def optimizer_like(template: Any, schedule: Any) -> Any:
    """A new optimizer in the present scope, with the template's settings but another schedule."""
    # The template's own schedule may have no config, so a shallow copy gets a number for it.
    with_plain_rate = object.__new__(type(template))
    hyperparameters = {**vars(template).get("_hyper", {}), "learning_rate": 0.0}
    vars(with_plain_rate).update(vars(template), _learning_rate=0.0, _hyper=hyperparameters)
    config = {**with_plain_rate.get_config(), "learning_rate": 0.0, "name": "state"}
    optimizer = type(template).from_config(config)

    # A config leaves out some settings, such as the names that are exempt from decay.
    for name, value in vars(template).items():
        is_setting = _is_plain_setting(value) or name == _GRADIENT_TRANSFORMERS
        if is_setting and not _BOOKKEEPING.match(name):
            vars(optimizer)[name] = value

    if isinstance(optimizer, keras.Optimizer):
        optimizer._tracker.untrack(optimizer._learning_rate)
        vars(optimizer)["_learning_rate"] = schedule
    elif isinstance(optimizer, legacy.Optimizer):
        optimizer.learning_rate = lambda: schedule(None)  # Its Nadam takes no schedule.
    else:
        optimizer._learning_rate = optimizer._build_learning_rate(schedule)
    return optimizer


def _is_plain_setting(value: Any) -> bool:
    if isinstance(value, list | tuple | set):
        return bool(value) and all(isinstance(item, str) for item in value)
    return isinstance(value, str | int | float | re.Pattern)


def copy_decay_exclusions(compiled: Any, optimizer: Any) -> None:
    """Gives `optimizer` what `exclude_from_weight_decay(var_list=...)` gave the compiled one."""
    compiled = getattr(compiled, "inner_optimizer", compiled)
    if _EXCLUDED_VARIABLES in vars(compiled):
        vars(optimizer)[_EXCLUDED_VARIABLES] = vars(compiled)[_EXCLUDED_VARIABLES]


def excludes_other_variables(optimizer: Any, variables: Sequence[Any]) -> bool:
    """Whether the optimizer excludes from decay any variable that is not among these."""
    if not isinstance(optimizer, keras.Optimizer | tf_keras.optimizers.Optimizer):
        return False  # Model Garden's legacy optimizers keep patterns of names in that attribute.
    excluded = set(vars(optimizer).get(_EXCLUDED_VARIABLES) or ())
    return bool(excluded) and not excluded <= set(map(optimizer._var_key, variables))


def move_decay_exclusions(optimizer: Any, replacements: Sequence[tuple[Any, Any]]) -> None:
    """For each (variable, replacement), excludes the second from decay if the first is."""
    if not isinstance(optimizer, keras.Optimizer | tf_keras.optimizers.Optimizer):
        return
    if excluded := vars(optimizer).get(_EXCLUDED_VARIABLES):
        key = optimizer._var_key
        moved = [key(new) for old, new in replacements if key(old) in excluded]
        vars(optimizer)[_EXCLUDED_VARIABLES] = {*excluded, *moved}


def keras_variable_like(weight: keras.Variable, value: tf.Tensor) -> keras.Variable:
    """A variable with the weight's name and path, after which an optimizer names its own."""
    variable = keras.Variable(value, name=weight.name)
    variable._path = weight.path
    variable.overwrite_with_gradient = weight.overwrite_with_gradient
    return variable


def use_fused_kernel(optimizer: Any) -> None:
    """Has Keras 3's own Adam or AdamW update each variable in one pass, and not in a dozen ops."""
    if type(optimizer) not in (keras.optimizers.Adam, keras.optimizers.AdamW) or optimizer.amsgrad:
        return
    update_op_by_op = optimizer.update_step

    def update_step(gradient: Any, variable: Any, learning_rate: tf.Tensor) -> None:
        if isinstance(gradient, tf.IndexedSlices) or not isinstance(variable, tf.Variable):
            update_op_by_op(gradient, variable, learning_rate)
            return
        index = optimizer._get_variable_index(variable)
        step, rate, beta_1, beta_2, epsilon, gradient = (
            tf.cast(value, variable.dtype)
            for value in (
                optimizer.iterations + 1,
                learning_rate,
                optimizer.beta_1,
                optimizer.beta_2,
                optimizer.epsilon,
                gradient,
            )
        )
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=optimizer._momentums[index].value.handle,
            v=optimizer._velocities[index].value.handle,
            beta1_power=beta_1**step,
            beta2_power=beta_2**step,
            lr=rate,
            beta1=beta_1,
            beta2=beta_2,
            epsilon=epsilon,
            grad=gradient,
        )

    optimizer.update_step = update_step


def stop_summing_gradients(optimizer: Any) -> None:
    """Turns off its all-reduce. Only some have an argument for that, and some then do not clip."""
    for name in ("_all_reduce_sum_gradients", "aggregate_gradients", "gradient_aggregator"):
        if hasattr(optimizer, name):
            vars(optimizer)[name] = list


def build_optimizer(optimizer: Any, variables: list[Any]) -> None:
    """Creates the optimizer's state now, so that a restore can fill it."""
    if isinstance(optimizer, legacy.Optimizer):
        optimizer._create_all_weights(variables)
    else:
        optimizer.build(variables)


def state_variables(optimizer: Any, variables: Sequence[tf.Variable]) -> list[tf.Variable]:
    """The optimizer's `variables`, without those that hold its rate and other hyperparameters."""
    hyperparameter_ids = set(map(id, vars(optimizer).get("_hyper", {}).values()))
    return [
        variable
        for variable in variables
        if id(variable) not in hyperparameter_ids and not _RATE_VARIABLE.search(variable.name)
    ]
