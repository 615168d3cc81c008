"""Makes optimizers: four by name, and a copy of any from Keras 3, tf_keras or Model Garden.

The four are tf_keras's legacy optimizers, because Model Garden's LARS and LAMB are, and because
they use fused kernels. Every optimizer takes its rate from Lockstep, and all-reduces nothing.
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
from data_io.base.internals import with_autograph
from trainer.engine.optim import schedules
from trainer.internals import keras_optimizers
from trainer.settings import Optimization

# A bias or a norm's scale may have several axes too, as in attention.
_BIAS_OR_NORM = re.compile(r"(^|[/_])(bias|beta|gamma)(_\d+)?(/replica_\d+)?(:\d+)?$")
_OPTIMIZER_CLASSES = (keras.optimizers.Optimizer, tf_keras.optimizers.Optimizer, legacy.Optimizer)
_SCHEDULE_CLASSES = (
    keras.optimizers.schedules.LearningRateSchedule,
    tf_keras.optimizers.schedules.LearningRateSchedule,
)
# An optimizer's options for what Lockstep does itself, each with the setting to use in its place.
_REPLACED_OPTIONS = {
    "use_ema": "Optimization.ema_decay",
    "shadow_copy": "Optimization.ema_decay",  # Model Garden's ExponentialMovingAverage has this.
    "gradient_accumulation_steps": "MICROBATCH_SIZE",
    "loss_scale_factor": "Settings.precision = 'float16'",
    "inner_optimizer": "Settings.precision = 'float16'",
}


class RunSchedule(
    keras.optimizers.schedules.LearningRateSchedule,
    tf_keras.optimizers.schedules.LearningRateSchedule,
):
    """Goes by the run's step, since an optimizer's own count leaves out the updates it skipped."""

    def __init__(self, rate: Callable[[], tf.Tensor]) -> None:
        self._rate = rate

    def __call__(self, step: Any) -> tf.Tensor:
        return self._rate()

    def get_config(self) -> dict[str, Any]:
        return {}


def make_optimizer(
    options: Optimization, rate: Callable[[], tf.Tensor], weights: Iterable[tf.Variable]
) -> Any:
    """Returns a new optimizer whose learning rate is `rate()`.

    Of the four named ones, only LAMB decays weights itself. `Updater` does it for the others.

    Raises:
        UserError: If the user's own optimizer cannot be used.
    """
    template = _users_optimizer(options)
    if template is None:
        optimizer = _named_optimizer(options, rate, weights)
    else:
        optimizer = _copy_with_schedule(template, RunSchedule(rate))
        keras_optimizers.use_fused_kernel(optimizer)
    keras_optimizers.stop_summing_gradients(optimizer)
    return optimizer


def display_name(options: Optimization) -> str:
    """The optimizer's library and class. A run stores it, and a resume may not change it."""
    template = _users_optimizer(options)
    if template is None:
        return str(options.optimizer)
    library = type(template).__module__.partition(".")[0]
    if isinstance(template, legacy.Optimizer):
        library += " legacy"
    return f"{library} {type(template).__name__}"


def schedule_of(options: Optimization, total_steps: int) -> schedules.Schedule:
    """The learning rate schedule of the options, or that of the user's own optimizer."""
    template = _users_optimizer(options)
    if template is None:
        return schedules.make_schedule(options, total_steps)
    rate = keras_optimizers.rate_of(template)
    if isinstance(rate, _SCHEDULE_CLASSES):
        return schedules.from_function(rate, total_steps)
    if callable(rate):
        return lambda step: tf.cast(with_autograph(rate)(), tf.float32)
    constant = float(tf.convert_to_tensor(rate))
    return lambda step: tf.cast(constant, tf.float32)


def apply_summed_gradients(optimizer: Any, gradients_and_weights: list[tuple[Any, Any]]) -> None:
    """Calls `apply_gradients`.

    Raises:
        UserError: If the optimizer counts in Python, as tf_keras's Nadam does. In a graph, it
            would count the traces and not the steps.
    """
    numbers = {
        name: value for name, value in vars(optimizer).items() if type(value) in (int, float)
    }
    with_autograph(optimizer.apply_gradients)(gradients_and_weights)
    for name, value in numbers.items():
        if vars(optimizer)[name] != value:
            raise UserError(
                f"The optimizer {type(optimizer).__name__} keeps {name} in Python, which neither a "
                "graph nor a checkpoint can follow. Use another, such as that of keras.optimizers."
            )


def is_decayed_by_default(weight: tf.Variable) -> bool:
    """Weight decay applies to kernels and embeddings, and not to biases or norms."""
    return bool(weight.shape.rank > 1) and not _BIAS_OR_NORM.search(weight.name)


def sparse_update_equals_dense(options: Optimization) -> bool:
    """Whether a sparse gradient gives what the dense one does, and moves only its own rows.

    This is found by trying, since libraries differ, and momentum or decay moves every row.
    """

    def table_after_each_update(is_sparse: bool) -> np.ndarray:
        table = tf.Variable([[1.0, -2.0], [3.0, 0.5], [-1.0, 2.0]])
        optimizer = make_optimizer(options, lambda: tf.constant(0.1), [table])
        history = []
        for row in (0, 1, 0):
            values = tf.constant([[0.5, -1.0]])
            gradient = tf.IndexedSlices(values, tf.constant([row]), tf.shape(table))
            if not is_sparse:
                gradient = tf.convert_to_tensor(gradient)
            optimizer.apply_gradients([(gradient, table)])
            history.append(table.numpy())
        return np.array(history)

    try:
        dense = table_after_each_update(is_sparse=False)
        untouched_row_stays = (dense[0, 0] == dense[1, 0]).all()
        return untouched_row_stays and np.allclose(
            table_after_each_update(is_sparse=True), dense, rtol=1e-6, atol=0
        )
    except (NotImplementedError, AttributeError, TypeError, ValueError):  # It takes no such table.
        return False


def _users_optimizer(options: Optimization) -> Any:
    """The user's own optimizer, which is only copied and never changed. None for a name."""
    if isinstance(options.optimizer, str):
        return None
    optimizer = options.optimizer() if callable(options.optimizer) else options.optimizer
    name = type(optimizer).__name__
    for option, setting in _REPLACED_OPTIONS.items():
        if getattr(optimizer, option, None):
            raise UserError(f"The optimizer {name} has {option}. Drop that, and set {setting}.")
    if not isinstance(optimizer, _OPTIMIZER_CLASSES):
        raise UserError(
            f"{name} is not an optimizer of Keras 3, tf_keras or Model Garden. Use one."
        )
    if keras_optimizers.has_been_built(optimizer):
        raise UserError(
            f"This {name} has state from earlier training, which a run cannot take over. Pass a "
            "new optimizer. For a model from a file, call its `compile` again."
        )
    return optimizer


def _copy_with_schedule(template: Any, schedule: RunSchedule) -> Any:
    try:
        return keras_optimizers.optimizer_like(template, schedule)
    except (TypeError, NotImplementedError) as error:
        raise UserError(
            f"The optimizer {type(template).__name__} cannot be made anew from its config "
            f"({error}). It must take `learning_rate` and `name`, and its `get_config` must give "
            "its other arguments. For several optimizers, see docs/custom-loop.md."
        ) from error


def _named_optimizer(
    options: Optimization, rate: Callable[[], tf.Tensor], weights: Iterable[tf.Variable]
) -> legacy.Optimizer:
    epsilon = {} if options.epsilon is None else {"epsilon": options.epsilon}
    if options.optimizer == "sgd":
        return legacy.SGD(rate, options.momentum)
    if options.optimizer == "adamw":
        return legacy.Adam(rate, options.momentum, options.beta_2, **epsilon)

    # LARS and LAMB go by name, and a variable's copy on another replica has a suffix.
    exempt_names = "|".join(
        re.escape(weight.name.removesuffix(":0"))
        for weight in weights
        if not is_decayed_by_default(weight)
    )
    exempt = [rf"^({exempt_names})(/replica_\d+)?(:0)?$"]
    if options.optimizer == "lars":
        return lars.LARS(rate, options.momentum, exclude_from_weight_decay=exempt)
    return lamb.LAMB(
        rate,
        options.momentum,
        options.beta_2,
        weight_decay_rate=options.weight_decay,
        exclude_from_weight_decay=exempt,
        **epsilon,
    )
