"""Keeping input graphs quick to build and to shut down.

Importing this module turns AutoGraph off for all of `data_io`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from data_io.base.internals import skip_autograph

T = TypeVar("T")
_ALL_CORES = 1 << 16  # tf.data lowers this to the number of cores.

skip_autograph("data_io")


def traced_once(*specs: tf.TensorSpec) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Returns a decorator that makes all graphs share one trace of a function.

    The function is not inlined either, since in a branch that is not taken each of its ops would
    still cost time.

    Args:
        *specs: The function's leading tensor arguments. Any later arguments must be hashable
            Python values, and each combination of them gets its own trace.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.cache
        def trace(*python_args: Any) -> Any:
            traceable = tf.function(
                lambda *tensors: function(*tensors, *python_args),
                autograph=False,
                experimental_attributes={"_noinline": True},
            )
            return traceable.get_concrete_function(*specs)

        @functools.wraps(function)
        def call(*args: Any) -> T:
            if tf.executing_eagerly():
                return function(*args)
            tensors = args[: len(specs)]
            python_args = args[len(specs) :]
            return trace(*python_args)(*tensors)

        return call

    return decorate


def without_autotuning(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off tf.data's tuner, and makes AUTOTUNE mean all cores of the host that runs it.

    The tuner's thread can miss its cancellation, and then ending an iterator takes up to a minute.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    options.autotune.initial_parallelism = _ALL_CORES
    return dataset.with_options(options)
