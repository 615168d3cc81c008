"""Every private name of Keras and Model Garden that tasks use. Each has a test."""

import collections
import itertools
import weakref
from typing import Any

import keras
import tensorflow as tf
import tf_keras
from keras.src.backend.common import global_state
from tf_keras.src import backend

_COUNTS = "object_name_uids"


class Numbering:
    """Within it, both libraries number unnamed layers and metrics apart from all others."""

    def __init__(self) -> None:
        self._other: tuple[Any, Any] = collections.defaultdict(int), weakref.WeakKeyDictionary()

    def _swap(self, *_: object) -> None:
        now = global_state.get_global_attribute(_COUNTS), backend.PER_GRAPH_OBJECT_NAME_UIDS
        global_state.set_global_attribute(_COUNTS, self._other[0])
        backend.PER_GRAPH_OBJECT_NAME_UIDS, self._other = self._other[1], now

    __enter__ = __exit__ = _swap


def values_of(metric: Any, true: tf.Tensor, predicted: tf.Tensor) -> tf.Tensor:
    """Those whose mean a MeanMetricWrapper of either Keras is."""
    if isinstance(metric, tf_keras.metrics.Metric):
        true, predicted = tf.cast(true, metric.dtype), tf.cast(predicted, metric.dtype)
        if true.shape.rank == predicted.shape.rank - 1 and predicted.shape[-1] == 1:
            true = true[..., None]
    return metric._fn(true, predicted, **metric._fn_kwargs)


def mask_of(tensor: Any) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def with_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    if mask is not None:
        tensor._keras_mask = mask
    return tensor


def build_compiled_parts(model: Any, true: Any, predicted: Any) -> None:
    """Makes the metrics that `compile` leaves to the first step."""
    if isinstance(model, keras.Model):
        for part in filter(None, (model._compile_metrics, model._compile_loss)):
            part.build(true, predicted)
    else:
        model.compiled_loss.build(predicted)
        metrics = model.compiled_metrics
        metrics.build(predicted, metrics._conform_to_outputs(predicted, true))


def trainable_changed_since_compile(model: Any) -> list[str]:
    """The names of such layers, of tf_keras. Its `fit` trains those that `compile` saw unfrozen."""
    if isinstance(model, keras.Model):
        return []
    at_compile = model._compiled_trainable_state.items()
    return [layer.name for layer, was in at_compile if layer.trainable != was]


def mark_as_new_if_unused(optimizer: Any) -> None:
    """One that has been built and has taken no step has only the state that a new one gets."""
    flags = [name for name in ("built", "_built", "_slots") if vars(optimizer).get(name)]
    if flags and int(optimizer.iterations.numpy()) == 0:
        vars(optimizer).update({name: {} if name == "_slots" else False for name in flags})


def compiled_loss(model: Any, true: Any, predicted: Any, weights: Any) -> tf.Tensor:
    """Without the model's own losses, which `compute_loss` would take from its last call."""
    loss = model._compile_loss if isinstance(model, keras.Model) else model.compiled_loss
    return loss(true, predicted, weights)


def metrics_within(container: Any) -> dict[str, Any]:
    """Those that Keras 3's `compile` was given, by the names that it logs them under."""
    found: dict[str, Any] = {}
    for is_weighted in (False, True) if container.built else ():
        groups = container._flat_weighted_metrics if is_weighted else container._flat_metrics
        for group in filter(None, groups):
            prefix = f"{group.output_name}_" if group.output_name else ""
            for metric in group.metrics:
                kind = "weighted_" * (is_weighted and prefix + metric.name in found)
                names = (
                    f"{prefix}{kind}{metric.name}" + f"_{n}" * bool(n) for n in itertools.count()
                )
                found[next(name for name in names if name not in found)] = metric
    return found


def experiment_names() -> list[str]:
    """Of those that have been registered with Model Garden so far."""
    from official.core import exp_factory

    def below(registry: dict[str, Any]) -> list[str]:
        return [
            f"{name}/{inner}".rstrip("/")
            for name, entry in registry.items()
            for inner in (below(entry) if isinstance(entry, dict) else [""])
        ]

    return below(exp_factory._REGISTERED_CONFIGS)
