"""Every private name of Keras and Model Garden that tasks use. Each has a test."""

import collections
import weakref
from collections.abc import Container, Iterator
from typing import Any

import keras
import tensorflow as tf
import tf_keras
from keras.src.backend.common import global_state
from tf_keras.src import backend

_KERAS_3_COUNTERS = "object_name_uids"


class SeparateNumbering:
    """A context in which both Keras libraries number unnamed layers and metrics from their start.

    The numbering outside it is not affected. Entered again, it goes on where it left off.
    """

    def __init__(self) -> None:
        self._keras_3_counters: Any = collections.defaultdict(int)
        self._tf_keras_counters: Any = weakref.WeakKeyDictionary()

    def __enter__(self) -> None:
        self._swap_counters()

    def __exit__(self, *_: object) -> None:
        self._swap_counters()

    def _swap_counters(self) -> None:
        keras_3_counters = global_state.get_global_attribute(_KERAS_3_COUNTERS)
        global_state.set_global_attribute(_KERAS_3_COUNTERS, self._keras_3_counters)
        self._keras_3_counters = keras_3_counters

        tf_keras_counters = backend.PER_GRAPH_OBJECT_NAME_UIDS
        backend.PER_GRAPH_OBJECT_NAME_UIDS = self._tf_keras_counters
        self._tf_keras_counters = tf_keras_counters


def wrapped_metric_values(metric: Any, true: tf.Tensor, predicted: tf.Tensor) -> tf.Tensor:
    """Returns the values that a MeanMetricWrapper of either Keras would take the mean of."""
    if isinstance(metric, tf_keras.metrics.Metric):
        true = tf.cast(true, metric.dtype)
        predicted = tf.cast(predicted, metric.dtype)
        if true.shape.rank == predicted.shape.rank - 1 and predicted.shape[-1] == 1:
            true = true[..., None]
    return metric._fn(true, predicted, **metric._fn_kwargs)


def keras_mask(tensor: Any) -> tf.Tensor | None:
    """Returns the mask that a Keras layer has attached to a tensor, if any."""
    return getattr(tensor, "_keras_mask", None)


def with_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Attaches a Keras mask to a tensor, unless it is None, and returns that tensor."""
    if mask is not None:
        tensor._keras_mask = mask
    return tensor


def build_compiled_parts(model: Any, true: Any, predicted: Any) -> None:
    """Builds the loss and the metrics that `compile` leaves for the first step to build."""
    if isinstance(model, keras.Model):
        for container in (model._compile_metrics, model._compile_loss):
            if container:
                container.build(true, predicted)
    else:
        model.compiled_loss.build(predicted)
        metrics = model.compiled_metrics
        metrics.build(predicted, metrics._conform_to_outputs(predicted, true))


def trainable_changed_since_compile(model: Any) -> list[str]:
    """Returns the names of the layers whose `trainable` was changed after `compile`.

    That matters only in tf_keras, whose `fit` trains the layers that `compile` saw unfrozen.
    """
    if isinstance(model, keras.Model):
        return []
    at_compile = model._compiled_trainable_state
    return [layer.name for layer, trainable in at_compile.items() if layer.trainable != trainable]


def mark_as_new_if_unused(optimizer: Any) -> None:
    """Marks an optimizer as not built if it has taken no step, as its state is then a new one's."""
    unbuilt_state = {"built": False, "_built": False, "_slots": {}}
    changes = {name: value for name, value in unbuilt_state.items() if vars(optimizer).get(name)}
    if changes and int(optimizer.iterations.numpy()) == 0:
        vars(optimizer).update(changes)


def compiled_loss(model: Any, true: Any, predicted: Any, weights: Any) -> tf.Tensor:
    """Returns the loss that `compile` was given.

    Unlike `compute_loss`, it leaves out `model.losses`, which would come from the last call.
    """
    loss = model._compile_loss if isinstance(model, keras.Model) else model.compiled_loss
    return loss(true, predicted, weights)


def compiled_metrics_by_name(container: Any) -> dict[str, Any]:
    """Returns the metrics in Keras 3's `compile_metrics`, by the names that it logs them under."""
    metrics: dict[str, Any] = {}
    if not container.built:
        return metrics
    for prefix, metric in _with_output_prefix(container._flat_metrics):
        metrics[_unused_name(prefix + metric.name, metrics)] = metric
    for prefix, metric in _with_output_prefix(container._flat_weighted_metrics):
        name = prefix + metric.name
        if name in metrics:
            name = f"{prefix}weighted_{metric.name}"
        metrics[_unused_name(name, metrics)] = metric
    return metrics


def _with_output_prefix(metrics_by_output: Any) -> Iterator[tuple[str, Any]]:
    for group in metrics_by_output:
        if group:
            prefix = f"{group.output_name}_" if group.output_name else ""
            yield from ((prefix, metric) for metric in group.metrics)


def _unused_name(name: str, taken: Container[str]) -> str:
    candidate = name
    suffix = 0
    while candidate in taken:
        suffix += 1
        candidate = f"{name}_{suffix}"
    return candidate


def experiment_names() -> list[str]:
    """Returns the names of the experiments that have been registered with Model Garden so far."""
    from official.core import exp_factory

    return list(_names_in_registry(exp_factory._REGISTERED_CONFIGS))


def _names_in_registry(registry: dict[str, Any]) -> Iterator[str]:
    """Model Garden keeps a name with slashes, such as `bert/squad`, in nested dicts."""
    for name, entry in registry.items():
        if isinstance(entry, dict):
            yield from (f"{name}/{inner_name}" for inner_name in _names_in_registry(entry))
        else:
            yield name
