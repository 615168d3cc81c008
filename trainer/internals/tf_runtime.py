"""Private names of TensorFlow's devices and clusters, and of Orbit's runners."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import mirrored_strategy
from tensorflow.python.eager import context
from tensorflow.python.framework import config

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


def has_started() -> bool:
    """Whether TensorFlow has set up its devices and their threads."""
    return context.context()._initialized


@contextlib.contextmanager
def op_determinism() -> Iterator[None]:
    """Turns op determinism on for the length of the block. The public call cannot be undone."""
    was_enabled = config.is_op_determinism_enabled()
    tf.config.experimental.enable_op_determinism()
    try:
        yield
    finally:
        if not was_enabled:
            config.disable_op_determinism()


@contextlib.contextmanager
def graph_optimizer_options(**options: bool) -> Iterator[None]:
    """Sets Grappler's options for the length of the block. The public call cannot unset one."""
    eager_context = context.context()
    before = dict(eager_context._optimizer_experimental_options)
    tf.config.optimizer.set_experimental_options(options)
    try:
        yield
    finally:
        eager_context._optimizer_experimental_options = before
        tf.config.optimizer.set_experimental_options({})
