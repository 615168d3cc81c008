"""Makes a decoder of KerasHub take packed rows, and give the loss of each token."""

import inspect
from typing import Any

import keras
import tensorflow as tf


class _Segments(keras.layers.Layer):
    """From a row's segment ids: which tokens share a segment, and each token's position."""

    def call(self, segment_ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # KerasHub adds the causal mask in int32, which TensorFlow computes on the host. With no
        # bool on the way, this mask is made there too, and need not come back from a GPU.
        differences = tf.abs(segment_ids[:, :, None] - segment_ids[:, None, :])
        is_same_segment = 1 - tf.minimum(differences, 1)

        places = tf.range(tf.shape(segment_ids, tf.int64)[1])
        is_earlier = tf.cast(places[None, :] < places[:, None], tf.int64)
        return is_same_segment, tf.reduce_sum(tf.cast(is_same_segment, tf.int64) * is_earlier, 2)


def for_packed_rows(backbone: keras.Model) -> keras.Model:
    """Returns the same layers, connected so that `padding_mask` takes segment ids.

    Rotary embeddings need no new positions, since attention sees only their differences.
    """
    inputs = {name: keras.Input([None], dtype="int32", name=name) for name in backbone.input}
    attention_mask, positions = _Segments()(inputs["padding_mask"])
    additions = {"decoder_attention_mask": attention_mask, "positions": positions}

    def call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        parameters = inspect.signature(layer.call).parameters
        return layer(*args, **kwargs | {k: v for k, v in additions.items() if k in parameters})

    return keras.models.clone_model(backbone, inputs, lambda layer: layer, call)


class NextTokenModel(keras.Model):
    """Takes `token_ids`, `segment_ids` and `next_token_ids`, and scores each of the last.

    The logits stay within it, as they are by far the largest tensor.
    """

    def __init__(self, backbone: keras.Model) -> None:
        super().__init__()
        self.backbone = backbone
        self.decoder = for_packed_rows(backbone)
        self.built = True

    def call(self, inputs: dict[str, tf.Tensor], training: bool = False) -> dict[str, tf.Tensor]:
        logits = self._logits(self._states(inputs["token_ids"], inputs["segment_ids"], training))
        labels = inputs["next_token_ids"]
        return {"losses": tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)}

    def continue_greedily(self, prompts: list[list[int]], count: int) -> list[list[int]]:
        """Returns `count` more tokens for each prompt, each the likeliest after those before."""
        lengths = tf.constant(list(map(len, prompts)))
        width = max(map(len, prompts)) + count

        @tf.function(autograph=False)
        def likeliest_after(token_ids: tf.Tensor, last_places: tf.Tensor) -> tf.Tensor:
            states = self._states(token_ids, tf.ones_like(token_ids), training=False)
            return tf.argmax(self._logits(tf.gather(states, last_places, batch_dims=1)), axis=1)

        texts = [list(prompt) for prompt in prompts]
        for done in range(count):
            padded = tf.constant([text + [0] * (width - len(text)) for text in texts])
            chosen = likeliest_after(padded, lengths + done - 1).numpy().tolist()
            texts = [[*text, token] for text, token in zip(texts, chosen, strict=True)]
        return [text[-count:] for text in texts]

    def _states(self, token_ids: tf.Tensor, segment_ids: tf.Tensor, training: bool) -> tf.Tensor:
        return self.decoder(
            {"token_ids": token_ids, "padding_mask": segment_ids}, training=training
        )

    def _logits(self, states: tf.Tensor) -> tf.Tensor:
        return tf.cast(self.backbone.token_embedding(states, reverse=True), tf.float32)
