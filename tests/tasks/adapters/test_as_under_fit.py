"""What a model holds besides its weights works as under `fit`, or is refused by name."""

import dataclasses
import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tf_keras

import tasks
import trainer
from tasks.classification import ImageClassification
from tests import samples
from tests.samples import Regress, line_data

DATA = line_data(48)
SETTINGS = trainer.Settings(6, global_batch_size=8, data=trainer.DataOptions(holdout=0))
IMAGES = {
    "image": np.random.default_rng(0).integers(0, 256, (16, 8, 8, 3), "u1"),
    "label": np.arange(16) % 2,
}
BOTH = pytest.mark.parametrize("library", [keras, tf_keras])


def compiled(library, layers, optimizer="sgd"):
    model = library.Sequential(layers)
    model.compile(optimizer(model) if callable(optimizer) else optimizer, "mse")
    return model


def trained(build, data, folder, **settings):
    chosen = dataclasses.replace(SETTINGS, **settings)
    return trainer.train(tasks.from_keras(build), data, folder, chosen).model


def test_a_tables_large_ids_reach_an_integer_input_whole(tmp_path):
    def build():
        ids = keras.Input((), dtype="int64", name="user")
        model = keras.Model(ids, keras.layers.Embedding(2, 1, "zeros")(ids % 2))
        model.compile(keras.optimizers.SGD(0.5), "mse")
        return model

    ids = 2**24 + np.arange(64)
    table = pd.DataFrame({"user": ids, "y": (ids % 2).astype("f")})
    weights = trained(build, table, tmp_path / "run", train_steps=24).get_weights()[0]
    np.testing.assert_allclose(weights.ravel(), [0, 1], atol=0.01)
    with pytest.raises(trainer.UserError, match="takes it as int64"):
        trained(build, table.assign(user=ids + 0.5), tmp_path / "halves")


@BOTH
def test_variables_that_are_excluded_from_decay_stay(tmp_path, library):
    def optimizer(model):
        adamw = library.optimizers.AdamW(0.1, weight_decay=1.0)
        adamw.exclude_from_weight_decay(var_list=model.layers[0].weights)
        return adamw

    def build():
        ones = [library.layers.Dense(1, None, False, "ones") for _ in range(2)]
        return compiled(library, [library.Input([1]), *ones], optimizer)

    zeros = np.zeros((48, 1), "f")  # No gradient, so only decay acts.
    weights = trained(build, {"x": zeros, "y": zeros}, tmp_path).get_weights()
    np.testing.assert_allclose(np.ravel(weights), [1, 0.9**6], rtol=1e-5)


def test_a_model_that_sets_float16_itself_has_its_loss_scaled(tmp_path):
    def build():
        half = keras.layers.Dense(1, None, False, "zeros", dtype="mixed_float16")
        layers = [keras.Input([1]), half, keras.layers.Activation("linear", dtype="float32")]
        return compiled(keras, layers, keras.optimizers.SGD(0.05))

    data = {"x": np.ones((48, 1), "f"), "y": np.full((48, 1), 5e-8, "f")}  # Gradients underflow.
    assert trained(build, data, tmp_path).get_weights()[0].item() == pytest.approx(3e-8, rel=0.02)


@BOTH
def test_precision_applies_to_a_model_from_a_file(tmp_path, library):
    path = str(tmp_path / "model.keras")
    library.Sequential([library.Input([3]), library.layers.Dense(1)]).save(path)
    settings = dataclasses.replace(SETTINGS, train_steps=1, precision="bfloat16")
    task = Regress(lambda: library.models.load_model(path))
    model = trainer.train(task, DATA, tmp_path / "run", settings).model
    assert model.layers[0].compute_dtype == "bfloat16"


@BOTH
def test_a_stateful_rnn_is_refused_by_name(tmp_path, library):
    def build():
        rnn = library.layers.SimpleRNN(1, stateful=True, name="memory")
        return compiled(library, [library.Input([3, 1], batch_size=8), rnn])

    with pytest.raises(trainer.UserError, match="'memory' has stateful=True"):
        trained(build, DATA | {"x": DATA["x"][..., None]}, tmp_path)


def test_a_keras_3_backbone_trains_whole_in_the_shipped_classifier(tmp_path):
    made = []

    def backbone(images):
        norm, convolution = keras.layers.BatchNormalization(), keras.layers.Conv2D(4, 3)
        network = keras.Sequential([keras.Input([8, 8, 3]), convolution, norm])
        made.append((network, network.get_weights()))
        return network(images)  # One map, and not a list.

    task = ImageClassification(backbone=backbone, image_size=8)
    loss = trainer.train(task, IMAGES, tmp_path, SETTINGS, eval_data=IMAGES).metrics["loss"]
    network, before = made[0]
    assert not any(map(np.array_equal, before, network.get_weights()))
    assert trainer.evaluate(task, tmp_path, IMAGES)["loss"] == pytest.approx(loss, rel=1e-5)


def test_a_backbone_that_pools_is_refused(tmp_path):
    task = ImageClassification(backbone=tf_keras.layers.GlobalMaxPooling2D(), image_size=8)
    with pytest.raises(trainer.UserError, match="list of feature maps"):
        trainer.train(task, IMAGES, tmp_path, SETTINGS)


def test_a_layer_with_no_config_and_a_frozen_infinity_train(tmp_path):
    class Leaky:
        def __call__(self, x):
            return tf.nn.leaky_relu(x)

    class Masked(keras.Layer):
        def build(self, shape):
            self.mask = self.add_weight(shape=[2], initializer="zeros", trainable=False)
            self.mask.assign([0, -np.inf])

        def call(self, x):
            return tf.nn.softmax(x + self.mask) * x

    def model():
        return keras.Sequential([keras.Input([3]), keras.layers.Dense(2, Leaky()), Masked()])

    trainer.train(Regress(model), DATA, tmp_path, SETTINGS)
    assert -np.inf in np.concatenate(list(map(np.ravel, samples.saved(tmp_path).values())))


@pytest.mark.parametrize("inputs", [[], [keras.Input([6, 4])]], ids=["deferred", "declared"])
@pytest.mark.parametrize("batch", [None, 4], ids=["single", "batched"])
def test_a_dataset_of_sequences_counts_each_pair_once(tmp_path, inputs, batch):
    x = np.random.default_rng(0).normal(size=(16, 6, 4)).astype("f")
    pairs = tf.data.Dataset.from_tensor_slices((x, x.sum(2, keepdims=True)))
    pairs = pairs.batch(batch, drop_remainder=True) if batch else pairs

    def build():
        declared = [keras.Input(one.shape[1:]) for one in inputs]
        return compiled(keras, [*declared, keras.layers.Dense(1)])

    settings = trainer.Settings(1, global_batch_size=8)
    outcome = trainer.train(tasks.from_keras(build), pairs, tmp_path, settings, eval_data=pairs)
    assert outcome.metrics["examples"] == 16


def with_sgd():
    return compiled(keras, [keras.Input([3]), keras.layers.Dense(1)])


def optimizer_of(run):
    return json.loads((run / "run.json").read_text())["identity"]["optimizer"]


def test_a_setting_counts_as_given_at_its_default_value(tmp_path):
    trained(with_sgd, DATA, tmp_path / "given", optimization=trainer.Optimization("adamw"))
    replaced = dataclasses.replace(trainer.Optimization(), clip_norm=1.0)
    trained(with_sgd, DATA, tmp_path / "left", optimization=replaced)
    assert [optimizer_of(tmp_path / x) for x in ("given", "left")] == ["adamw", "keras SGD"]


@pytest.mark.parametrize("given", [{}, {"Optimization.optimizer": "adamw"}])
def test_a_runs_config_keeps_what_was_given_apart_from_the_defaults(tmp_path, lockstep, given):
    text = "import tasks\nfrom tests.tasks.adapters.test_as_under_fit import with_sgd\n"
    file = samples.write(
        tmp_path / f"fit{len(given)}.py", f"{text}task = tasks.from_keras(with_sgd)"
    )
    run = {"data": samples.save_arrays(tmp_path / "data", DATA), "model_dir": tmp_path / "run"}
    lockstep("train", task=file, bindings={"TRAIN_STEPS": 1} | given, **run)
    lockstep("train", gin_file=tmp_path / "run/config.gin", bindings={"TRAIN_STEPS": 2}, **run)
    assert optimizer_of(tmp_path / "run") == given.get("Optimization.optimizer", "keras SGD")
    if not given:
        printed = lockstep("train", task=file, bindings={"LEARNING_RATE": 0.1}, status=2, **run)
        assert "would not be used: learning_rate" in printed.err


@BOTH
def test_batch_norm_on_two_replicas_is_scored_as_it_is_saved(tmp_path, library):
    def model():
        norm = library.layers.BatchNormalization(momentum=0.5)
        return library.Sequential([library.Input([3]), norm, library.layers.Dense(1)])

    two = trainer.Hardware(cpu_replicas=2)
    trainer.train(Regress(model), DATA, tmp_path, SETTINGS, eval_data=DATA, hardware=two)
    (logged,) = samples.logged(tmp_path, "validation")
    assert trainer.evaluate(Regress(model), tmp_path, DATA)["loss"] == pytest.approx(logged["loss"])


def test_a_teacher_can_be_loaded_within_build_model_on_two_replicas(tmp_path):
    teacher = trainer.train(Regress(), DATA, tmp_path / "teacher", SETTINGS).model

    def student():
        loaded = trainer.load(Regress(), tmp_path / "teacher")
        loaded.trainable = False
        return samples.sequential(loaded, tf_keras.layers.Dense(1))

    two = trainer.Hardware(cpu_replicas=2)
    model = trainer.train(Regress(student), DATA, tmp_path / "run", SETTINGS, hardware=two).model
    np.testing.assert_array_equal(model.layers[0].get_weights()[0], teacher.get_weights()[0])
    assert trainer.evaluate(Regress(student), tmp_path / "run", DATA)["examples"] == 48
