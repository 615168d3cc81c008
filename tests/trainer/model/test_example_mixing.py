"""Telling from a graph whether it looks across examples, checked against what it computes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from trainer.model.example_mixing import ExampleMixing, Kind

SIZE = 43
LAYERS = {
    "LSTM": tf_keras.layers.LSTM(3),
    "GRU": keras.layers.GRU(3, return_sequences=True),
    "attention": keras.layers.MultiHeadAttention(2, 2),
    "layer norm": tf_keras.layers.LayerNormalization(),
    "group norm": keras.layers.GroupNormalization(2),
    "convolution": tf_keras.layers.Conv1D(2, 3),
}
EXAMPLES = np.random.default_rng(0).normal(size=(2 * SIZE, 5, 4)).astype(np.float32)


def time_major(x):
    return tf.transpose(x, [1, 0, 2])


def positive(x):
    return tf.cast(x > 0, tf.float32)


ROWS = {
    "sum within examples": lambda x: tf.reduce_sum(x, [1, 2]),
    "flattened": lambda x: tf.reshape(tf.nn.softmax(tf.reshape(x, [-1, 4])), [-1, 20]),
    "time first": lambda x: time_major(tf.cumsum(time_major(x))[::-1]),
    "gather within examples": lambda x: tf.gather(x, tf.argmax(x[..., 0], 1), batch_dims=1),
    "embedding": lambda x: tf.gather(tf.eye(4), tf.argmax(x, -1)),
    "function": lambda x: tf.function(tf.tanh)(x),
    "channels reversed": lambda x: x[..., ::-1],
    "attention": lambda x: LAYERS["attention"](x, x),
    **{name: layer for name, layer in LAYERS.items() if name != "attention"},
}
MEANS = {
    "mean": lambda x: 2 * tf.reduce_mean(x) + tf.reduce_mean(x**2) - 1,
    "sum over the size": lambda x: tf.reduce_sum(x) / tf.cast(tf.size(x), tf.float32),
    "tf_keras": lambda x: tf_keras.losses.MeanSquaredError()(x, 0 * x),
    "Keras 3": lambda x: keras.losses.Huber()(x, 0 * x, sample_weight=positive(x[..., 0])),
    "for replicas": lambda x: tf.nn.compute_average_loss(x[:, 0, 0]),
}
MIXED = {
    "centered": lambda x: x - tf.reduce_mean(x, 0),
    "reversed": lambda x: x[::-1],
    "reversed behind time": lambda x: time_major(time_major(x)[..., ::-1, :]),
    "rolled": lambda x: tf.roll(x, 1, 0),
    "softmax": lambda x: tf.nn.softmax(x, axis=0),
    "running sum": lambda x: tf.cumsum(x),
    "sorted": lambda x: tf.sort(x, axis=0),
    "gathered": lambda x: tf.gather(x, tf.argmax(x[:, 0], 1)),
    "similarities": lambda x: x[:, 0] @ tf.transpose(x[:, 0]) @ x[:, 0],
    "first": lambda x: x - x[:1],
    "scan": lambda x: tf.scan(tf.add, x),
    "branch": lambda x: tf.cond(tf.reduce_max(x) > 0, lambda: x * tf.reduce_max(x), lambda: x),
    "function": lambda x: tf.function(lambda y: y / tf.norm(y))(x),
    "fused norm": lambda x: tf.compat.v1.nn.fused_batch_norm(x[..., None], [1.0], [0.0])[0],
    "over the size": lambda x: x / x.shape[0],
    "over the size in the graph": lambda x: x / tf.cast(tf.shape(x)[0], tf.float32),
    "by its row": lambda x: x * tf.range(x.shape[0], dtype=tf.float32)[:, None, None],
    "shifted": lambda x: tf.concat([x, x], 0)[1 : x.shape[0] + 1],
    "orthogonalised": lambda x: tf.linalg.qr(x[:, 0]).q,
    "sum": tf.reduce_sum,
    "root of a mean": lambda x: tf.sqrt(tf.reduce_mean(x**2)),
    "product of means": lambda x: tf.reduce_mean(x) * tf.reduce_mean(x**2),
    "over a count": lambda x: tf.reduce_sum(x * positive(x)) / tf.reduce_sum(positive(x)),
    "mean of a selection": lambda x: tf.reduce_mean(x[x > 0]),
}


def kind_of(function):
    function(tf.constant(EXAMPLES))  # Builds any layer.
    kinds = []

    def trace(rows):
        result = function(rows)
        kinds.append(ExampleMixing.from_batch([rows], {}).of(result).kind)

    tf.function(trace, autograph=False).get_concrete_function(tf.TensorSpec([SIZE, 5, 4]))
    return kinds[-1]


def halves_give_the_whole(function):
    whole = function(tf.constant(EXAMPLES))
    halves = [function(tf.constant(half)) for half in np.split(EXAMPLES, 2)]
    joined = np.concatenate(halves) if whole.shape.rank else np.mean(halves)
    return np.allclose(joined, whole, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ROWS)
def test_work_within_each_example_gives_rows(name):
    assert halves_give_the_whole(ROWS[name]) and kind_of(ROWS[name]) is Kind.PER_EXAMPLE


@pytest.mark.parametrize("name", MEANS)
def test_a_plain_mean_is_known_however_it_is_written(name):
    assert halves_give_the_whole(MEANS[name]) and kind_of(MEANS[name]) is Kind.MEAN


@pytest.mark.parametrize("name", MIXED)
def test_whatever_depends_on_the_division_of_a_batch_is_found(name):
    assert not halves_give_the_whole(MIXED[name]) and kind_of(MIXED[name]) > Kind.MEAN
