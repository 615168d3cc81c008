"""Nothing here depends on this machine's speed. `benchmarks.diagnosis` checks real measurements."""

import json
import time

import pytest
import tensorflow as tf

from data_io.base.graphs import without_autotuning
from data_io.pipeline import blank_batch
from data_io.sources.arrays.source import ArraySource
from tests import samples
from trainer import Settings
from trainer.cli import config
from trainer.cluster import strategy
from trainer.engine.run_log import LoopSeconds, WorkerUsage
from trainer.jobs.diagnose import formatting, timing
from trainer.jobs.diagnose.bench import Bench
from trainer.jobs.setup.assembly import assemble
from trainer.jobs.setup.sources import Sources
from trainer.reporting.log import ChiefLog, FlopCounts

FAST = 1e6


@pytest.fixture
def diagnose(shapes, lockstep, monkeypatch):
    """Diagnoses a simulated machine, given the rate of each input thread and of the step."""

    def run(preprocess, step, **flags):
        def input_rate(plan):
            return preprocess * plan.options.map_parallelism

        def step_rate(bench):
            return step * (64 / bench.assembly.task.image_size) ** 2

        monkeypatch.setattr(timing, "reading_rate", lambda *_: FAST)
        monkeypatch.setattr(timing, "dataset_speed", lambda *_: timing.Speed(FAST, 0))
        monkeypatch.setattr(
            Bench,
            "input_speed",
            lambda _, plan, time_fraction=1: timing.Speed(input_rate(plan), 0.01),
        )
        monkeypatch.setattr(Bench, "step_rate", step_rate)
        monkeypatch.setattr(
            Bench, "training_rate", lambda b, plan: min(input_rate(plan), step_rate(b))
        )
        recipe = "classify_small.gin"
        bindings = samples.TINY[recipe] | {"IMAGE_SIZE": 64, "InputOptions.map_parallelism": 1}
        printed = lockstep(
            "diagnose", gin_file=recipe, data=shapes, json=True, bindings=bindings, **flags
        )
        return json.loads(printed.out)

    return run


def test_a_slow_transform_is_named_and_its_remedy_can_be_pasted(diagnose, tmp_path):
    found = diagnose(preprocess=20, step=60, target=1000, write_gin=tmp_path / "fast.gin")
    assert (found["verdict"], found["examples_per_second"]) == ("input-bound", 20)
    assert [stage["name"] for stage in found["stages"] if stage["bottleneck"]] == ["augment"]
    assert (found["advice"][0]["name"], found["advice"][0]["gain"]) == ("map parallelism", 3)
    assert config.parse([str(tmp_path / "fast.gin")], []).settings().input.map_parallelism >= 4
    assert "Feeding 1,000 examples/s takes 10 cores" in formatting.format_diagnosis(found)


def test_a_heavy_model_is_compute_bound_and_gets_its_tasks_advice(diagnose):
    found = diagnose(preprocess=1000, step=10)
    assert found["verdict"] == "compute-bound"
    assert [(x["binding"], x["gain"]) for x in found["advice"]] == [("IMAGE_SIZE = 32", 4)]


def test_all_the_time_that_a_step_waits_for_its_batch_is_counted():
    source = ArraySource.from_memory(samples.line_data())
    settings = Settings(train_steps=3, global_batch_size=2)
    assembly = assemble(samples.Regress(), Sources(source), settings, strategy.single_replica())

    def late(batch):
        with tf.control_dependencies([tf.numpy_function(lambda: time.sleep(0.1), [], [])]):
            return tf.nest.map_structure(tf.identity, batch)

    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False  # So each is made only on request.
    batches = tf.data.Dataset.from_tensors(blank_batch(assembly.spec, 2)).repeat().map(late)
    trainer = assembly.trainer(dataset=without_autotuning(batches.with_options(options)))
    trainer.train(tf.constant(3))
    assert trainer.summary.input_wait_seconds >= 0.3


def test_a_run_that_waits_for_input_logs_it_and_says_so_once(tmp_path, capsys):
    log = ChiefLog(str(tmp_path), 0, 4, 8, False, 0.0, FlopCounts(None, None))
    for step in range(1, 5):
        metrics = {"max_loss": 1.0, "max_loss_step": step}
        usage = {"": WorkerUsage(10, 0.6, None)}
        log.train(step, metrics, 8, LoopSeconds(10, 0, input_wait=6), usage)
    log.close()
    assert capsys.readouterr().err.count("waits for input 60% of the time") == 1
    assert [line["input_wait"] for line in samples.logged(tmp_path)] == [0.6] * 4
