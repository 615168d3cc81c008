"""What a model's own lists leave out: variables, constants, freezing, losses, and its caller."""

import dataclasses
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import trainer
from tests import samples
from tests.samples import Regress, line_data, sequential
from trainer import Hardware, Optimization, Settings, testing

DATA = line_data(21)
SGD = Optimization("sgd", 0.05, "constant", 0, momentum=0.0)


def train(task, folder, steps=4, replicas=None, **changes):
    settings = dataclasses.replace(
        Settings(steps, global_batch_size=8, optimization=SGD), **changes
    )
    return trainer.train(task, DATA, folder, settings, eval_data=DATA, hardware=Hardware(replicas))


def keras_3(*layers):
    return keras.Sequential([keras.Input([3]), *layers])


class Mixed(Regress):
    """A variable of its own, and layers of the other Keras, of which one is frozen."""

    def build_model(self):
        self.scale = tf.Variable(1.0, name="scale")
        self.seen = tf_keras.layers.Dense(3, name="seen")
        self.fixed = tf_keras.layers.Dense(3, name="fixed", trainable=False)
        for layer in (self.seen, self.fixed):
            layer.build([None, 3])
        self.start = [layer.kernel.numpy() for layer in (self.seen, self.fixed)]
        basis = np.random.normal(size=(3, 3)).astype("f") / 3
        mixed = keras.layers.Lambda(lambda x: self.fixed(self.seen(x @ basis)), (3,))
        return keras_3(mixed, keras.layers.Dense(1))

    def losses(self, targets, outputs):
        return {"squared": tf.square(outputs[:, 0] * self.scale - targets) / 9}


def test_every_variable_that_the_step_reads_is_trained_as_keras_says_and_saved(tmp_path):
    outcome = train(task := Mixed(), tmp_path / "whole", seed=1)
    assert task.scale.numpy() != 1
    moved = [
        (x.kernel.numpy() != y).any()
        for x, y in zip((task.seen, task.fixed), task.start, strict=True)
    ]
    assert moved == [True, False]
    train(Mixed(), tmp_path / "broken", 2, replicas=2, seed=1)
    train(Mixed(), tmp_path / "broken", seed=1)
    scored = trainer.evaluate(Mixed(), tmp_path / "broken", DATA)
    assert scored["loss"] == pytest.approx(outcome.metrics["loss"], rel=1e-5)


def test_a_variable_made_before_the_model_is_saved_if_frozen_and_else_refused(tmp_path):
    task = Regress()
    task.losses = lambda targets, outputs: {"off": tf.abs(outputs[:, 0] - offset)}
    offset = tf.Variable(2.0, name="offset")
    with pytest.raises(trainer.UserError, match="did not make: offset"):
        train(task, tmp_path)
    offset = tf.Variable(2.0, trainable=False)
    train(task, tmp_path, replicas=2)
    assert samples.saved(tmp_path)["model/outside/0"] == 2


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf_keras"])
def test_what_initialize_freezes_stays_frozen_through_a_resume(tmp_path, library):
    def task():
        def initialize(model):
            for layer in model.layers[:2]:
                layer.trainable = False
            starts.append([x.numpy() for layer in model.layers[:2] for x in layer.weights])

        layers = library.layers
        made = Regress(
            lambda: library.Sequential(
                [library.Input([3]), layers.Dense(3), layers.BatchNormalization(), layers.Dense(1)]
            )
        )
        made.initialize = initialize
        return made

    starts = []
    train(task(), tmp_path, 2)
    model = train(task(), tmp_path).model
    (start,), now = starts, [x.numpy() for layer in model.layers[:2] for x in layer.weights]
    assert sorted(x.tobytes() for x in now) == sorted(x.tobytes() for x in start)


def test_a_model_that_answers_differently_is_refused_by_every_job(tmp_path):
    def task(factor):
        scaled = tf_keras.layers.Lambda(lambda x: x * factor)
        return Regress(
            lambda: sequential(tf_keras.layers.Dense(4), scaled, tf_keras.layers.Dense(1))
        )

    averaging = {"optimization": dataclasses.replace(SGD, ema_decay=0.5), "precision": "bfloat16"}
    train(task(1), tmp_path / "half", **averaging)
    assert trainer.evaluate(task(1), tmp_path / "half", DATA)["examples"] == 21
    train(task(1), run := tmp_path / "run")
    for job in (
        lambda: trainer.evaluate(task(1.05), run, DATA),
        lambda: trainer.export(task(1.05), run, tmp_path / "export"),
        lambda: train(task(1.05), run, 6),
    ):
        with pytest.raises(trainer.UserError, match="answers differently than when"):
            job()


@pytest.mark.parametrize("replicas", [None, 2])
def test_validation_has_the_models_own_losses_of_real_examples_only(tmp_path, replicas):
    class Penalties(keras.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_mean(x[:, 0] ** 2))
            self.add_loss(x[:, 1] ** 2)
            return x

    outcome = train(
        Regress(lambda: keras_3(Penalties(), keras.layers.Dense(1))), tmp_path, 1, replicas
    )
    own = np.mean(DATA["x"][:, 0] ** 2) + 8 * np.mean(DATA["x"][:, 1] ** 2)
    squared = np.mean((outcome.model(DATA["x"])[:, 0] - DATA["y"]) ** 2)
    assert (outcome.metrics["model_loss"], outcome.metrics["loss"]) == pytest.approx(
        (own, own + squared), rel=1e-5
    )


def test_weight_decay_spares_a_bias_of_several_axes(tmp_path):
    def model():
        dense = keras.layers.EinsumDense(
            "ab,bcd->acd",
            (2, 2),
            bias_axes="cd",
            bias_initializer="ones",
            kernel_initializer="ones",
        )
        return keras_3(dense, keras.layers.Flatten())

    task = Regress(model)
    task.losses = lambda targets, outputs: {"none": 0 * outputs[:, 0]}
    kernel, bias = train(
        task, tmp_path, 1, optimization=dataclasses.replace(SGD, weight_decay=1)
    ).model.get_weights()
    assert (kernel.mean(), bias.mean()) == pytest.approx((0.95, 1))


def test_init_from_leaves_the_last_layer_of_other_classes_whatever_its_name(tmp_path, capsys):
    def run(name, classes, **changes):
        data = samples.save_arrays(tmp_path / f"{name} data", DATA)
        samples.write(data / "classes.txt", "\n".join(classes))
        dense = tf_keras.layers.Dense
        task = Regress(lambda: sequential(dense(3, name="body"), dense(3, name="last")))
        trainer.train(task, data, tmp_path / name, Settings(1, **changes))

    run("first", "abc")
    run("second", "xyz", init_from=str(tmp_path / "first"))
    assert "Newly initialised: last/bias, last/kernel." in capsys.readouterr().err


def test_a_block_that_is_not_sealed_is_left_out_of_recomputation(tmp_path):
    class Leaky(tf_keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = tf_keras.Sequential([tf_keras.layers.Dense(3, "tanh")])
            self.outer = tf_keras.layers.Dense(3)

        def call(self, x):
            self.add_loss(tf.reduce_mean((hidden := self.inner(x)) ** 2))
            return self.outer(hidden)

    task = Regress(lambda: sequential(tf_keras.layers.Dense(3), Leaky(), tf_keras.layers.Dense(1)))
    plain, redone = (
        train(task, tmp_path / str(x), recompute=x).model.get_weights() for x in (False, True)
    )
    assert all(np.allclose(a, b, atol=1e-6) for a, b in zip(plain, redone, strict=True))


def test_jobs_leave_the_callers_generators_and_policies_as_they_were(tmp_path):
    def draws(job):
        keras.utils.set_random_seed(7)
        job()
        policies = [library.mixed_precision.global_policy().name for library in (keras, tf_keras)]
        return random.random(), np.random.rand(), float(tf.random.uniform([])), policies

    try:
        for library in (keras, tf_keras):
            library.mixed_precision.set_global_policy("mixed_bfloat16")
        expected = draws(lambda: None)
        assert draws(lambda: train(Regress(), tmp_path / "run", 1)) == expected
        assert (
            draws(lambda: trainer.export(Regress(), tmp_path / "run", tmp_path / "e")) == expected
        )
    finally:
        for library in (keras, tf_keras):
            library.mixed_precision.set_global_policy("float32")


class Annealed(tf_keras.layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight("calls", [], "float32", "zeros", trainable=False)

    def call(self, x, training=None):
        if training:
            self.calls.assign_add(1.0)
        return x / (1 + self.calls)


class Centred(tf_keras.layers.Layer):
    def build(self, shape):
        self.centre = self.add_weight("centre", [], "float32", "zeros", trainable=False)

    def call(self, x, training=None):
        if training and tf.reduce_any(x != 0):  # So that the write lies within a branch.
            self.centre.assign(tf.reduce_mean(x))
        return x - self.centre


def spectral():
    first = keras.layers.SpectralNormalization(keras.layers.Dense(5))
    return keras.Sequential([keras.Input([3]), first, keras.layers.Dense(1)])


@pytest.mark.parametrize("whole_batch", [False, True])
def test_spectral_normalisation_advances_once_a_step_as_in_keras(whole_batch):
    task, starts, data = Regress(spectral), [], line_data(8)
    task.whole_batch, task.initialize = whole_batch, lambda x: starts.append(x.get_weights())
    found = testing.weights_after(task, data, replicas=2, microbatches=2)
    plain = spectral()
    plain.set_weights(starts[0])
    plain.compile(keras.optimizers.SGD(0.01, 0.9), "mse")
    plain.fit(data["x"], data["y"], batch_size=8, epochs=3, verbose=0)
    for ours, theirs in zip(found.values(), plain.variables, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_counter_in_a_layer_counts_steps_and_not_microbatches():
    task = Regress(lambda: sequential(tf_keras.layers.Dense(1), Annealed(name="cooling")))
    assert testing.weights_after(task, line_data(), microbatches=4)["cooling/calls"] == 3


def test_a_run_names_what_sees_examples_together_and_methods_that_it_does_not_call(
    tmp_path, capsys
):
    class Own(tf_keras.Sequential):
        def train_step(self, data):
            raise AssertionError

    task = Regress(lambda: Own([tf_keras.Input([3]), Centred(name="c"), tf_keras.layers.Dense(1)]))
    trainer.train(task, line_data(), tmp_path, Settings(1, global_batch_size=16))
    printed = capsys.readouterr().err
    assert "Virtual batches of 8 examples go through the step" in printed
    assert "own `train_step` will not be called" in printed


def test_augmentation_by_numpy_is_refused(tmp_path):
    task = Regress()
    task.preprocess = lambda x, seed: (x["x"] + (0 if seed is None else np.random.rand()), x["y"])
    with pytest.raises(trainer.UserError, match=r"np\.random, which runs only once"):
        trainer.train(task, line_data(), tmp_path, Settings(1))
