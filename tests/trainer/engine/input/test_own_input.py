"""Tasks that override `input_fn`: to wrap the standard input, or to bring their own."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests import samples
from tests.samples import Regress, line_data, tiny_run

DATA = line_data(100)
SETTINGS = trainer.Settings(train_steps=6, global_batch_size=8, steps_per_loop=1)
WRAPPED_DETECTOR = """
from tasks.detection.task import Detection

class Wrapped(Detection):
    def input_fn(self, context, plan):
        return super().input_fn(context, plan)
"""
SHARDED = """
import tensorflow as tf
from tests.samples import Regress, line_data

class Sharded(Regress):
    def input_fn(self, context, plan):
        data = line_data(16 if plan.training else 13)
        rows = tf.data.Dataset.from_tensor_slices((data["x"], data["y"]))
        return rows.shard(context.num_input_pipelines, context.input_pipeline_id).batch(3)
"""


class Wrapping(Regress):
    def __init__(self, wrap):
        super().__init__()
        self._wrap = wrap

    def input_fn(self, context, plan):
        return self._wrap(super().input_fn(context, plan), plan)


@pytest.mark.long
def test_passing_the_standard_input_on_changes_nothing(tmp_path, capsys):
    task = Wrapping(lambda dataset, plan: dataset)
    trainer.train(task, DATA, tmp_path / "wrapped", SETTINGS)
    assert "input_fn" not in capsys.readouterr().err
    trainer.train(Regress(), DATA, tmp_path / "plain", SETTINGS)
    samples.assert_same_bits(tmp_path / "wrapped", tmp_path / "plain")
    trainer.export(task, tmp_path / "wrapped", tmp_path / "export")
    assert tf.saved_model.load(str(tmp_path / "export")).predict({"x": DATA["x"]})


@pytest.mark.long
def test_a_wrapped_detector_is_scored_and_its_steps_can_be_inspected(voc, tmp_path, lockstep):
    task = samples.write(tmp_path / "wrapped_detector.py", WRAPPED_DETECTOR)
    lockstep("train", task=task, **tiny_run("detect.gin", voc, tmp_path / "run", TRAIN_STEPS=1))
    (scored,) = samples.logged(tmp_path / "run", "validation")
    assert (scored["examples"], "ap50" in scored) == (7, True)
    assert len(lockstep("inspect", model_dir=tmp_path / "run", step=1).out.splitlines()) == 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.filter(lambda row: row.tags != 4), "0 times, and 9 of 10"),
        (lambda rows: rows.take(1).concatenate(rows), "2 times"),
    ],
    ids=["lost", "repeated"],
)
def test_a_wrapper_that_miscounts_evaluation_is_refused(tmp_path, change, message):
    def wrap(dataset, plan):
        return dataset if plan.training else change(dataset.unbatch()).batch(plan.batch_size)

    with pytest.raises(trainer.UserError, match=message):
        trainer.train(Wrapping(wrap), DATA, tmp_path, SETTINGS)


@pytest.mark.long
def test_a_wrapper_that_drops_training_examples_resumes_exactly(tmp_path):
    def wrap(dataset, plan):
        return (
            dataset.unbatch().filter(lambda r: r.tags % 3 > 0).batch(5)
            if plan.training
            else dataset
        )

    assert_resumes_exactly(Wrapping(wrap), tmp_path)


@pytest.mark.long
def test_a_wrapper_that_draws_random_numbers_resumes_exactly(tmp_path):
    def mix(batch):
        share = tf.random.uniform([])
        features = share * batch.features + (1 - share) * batch.features[::-1]
        return batch._replace(features=features)

    task = Wrapping(lambda dataset, plan: dataset.map(mix) if plan.training else dataset)
    assert_resumes_exactly(task, tmp_path)


def assert_resumes_exactly(task, folder):
    constant = trainer.Optimization(schedule="constant", warmup=0)
    for name, steps in ("whole", 6), ("resumed", 3), ("resumed", 6):
        settings = dataclasses.replace(SETTINGS, train_steps=steps, optimization=constant)
        trainer.train(task, DATA, folder / name, settings)
    samples.assert_same_bits(folder / "whole", folder / "resumed")


def test_an_export_never_leaves_out_what_a_wrapper_did_to_the_features(tmp_path, capsys):
    task = Wrapping(lambda data, plan: data.map(lambda b: b._replace(features=b.features * 9)))
    settings = dataclasses.replace(SETTINGS, train_steps=1)
    outcome = trainer.train(task, DATA, tmp_path / "run", settings)
    trainer.export(task, tmp_path / "run", tmp_path / "export")
    assert "It takes finished features" in capsys.readouterr().err
    served = tf.saved_model.load(str(tmp_path / "export"))
    answer = served.predict({"input": DATA["x"] * 9})
    np.testing.assert_allclose(answer["output"], outcome.model(DATA["x"] * 9), atol=1e-5)


@pytest.mark.long
def test_a_tasks_own_sharded_input_gives_two_workers_the_run_of_one(tmp_path, lockstep, start):
    task = samples.write(tmp_path / "sharded_task.py", SHARDED)
    bindings = {"TRAIN_STEPS": 4, "GLOBAL_BATCH_SIZE": 8, "STEPS_PER_LOOP": 1}
    flags = {"task": task, "bindings": bindings}
    job = start("launch", "--workers=2", "--", "train", model_dir=tmp_path / "two", **flags)
    lockstep("train", model_dir=tmp_path / "one", **flags)
    job.ends_with(0)
    assert samples.losses(tmp_path / "two") == pytest.approx(samples.losses(tmp_path / "one"))
    (two,), (one,) = (samples.logged(tmp_path / name, "validation") for name in ("two", "one"))
    assert (two["examples"], two["loss"]) == (13, pytest.approx(one["loss"]))
