"""A step equals a plain loop over its virtual batches, on any topology."""

import dataclasses
import functools
import signal
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tasks
import trainer
from tests import samples, two_workers
from tests import virtual_batches as jobs
from tests.samples import Regress, only_quick
from tests.virtual_batches import DATA, SGD, by_the_definition
from trainer import Settings, UserError, testing
from trainer.engine.input.feeding import for_host
from trainer.jobs.setup.virtual_batches import default_size

SETTINGS = Settings(10, global_batch_size=16, virtual_batch_size=4, optimization=SGD)
BITWISE = Settings(
    24,
    global_batch_size=16,
    virtual_batch_size=4,
    bitwise=True,
    steps_per_loop=4,
    checkpoint_every=4,
    optimization=trainer.Optimization("adamw", 0.02, ema_decay=0.9, clip_norm=1.0),
)


class Centered(tf_keras.layers.Layer):
    """Looks across the batch and the replicas, and keeps a statistic and a count of calls."""

    def build(self, shape):
        self.center = self.add_weight("center", shape[1:], initializer="zeros", trainable=False)
        self.calls = self.add_weight("calls", [], initializer="zeros", trainable=False)

    def call(self, rows, training=None):
        if training:
            self.center.assign(0.5 * self.center + 0.5 * tf.reduce_mean(rows, 0))
            self.calls.assign_add(1.0)
            rows += tf.distribute.get_replica_context().all_reduce("mean", tf.reduce_mean(rows))
        return rows - self.center + tf.reverse(rows, [0]) / 9


def compiled(library, loss):
    def build():
        model = jobs.with_batch_norm_and_dropout(library)
        model.compile(library.optimizers.SGD(jobs.RATE), loss)
        return model

    return tasks.from_keras(build)


def rmse(true, predicted):
    return tf.sqrt(tf.reduce_mean(tf.square(tf.reshape(true, [-1, 1]) - predicted)))


def small(*layers):
    return Regress(lambda: samples.sequential(*(make() for make in layers)))


TASKS = {
    "tf_keras": lambda: Regress(lambda: jobs.with_batch_norm_and_dropout(tf_keras)),
    "Keras 3": lambda: Regress(lambda: jobs.with_batch_norm_and_dropout(keras)),
    "a compiled model": lambda: compiled(keras, "mse"),
    "a compiled RMSE": lambda: compiled(tf_keras, rmse),
    "a layer of one's own": lambda: small(Centered, lambda: tf_keras.layers.Dense(1)),
    "noise around BatchNorm": lambda: small(
        *[lambda: tf_keras.layers.GaussianNoise(1.0), tf_keras.layers.BatchNormalization] * 2,
        lambda: tf_keras.layers.Dense(1),
    ),
    "renorm": lambda: small(
        lambda: tf_keras.layers.BatchNormalization(renorm=True), lambda: tf_keras.layers.Dense(1)
    ),
}


@functools.cache
def defined_weights(name, size):
    settings = dataclasses.replace(SETTINGS, virtual_batch_size=size)
    return by_the_definition(testing._assemble_copy(TASKS[name](), DATA, settings), steps=10)


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-5, rtol=1e-5, err_msg=name)


CASES = [  # The task, the virtual batch, the replicas and the microbatches.
    (name, *topology)
    for name in TASKS
    for topology in [(4, 1, 1), (4, 2, 2), (4, 1, 2), (8, 2, 2), (16, 2, 1)]
    if topology[0] <= 4
    or name in ("tf_keras", "Keras 3", "a compiled model", "noise around BatchNorm")
]
QUICK = [
    ("tf_keras", 4, 1, 1),
    ("Keras 3", 8, 2, 2),
    ("a compiled model", 16, 2, 1),
    ("noise around BatchNorm", 16, 2, 1),
    ("a layer of one's own", 4, 2, 2),
]


@pytest.mark.parametrize("case", only_quick(CASES, *QUICK), ids=str)
def test_any_topology_gives_the_weights_and_statistics_of_a_plain_loop(case):
    name, size, replicas, microbatches = case
    settings = dataclasses.replace(SETTINGS, virtual_batch_size=size)
    actual = testing.weights_after(
        TASKS[name](), DATA, settings, steps=10, replicas=replicas, microbatches=microbatches
    )
    assert_close(actual, defined_weights(name, size))


@pytest.mark.parametrize(
    "option", only_quick(["whole on each replica", "xla", "bitwise"], "bitwise")
)
def test_replicas_that_repeat_each_others_work_count_it_once(option):
    name = "a layer of one's own" if option == "whole on each replica" else "tf_keras"
    chosen = {option: True} if option in ("xla", "bitwise") else {}
    settings = dataclasses.replace(SETTINGS, virtual_batch_size=16, **chosen)
    opened = testing.open_sources(task := TASKS[name](), DATA, None, settings)
    parts = testing.assemble(task, opened, settings, trainer.connect(trainer.Hardware(2)))
    assert parts.layout.copies == 2
    parts.trainer().train(tf.constant(10))
    assert_close(testing._weights_of(parts), defined_weights(name, 16))


def test_an_embedding_that_is_clipped_slice_by_slice_is_the_same_in_microbatches():
    def build():
        layers = [
            tf_keras.layers.Embedding(5, 2),
            tf_keras.layers.Flatten(),
            tf_keras.layers.Dense(1),
        ]
        model = tf_keras.Sequential([tf_keras.Input([3], dtype="int64"), *layers])
        model.compile(tf_keras.optimizers.SGD(1.0, clipnorm=0.01), "mse")
        return model

    data, settings = DATA | {"x": (DATA["x"] > 0).astype(int)}, Settings(3, global_batch_size=16)
    whole, divided = (
        testing.weights_after(tasks.from_keras(build), data, settings, microbatches=count)
        for count in (1, 2)
    )
    assert_close(whole, divided)


def test_a_model_that_never_looks_across_examples_is_not_divided():
    parts = testing._assemble_copy(Regress(), DATA, SETTINGS)
    assert (parts.layout, parts.microbatch_size) == (None, 16)


def test_batch_norm_alone_needs_no_loop_over_virtual_batches():
    for name in ("tf_keras", "a compiled model"):
        assert testing._assemble_copy(TASKS[name](), DATA, SETTINGS).microbatch_size == 16


@pytest.mark.long
@pytest.mark.parametrize("size", [4, 16])
def test_workers_and_four_replicas_mix_and_normalize_the_same_examples(tmp_path, size):
    settings = dataclasses.replace(SETTINGS, virtual_batch_size=size)
    jobs.train(tmp_path / "one", settings)
    statuses, logs = two_workers.run(jobs.train_as_a_worker, tmp_path / "workers", settings)
    assert statuses == [0, 0], logs
    assert two_workers.run_alone(jobs.train, str(tmp_path / "four"), settings, 4) == 0
    for other in ("workers", "four"):
        for name, expected in samples.saved(tmp_path / "one").items():
            actual = samples.saved(tmp_path / other)[name]
            np.testing.assert_allclose(actual, expected, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("steps", only_quick([24, 200], 24))
def test_bitwise_runs_are_equal_through_a_kill_and_a_resume_on_other_hardware(tmp_path, steps):
    settings = dataclasses.replace(BITWISE, train_steps=steps)
    whole, broken = str(tmp_path / "whole"), str(tmp_path / "broken")
    assert two_workers.run_alone(jobs.train_on_one_core, whole, settings) == 0
    assert two_workers.run_alone(jobs.train, broken, settings, 4, 12) == -signal.SIGKILL
    statuses, logs = two_workers.run(jobs.train_as_a_worker, broken, settings)
    assert statuses == [0, 0] and "Resuming" in logs[0], logs
    samples.assert_same_bits(whole, broken)
    assert samples.losses(whole) == samples.losses(broken)
    scores = [samples.logged(run, "validation")[-1]["loss"] for run in (whole, broken)]
    assert scores[0] == scores[1]


def test_bitwise_features_do_not_depend_on_the_examples_that_are_read_with_them():
    class Logarithms(Regress):
        vectorized = True

        def preprocess(self, example, seed):
            return tf.math.log1p(tf.exp(example["x"])), example["y"]

    parts = testing._assemble_copy(Logarithms(), DATA, BITWISE)
    plan = dataclasses.replace(parts.plan(), layout=None, batch_size=1)

    def features(hosts):
        contexts = [tf.distribute.InputContext(hosts, host, hosts) for host in range(hosts)]
        shards = [for_host(parts.task, each, plan).take(70 // hosts) for each in contexts]
        return {int(row.tags[0]): row.features.numpy().tobytes() for s in shards for row in s}

    assert features(1) == features(7)


def test_bitwise_is_refused_if_tensorflow_has_started_with_other_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda: 7)
    with pytest.raises(UserError, match=r"already started with 7.*TF_NUM_INTRAOP_THREADS=2"):
        jobs.train(tmp_path, BITWISE)


def test_a_gradient_beyond_the_range_of_bitwise_sums_is_not_finite():
    data = DATA | {"y": DATA["y"] * 1e9}
    step = testing.step(Regress(), data, BITWISE)
    assert all(np.isnan(gradient).all() for gradient in step.gradients.values())
    assert step.loss == pytest.approx(testing.step(Regress(), data, SETTINGS).loss, rel=1e-6)


@pytest.mark.parametrize("as_dataset", only_quick([False, True], False))
def test_a_loss_of_the_batch_is_evaluated_as_keras_does_on_any_replicas(tmp_path, as_dataset):
    rows = {name: values[:11] for name, values in samples.line_data(83).items()}
    data, validation = DATA, rows
    if as_dataset:
        pairs = [(arrays["x"], arrays["y"]) for arrays in (data, validation)]
        data, validation = (tf.data.Dataset.from_tensor_slices(pair).batch(3) for pair in pairs)
    settings = dataclasses.replace(
        SETTINGS, train_steps=2, optimization=trainer.Optimization(), microbatch_size=8
    )
    task = TASKS["a compiled RMSE"]
    outcome = trainer.train(task(), data, tmp_path, settings, eval_data=validation)
    predicted = outcome.model(rows["x"])
    by_batch = [rmse(rows["y"][n : n + 4], predicted[n : n + 4]) for n in (0, 4, 8)]
    expected = pytest.approx(np.average(by_batch, weights=[4, 4, 3]), rel=1e-5)
    assert outcome.metrics["loss"] == expected
    two = trainer.Hardware(cpu_replicas=2)
    assert trainer.evaluate(task(), tmp_path, validation, hardware=two)["loss"] == expected


class CenteredInInference(tf_keras.layers.Layer):
    def call(self, rows, training=False):
        return rows if training else rows - tf.reduce_mean(rows, axis=0)


MIXING_IN_INFERENCE = {
    "tf_keras": lambda: Regress(lambda: jobs.as_in_pix2pix(tf_keras)),
    "Keras 3": lambda: Regress(lambda: jobs.as_in_pix2pix(keras)),
    "a compiled model": lambda: tasks.from_keras(lambda: jobs.as_in_pix2pix(keras)),
    "only in inference": lambda: small(CenteredInInference, lambda: tf_keras.layers.Dense(1)),
}


@pytest.mark.parametrize("name", only_quick(MIXING_IN_INFERENCE, "tf_keras"))
def test_a_model_that_mixes_examples_in_inference_is_scored_and_served_in_virtual_batches(
    tmp_path, name
):
    rows = {name: values[:10] for name, values in samples.line_data(83).items()}
    settings = dataclasses.replace(SETTINGS, train_steps=2, optimization=trainer.Optimization())
    task = MIXING_IN_INFERENCE[name]
    outcome = trainer.train(task(), DATA, tmp_path, settings, eval_data=rows)
    predicted = np.concatenate([outcome.model(rows["x"][n : n + 4]) for n in (0, 4, 8)])
    expected = pytest.approx(np.mean((predicted.ravel() - rows["y"]) ** 2), rel=1e-5)
    assert outcome.metrics["loss"] == expected
    two = trainer.Hardware(cpu_replicas=2)
    assert trainer.evaluate(task(), tmp_path, rows, hardware=two)["loss"] == expected

    trainer.export(task(), tmp_path, tmp_path / "export")
    export = tf.saved_model.load(tmp_path / "export")
    (served,) = export.predict({"x": rows["x"]}).values()
    np.testing.assert_allclose(served, predicted, rtol=1e-5, atol=1e-6)
    assert [spec.shape.as_list() for spec in export.signatures["serving_default"].outputs] == [
        [None, 1]
    ]


def test_evaluation_may_have_other_targets_and_outputs_than_training(tmp_path):
    class WithAuxiliaryOutput(tf_keras.layers.Layer):
        def call(self, rows, training=False):
            return {"main": rows[:, 0], **({"auxiliary": rows[:, 1]} if training else {})}

    class DeepSupervision(Regress):
        def preprocess(self, example, seed):
            names = ["main"] if seed is None else ["main", "auxiliary"]
            return example["x"], dict.fromkeys(names, example["y"])

        def losses(self, targets, outputs):
            return {"squared": sum(tf.square(outputs[name] - targets[name]) for name in targets)}

    layers = tf_keras.layers

    class Model(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.body = [layers.Dropout(0.1), layers.Dense(2), WithAuxiliaryOutput()]

        def call(self, rows):
            return functools.reduce(lambda values, layer: layer(values), self.body, rows)

    settings = dataclasses.replace(SETTINGS, train_steps=2)
    outcome = trainer.train(DeepSupervision(Model), DATA, tmp_path, settings, eval_data=DATA)
    expected = np.mean((outcome.model(DATA["x"])["main"] - DATA["y"]) ** 2)
    assert outcome.metrics["loss"] == pytest.approx(expected, rel=1e-5)


def test_the_default_depends_on_the_global_batch_alone():
    sizes = {1: 1, 4: 4, 8: 8, 12: 6, 22: 11, 32: 8, 37: 37, 64: 8, 100: 10, 128: 16, 4096: 32}
    assert {size: default_size(size) for size in sizes} == sizes


def test_a_microbatch_that_cannot_hold_a_virtual_batch_is_refused_with_the_binding(tmp_path):
    too_small = dataclasses.replace(SETTINGS, microbatch_size=2)
    with pytest.raises(UserError, match=r"MICROBATCH_SIZE = 4, or .*=VIRTUAL_BATCH_SIZE=2"):
        jobs.train(tmp_path, too_small)
    with pytest.raises(UserError, match="does not divide GLOBAL_BATCH_SIZE 16"):
        jobs.train(tmp_path, dataclasses.replace(SETTINGS, virtual_batch_size=5))


def test_a_virtual_batch_is_shared_only_by_a_number_of_replicas_that_divides_it():
    planner = testing._assemble_copy(TASKS["tf_keras"](), DATA, SETTINGS).microbatch_planner
    eight = types.SimpleNamespace(replicas=8, hosts=1)
    settings = Settings(global_batch_size=96, virtual_batch_size=12)
    assert list(dataclasses.replace(planner, cluster=eight, settings=settings).options()) == [
        3,
        6,
        12,
    ]


@pytest.mark.long
def test_a_run_keeps_its_virtual_batch(tmp_path, capsys):
    jobs.train(tmp_path, dataclasses.replace(SETTINGS, train_steps=1))
    with pytest.raises(UserError, match="This run has VIRTUAL_BATCH_SIZE = 4"):
        jobs.train(tmp_path, dataclasses.replace(SETTINGS, virtual_batch_size=8))
    capsys.readouterr()
    jobs.train(tmp_path, dataclasses.replace(SETTINGS, train_steps=2, virtual_batch_size=None))
    assert "Virtual batches of 4 examples" in capsys.readouterr().err


def test_a_queue_of_examples_is_never_averaged():
    class Queue(tf_keras.layers.Layer):
        def build(self, shape):
            self.rows = self.add_weight("rows", [64, 3], initializer="zeros", trainable=False)

        def call(self, rows):
            self.rows.scatter_nd_update(tf.range(len(rows))[:, None], rows)
            return rows

    with pytest.raises(UserError, match=r"queue .* --gin_bindings=VIRTUAL_BATCH_SIZE=16"):
        testing.step(small(Queue, lambda: tf_keras.layers.Dense(1)), DATA, SETTINGS)
