"""A run knows what its task did, so an edit that changes that is refused or recorded."""

import dataclasses
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tasks
import trainer
from tests import samples
from tests.samples import Regress, line_data

DATA = line_data(60)
SGD = trainer.Optimization("sgd", 0.05, "constant", warmup=0)
SETTINGS = trainer.Settings(4, global_batch_size=8, eval_every=2, optimization=SGD)
LONGER = dataclasses.replace(SETTINGS, train_steps=8)


def edited(**members):
    return type("Regress", (Regress,), members)()


def scaling(function):
    return edited(preprocess=lambda self, example, seed: (function(example["x"]), example["y"]))


def with_loss(function, name="squared"):
    return edited(losses=lambda self, targets, outputs: {name: function(outputs[:, 0] - targets)})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    trainer.train(Regress(), DATA, folder := tmp_path_factory.mktemp("behaviour"), SETTINGS)
    return folder


@pytest.mark.parametrize(
    ("task", "part"),
    [
        (scaling(lambda x: x * 1.004), "preprocess"),
        (scaling(lambda x: tf.clip_by_value(x, -500, 500)), "preprocess"),
        (with_loss(tf.abs), "losses"),
        (edited(postprocess=lambda self, outputs: {"output": tf.nn.relu(outputs)}), "postprocess"),
    ],
)
def test_an_edit_is_refused_by_evaluate_and_export(run, tmp_path, task, part):
    with pytest.raises(trainer.UserError, match=f"Regress's {part} gave other results"):
        trainer.evaluate(task, run, DATA)
    with pytest.raises(trainer.UserError, match=f"Regress's {part} gave other results"):
        trainer.export(task, run, tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    "task",
    [
        scaling(lambda x: x / 3 * 3),
        with_loss(lambda error: error * error, "renamed"),
        edited(metrics=lambda self, targets, outputs: {"new": targets}),
        edited(preprocess=lambda self, row, seed: (row["x"] + (seed is not None) * 0.1, row["y"])),
    ],
    ids=["arithmetic", "a term's name", "a metric", "augmentation"],
)
def test_an_edit_that_changes_no_score_passes(run, task):
    assert trainer.evaluate(task, run, DATA)["loss"] == pytest.approx(
        trainer.evaluate(Regress(), run, DATA)["loss"], rel=1e-5
    )


def test_a_resume_with_another_loss_is_recorded_and_chooses_its_best_afresh(tmp_path, capsys):
    first = trainer.train(Regress(), DATA, tmp_path, SETTINGS)
    larger = with_loss(lambda error: 1000 * error**2)
    with pytest.raises(trainer.UserError, match="the task's losses: it gives other results"):
        trainer.train(larger, DATA, tmp_path, SETTINGS)  # No step is left for it.
    second = trainer.train(larger, DATA, tmp_path, LONGER)
    assert "the task's losses: it gives other results" in capsys.readouterr().err
    assert second.best_step > 4
    assert second.metrics["loss"] > first.metrics["loss"]
    assert trainer.evaluate(larger, tmp_path, DATA)["step"] == second.best_step
    assert [x["after"] for x in json.loads((tmp_path / "run.json").read_text())["history"]] == [
        0,
        4,
    ]


def test_a_checkpoint_keeps_the_preprocess_that_it_was_trained_with(tmp_path, capsys):
    class Scaled(Regress):
        def __init__(self, unit):
            super().__init__()
            self.unit = unit

        def preprocess(self, example, seed):
            return example["x"] * self.unit, example["y"]

    trainer.train(Scaled(1), DATA, tmp_path, SETTINGS)
    trainer.train(Scaled(2), DATA, tmp_path, LONGER)
    assert "Scaled.unit: was 1, now 2" in capsys.readouterr().err
    assert trainer.evaluate(Scaled(1), tmp_path, DATA, checkpoint=4)["step"] == 4
    with pytest.raises(trainer.UserError, match="preprocess gave other results"):
        trainer.evaluate(Scaled(2), tmp_path, DATA, checkpoint=4)


def test_a_new_postprocess_is_recorded_without_another_step(tmp_path):
    trainer.train(Regress(), DATA, tmp_path / "run", SETTINGS)
    task = edited(postprocess=lambda self, outputs: {"sign": tf.sign(outputs)})
    assert trainer.train(task, DATA, tmp_path / "run", SETTINGS).step == 4
    trainer.export(task, tmp_path / "run", tmp_path / "model")
    served = tf.saved_model.load(str(tmp_path / "model"))
    assert list(served.predict({"x": DATA["x"]})) == ["sign"]


def test_an_edit_that_only_real_examples_show_is_refused(tmp_path):
    x = (DATA["x"] * [0, 1, 1] + [0.5, 0, 0]).astype("f")
    data = samples.save_arrays(tmp_path / "data", DATA | {"x": x})
    trainer.train(Regress(), data, tmp_path / "run", SETTINGS)
    shifted = scaling(lambda x: tf.where(x == 0.5, 0.0, x))
    with pytest.raises(trainer.UserError, match="preprocess gave other results"):
        trainer.export(shifted, tmp_path / "run", tmp_path / "model")


def test_another_compiled_loss_or_regularizer_is_noticed(tmp_path):
    def task(loss, penalty):
        def build():
            dense = keras.layers.Dense(1, kernel_regularizer=keras.regularizers.L2(penalty))
            model = keras.Sequential([keras.Input([3]), dense])
            model.compile("sgd", loss)
            return model

        return tasks.from_keras(build)

    trainer.train(task("mse", 1e-4), DATA, tmp_path, trainer.Settings(2))
    for other in task("mae", 1e-4), task("mse", 2e-4):
        with pytest.raises(trainer.UserError, match="losses gave other results"):
            trainer.evaluate(other, tmp_path, DATA)


IDS = {"x": 1000 + np.arange(64)[:, None] % 4, "y": (np.arange(64) % 4).astype("f")}


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_an_adapted_vocabulary_is_the_runs_own_and_is_exported(tmp_path, library):
    corpus = [1000] * 4 + [1001] * 3 + [1002] * 2 + [1003]

    def build():
        (lookup := library.layers.IntegerLookup()).adapt(corpus)
        layers = [lookup, library.layers.Embedding(5, 1), library.layers.Flatten()]
        model = library.Sequential([library.Input([1], dtype="int64"), *layers])
        model.compile(library.optimizers.SGD(1.0), "mse")
        return model

    trainer.train(
        tasks.from_keras(build), IDS, tmp_path / "run", trainer.Settings(30), eval_data=IDS
    )
    corpus += [1003] * 9  # The same ids would now get other rows.
    assert trainer.evaluate(tasks.from_keras(build), tmp_path / "run", IDS)["loss"] < 1e-4
    trainer.export(tasks.from_keras(build), tmp_path / "run", tmp_path / "model")
    served = tf.saved_model.load(str(tmp_path / "model"))
    np.testing.assert_allclose(served.predict({"x": IDS["x"]})["output"][:, 0], IDS["y"], atol=0.01)


def test_layers_that_a_task_adapts_for_preprocess_are_restored(tmp_path):
    class Adapting(Regress):
        def __init__(self, sample):
            super().__init__()
            self.scale = keras.layers.Normalization()
            self.scale.adapt(sample)

        def preprocess(self, example, seed):
            return self.scale(example["x"][None])[0], example["y"]

    loss = trainer.train(Adapting(DATA["x"]), DATA, tmp_path, SETTINGS).metrics["loss"]
    scored = trainer.evaluate(Adapting(DATA["x"][:2] * 9), tmp_path, DATA, split="validation")
    assert scored["loss"] == pytest.approx(loss)


def test_a_table_with_other_contents_is_refused(tmp_path):
    def task(keys):
        class Lookup(keras.Layer):
            def build(self, shape):
                pairs = tf.lookup.KeyValueTensorInitializer(tf.constant(keys, tf.int64), [1.0, 2.0])
                with tf.init_scope():
                    self.table = tf.lookup.StaticHashTable(pairs, 0.0)

            def call(self, ids):
                return self.table.lookup(ids)

        return Regress(
            lambda: keras.Sequential(
                [keras.Input([1], dtype="int64"), Lookup(), keras.layers.Dense(1)]
            )
        )

    trainer.train(task([1000, 1001]), IDS, tmp_path, SETTINGS)
    with pytest.raises(trainer.UserError, match="lookup tables: was"):
        trainer.evaluate(task([1001, 1000]), tmp_path, IDS)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_normalization_uses_the_statistics_that_were_restored(tmp_path, library):
    def task(sample):
        def model():
            (scale := library.layers.Normalization()).adapt(sample)
            return library.Sequential([library.Input([3]), scale, library.layers.Dense(1)])

        return Regress(model)

    loss = trainer.train(task(DATA["x"]), DATA, tmp_path / "run", SETTINGS).metrics["loss"]
    stale = task(DATA["x"][:2] * 9)
    scored = trainer.evaluate(stale, tmp_path / "run", DATA, split="validation")
    still = dataclasses.replace(SGD, learning_rate=0.0)
    settings = trainer.Settings(1, optimization=still, init_from=tmp_path / "run")
    started = trainer.train(stale, DATA, tmp_path / "next", settings)
    assert [scored["loss"], started.metrics["loss"]] == pytest.approx([loss, loss])


@pytest.mark.parametrize("is_in_task", [True, False], ids=["in the task", "in the model"])
@pytest.mark.long
def test_weights_from_another_run_come_with_its_vocabulary(tmp_path, is_in_task):
    class Words(Regress):
        def __init__(self, corpus):
            super().__init__()
            self.corpus = corpus
            self.lookup = self.adapted() if is_in_task else tf.identity

        def adapted(self):
            (lookup := keras.layers.IntegerLookup()).adapt(self.corpus)
            return lookup

        def preprocess(self, example, seed):
            return self.lookup(example["x"]), example["y"]

        def build_model(self):
            lookup = [] if is_in_task else [self.adapted()]
            layers = [*lookup, keras.layers.Embedding(9, 1), keras.layers.Flatten()]
            return keras.Sequential([keras.Input([1], dtype="int64"), *layers])

    first = trainer.train(
        Words([1000, 1001, 1002, 1003]), IDS, tmp_path / "a", LONGER, eval_data=IDS
    )
    still = dataclasses.replace(SGD, learning_rate=0.0)
    settings = trainer.Settings(1, optimization=still, init_from=tmp_path / "a")
    other = [1000, 1000, 1002, 1002, 1001, 1003, 7]
    second = trainer.train(Words(other), IDS, tmp_path / "b", settings, eval_data=IDS)
    scored = trainer.evaluate(Words(other), tmp_path / "b", IDS)
    assert [second.metrics["loss"], scored["loss"]] == pytest.approx([first.metrics["loss"]] * 2)
