"""Seeds plain Dropout layers by the example.

`seeded_ops` would serve for these too, but with other masks, and stored runs depend on these.
"""

import functools
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf
import tf_keras

from trainer.model.randomness import noise, seeded_ops

_SALT_STRIDE = 1 << 22  # Between the calls of a layer that is called more than once.


def seed_dropout_layers(layers: Iterable[Any]) -> None:
    """Replaces the `call` of each plain Dropout layer. Its index among `layers` is its salt."""
    for index, layer in enumerate(layers):
        is_plain = type(layer) in (tf_keras.layers.Dropout, keras.layers.Dropout)
        if is_plain and layer.noise_shape is None and 0 < layer.rate < 1:
            layer.call = functools.partial(_seeded_dropout, layer.call, layer.rate, index)


def _seeded_dropout(
    original_call: Any, rate: float, salt: int, inputs: tf.Tensor, training: bool | None = None
) -> tf.Tensor:
    context = seeded_ops.current()
    if not training or context is None:
        return original_call(inputs, training=training)

    if context.only_dropout:
        keys = noise.keys(context.seeds, salt)
        batch_axis = 0
    else:
        random_op = context.record_op(tf.get_current_name_scope(), inputs.shape)
        earlier_calls = context.call_counts["dropout", salt]
        context.call_counts["dropout", salt] += 1
        keys = context.keys(random_op.seeded_by, salt + _SALT_STRIDE * earlier_calls % 2**32)
        batch_axis = random_op.batch_axis
    is_kept = noise.uniform(noise.bits(keys, tf.shape(inputs), batch_axis)) >= rate
    return inputs * tf.ensure_shape(tf.cast(is_kept, inputs.dtype), inputs.shape) / (1 - rate)
