"""`replay` shows a step as the run had it."""

import dataclasses
import functools
import json
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tasks
import trainer
from tests import samples, two_workers
from tests.samples import Regress, line_data, sequential
from tests.trainer.engine.spikes.test_spikes import SETTINGS, SGD, with_bad_example
from tests.virtual_batches import as_in_pix2pix
from trainer.errors import Diverged, RunFailed
from trainer.store.checkpoints import Checkpoints

EACH_STEP = dataclasses.replace(SETTINGS, steps_per_loop=1)


def one_bad_example_in_many():
    data = line_data(100_000)
    data["y"][61_803] = 5000
    return data


def train_on_many(index, folder):
    settings = trainer.Settings(
        epochs=1, global_batch_size=500, checkpoint_every=64, optimization=SGD
    )
    trainer.train(Regress(), one_bad_example_in_many(), folder, settings)


def test_one_bad_example_in_100_000_is_found_in_a_run_of_two_workers(tmp_path):
    statuses, logs = two_workers.run(train_on_many, run := tmp_path / "run")
    assert statuses == [0, 0], logs
    worst = max(samples.logged(run), key=lambda line: line["max_loss"])
    before = samples.contents(run)
    result = trainer.replay(Regress(), run, worst["max_loss_step"], data=one_bad_example_in_many())
    assert result.examples[0].index == 61_803
    assert result.loss == pytest.approx(worst["max_loss"], rel=1e-5)
    assert result.gradient_norm == pytest.approx(worst["max_gradient_norm"], rel=1e-4)
    assert samples.contents(run) == before


def test_each_examples_terms_and_the_gradient_are_those_worked_out_by_hand(tmp_path):
    class TwoTerms(Regress):
        def losses(self, targets, outputs):
            errors = outputs[:, 0] - targets
            return {"squared": errors**2, "weighted": tasks.Weighted(errors, targets**2)}

    data, settings = line_data(96), dataclasses.replace(SETTINGS, keep_every=6, microbatch_size=4)
    trainer.train(TwoTerms(), data, tmp_path, settings)
    result = trainer.replay(TwoTerms(), tmp_path, 7, data=data)

    saved = Checkpoints(str(tmp_path)).read(6).values
    rows = [example.index for example in result.examples]
    x, y = data["x"][rows], data["y"][rows]
    errors = x @ saved["model/dense/kernel"][:, 0] + saved["model/dense/bias"] - y
    weights = y**2 / np.mean(y**2)
    for name, expected in (("squared", errors**2), ("weighted", errors * weights)):
        np.testing.assert_allclose([x.terms[name] for x in result.examples], expected, rtol=1e-4)
    losses = [example.loss for example in result.examples]
    assert losses == sorted(losses, reverse=True)
    gradient = np.c_[x, np.ones(8)].T @ (2 * errors + weights) / 8
    assert result.gradient_norm_by_layer == {"dense": pytest.approx(np.linalg.norm(gradient), 1e-4)}
    assert result.first_nonfinite_op is None


def noisy():
    layers = tf_keras.layers
    hidden = [layers.Dense(4, kernel_regularizer="l2"), layers.BatchNormalization()]
    return sequential(*hidden, layers.Dropout(0.3), layers.GaussianNoise(0.1), layers.Dense(1))


class Contrast(Regress):
    whole_batch = True

    def losses(self, targets, outputs):
        return {"spread": tf.square(outputs[:, 0] - tf.reduce_max(outputs) - targets)}


class InTurn(Regress):
    in_turn = True

    def objectives(self, model):
        return {
            name: tasks.Objective(["squared"], layer)
            for name, layer in zip("ab", model.layers, strict=True)
        }


def compiled():
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05), "mse")
    return model


KINDS = {
    "random and normalized": lambda: Regress(noisy),
    "whole batch": Contrast,
    "in turn": lambda: InTurn(
        lambda: sequential(tf_keras.layers.Dense(2), tf_keras.layers.Dense(1))
    ),
    "compiled": lambda: tasks.from_keras(compiled),
}


@pytest.mark.parametrize("kind", samples.only_quick(KINDS, "random and normalized"))
def test_a_step_from_other_hardware_has_its_logged_loss_and_norm(tmp_path, kind):
    data = line_data(96)
    settings = dataclasses.replace(EACH_STEP, virtual_batch_size=4)
    if kind == "compiled":
        settings = dataclasses.replace(settings, optimization=trainer.Optimization())
    elif kind == "random and normalized":
        with_group = dataclasses.replace(SGD, groups=[trainer.Group("dense_1", frozen=True)])
        settings = dataclasses.replace(settings, optimization=with_group)
    trainer.train(KINDS[kind](), data, tmp_path, settings, hardware=trainer.Hardware(2))
    result = trainer.replay(KINDS[kind](), tmp_path, 5, data=data, eager=True)
    line = samples.logged(tmp_path)[4]
    assert result.loss == pytest.approx(line["loss"], rel=1e-4)
    assert np.mean([example.loss for example in result.examples]) == pytest.approx(
        line["loss"], 1e-4
    )
    assert result.gradient_norm == pytest.approx(line["max_gradient_norm"], rel=1e-4)


@pytest.mark.long
def test_a_compiled_models_examples_are_scored_with_the_moving_statistics(tmp_path):
    data = line_data(96)
    settings = dataclasses.replace(EACH_STEP, optimization=trainer.Optimization(), keep_every=4)
    task = functools.partial(tasks.from_keras, lambda: as_in_pix2pix(keras))
    trainer.train(task(), data, tmp_path, settings)
    *norm_weights, kernel, bias = trainer.load(task(), tmp_path, checkpoint=4).get_weights()
    scale, offset, mean, variance = norm_weights
    normalized = (data["x"] - mean) / np.sqrt(variance + 1e-3) * scale + offset
    losses = ((normalized @ kernel + bias)[:, 0] - data["y"]) ** 2
    examples = trainer.replay(task(), tmp_path, 5, data=data).examples
    assert [x.loss for x in examples] == pytest.approx([losses[x.index] for x in examples], 1e-4)


def test_it_follows_changes_of_settings_and_the_rates_that_hooks_set(tmp_path):
    def slow_down(event):
        if event.kind == "loop" and event.step in (2, 7):
            event.scale_learning_rate(0.5)

    data = line_data(96)
    trainer.train(
        Regress(), data, tmp_path, dataclasses.replace(EACH_STEP, train_steps=4), hooks=[slow_down]
    )
    faster = dataclasses.replace(SGD, learning_rate=0.3, groups=[trainer.Group("bias", rate=0.1)])
    trainer.train(
        Regress(),
        data,
        tmp_path,
        dataclasses.replace(EACH_STEP, optimization=faster),
        hooks=[slow_down],
    )
    for path in tmp_path.glob("checkpoints/ckpt-4.*"):
        path.unlink()
    assert trainer.replay(Regress(), tmp_path, 10, data=data).loss == samples.losses(tmp_path)[10]

    class Edited(Regress):
        def losses(self, targets, outputs):
            return {"squared": tf.abs(outputs[:, 0] - targets)}

    class Restarted(Regress):
        def initialize(self, model):
            model.set_weights([np.full((3, 1), 9.0), np.zeros(1)])

    Edited.__name__ = Restarted.__name__ = "Regress"
    with pytest.raises(trainer.UserError, match="losses gave other results"):
        trainer.replay(Edited(), tmp_path, 3, data=data)
    with pytest.raises(trainer.UserError, match="began with other values of dense/kernel"):
        trainer.replay(Restarted(), tmp_path, 3, data=data)
    log = tmp_path / "metrics.jsonl"
    log.write_text(log.read_text().replace('"loss": ', '"loss": 9', 1))
    with pytest.raises(RunFailed, match=r"The steps do not repeat\. At step 1 the loss"):
        trainer.replay(Regress(), tmp_path, 3, data=data)
    with pytest.raises(trainer.UserError, match=r"has no step 13\. Give one from 1 to 12"):
        trainer.replay(Regress(), tmp_path, 13, data=data)


TASK_FILE = """
import tensorflow as tf
import tf_keras

from tasks import Task


class Rooted(Task):
    def preprocess(self, example, seed):
        if tf.executing_eagerly():
            breakpoint(example["y"])
        return example["x"], example["y"]

    def build_model(self):
        return tf_keras.Sequential([tf_keras.Input([3]), tf_keras.layers.Dense(1)])

    def losses(self, targets, outputs):
        if not tf.executing_eagerly() or outputs.shape[0] == 8:
            breakpoint(targets)
        return {"squared": tf.square(outputs[:, 0] - tf.sqrt(targets + 50))}
"""


def test_the_command_names_the_op_and_stops_at_a_breakpoint_only_with_values(
    tmp_path, lockstep, monkeypatch
):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", stops.append)
    data, row = with_bad_example(-60)
    run = tmp_path / "my run; x"
    flags = {"task": samples.write(tmp_path / "rooted.py", TASK_FILE), "holdout": 0}
    bindings = {"TRAIN_STEPS": 12, "GLOBAL_BATCH_SIZE": 8}
    data = samples.save_arrays(tmp_path / "data", data)
    printed = lockstep("train", data=data, model_dir=run, bindings=bindings, status=1, **flags)
    assert f"lockstep replay --model_dir='{run}' --step=7" in printed.err

    stops.clear()
    result = json.loads(lockstep("replay", model_dir=run, step=7, json=True, eager=True).out)
    assert (result["loss"], result["examples"][0]["index"]) == (None, row)
    assert (
        "Sqrt gives NaN, in the forward pass of the step (rooted.py, line 20)"
        in result["first_nonfinite_op"]
    )
    assert (float(stops[0]), len(stops)) == (-60, 8 + 1)
    assert -60 in stops[-1].numpy()


@pytest.mark.long
def test_a_gradient_that_is_not_finite_is_followed_into_the_backward_pass(tmp_path):
    class Kinked(Regress):
        def losses(self, targets, outputs):
            return {"root": tf.sqrt(tf.nn.relu(targets) * tf.square(outputs[:, 0]))}

    data = line_data(96)
    data["y"] = np.abs(data["y"]) * (np.arange(96) > 0)
    with pytest.raises(Diverged, match="The gradient is not finite") as failure:
        trainer.train(Kinked(), data, tmp_path, SETTINGS)
    result = trainer.replay(
        Kinked(), tmp_path, int(str(failure.value).rpartition("=")[2]), data=data
    )
    assert "SqrtGrad gives an infinity, in the backward pass" in result.first_nonfinite_op


@pytest.mark.long
def test_an_optimizer_object_gets_back_the_rate_that_it_had(tmp_path):
    data = line_data(96)
    for steps, rate in ((4, 0.1), (8, 0.01)):
        optimization = trainer.Optimization(keras.optimizers.Adam(rate))
        settings = dataclasses.replace(EACH_STEP, train_steps=steps, optimization=optimization)
        trainer.train(Regress(), data, tmp_path, settings)
    result = trainer.replay(Regress(), tmp_path, 3, data=data, settings=settings)
    assert result.loss == pytest.approx(samples.losses(tmp_path)[3])
    with pytest.raises(trainer.UserError, match="pass the `settings` that it then had"):
        trainer.replay(Regress(), tmp_path, 3, data=data)
