"""Update rules: four by name, and any optimizer of Keras 3, tf_keras or Model Garden.

The four are tf_keras's legacy optimizers: Model Garden's LARS and LAMB are, and they use fused
kernels. Whatever its kind, a rule takes its rate from Lockstep and sums over no replicas.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from official.modeling.optimization import lamb, lars
from tf_keras.optimizers import legacy

from data_io.base.errors import UserError
from trainer import internals
from trainer.engine.optim import schedules
from trainer.engine.optim.schedules import Schedule, make_schedule
from trainer.settings import Optimization

__all__ = ["Schedule", "decays", "make_optimizer", "make_schedule"]

# These can have several axes too, as in attention.
_NO_KERNEL = re.compile(r"(^|[/_])(bias|beta|gamma)(_\d+)?(/replica_\d+)?(:\d+)?$")
_KINDS = (keras.optimizers.Optimizer, tf_keras.optimizers.Optimizer, legacy.Optimizer)
# Work that Lockstep does for every optimizer, and the setting that asks for it.
_OURS = {
    "use_ema": "Optimization.ema_decay",
    "shadow_copy": "Optimization.ema_decay",  # Model Garden's ExponentialMovingAverage has this.
    "gradient_accumulation_steps": "MICROBATCH_SIZE",
    "loss_scale_factor": "Settings.precision = 'float16'",
    "inner_optimizer": "Settings.precision = 'float16'",
}


class Rate(
    keras.optimizers.schedules.LearningRateSchedule,
    tf_keras.optimizers.schedules.LearningRateSchedule,
):
    """Goes by the run's step. An optimizer's own count leaves out the updates that it skipped."""

    def __init__(self, rate: Callable[[], tf.Tensor]) -> None:
        self._rate = rate

    def __call__(self, step: Any) -> tf.Tensor:
        return self._rate()

    def get_config(self) -> dict[str, Any]:
        return {}


def given(options: Optimization) -> Any:
    """The user's optimizer, which serves as a pattern and is never changed. None for a name."""
    if isinstance(pattern := options.optimizer, str):
        return None
    pattern = pattern() if callable(pattern) else pattern
    name = type(pattern).__name__
    for feature, ours in _OURS.items():
        if getattr(pattern, feature, None):
            raise UserError(f"The optimizer {name} has {feature}. Drop that, and set {ours}.")
    if not isinstance(pattern, _KINDS):
        raise UserError(f"{name} is no optimizer of Keras 3, tf_keras or Model Garden. Use one.")
    if internals.has_been_built(pattern):
        raise UserError(
            f"This {name} has state from earlier training, which a run cannot take over. Pass a "
            "new optimizer. For a model from a file, call its `compile` again."
        )
    return pattern


def kind(options: Optimization) -> str:
    """What a resume may not change."""
    if (pattern := given(options)) is None:
        return str(options.optimizer)
    family = "legacy " * isinstance(pattern, legacy.Optimizer)
    return f"{type(pattern).__module__.partition('.')[0]} {family}{type(pattern).__name__}"


def schedule_of(options: Optimization, total_steps: int) -> Schedule:
    if (pattern := given(options)) is None:
        return make_schedule(options, total_steps)
    rate = internals.rate_of(pattern)
    if isinstance(rate, Rate.__bases__):
        return schedules.of_function(rate, total_steps)
    fixed = None if callable(rate) else float(tf.convert_to_tensor(rate))
    return lambda step: tf.cast(
        internals.with_autograph(rate)() if fixed is None else fixed, tf.float32
    )


def make_optimizer(
    options: Optimization, rate: Callable[[], tf.Tensor], variables: Iterable[tf.Variable]
) -> Any:
    """Only LAMB decays weights itself. `updates` does it for the other three, by group."""
    if (pattern := given(options)) is not None:
        optimizer = _like(pattern, Rate(rate))
    else:
        optimizer = _named(options, rate, variables)
    internals.stop_summing_gradients(optimizer)
    return optimizer


def _like(pattern: Any, rate: Rate) -> Any:
    try:
        return internals.optimizer_like(pattern, rate)
    except (TypeError, NotImplementedError) as error:
        raise UserError(
            f"The optimizer {type(pattern).__name__} cannot be made anew from its config "
            f"({error}). It must take `learning_rate` and `name`, and its `get_config` must give "
            "its other arguments. For several optimizers, see docs/custom-loop.md."
        ) from error


def _named(
    options: Optimization, rate: Callable[[], tf.Tensor], variables: Iterable[tf.Variable]
) -> legacy.Optimizer:
    if options.optimizer == "sgd":
        return legacy.SGD(rate, options.momentum)
    epsilon = {} if options.epsilon is None else {"epsilon": options.epsilon}
    if options.optimizer == "adamw":
        return legacy.Adam(rate, options.momentum, options.beta_2, **epsilon)
    # These go by name, and a variable's copy on another replica has a suffix.
    names = (re.escape(v.name.removesuffix(":0")) for v in variables if not decays(v))
    exempt = {"exclude_from_weight_decay": [rf"^({'|'.join(names)})(/replica_\d+)?(:0)?$"]}
    if options.optimizer == "lars":
        return lars.LARS(rate, options.momentum, **exempt)
    decay = {"weight_decay_rate": options.weight_decay}
    return lamb.LAMB(rate, options.momentum, options.beta_2, **decay, **epsilon, **exempt)


def apply(optimizer: Any, pairs: list[tuple[tf.Tensor, Any]]) -> None:
    """Refuses one that counts in Python, as tf_keras's Nadam does. It would count the traces."""
    before = {name: x for name, x in vars(optimizer).items() if type(x) in (int, float)}
    internals.with_autograph(optimizer.apply_gradients)(pairs)
    if changed := [name for name, x in before.items() if vars(optimizer)[name] != x]:
        raise UserError(
            f"The optimizer {type(optimizer).__name__} keeps {changed[0]} in Python, which neither "
            "a graph nor a checkpoint can follow. Use another, such as that of keras.optimizers."
        )


def decays(variable: tf.Variable) -> bool:
    return bool(variable.shape.rank > 1) and not _NO_KERNEL.search(variable.name)


def updates_only_touched_rows(options: Optimization) -> bool:
    """Whether a sparse gradient gives what the dense one does, and moves only its own rows.

    Found by trying: libraries differ in this, and momentum or decay moves every row.
    """

    def course(is_sparse: bool) -> np.ndarray:
        table = tf.Variable([[1.0, -2.0], [3.0, 0.5], [-1.0, 2.0]])
        optimizer, seen = make_optimizer(options, lambda: tf.constant(0.1), [table]), []
        for row in (0, 1, 0):
            slices = tf.IndexedSlices(
                tf.constant([[0.5, -1.0]]), tf.constant([row]), tf.shape(table)
            )
            optimizer.apply_gradients(
                [(slices if is_sparse else tf.convert_to_tensor(slices), table)]
            )
            seen.append(table.numpy())
        return np.array(seen)

    try:
        dense = course(False)
        return (dense[0, 0] == dense[1, 0]).all() and np.allclose(course(True), dense, 1e-6, 0)
    except (NotImplementedError, AttributeError, TypeError, ValueError):  # It takes no such table.
        return False
