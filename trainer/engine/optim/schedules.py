"""Learning rate schedules, as functions of the step that can run in a graph."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_keras.optimizers import schedules

from data_io.base.errors import UserError
from trainer.settings import Optimization

Schedule = Callable[[tf.Tensor], tf.Tensor]
_STEP_DROP_FACTOR = 0.1


def make_schedule(options: Optimization, total_steps: int) -> Schedule:
    """Returns a function from the number of steps that are done to the rate of the next one."""
    if callable(options.schedule):
        return from_function(options.schedule, total_steps)
    if callable(options.learning_rate):
        return from_function(options.learning_rate, total_steps)

    peak = float(options.learning_rate)
    final = options.final_learning_rate
    warmup_steps = in_steps(options.warmup, total_steps)
    decay_steps = max(1, total_steps - warmup_steps)
    drop_steps = tf.constant([in_steps(at, total_steps) for at in options.drop_at], tf.float32)

    def step_decay(steps_after_warmup: tf.Tensor) -> tf.Tensor:
        has_dropped = steps_after_warmup + warmup_steps >= drop_steps
        drop_count = tf.reduce_sum(tf.cast(has_dropped, tf.float32))
        return tf.maximum(peak * _STEP_DROP_FACTOR**drop_count, final)

    decay = {
        "cosine": schedules.CosineDecay(peak, decay_steps, final / peak if peak else 0.0),
        "linear": schedules.PolynomialDecay(peak, decay_steps, final),
        "step": step_decay,
        "constant": lambda steps_after_warmup: peak,
    }[options.schedule]

    def rate(step: tf.Tensor) -> tf.Tensor:
        step = tf.cast(step, tf.float32)
        warmup_rate = peak * (step + 1) / max(1, warmup_steps)
        return tf.where(step < warmup_steps, warmup_rate, decay(step - warmup_steps))

    return rate


def in_steps(length: float, total_steps: int) -> int:
    """A length as a number of steps. One below 1 is a fraction of the run."""
    return round(length * total_steps if length < 1 else length)


def from_function(function: Callable[[Any], Any], total_steps: int) -> Schedule:
    """Makes a user's function of the step fit for a graph.

    One that cannot be traced, because it uses `math` or a list, is called for every step now.

    Raises:
        UserError: If it fails for any step.
    """

    @tf.function(input_signature=[tf.TensorSpec([], tf.float32)])
    def traced(step: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.cast(function(step), tf.float32), [])

    try:
        traced.get_concrete_function()
    except Exception:  # If the function is at fault, calling it from Python says how.
        table = _value_at_every_step(function, total_steps)
        return lambda step: tf.gather(table, tf.clip_by_value(step, 0, total_steps - 1))
    return lambda step: traced(tf.cast(step, tf.float32))


def _value_at_every_step(function: Callable[[int], Any], total_steps: int) -> tf.Tensor:
    values = []
    for step in range(total_steps):
        try:
            values.append(float(function(step)))
        except Exception as error:
            raise UserError(
                f"The schedule {getattr(function, '__name__', function)} fails at step {step} "
                f"({type(error).__name__}: {error}). It must take the step, and return a number."
            ) from error
    return tf.constant(values, tf.float32)
