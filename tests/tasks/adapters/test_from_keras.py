"""A compiled model trains as `fit` trains it, and scores as `evaluate` scores it."""

import dataclasses
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tasks
import trainer
from data_io.base.errors import UserError
from data_io.order import Order
from tests import samples
from trainer import testing

RNG = np.random.default_rng(0)
DATA = {
    "a": RNG.normal(size=(24, 3)),
    "b": RNG.normal(size=(24, 2)).astype(np.float32),
    "price": RNG.normal(size=(24, 1)).astype(np.float32),
    "kind": RNG.integers(0, 3, 24),
    "sample_weight": RNG.uniform(0, 2, 24).astype(np.float32),
}
PLAIN = {"x": DATA["b"], "y": DATA["price"]}
SETTINGS = trainer.Settings(train_steps=3, global_batch_size=8, data=trainer.DataOptions(holdout=0))
EITHER = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras 3", "tf_keras"])


def two_heads(library):
    layers = library.layers
    a, b = library.Input([3], name="a"), library.Input([2], name="b")
    hidden = layers.Dense(8, "tanh", kernel_regularizer="l2")(layers.Concatenate()([a, b]))
    heads = [layers.Dense(1, name="price")(hidden), layers.Dense(3, "softmax", name="kind")(hidden)]
    model = library.Model([a, b], heads)
    model.compile(
        library.optimizers.Adam(0.01, clipnorm=0.5),
        {"price": "mse", "kind": "sparse_categorical_crossentropy"},
        loss_weights={"price": 0.3, "kind": 2.0},
        metrics={"price": ["mae", library.metrics.RootMeanSquaredError()]},
        weighted_metrics={"kind": ["accuracy"]},
    )
    return model


def as_for_fit(rows):
    a, b, price, kind, weight = (values[rows] for values in DATA.values())
    return {"x": [a, b], "y": [price, kind], "sample_weight": [weight, weight]}


def with_step(library, train_step):
    def build():
        x = library.Input([2])
        kind = type("Own", (library.Model,), {"train_step": train_step})
        model = kind(x, library.layers.Dense(1)(library.layers.Dense(4, "tanh")(x)))
        model.compile(library.optimizers.SGD(0.1, 0.9), "mse")
        return model

    return build


def by_hand(model, data):
    """It knows nothing of replicas."""
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.abs(model(data[0], training=True) - data[1]) ** 3)
    weights = model.trainable_variables
    model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
    return {"loss": loss}


def order_of(data, steps=3):
    return np.asarray(Order(len(next(iter(data.values()))), 0).indexes(np.arange(8 * steps)))


def assert_same_weights(found, model):
    for ours, theirs in zip(found, model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@EITHER
def test_two_inputs_and_outputs_train_and_score_as_in_keras(library, tmp_path):
    task, some = tasks.from_keras(lambda: two_heads(library)), {n: x[:11] for n, x in DATA.items()}
    split = dataclasses.replace(SETTINGS, microbatch_size=2)
    two = trainer.Hardware(cpu_replicas=2)
    outcome = trainer.train(task, DATA, tmp_path, split, eval_data=some, hardware=two)

    library.utils.set_random_seed(0)
    model = two_heads(library)
    history = model.fit(
        **as_for_fit(order_of(DATA)), batch_size=8, shuffle=False, verbose=0
    ).history
    assert_same_weights(outcome.model.get_weights(), model)
    (logged,) = samples.logged(tmp_path)
    for name in ("loss", "price_loss", "price_mae"):
        assert logged[name] == pytest.approx(history[name][0], rel=1e-4)
    scores = model.evaluate(**as_for_fit(slice(11)), batch_size=11, return_dict=True, verbose=0)
    assert outcome.metrics == pytest.approx(scores | {"examples": 11}, rel=1e-4)


@EITHER
def test_a_step_of_its_own_is_what_trains_it_on_any_topology(library):
    build = with_step(library, by_hand)
    found = testing.weights_after(
        tasks.from_keras(build), PLAIN, SETTINGS, replicas=2, microbatches=2
    )
    library.utils.set_random_seed(0)
    model, rows = build(), order_of(PLAIN)
    model.fit(PLAIN["x"][rows], PLAIN["y"][rows], batch_size=8, shuffle=False, verbose=0)
    assert_same_weights(found.values(), model)


@EITHER
@pytest.mark.long
def test_figures_keep_their_names_whatever_the_process_built_before(library, tmp_path):
    def build():
        x = library.Input([2])
        model = library.Model(x, {name: library.layers.Dense(1, "sigmoid")(x) for name in "pq"})
        model.compile("sgd", dict.fromkeys("pq", "mse"), metrics={"p": ["AUC"], "q": ["mae"]})
        return model

    data = {"x": DATA["b"], "p": DATA["price"] > 0, "q": DATA["price"]}
    first, second = (
        trainer.train(tasks.from_keras(build), data, tmp_path / run, SETTINGS, eval_data=data)
        for run in "ab"
    )
    assert first.metrics == second.metrics
    assert sum(name.lower().endswith(("auc", "mae")) for name in second.metrics) == 2


def test_a_sequential_without_an_input_drops_the_same_units_in_any_microbatches():
    def build():
        layers = tf_keras.layers
        model = tf_keras.Sequential([layers.Dense(8), layers.Dropout(0.5), layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    whole, halves = (
        testing.weights_after(tasks.from_keras(build), PLAIN, SETTINGS, microbatches=count)
        for count in (1, 2)
    )
    for name in whole:
        np.testing.assert_allclose(whole[name], halves[name], atol=1e-6)


def twice(model, data):
    return by_hand(model, data) | by_hand(model, data)


def clipping_afterwards(model, data):
    logs = by_hand(model, data)
    model.weights[0].assign(tf.clip_by_value(model.weights[0], -1, 1))
    return logs


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (twice, "updates its weights twice"),
        (clipping_afterwards, "changes variables after"),
        (lambda model, data: {"rate": model.optimizer.learning_rate}, "`learning_rate`"),
        (lambda model, data: by_hand(model, data) and {}, "must return a dict with its 'loss'"),
    ],
)
def test_a_step_that_cannot_be_followed_is_refused(step, cause):
    with pytest.raises(UserError, match=cause):
        testing.step(tasks.from_keras(with_step(keras, step)), PLAIN, SETTINGS)


def tagger(library):
    words = library.Input([5], dtype="int32")
    vectors = library.layers.Embedding(9, 4, mask_zero=True)(words)
    model = library.Model(words, library.layers.Dense(3, "softmax")(vectors))
    model.compile("rmsprop", "sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
    return model


@pytest.mark.parametrize("library", [keras, pytest.param(tf_keras, marks=pytest.mark.long)])
def test_masks_reach_the_metrics_and_a_loss_by_token_is_taken_over_virtual_batches(
    library, tmp_path, capsys
):
    words = RNG.integers(1, 9, (24, 5)) * (np.arange(5) < RNG.integers(1, 6, (24, 1)))
    data, some = {"x": words, "y": words % 3}, {"x": words[:11], "y": words[:11] % 3}
    settings = dataclasses.replace(SETTINGS, virtual_batch_size=4)
    outcome = trainer.train(
        tasks.from_keras(lambda: tagger(library)), data, tmp_path, settings, eval_data=some
    )
    right = np.argmax(outcome.model(some["x"]), -1) == some["y"]
    assert outcome.metrics["accuracy"] == pytest.approx(right[some["x"] > 0].mean())
    assert "go through the step" in capsys.readouterr().err


def test_float16_gradients_are_scaled_while_they_are_taken():
    def tiny(model, data):
        with tf.GradientTape() as tape:
            loss = 1e-8 * tf.reduce_mean(tf.cast(model(data[0]), tf.float32))
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)
        return {"loss": loss}

    half = dataclasses.replace(SETTINGS, precision="float16")
    *_, bias = testing.step(
        tasks.from_keras(with_step(keras, tiny)), PLAIN, half
    ).gradients.values()
    assert bias == pytest.approx([1e-8], rel=0.01)


TASK_FILE = """
import keras, tasks

def build():
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dropout(0.1)]
    model = keras.Sequential([keras.Input([8, 8, 3]), *layers, keras.layers.Dense(3, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model

task = tasks.from_keras(build)
"""


@pytest.mark.long
def test_a_file_with_such_a_task_trains_on_folders_and_exports(shapes, tmp_path, lockstep):
    path, run = samples.write(tmp_path / "compiled_task.py", TASK_FILE), tmp_path / "run"
    lockstep("train", task=path, data=shapes, model_dir=run, bindings={"TRAIN_STEPS": 2})
    scores = json.loads(lockstep("evaluate", model_dir=run, json=True).out)
    assert scores["accuracy"] == samples.logged(run, "validation")[0]["accuracy"]
    lockstep("export", model_dir=run, output=tmp_path / "export")
    lockstep("predict", model=tmp_path / "export", input=shapes, output=tmp_path / "answers.jsonl")
    first = json.loads((tmp_path / "answers.jsonl").read_text().splitlines()[0])
    assert sum(first["output"]) == pytest.approx(1)


def test_fields_that_do_not_match_the_model_are_asked_for():
    data = {"left": DATA["a"], "right": DATA["b"], "y": DATA["price"]}
    with pytest.raises(UserError, match=r"left, right, y .* \(a, b\).*x=\['FIELD', 'FIELD'\]"):
        testing.step(tasks.from_keras(lambda: two_heads(keras)), data, SETTINGS)


@pytest.mark.long
def test_the_docs_model_trains_on_two_workers_as_on_one(tmp_path, lockstep, start):
    page = (samples.ROOT / "docs" / "migrating.md").read_text()
    path = samples.write(
        tmp_path / "documented_model.py", page.split("```python")[1].split("```")[0]
    )
    inputs = {"a": RNG.normal(size=(24, 4)), "b": RNG.normal(size=(24, 6))}
    data = samples.save_arrays(tmp_path / "data", inputs | {x: DATA[x] for x in ("price", "kind")})
    flags = {"task": path, "data": data, "bindings": {"TRAIN_STEPS": 6, "GLOBAL_BATCH_SIZE": 8}}
    workers = start("launch", "--workers=2", "--", "train", model_dir=tmp_path / "two", **flags)
    lockstep("train", model_dir=tmp_path / "one", **flags)
    workers.ends_with(0)
    one, two = (samples.saved(tmp_path / name) for name in ("one", "two"))
    for name in (name for name in one if name.startswith("model/")):
        np.testing.assert_allclose(one[name], two[name], atol=1e-5)
    one, two = (samples.logged(tmp_path / name, "validation")[-1] for name in ("one", "two"))
    assert two.pop("split") == one.pop("split") and two == pytest.approx(one, rel=1e-4)
