"""Other libraries' optimizers, schedules, groups and sparse gradients."""

import dataclasses
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from official.modeling.optimization import lamb, lars, legacy_adamw, lr_schedule

import trainer
from tests import samples
from tests.samples import Regress, line_data
from tests.trainer.engine.test_steps import assembled
from trainer import Group, Optimization, testing
from trainer.engine.optim import optimizers, schedules
from trainer.store.metrics import read_lines

DATA = line_data(8)  # One batch, so that `fit` sees the same at each step.
PLAIN = Optimization("sgd", 0.1, "constant", 0, momentum=0).with_given(())


def settings(options=PLAIN, steps=6, **changes):
    options = dataclasses.replace(options, **changes)
    return dataclasses.replace(testing.SMALL, train_steps=steps, optimization=options)


def model_of(library):
    bounded = library.layers.Dense(1, kernel_constraint=library.constraints.MinMaxNorm(0, 0.5, 0.5))
    return library.Sequential([library.Input([3]), library.layers.Dense(4, "tanh"), bounded])


def sparing_biases(library):
    falling = library.optimizers.schedules.ExponentialDecay(0.05, 2, 0.5)
    made = library.optimizers.AdamW(falling, weight_decay=0.3, beta_2=0.9, global_clipnorm=1.0)
    made.exclude_from_weight_decay(var_names=["bias"])
    return made


def garden_schedule():
    return lr_schedule.LinearWarmup(lr_schedule.CosineDecayWithOffset(0, 0.05, 6), 2, 0.01)


OBJECTS = {
    "keras AdamW": (keras, lambda: sparing_biases(keras)),
    "keras RMSprop": (keras, lambda: keras.optimizers.RMSprop(0.02, momentum=0.5, centered=True)),
    "tf_keras AdamW": (tf_keras, lambda: sparing_biases(tf_keras)),
    "legacy Nadam": (tf_keras, lambda: tf_keras.optimizers.legacy.Nadam(0.02, clipnorm=0.5)),
    "garden LARS": (
        tf_keras,
        lambda: lars.LARS(0.1, 0.9, 0.1, 0.1, exclude_from_weight_decay=["bias"]),
    ),
    "garden LAMB": (tf_keras, lambda: lamb.LAMB(0.05, exclude_from_layer_adaptation=["bias"])),
    "garden AdamW": (
        tf_keras,
        lambda: legacy_adamw.AdamWeightDecay(0.05, weight_decay_rate=0.3, gradient_clip_norm=0.1),
    ),
}


@pytest.mark.parametrize("name", samples.only_quick(OBJECTS, "keras AdamW"))
def test_an_optimizer_object_on_two_replicas_equals_fit_and_resumes(name):
    library, make = OBJECTS[name]
    task, chosen = Regress(lambda: model_of(library)), settings(Optimization(make()))
    starts = []
    task.initialize = lambda model: starts.append(model.get_weights())
    found = testing.weights_after(task, DATA, chosen, steps=6, replicas=2, microbatches=2)
    plain = model_of(library)
    plain.set_weights(starts[0])
    plain.compile(make(), "mse")
    plain.fit(DATA["x"], DATA["y"], batch_size=8, epochs=6, verbose=0)
    for ours, theirs, start in zip(found.values(), plain.get_weights(), starts[0], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
        assert np.abs(ours - start).max() > 1e-3
    testing.assert_resumes_exactly(task, DATA, chosen)


@pytest.mark.parametrize(
    ("library", "optimizer"),
    [
        (keras, tf_keras.optimizers.Adam),
        pytest.param(tf_keras, keras.optimizers.Adam, marks=pytest.mark.long),
        pytest.param(keras, lamb.LAMB, marks=pytest.mark.long),
    ],
)
def test_an_optimizer_trains_a_model_of_the_other_keras_in_float16(library, optimizer):
    def after(precision):
        chosen = dataclasses.replace(
            settings(Optimization(lambda: optimizer(0.01))), precision=precision
        )
        task = Regress(lambda: model_of(library))
        data = DATA | {"y": DATA["y"] / 10}  # Or the first loss scale would overflow.
        return np.concatenate(
            [*map(np.ravel, testing.weights_after(task, data, chosen, replicas=2).values())]
        )

    np.testing.assert_allclose(after("float16"), after("float32"), atol=2e-3)


@pytest.mark.long
def test_gin_names_any_optimizer_and_its_run_resumes_from_its_own_config(
    lockstep, arrays, tmp_path
):
    lines = [
        "Optimization.optimizer = @keras.optimizers.Lion()",
        "Lion.learning_rate = @keras.optimizers.schedules.CosineDecay()",
        "CosineDecay.initial_learning_rate = 0.01",
        "CosineDecay.decay_steps = 8",
        "Optimization.groups = [@biases/Group()]",
        "biases/Group.variables = 'bias'",
        "biases/Group.rate = 2",
        "run.hooks = [@ReduceOnPlateau()]",
    ]
    run = samples.tiny_run("arrays.gin", arrays, tmp_path / "run", TRAIN_STEPS=4)
    lockstep("train", *(f"--gin_bindings={line}" for line in lines), **run)
    again = {"gin_file": tmp_path / "run/config.gin", "bindings": {"TRAIN_STEPS": 5}}
    assert "Resuming after step 4" in lockstep("train", **run | again).err
    rates = [x["learning_rate"] for x in read_lines(str(tmp_path / "run")) if x["split"] == "train"]
    assert rates[-1] == pytest.approx(0.005)
    other = "--gin_bindings=Optimization.optimizer = @tf_keras.optimizers.SGD()"
    assert "was keras Lion, now tf_keras SGD" in lockstep("train", other, **run, status=2).err
    lockstep("evaluate", model_dir=tmp_path / "run")


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"learning_rate": lambda step: 0.5 if step < 5 else 1 / step}, [0.5, 0.2, 0.1]),
        ({"schedule": lambda step: math.cos(step / 10)}, [1, math.cos(0.5), math.cos(1)]),
        (
            {"schedule": tf_keras.optimizers.schedules.PiecewiseConstantDecay([5], [1.0, 0.5])},
            [1, 1, 0.5],
        ),
        ({"schedule": lr_schedule.DirectPowerDecay(1.0, -1.0)}, [1, 0.2, 0.1]),
        ({"schedule": "linear", "final_learning_rate": 0.2}, [1, 0.8, 0.6]),
        ({"schedule": "cosine", "final_learning_rate": 0.2}, [1, 0.6 + 0.4 * 0.5**0.5, 0.6]),
        ({"schedule": "step", "drop_at": (2, 7), "final_learning_rate": 0.05}, [1, 0.1, 0.05]),
    ],
)
def test_a_schedule_may_be_any_function_of_the_step(options, rates):
    rate = schedules.make_schedule(Optimization(**{"learning_rate": 1, "warmup": 0} | options), 20)
    assert [float(rate(tf.constant(step, tf.int64))) for step in (0, 5, 10)] == pytest.approx(rates)


def test_beta_2_and_epsilon_reach_adamw():
    ours = settings(optimizer="adamw", momentum=0.8, beta_2=0.5, epsilon=0.1)
    theirs = settings(Optimization(keras.optimizers.Adam(0.1, 0.8, 0.5, 0.1)))
    first, second = (testing.weights_after(Regress(), DATA, x) for x in (ours, theirs))
    np.testing.assert_allclose(first["dense/kernel"], second["dense/kernel"], atol=1e-6)


def test_groups_have_their_own_rate_decay_and_freezing_by_step():
    groups = [
        Group("kernel", frozen=True, until=2),
        Group("kernel", rate=0.5),
        Group("bias", weight_decay=0.3, until=0.5),
    ]
    chosen = settings(groups=groups, weight_decay=0.1, clip_norm=4.0)
    kernel, bias = testing.step(Regress(), DATA, chosen).weights.values()
    for step in range(6):
        error = (DATA["x"] @ kernel + bias)[:, 0] - DATA["y"]
        slopes = 2 * DATA["x"].T @ error[:, None] / 8 * (step >= 2), 2 * error.mean(keepdims=True)
        clip = min(1, 4 / np.sqrt(sum((x**2).sum() for x in slopes)))
        kernel = kernel - 0.05 * (step >= 2) * (clip * slopes[0] + 0.1 * kernel)
        bias = bias - 0.1 * (clip * slopes[1] + 0.3 * (step < 3) * bias)
    found = testing.weights_after(Regress(), DATA, chosen, steps=6, replicas=2)
    np.testing.assert_allclose(found["dense/kernel"], kernel, atol=1e-6)
    np.testing.assert_allclose(found["dense/bias"], bias, atol=1e-6)


@pytest.mark.long
def test_thawing_at_a_resume_equals_thawing_at_that_step(tmp_path):
    def train(folder, steps, *groups):
        trainer.train(
            Regress(),
            DATA,
            tmp_path / folder,
            settings(steps=steps, optimizer="adamw", groups=groups),
        )

    train("planned", 6, Group("kernel", frozen=True, until=3))
    train("resumed", 3, Group("kernel", frozen=True))
    train("resumed", 6)
    samples.assert_same_bits(tmp_path / "planned", tmp_path / "resumed")


def test_the_gradient_norm_is_logged_before_clipping():
    parts = assembled(replicas=2, data=line_data(16), clip_norm=0.01)
    step = testing.step(
        Regress(), line_data(16), dataclasses.replace(testing.SMALL, global_batch_size=16)
    )
    norm = np.sqrt(sum((x**2).sum() for x in step.gradients.values()))
    assert parts.trainer().train(tf.constant(1))["gradient_norm"] == pytest.approx(norm)


@pytest.mark.parametrize(
    ("options", "is_sparse"),
    [
        ({"clip_norm": 1.0}, True),
        ({"optimizer": lambda: keras.optimizers.Adagrad(0.1)}, True),
        ({"momentum": 0.9}, False),
        ({"weight_decay": 0.1}, False),
        ({"optimizer": "adamw", "momentum": 0.9}, False),
    ],
)
def test_an_embedding_keeps_its_sparse_gradient_where_that_changes_nothing(
    monkeypatch, options, is_sparse
):
    def noting(optimizer, pairs):
        applied.extend(x for x, table in pairs if table.shape[0] == 40_000)
        apply(optimizer, pairs)

    def model():
        table = keras.layers.Embedding(40_000, 2)
        return keras.Sequential([keras.Input([3], dtype="int64"), table, keras.layers.Flatten()])

    data = {"x": np.random.default_rng(0).integers(0, 30, (24, 3)), "y": line_data(24)["y"]}
    chosen, apply, applied = settings(**options), optimizers.apply_summed_gradients, []
    monkeypatch.setattr(optimizers, "apply_summed_gradients", noting)
    sparse, dense = (
        testing.weights_after(Regress(model), data, chosen, replicas=2, microbatches=count)
        for count in (1, 2)
    )
    np.testing.assert_allclose(*sparse.values(), *dense.values(), atol=1e-5)
    assert isinstance(applied[0], tf.IndexedSlices) == is_sparse


def used():
    optimizer = keras.optimizers.Adam()
    optimizer.build([keras.Variable([1.0])])
    return optimizer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": used}, "state from earlier training"),
        ({"optimizer": lambda: keras.optimizers.SGD(use_ema=True)}, "set Optimization.ema_decay"),
        ({"optimizer": lambda: keras.optimizers.SGD(gradient_accumulation_steps=2)}, "MICROBATCH"),
        ({"optimizer": lambda: "adam"}, "str is not an optimizer"),
        ({"learning_rate": lambda step: [0.1][step]}, "fails at step 1 .IndexError"),
        ({"groups": [Group("encoder")]}, "Their names are: dense/kernel, dense/bias"),
        ({"groups": [Group(weight_decay=0)], "optimizer": "lamb"}, "decays weights itself"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(trainer.UserError, match=message):
        testing.step(Regress(), DATA, settings(**options))


def test_settings_that_an_optimizer_object_replaces_are_refused():
    with pytest.raises(trainer.UserError, match=r"not be used: learning_rate, weight_decay\."):
        assembled(optimizer=keras.optimizers.SGD, weight_decay=0.1)


def test_an_optimizer_that_counts_in_python_is_refused():
    chosen = settings(Optimization(tf_keras.optimizers.Nadam()))
    with pytest.raises(trainer.UserError, match="Nadam keeps _u_product_counter in Python"):
        testing.weights_after(Regress(), DATA, chosen, replicas=2)
