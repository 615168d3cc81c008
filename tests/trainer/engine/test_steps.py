"""The training and evaluation steps, against values that are worked out in NumPy."""

import weakref
from unittest import mock

import numpy as np
import orbit
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers

from data_io.pipeline import Batch
from data_io.sources.arrays.source import ArraySource
from tasks.models.layers import ConvNorm, Stage
from tests.samples import Regress, line_data, sequential
from trainer import Hardware, Optimization, Settings, UserError
from trainer.cluster.strategy import connect
from trainer.engine import runners
from trainer.engine.gradients import choose_gradient_method
from trainer.engine.optim import schedules
from trainer.engine.runners import Trainer
from trainer.jobs.setup.assembly import assemble
from trainer.jobs.setup.sources import Sources

DATA = line_data()


def assembled(model=None, replicas=1, data=DATA, task=None, settings=None, **optimization):
    source = ArraySource.from_memory(data)
    options = Optimization(
        **{"schedule": "constant", "warmup": 0, "learning_rate": 0.1} | optimization
    )
    chosen = Settings(
        **{"train_steps": 5, "global_batch_size": 16} | (settings or {}), optimization=options
    )
    cluster = connect(Hardware(cpu_replicas=2 if replicas == 2 else None))
    return assemble(task or Regress(model), Sources(source, source), chosen, cluster)


def weights_of(parts):
    return [variable.numpy() for variable in parts.state.network.variables.values()]


def contribution_of(parts, batch, global_batch_size):
    network = parts.state.network
    method = choose_gradient_method(parts.task, network, global_batch_size)
    return method.summation.decode(method.compute_gradients(network.objectives, batch))


def after_steps(parts, count=5):
    parts.trainer().train(tf.constant(count))
    return weights_of(parts)


def assert_close(first, second, tolerance=1e-5):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=0)


def line_gradient(kernel, bias, l2=0.0):
    error = (DATA["x"] @ kernel + bias)[:, 0] - DATA["y"]
    return [2 * DATA["x"].T @ error[:, None] / 16 + 2 * l2 * kernel, 2 * error.mean(keepdims=True)]


def test_a_microbatch_gives_its_share_of_the_gradient_and_the_loss():
    parts = assembled(
        lambda: sequential(layers.Dense(1, kernel_regularizer=tf_keras.regularizers.L2(0.3)))
    )
    kernel, bias = weights_of(parts)
    batch = Batch(DATA["x"], DATA["y"], tf.range(16, dtype=tf.int64), tf.zeros([16, 2], tf.int32))
    gradients, metrics, *_ = contribution_of(parts, batch, global_batch_size=64)
    assert_close(gradients.values(), [g / 4 for g in line_gradient(kernel, bias, l2=0.3)])
    loss = np.mean(((DATA["x"] @ kernel + bias)[:, 0] - DATA["y"]) ** 2) + 0.3 * np.sum(kernel**2)
    assert metrics["loss"].numpy() == pytest.approx(loss / 4)


def numpy_update(name, weight, gradient, slots, step, rate=0.1, decay=0.05):
    decay *= weight.ndim > 1

    def trust(direction, factor=1.0):
        return factor * np.linalg.norm(weight) / np.linalg.norm(direction) if weight.ndim > 1 else 1

    if name in ("sgd", "lars"):
        gradient = gradient + decay * weight
        slots[0] = 0.9 * slots[0] + rate * gradient * (
            trust(gradient, 0.001) if name == "lars" else 1
        )
        return weight - slots[0]
    slots[:] = 0.9 * slots[0] + 0.1 * gradient, 0.999 * slots[1] + 0.001 * gradient**2
    direction = slots[0] / (1 - 0.9**step) / (np.sqrt(slots[1] / (1 - 0.999**step)) + 1e-6)
    direction += decay * weight
    return weight - rate * direction * (trust(direction) if name == "lamb" else 1)


@pytest.mark.parametrize("name", ["sgd", "adamw", "lars", "lamb"])
def test_updates_and_averages_equal_those_worked_out_in_numpy(name):
    parts = assembled(replicas=2, optimizer=name, weight_decay=0.05, clip_norm=2.0, ema_decay=0.2)
    weights = averages = weights_of(parts)
    slots = [[0, 0], [0, 0]]
    for step in (1, 2, 3):
        gradients = line_gradient(*weights)
        norm = np.sqrt(sum(np.sum(g**2) for g in gradients))
        assert norm > 2  # So that clipping is in play.
        weights = [
            numpy_update(name, w, g * 2 / norm, s, step)
            for w, g, s in zip(weights, gradients, slots, strict=True)
        ]
        keep = min(0.2, step / (9 + step))
        averages = [keep * a + (1 - keep) * w for a, w in zip(averages, weights, strict=True)]
    assert_close(after_steps(parts, 3), weights)
    with parts.state.averaged():
        assert_close(weights_of(parts), averages)
    assert_close(weights_of(parts), weights)


def regularized():
    penalty = tf_keras.regularizers.L2(0.05)
    hidden = layers.Dense(8, "tanh", kernel_regularizer=penalty, activity_regularizer=penalty)
    return sequential(hidden, layers.Dropout(0.3), layers.Dense(1))


def topology_weights(replicas, microbatches, **settings):
    settings |= {"microbatch_size": 16 // replicas // microbatches}
    options = {"optimizer": "sgd", "clip_norm": 1.0, "weight_decay": 0.01}
    return after_steps(
        assembled(regularized, replicas, line_data(37), settings=settings, **options)
    )


@pytest.fixture(scope="module")
def reference():
    return topology_weights(1, 1)


@pytest.mark.parametrize(("replicas", "microbatches"), [(2, 1), (1, 4), (2, 2)])
def test_replicas_and_microbatches_do_not_change_the_weights(reference, replicas, microbatches):
    assert_close(topology_weights(replicas, microbatches), reference)


def test_xla_does_not_change_the_weights(reference):
    assert_close(topology_weights(1, 2, xla=True), reference)


def test_float16_skips_overflowing_steps_and_otherwise_follows_float32():
    def run(precision, replicas, microbatch):
        settings = {"precision": precision, "microbatch_size": microbatch}
        return assembled(regularized, replicas, settings=settings, optimizer="sgd", clip_norm=1.0)

    half = run("float16", 2, 4)
    scale, trainer, start = (
        half.state.variables()["loss_scale/scale"],
        half.trainer(),
        weights_of(half),
    )
    scale.assign(2.0**30)
    trainer.train(tf.constant(1))
    assert_close(weights_of(half), start, 0)
    assert scale.numpy() == 2.0**29
    scale.assign(256.0)
    trainer.train(tf.constant(3))
    full = run("float32", 1, None)
    full.trainer(step=1).train(tf.constant(3))
    assert_close(weights_of(half), weights_of(full), 2e-3)
    assert np.abs(weights_of(half)[-1] - start[-1]).max() > 0.1


def test_batch_norm_on_two_replicas_is_as_on_one_whether_synchronised_or_not():
    def run(replicas, synchronized):
        def model():
            norm = layers.BatchNormalization(synchronized=synchronized)
            return sequential(layers.Dense(4, use_bias=False), norm, layers.Dense(1))

        return after_steps(assembled(model, replicas, optimizer="sgd", learning_rate=0.02))

    for synchronized in (True, False):
        assert_close(run(2, synchronized), run(1, synchronized))


def convolutional(norm):
    def model():
        picture = [layers.Dense(32), layers.Reshape([4, 4, 2])]
        blocks = [ConvNorm(4, 3, 1, norm), Stage(4, 2, norm)]
        return sequential(*picture, *blocks, layers.Flatten(), layers.Dense(1))

    return model


def test_recomputing_changes_neither_the_weights_nor_the_running_statistics():
    def run(recompute):
        parts = assembled(
            convolutional("batch"),
            settings={"recompute": recompute},
            optimizer="sgd",
            learning_rate=0.01,
        )
        batch = Batch(
            DATA["x"], DATA["y"], tf.range(16, dtype=tf.int64), tf.zeros([16, 2], tf.int32)
        )
        graph = tf.function(lambda: contribution_of(parts, batch, 16)).get_concrete_function().graph
        return after_steps(parts), sum(op.type == "Conv2D" for op in graph.get_operations())

    (plain, once), (recomputed, twice) = run(False), run(True)
    assert (once, twice) == (3, 6)
    assert_close(recomputed, plain)


@pytest.mark.parametrize("size", [5, 1003])
@pytest.mark.parametrize("replicas", [1, 2])
def test_evaluation_counts_every_example_once(size, replicas):
    data = line_data(size)
    parts = assembled(replicas=replicas, data=data, settings={"global_batch_size": 64})
    kernel, bias = weights_of(parts)
    figures = parts.evaluator().run().metrics
    assert figures["examples"] == size
    assert figures["loss"] == pytest.approx(
        np.mean(((data["x"] @ kernel + bias)[:, 0] - data["y"]) ** 2)
    )


def test_the_step_is_traced_once(monkeypatch):
    traces, step = [], Trainer.train_step

    def counted(trainer, iterator):
        traces.append(1)
        step(trainer, iterator)

    monkeypatch.setattr(Trainer, "train_step", counted)
    parts = assembled(replicas=2, settings={"microbatch_size": 4}, ema_decay=0.9)
    trainer = parts.trainer()
    for count in (3, 1, 2):
        trainer.train(tf.constant(count))
    assert (len(traces), parts.state.step.numpy()) == (1, 6)


def test_ending_the_input_frees_its_iterator():
    trainer = assembled(replicas=1).trainer()
    trainer.train(tf.constant(1))
    iterator = weakref.ref(trainer._train_iter)
    trainer.end_input()
    assert iterator() is None


@pytest.mark.long
def test_a_stock_orbit_controller_trains_saves_and_resumes_to_the_same_weights(tmp_path):
    def controlled(steps):
        parts, seen = assembled(replicas=2), []
        state = parts.state
        saved = tf.train.Checkpoint(variables=list(state.variables().values()))
        manager = tf.train.CheckpointManager(
            saved, str(tmp_path), 1, step_counter=state.step, checkpoint_interval=10
        )
        manager.restore_or_initialize()
        orbit.Controller(
            strategy=parts.cluster.strategy,
            trainer=parts.trainer(int(state.step.numpy())),
            evaluator=parts.evaluator(),
            global_step=state.step,
            steps_per_loop=10,
            checkpoint_manager=manager,
            summary_dir=str(tmp_path),
            eval_actions=[seen.append],
        ).train_and_evaluate(train_steps=steps, eval_interval=20)
        return weights_of(parts), seen

    (_, (first,)), (resumed, (second,)) = controlled(20), controlled(40)
    assert (first["examples"], second["examples"]) == (16, 16)
    assert second["loss"] < first["loss"] / 2
    assert_close(resumed, after_steps(assembled(replicas=2), 40), tolerance=0)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.1, 1, 1, 1]),
        ("linear", [0.1, 1, 0.5, 0.01]),
        ("cosine", [0.1, 1, 0.5, (1 + np.cos(0.99 * np.pi)) / 2]),
        ("step", [0.1, 1, 0.1, 0.01]),
    ],
)
def test_schedules_warm_up_then_decay(schedule, rates):
    options = Optimization(learning_rate=1, schedule=schedule, warmup=10, drop_at=(60, 0.9))
    rate = schedules.make_schedule(options, 110)
    assert [float(rate(tf.constant(step))) for step in (0, 9, 60, 109)] == pytest.approx(
        rates, abs=1e-6
    )


@pytest.mark.parametrize("loss", [lambda t, o: tf.square(o - t), lambda t, o: tf.reduce_mean(o)])
def test_a_loss_that_is_not_one_value_an_example_is_refused(loss):
    task = Regress()
    task.losses = lambda targets, outputs: {"wrong": loss(targets, outputs)}
    with pytest.raises(UserError, match="one value per example"):
        assembled(task=task)


@pytest.mark.parametrize(("most_steps", "calls"), [(1000, 1), (3, 3)])
def test_evaluation_returns_to_the_host_once_a_loop_and_not_once_a_batch(
    monkeypatch, most_steps, calls
):
    monkeypatch.setattr(runners, "_MAX_EVAL_STEPS_PER_LOOP", most_steps)
    parts = assembled(replicas=2, settings={"global_batch_size": 2})
    evaluator, (kernel, bias) = parts.evaluator(), weights_of(parts)
    evaluator._loop = mock.Mock(wraps=evaluator._loop)
    loss = np.mean(((DATA["x"] @ kernel + bias)[:, 0] - DATA["y"]) ** 2)
    assert evaluator.run().metrics == {"examples": 16, "loss": pytest.approx(loss)}
    assert evaluator._loop.call_count == calls
