"""What Keras's preprocessing layers learn by `adapt`, and do not keep in variables.

A run stores it, so that its layers stay as they were when the data that they adapt to has changed.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from trainer import internals

States = dict[str, dict[str, Any]]  # JSON, by the layers' places.
_LIBRARIES = (keras, tf_keras)
_LOOKUPS = tuple(
    x for lib in _LIBRARIES for x in (lib.layers.StringLookup, lib.layers.IntegerLookup)
)
_BUCKETS = tuple(library.layers.Discretization for library in _LIBRARIES)
_NORMALIZATIONS = tuple(library.layers.Normalization for library in _LIBRARIES)


def in_model(layers: Iterable[Any]) -> dict[str, Any]:
    """By their places. A checkpoint has the statistics of its Normalization layers."""
    adapted = (layer for layer in layers if _is_adapted(layer))
    return {
        str(nth): layer
        for nth, layer in enumerate(x for x in adapted if not isinstance(x, _NORMALIZATIONS))
    }


def in_task(task: object) -> dict[str, Any]:
    """Those that a task keeps for `preprocess`, by the attributes that hold them."""
    layers: dict[str, Any] = {}
    for attribute, value in vars(task).items():
        held = value.values() if isinstance(value, dict) else value
        for nth, one in enumerate(held if isinstance(value, dict | list | tuple) else [value]):
            if isinstance(one, keras.Layer | tf_keras.layers.Layer):
                within = filter(_is_adapted, internals.layers_within(one))
                layers |= {f"{attribute}/{nth}/{n}": layer for n, layer in enumerate(within)}
    return layers


def _is_adapted(layer: Any) -> bool:
    """And not given its values in code, where an edit is an edit to the model."""
    if isinstance(layer, _LOOKUPS):
        return layer.input_vocabulary is None
    if isinstance(layer, _BUCKETS):
        return layer.num_bins is not None
    return isinstance(layer, _NORMALIZATIONS) and layer.input_mean is None


def working_variables(layers: Iterable[Any]) -> list[tf.Variable]:
    """In which tf_keras's `adapt` collects. They have no fixed shape, and no call reads them."""
    adapting: list[Any] = [layer for layer in layers if isinstance(layer, _LOOKUPS + _BUCKETS)]
    return [
        weight
        for layer in adapting
        for weight in layer.weights
        if isinstance(weight, tf.Variable) and not weight.shape.is_fully_defined()
    ]


def states_of(layers: Mapping[str, Any]) -> States:
    states = {place: _state_of(layer) for place, layer in layers.items()}
    return json.loads(json.dumps(states, default=lambda values: np.asarray(values).tolist()))


def _state_of(layer: Any) -> dict[str, Any]:
    if isinstance(layer, _BUCKETS):
        return {"bin_boundaries": layer.bin_boundaries}
    if isinstance(layer, _NORMALIZATIONS):
        return {"weights": layer.get_weights(), "shape": internals.built_shape(layer)}
    state = {"vocabulary": layer.get_vocabulary(include_special_tokens=False)}
    if layer.output_mode == "tf_idf" and state["vocabulary"]:
        state["idf_weights"] = np.asarray(layer.idf_weights_const)[-len(state["vocabulary"]) :]
    return state


def restore(layers: Mapping[str, Any], states: States) -> None:
    """Leaves alone a layer that has no state of its kind there."""
    for place, current in states_of(layers).items():
        layer, state = layers[place], states.get(place, {})
        if state == current:
            continue
        if isinstance(layer, _LOOKUPS) and state.get("vocabulary"):
            layer.set_vocabulary(**state)
        elif isinstance(layer, _BUCKETS) and "bin_boundaries" in state:
            layer.bin_boundaries = state["bin_boundaries"]
        elif isinstance(layer, _NORMALIZATIONS) and state.get("weights"):
            if not layer.built:
                layer.build(tuple(state["shape"]))
            layer.set_weights([np.asarray(values) for values in state["weights"]])
            layer.finalize_state()


def refresh_constants(layers: Iterable[Any]) -> None:
    """After an assignment to their variables. Normalization computes with copies of those."""
    for layer in layers:
        if isinstance(layer, _NORMALIZATIONS) and layer.built:
            layer.finalize_state()


def restore_if_same_size(layers: Mapping[str, Any], states: States) -> None:
    """From another run, whose weights fit only the layers that have as many words or buckets."""

    def sizes(state: Mapping[str, Any]) -> dict[str, int]:
        return {name: len(values or ()) for name, values in state.items()}

    current = states_of(layers)
    fitting = {x: states[x] for x in current if sizes(states.get(x, {})) == sizes(current[x])}
    restore(layers, fitting)
