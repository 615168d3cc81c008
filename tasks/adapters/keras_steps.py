"""Calls a compiled model of either Keras, and its steps, outside `fit`."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
import tf_keras

from data_io.base.internals import with_autograph
from tasks import internals
from tasks.adapters.keras_fields import declared_tensors
from tasks.adapters.patching import patched
from tasks.adapters.recording import RecordingOptimizer

OPTIMIZER_CLASSES = (
    keras.Optimizer,
    tf_keras.optimizers.Optimizer,
    tf_keras.optimizers.legacy.Optimizer,
)
_this_thread = threading.local()  # Holds `losses`. Each replica is traced in its own thread.


def has_stock_step(model: Any) -> bool:
    """Returns whether the model's `train_step` and `compute_loss` are both Keras's own."""
    methods = (model.train_step, model.compute_loss)
    return all(method.__module__.startswith(("keras.", "tf_keras.")) for method in methods)


def metrics_by_name(model: Any) -> dict[str, Any]:
    """Returns the model's metric objects, by the names that `fit` logs them under."""
    metrics: dict[str, Any] = {}
    for metric in model.metrics:
        if isinstance(metric, keras.Metric) and metric.name == "compile_metrics":
            metrics |= internals.compiled_metrics_by_name(metric)
        else:
            metrics[metric.name] = metric
    return metrics


def call_on_zeros(model: Any, features: Any) -> Any:
    """Calls a model, so that a subclass creates its variables. Only the outputs' shapes matter."""
    try:
        return model(features, training=False)
    except tf.errors.InvalidArgumentError:
        if declared_tensors(model, "input") is None:
            raise
    # The model rejects zeros, as a lookup with num_oov_indices=0 does. A trace needs no values.
    call = tf.function(lambda inputs: model(inputs, training=False))
    outputs = call.get_concrete_function(features).structured_outputs
    return tf.nest.map_structure(
        lambda output: tf.zeros([size or 1 for size in output.shape], output.dtype), outputs
    )


def call_step(model: Any, step: Callable[[Any], Any], data: Any) -> Any:
    """Calls the model's `train_step` or `test_step`, and returns its logs, with the loss.

    The steps of tf_keras do not themselves log the result of a `compute_loss` that the user wrote.
    """
    if isinstance(model, keras.Model) or type(model).compute_loss is tf_keras.Model.compute_loss:
        return with_autograph(step)(data)
    with _collecting_losses(model) as losses:
        logs = with_autograph(step)(data)
    if len(losses) != 1 or "loss" in metrics_by_name(model):
        return logs
    return {"loss": losses[0], **(logs or {})}


@contextlib.contextmanager
def _collecting_losses(model: Any) -> Iterator[list[tf.Tensor]]:
    """Gives a list that collects the result of each call of `compute_loss` in the block."""

    def compute_loss(*args: Any, **kwargs: Any) -> tf.Tensor:
        loss = with_autograph(type(model).compute_loss)(model, *args, **kwargs)
        _this_thread.losses.append(loss)
        return loss

    _this_thread.losses = []
    try:
        with patched(model, "compute_loss", compute_loss):
            yield _this_thread.losses
    finally:
        del _this_thread.losses


@contextlib.contextmanager
def with_recording_optimizer(model: Any) -> Iterator[None]:
    """Puts a `RecordingOptimizer` in every attribute that holds the model's optimizer."""
    attributes = {"optimizer"}
    for name, value in vars(model).items():
        # Another replica's thread may have patched the attribute already.
        if isinstance(value, (*OPTIMIZER_CLASSES, RecordingOptimizer)):
            attributes.add(name)
    with contextlib.ExitStack() as stack:
        for name in attributes:
            stack.enter_context(patched(model, name, RecordingOptimizer()))
        yield
