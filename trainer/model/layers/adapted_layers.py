"""Saves and restores what Keras's preprocessing layers learn by `adapt`, outside of variables.

A run stores it, so that its layers stay as they were when the data that they adapt to has changed.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from trainer.internals import keras_layers

States = dict[str, dict[str, Any]]  # JSON, by the keys that `in_model` or `in_task` gave.
_LOOKUPS = (
    keras.layers.StringLookup,
    keras.layers.IntegerLookup,
    tf_keras.layers.StringLookup,
    tf_keras.layers.IntegerLookup,
)
_DISCRETIZATIONS = (keras.layers.Discretization, tf_keras.layers.Discretization)
_NORMALIZATIONS = (keras.layers.Normalization, tf_keras.layers.Normalization)


def in_model(layers: Iterable[Any]) -> dict[str, Any]:
    """A model's adapted layers, by index. Normalization is left out, as checkpoints hold it."""
    adapted = [
        layer for layer in layers if _is_adapted(layer) and not isinstance(layer, _NORMALIZATIONS)
    ]
    return {str(index): layer for index, layer in enumerate(adapted)}


def in_task(task: object) -> dict[str, Any]:
    """The adapted layers that a task keeps for `preprocess`, by the attributes that hold them."""
    layers = {}
    for attribute, value in vars(task).items():
        for item_index, item in enumerate(_items_of(value)):
            if not isinstance(item, keras.Layer | tf_keras.layers.Layer):
                continue
            for index, layer in enumerate(filter(_is_adapted, keras_layers.layers_within(item))):
                layers[f"{attribute}/{item_index}/{index}"] = layer
    return layers


def working_variables(layers: Iterable[Any]) -> list[tf.Variable]:
    """The variables in which tf_keras's `adapt` collects. No call reads them, so none is saved."""
    adapting: list[Any] = [
        layer for layer in layers if isinstance(layer, _LOOKUPS + _DISCRETIZATIONS)
    ]
    return [
        weight
        for layer in adapting
        for weight in layer.weights
        if isinstance(weight, tf.Variable) and not weight.shape.is_fully_defined()
    ]


def states_of(layers: Mapping[str, Any]) -> States:
    """What each layer has learnt, as it will come back from a JSON file."""
    states = {key: _state_of(layer) for key, layer in layers.items()}
    return json.loads(json.dumps(states, default=lambda values: np.asarray(values).tolist()))


def restore(layers: Mapping[str, Any], states: States) -> None:
    """Gives each layer its state. One that has no state of its kind there is left alone."""
    for key, current_state in states_of(layers).items():
        layer = layers[key]
        state = states.get(key, {})
        if state == current_state:
            continue
        if isinstance(layer, _LOOKUPS) and state.get("vocabulary"):
            layer.set_vocabulary(**state)
        elif isinstance(layer, _DISCRETIZATIONS) and "bin_boundaries" in state:
            layer.bin_boundaries = state["bin_boundaries"]
        elif isinstance(layer, _NORMALIZATIONS) and state.get("weights"):
            if not layer.built:
                layer.build(tuple(state["shape"]))
            layer.set_weights([np.asarray(values) for values in state["weights"]])
            layer.finalize_state()


def restore_if_same_size(layers: Mapping[str, Any], states: States) -> None:
    """Restores from another run, but only the layers that have as many words or buckets."""

    def sizes(state: Mapping[str, Any]) -> dict[str, int]:
        return {name: len(values or ()) for name, values in state.items()}

    fitting = {
        key: states[key]
        for key, current_state in states_of(layers).items()
        if sizes(states.get(key, {})) == sizes(current_state)
    }
    restore(layers, fitting)


def refresh_constants(layers: Iterable[Any]) -> None:
    """Normalization computes with copies of its variables, so call this after assigning them."""
    for layer in layers:
        if isinstance(layer, _NORMALIZATIONS) and layer.built:
            layer.finalize_state()


def _items_of(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else [value]


def _is_adapted(layer: Any) -> bool:
    """False for a layer that is given its values in code, where an edit is an edit to the model."""
    if isinstance(layer, _LOOKUPS):
        return layer.input_vocabulary is None
    if isinstance(layer, _DISCRETIZATIONS):
        return layer.num_bins is not None
    return isinstance(layer, _NORMALIZATIONS) and layer.input_mean is None


def _state_of(layer: Any) -> dict[str, Any]:
    if isinstance(layer, _DISCRETIZATIONS):
        return {"bin_boundaries": layer.bin_boundaries}
    if isinstance(layer, _NORMALIZATIONS):
        return {"weights": layer.get_weights(), "shape": keras_layers.built_shape(layer)}
    vocabulary = layer.get_vocabulary(include_special_tokens=False)
    if layer.output_mode == "tf_idf" and vocabulary:
        idf_weights = np.asarray(layer.idf_weights_const)[-len(vocabulary) :]
        return {"vocabulary": vocabulary, "idf_weights": idf_weights}
    return {"vocabulary": vocabulary}
