"""Jobs as GPUs would run them, with CPUs for the replicas."""

import dataclasses
import runpy
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

import trainer
from data_io.sources.arrays.source import ArraySource
from tests import recipes, samples
from tests.end_to_end.test_examples import SOURCES
from tests.samples import Regress, line_data
from trainer.cluster import strategy
from trainer.engine.input.resumable_iterator import ResumableIterator
from trainer.jobs.check import gpu
from trainer.jobs.check.rehearsal import CheckFailed, Rehearsal
from trainer.jobs.setup.assembly import assemble
from trainer.jobs.setup.sources import Sources
from trainer.jobs.train import run_description
from trainer.model import graphs
from trainer.store.progress import Progress

pytestmark = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="needs the GPU kernels")
DATA = line_data(64)
ONE_GPU = dataclasses.replace(strategy.single_replica(), device="GPU", description="1 GPU replica")


def rehearsed(task, data, settings, scratch):
    rehearsal = Rehearsal(task, data, settings, str(scratch))
    rehearsal.build()
    return gpu.check_gpus(rehearsal, 2)


def with_layers(*make_layers):
    def make_model():
        middle = [make() for make in make_layers]
        return keras.Sequential(
            [keras.Input([3]), keras.layers.Dense(32), *middle, keras.layers.Dense(1)]
        )

    return Regress(make_model)


def with_function(function, name="odd"):
    return with_layers(lambda: keras.layers.Lambda(function, lambda shape: shape, name=name))


def assembled(task, cluster, stored_run=None, **settings):
    source = ArraySource.from_memory(DATA)
    settings = trainer.Settings(6, global_batch_size=8, **settings)
    return assemble(task, Sources(source, source), settings, cluster, stored_run)


@pytest.mark.parametrize(
    "name", samples.only_quick(recipes.RECIPES, "arrays.gin", "classify_small.gin")
)
def test_every_recipe_trains_and_evaluates_with_no_large_tensor_on_the_host(
    name, request, tmp_path
):
    task, settings = recipes.parsed(name, train_steps=10)
    data = request.getfixturevalue(recipes.JOBS[name][1])
    assert "no large tensor goes to the host" in rehearsed(task, data, settings, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("name", SOURCES)
def test_so_do_the_manuals_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = runpy.run_path(samples.write(tmp_path / "example.py", SOURCES[name]))
    if name == "Student":
        trainer.train(
            program["Teacher"](), program["make_data"](), "teacher_run", trainer.Settings(2)
        )
    found = rehearsed(program[name], program["make_data"](), program["SETTINGS"], tmp_path)
    assert "no large tensor goes to the host" in found


def on_the_host(x):
    with tf.device("CPU:0"):
        return tf.tanh(x)


def as_int32(x):
    return tf.cast(tf.cast(x * 9, tf.int32) + 1, tf.float32)


def gathering_bytes(x):
    return tf.cast(tf.gather(tf.cast(x, tf.uint8), tf.range(32)[::-1], axis=1), tf.float32)


def as_text(x):
    return tf.strings.to_number(tf.strings.as_string(x))


def in_a_loop(x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, as_int32(y)), (0, x))[1]


FAULTS = {
    on_the_host: r"copies float32 \[8, 32\] to the host for Tanh",
    as_int32: r"copies int32 \[8, 32\] to the host for AddV2",
    gathering_bytes: r"has GatherV2 of uint8 \[8, 32\], which has no GPU kernel",
    as_text: "has AsString of float32",
    in_a_loop: "copies int32",
}


def test_five_planted_faults_are_each_named_by_their_layer_and_line(tmp_path):
    def layer_of(function):
        def call(x):
            return x + tf.stop_gradient(function(tf.stop_gradient(x)))

        return lambda: keras.layers.Lambda(call, lambda shape: shape, name=function.__name__)

    with pytest.raises(CheckFailed) as failure:
        rehearsed(with_layers(*map(layer_of, FAULTS)), DATA, trainer.Settings(5), tmp_path)
    for function, fault in FAULTS.items():
        place = rf"the layer '{function.__name__}' \(test_gpus.py, line \d+\)"
        failure.match(f"In training and evaluation, {place} {fault}")


def test_a_batch_that_the_gpus_cannot_share_fails_the_check(tmp_path):
    with pytest.raises(trainer.UserError, match="GLOBAL_BATCH_SIZE is 33"):
        rehearsed(Regress(), DATA, trainer.Settings(5, global_batch_size=33), tmp_path)


@pytest.mark.long
def test_weights_of_two_types_are_summed_in_several_packs(tmp_path):
    wide = [lambda: keras.layers.Dense(600)] * 4
    task = with_layers(lambda: keras.layers.Dense(4, dtype="float64"), *wide)
    assert "All-reduces in each step: 5." in rehearsed(task, DATA, trainer.Settings(5), tmp_path)


class WithoutJit(keras.layers.Identity):
    def build(self, shape):
        self.supports_jit = False


@pytest.mark.parametrize(
    ("task", "cluster", "asked", "compiles"),
    [
        (with_layers(), ONE_GPU, "auto", True),
        (with_layers(), strategy.single_replica(), "auto", False),
        (with_layers(WithoutJit), ONE_GPU, "auto", False),
        (with_layers(WithoutJit), ONE_GPU, True, False),
        (with_function(lambda x: x + tf.stop_gradient(as_text(x))), ONE_GPU, "auto", False),
    ],
)
def test_xla_compiles_on_one_gpu_if_the_model_allows_it(task, cluster, asked, compiles):
    assert assembled(task, cluster, xla=asked).settings.xla is compiles


def test_a_resume_on_the_same_hardware_keeps_the_choice_of_xla():
    first = assembled(with_layers(), ONE_GPU, xla=False)
    period = run_description.new_period(
        first, Progress(), configured_values={}, examples=None, fingerprints={}
    )
    run = run_description.new_record(first, {}, [period])
    assert assembled(with_layers(), ONE_GPU, run).settings.xla is False
    run.microbatch["reason"]["on"] = "1 CPU replica"
    assert assembled(with_layers(), ONE_GPU, run).settings.xla is True


def test_xla_gives_the_same_run_with_the_same_dropout():
    def loss(xla):
        layers = keras.layers
        task = with_layers(lambda: layers.Dropout(0.5), lambda: layers.GaussianNoise(1.0))
        return assembled(task, ONE_GPU, xla=xla).trainer().train(tf.constant(4))["loss"]

    assert loss("auto") == pytest.approx(loss(False), rel=1e-5)


def test_no_batch_of_zeros_reaches_a_model_in_a_graph():
    """cuDNN's LSTM refuses a sequence that is masked throughout."""

    def refuse_zeros(x):
        if not tf.executing_eagerly():
            tf.debugging.assert_positive(tf.reduce_max(tf.abs(x)))
        return x

    two = strategy.connect(strategy.Hardware(cpu_replicas=2))
    source = ArraySource.from_memory(line_data(20))
    settings = trainer.Settings(1, global_batch_size=8, microbatch_size="auto")
    parts = assemble(with_function(refuse_zeros), Sources(source, source), settings, two)
    assert parts.evaluator().run().metrics["examples"] == 20


class OwnInput(Regress):
    def input_fn(self, context, plan):
        return tf.data.Dataset.from_tensor_slices((DATA["x"], DATA["y"])).shuffle(9).batch(4)


def test_gpus_prefetch_an_own_input_and_its_saved_state_is_still_that_of_the_last_step():
    cluster = gpu.stand_in_gpus(2)
    parts = assemble(OwnInput(), Sources(), trainer.Settings(9, global_batch_size=8), cluster)

    def iterator(step, state=None):
        return ResumableIterator(parts.training_input, parts.plan(step), cluster, state, 1)

    def features(source, step_count):
        source.allow_steps(step_count)
        batches = iter(source)
        local_results = cluster.strategy.experimental_local_results
        return [local_results(next(batches).features) for _ in range(step_count)]

    expected = features(iterator(0), 5)
    first = iterator(0)
    running = parts.trainer(dataset=first)
    for step_count in (2, 1):
        with running.running(step_count):
            running.train(tf.constant(step_count))
    np.testing.assert_array_equal(features(iterator(3, first.state()), 2), expected[3:])


class Recurrent(Regress):
    def build_model(self):
        layers = [keras.layers.Reshape((3, 1)), keras.layers.LSTM(2), keras.layers.Dense(1)]
        return keras.Sequential([keras.Input([3]), *layers])


@pytest.mark.long
def test_an_lstm_that_is_exported_beside_a_gpu_is_served_on_a_cpu(tmp_path, monkeypatch):
    trainer.train(Recurrent(), DATA, tmp_path / "run", trainer.Settings(1))
    real_devices = tf.config.list_logical_devices

    def with_a_gpu(device_type=None):
        one_more = [types.SimpleNamespace(device_type="GPU")] * (device_type in (None, "GPU"))
        return [*real_devices(device_type), *one_more]

    monkeypatch.setattr(tf.config, "list_logical_devices", with_a_gpu)
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {"ps": ["127.0.0.1:1"]}}')  # Nothing reads it.
    model = tf.function(Recurrent().build_model()).get_concrete_function(tf.TensorSpec([1, 3]))
    assert "CudnnRNNV3" in graphs.op_types(model)
    trainer.export(Recurrent(), tmp_path / "run", tmp_path / "model")
    assert b"Cudnn" not in (tmp_path / "model/saved_model.pb").read_bytes()
    assert strategy.single_replica().device == "GPU"  # So `load` allows for a GPU's rounding.
