"""Private names of TensorFlow's devices and clusters, and of Orbit's runners."""

import contextlib
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import mirrored_strategy
from tensorflow.python.eager import context

from trainer.internals.patching import patched


def split_cpu_after_start(count: int) -> None:
    """Makes `count` logical CPUs. The public call works only before TensorFlow's first op."""
    context.context().set_logical_cpu_devices(count)


def report_to_cluster(error_code: int, message: str) -> None:
    """Makes every other worker's collectives fail with this message."""
    context.context().report_error_to_cluster(error_code, message)


def without_broadcast_of_initial_values(
    strategy: tf.distribute.Strategy,
) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which each worker initialises its own variables.

    TensorFlow's broadcast hangs if the workers' models differ, before they can be compared.
    """
    initialize_locally = mirrored_strategy.MirroredExtended._get_variable_creator_initial_value
    return patched(
        type(strategy.extended),
        initialize_locally.__name__,
        lambda original, *args, **kwargs: initialize_locally(*args, **kwargs),
    )


def drop_iterator(trainer: Any) -> None:
    """Makes Orbit's trainer start its dataset again."""
    del trainer._train_iter  # A tf.Module would keep tracking an attribute that is only reset.
    trainer._train_iter = None
