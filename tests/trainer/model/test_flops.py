"""The count of a step's floating-point operations, against counts that are worked out by hand."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers

import tasks
from tests import samples
from tests.samples import Regress
from trainer import testing
from trainer.cluster import peak_flops
from trainer.cluster.coordination import Cluster
from trainer.cluster.strategy import single_replica
from trainer.jobs.setup.assembly import assemble
from trainer.jobs.setup.sources import open_sources


def counted(task, shape):
    data = {"x": np.zeros((8, *shape), np.float32), "y": np.zeros(8, np.float32)}
    sources = open_sources(task, data, None, testing.SMALL)
    return assemble(task, sources, testing.SMALL, single_replica()).network.info.flops_per_example


def stack(shape, *hidden):
    return tf_keras.Sequential([tf_keras.Input(shape), *hidden, layers.Flatten(), layers.Dense(1)])


class SelfAttention(layers.MultiHeadAttention):
    def call(self, inputs):
        return super().call(inputs, inputs)


# Multiplications in the forward pass, each times 3 if both operands need a gradient, or 2 if one.
MODELS = {
    "dense": ([3], lambda: [layers.Dense(5), layers.Dense(7)], 2 * 15 + 3 * 35 + 3 * 7),
    "frozen": ([3], lambda: [layers.Dense(5, trainable=False)], 15 + 2 * 5),
    "convolutions": (
        [8, 8, 2],
        lambda: [
            layers.Conv2D(4, 3, 2, "same"),
            layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2),
            layers.Conv2DTranspose(3, 2, 2),
        ],
        2 * 16 * 9 * 2 * 4 + 3 * 16 * 9 * 8 + 3 * 16 * 4 * 8 * 3 + 3 * 192,
    ),
    "attention": (
        [5, 6],
        lambda: [SelfAttention(2, 4)],
        3 * 2 * 5 * 6 * 8 + 2 * 3 * 5 * 5 * 8 + 3 * 5 * 8 * 6 + 3 * 30,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_count_is_that_of_the_products_forward_and_backward(name):
    shape, hidden, multiplications = MODELS[name]
    assert counted(Regress(lambda: stack(shape, *hidden())), shape) == 2 * multiplications


def test_a_recurrent_layer_counts_each_time_step():
    multiplications = 9 * 3 * (4 * 6 * (5 + 6)) + 3 * 6
    count = counted(Regress(lambda: stack([9, 5], layers.LSTM(6))), [9, 5])
    assert count == pytest.approx(2 * multiplications, rel=0.2)


def test_another_librarys_step_is_counted_alike():
    def compiled():
        model = keras.Sequential([keras.Input([3]), *map(keras.layers.Dense, (5, 7, 1))])
        model.compile("sgd", "mse")
        return model

    assert counted(tasks.from_keras(compiled), [3]) == 2 * MODELS["dense"][-1]


def test_a_loop_of_unknown_length_gives_no_count():
    class UntilSmall(layers.Dense):
        def call(self, inputs):
            step = lambda x: [super(UntilSmall, self).call(x) / 2]  # noqa: E731
            return tf.while_loop(lambda x: tf.norm(x) > 1, step, [inputs])[0]

    assert counted(Regress(lambda: samples.sequential(UntilSmall(3), layers.Dense(1))), [3]) is None


@pytest.mark.parametrize(("kind", "peak"), [("v4-8", 275e12), ("v99-8", None)])
def test_the_peak_is_known_only_for_known_devices(monkeypatch, kind, peak):
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", kind)
    cluster = Cluster(tf.distribute.get_strategy(), "", "TPU")
    assert peak_flops.peak_flops_per_second(cluster, "bfloat16") == peak
    assert peak_flops.peak_flops_per_second(single_replica(), "float32") is None
