"""Plain Dropout layers, whose masks stored runs depend on. They never change.

`randomness` would serve for these too, with other masks.
"""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf
import tf_keras

from trainer.model.randomness import noise, seeded_ops

_SALTS_A_CALL = 1 << 22


def seeded(seeds: tf.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Pins these layers, and nothing else."""
    return seeded_ops.pinned(seeded_ops.Pinning(seeds, only_dropout=True))


def pin_dropout(layers: Iterable[Any]) -> None:
    for salt, layer in enumerate(layers):
        plain = type(layer) in (tf_keras.layers.Dropout, keras.layers.Dropout)
        if plain and layer.noise_shape is None and 0 < layer.rate < 1:
            layer.call = functools.partial(_dropout, layer.call, layer.rate, salt)


def _dropout(
    own_call: Any, rate: float, salt: int, inputs: tf.Tensor, training: bool | None = None
) -> tf.Tensor:
    if not training or not (pinning := seeded_ops.current()):
        return own_call(inputs, training=training)
    if pinning.only_dropout:
        keys, axis = noise.keys(pinning.seeds, salt), 0
    else:
        draw = pinning.next_draw(tf.get_current_name_scope(), inputs.shape)
        keys = pinning.keys(draw.tie, salt + _SALTS_A_CALL * pinning.calls["dropout", salt] % 2**32)
        axis = draw.axis
        pinning.calls["dropout", salt] += 1
    kept = noise.uniform(noise.bits(keys, tf.shape(inputs), axis)) >= rate
    return inputs * tf.cast(tf.ensure_shape(kept, inputs.shape), inputs.dtype) / (1 - rate)
