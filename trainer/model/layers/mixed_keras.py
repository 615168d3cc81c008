"""Keras 3 layers within a functional model of tf_keras, as a user's backbone may be.

tf_keras would record such a layer op by op: in inference mode, and with some weights as constants.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
import tf_keras

from trainer.internals import keras_layers


class Keras3Layer(tf_keras.layers.Layer):
    """A layer of tf_keras that calls one of Keras 3, and lists its weights and losses."""

    def __init__(self, inner: keras.Layer) -> None:
        super().__init__(autocast=False)
        object.__setattr__(self, "inner", inner)  # tf_keras must not look into it.

    def call(self, arguments: Any, training: bool | None = None, **options: Any) -> Any:
        outputs = self.inner(*arguments, **{"training": bool(training), **options})
        for loss in self.inner.losses:
            self.add_loss(loss)
        return outputs

    @property
    def trainable_weights(self) -> list[tf.Variable]:
        trained = self.inner.trainable_weights if self.trainable else []
        return [weight.value for weight in trained]

    @property
    def non_trainable_weights(self) -> list[tf.Variable]:
        frozen = self.inner.non_trainable_weights if self.trainable else self.inner.weights
        return [weight.value for weight in frozen]


@contextlib.contextmanager
def wrapping_keras_3_layers() -> Iterator[None]:
    """Wraps each Keras 3 layer that is called on tf_keras's symbolic tensors in the block."""
    call = keras.Layer.__call__

    def call_or_wrap(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if not any(map(keras_layers.is_symbolic_in_tf_keras, tf.nest.flatten((args, kwargs)))):
            return call(layer, *args, **kwargs)
        if not layer.built:  # Here, so that its variables are made outside any graph.
            symbolic_args, symbolic_kwargs = tf.nest.map_structure(_for_keras_3, (args, kwargs))
            call(layer, *symbolic_args, **symbolic_kwargs)
        return Keras3Layer(layer)(args, **kwargs)

    with mock.patch.object(keras.Layer, "__call__", call_or_wrap):
        yield


def _for_keras_3(value: Any) -> Any:
    if not keras_layers.is_symbolic_in_tf_keras(value):
        return value
    return keras.KerasTensor(value.shape.as_list(), value.dtype.name)


def layers_within(model: Any) -> list[Any]:
    """The model and all of its layers, also those within wrapped Keras 3 layers."""
    layers = keras_layers.layers_within(model)
    wrapped = {id(layer.inner): layer.inner for layer in layers if isinstance(layer, Keras3Layer)}
    return layers + [
        layer for inner in wrapped.values() for layer in keras_layers.layers_within(inner)
    ]
