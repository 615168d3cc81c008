"""Keeping graphs quick to build and to end: no AutoGraph, no tuner, and no trace made twice."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from data_io.base.internals import skip_autograph

T = TypeVar("T")

skip_autograph("data_io")


def traced_once(*specs: tf.TensorSpec) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """All graphs share one trace of the function. Its arguments after `specs` are plain values.

    It is not inlined either. In a branch that is not taken, each of its ops would still cost time.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.cache
        def trace(*plain: Any) -> Any:
            traceable = tf.function(
                lambda *tensors: function(*tensors, *plain),
                autograph=False,
                experimental_attributes={"_noinline": True},
            )
            return traceable.get_concrete_function(*specs)

        @functools.wraps(function)
        def call(*args: Any) -> T:
            if tf.executing_eagerly():
                return function(*args)
            return trace(*args[len(specs) :])(*args[: len(specs)])

        return call

    return decorate


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off tf.data's tuner, and makes AUTOTUNE mean the cores of the host that runs it.

    The tuner's thread can miss its cancellation, and then ending an iterator takes up to a minute.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    options.autotune.initial_parallelism = 1 << 16
    return dataset.with_options(options)
