"""Learning rates, as functions of the step that can run in a graph."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_keras.optimizers import schedules

from data_io.base.errors import UserError
from trainer.settings import Optimization

Schedule = Callable[[tf.Tensor], tf.Tensor]


def make_schedule(options: Optimization, total_steps: int) -> Schedule:
    """The rate for the update that follows `step` earlier ones."""
    for given in filter(callable, (options.schedule, options.learning_rate)):
        return of_function(given, total_steps)
    peak, final = float(options.learning_rate), options.final_learning_rate  # type: ignore[arg-type]
    warmup = in_steps(options.warmup, total_steps)
    remaining = max(1, total_steps - warmup)
    drops = tf.constant([in_steps(at, total_steps) for at in options.drop_at], tf.float32)
    decay = {
        "cosine": schedules.CosineDecay(peak, remaining, final / peak if peak else 0.0),
        "linear": schedules.PolynomialDecay(peak, remaining, final),
        "step": lambda done: tf.maximum(
            peak * 0.1 ** tf.reduce_sum(tf.cast(done + warmup >= drops, tf.float32)), final
        ),
        "constant": lambda done: peak,
    }[str(options.schedule)]

    def rate(step: tf.Tensor) -> tf.Tensor:
        done = tf.cast(step, tf.float32)
        return tf.where(done < warmup, peak * (done + 1) / max(1, warmup), decay(done - warmup))

    return rate


def in_steps(length: float, total_steps: int) -> int:
    """Below 1, a length is a share of the run."""
    return round(length * total_steps if length < 1 else length)


def of_function(function: Callable[[Any], Any], total_steps: int) -> Schedule:
    """One that cannot be traced, since it uses `math` or a list, is called for every step now."""

    @tf.function(input_signature=[tf.TensorSpec([], tf.float32)])
    def traced(done: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.cast(function(done), tf.float32), [])

    try:
        traced.get_concrete_function()
    except Exception:  # Python's own call says what is wrong, if anything is.
        table = _tabulated(function, total_steps)
        return lambda step: tf.gather(table, tf.clip_by_value(step, 0, total_steps - 1))
    return lambda step: traced(tf.cast(step, tf.float32))


def _tabulated(function: Callable[[int], Any], total_steps: int) -> tf.Tensor:
    values: list[float] = []
    try:
        values.extend(float(function(step)) for step in range(total_steps))
    except Exception as error:
        raise UserError(
            f"The schedule {getattr(function, '__name__', function)} fails at step {len(values)} "
            f"({type(error).__name__}: {error}). It must take the step, and return a number."
        ) from error
    return tf.constant(values, tf.float32)
