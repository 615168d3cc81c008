"""A run knows its data by content, wherever that lies and whatever happens to it."""

import json
import os
import shutil

import numpy as np
import pytest

import trainer
from tests import samples
from tests.samples import tiny_run
from trainer.cli import config
from trainer.jobs.setup import sources


@pytest.fixture
def scored(lockstep):
    def run(model_dir, **flags):
        found = json.loads(lockstep("evaluate", model_dir=model_dir, json=True, **flags).out)
        return found["examples"], found["trained_on"], found["scored"], found["loss"]

    return run


def test_a_copy_of_the_data_is_scored_on_what_was_held_out(arrays, tmp_path, lockstep, scored):
    data, run = shutil.copytree(arrays, tmp_path / "data"), tmp_path / "run"
    lockstep("train", **tiny_run("arrays.gin", data, run, TRAIN_STEPS=2))
    loss = pytest.approx(samples.logged(run, "validation")[0]["loss"])
    moved = data.rename(tmp_path / "moved")
    assert "has moved, pass --data" in lockstep("evaluate", model_dir=run, status=2).err
    np.save(moved / "unused.npy", np.arange(600))
    assert scored(run, data=moved) == (60, 0, "the run's validation data", loss)
    assert scored(run, data=moved, split="train")[:3] == (600, 540, f"all of {moved}")


def test_an_evaluation_says_how_much_of_it_was_trained_on(finished, tmp_path, lockstep, scored):
    old, new = samples.planted(600), samples.planted(25, seed=1)
    mixed = {name: np.concatenate([new[name], old[name], old[name]]) for name in old}
    data = samples.save_arrays(tmp_path / "mixed", mixed | {"x1": np.float64(mixed["x1"])})
    assert scored(finished, data=data)[:2] == (1225, 1080)
    lockstep("pack", input=data, output=tmp_path / "packed", holdout=0)
    printed = lockstep("evaluate", model_dir=finished, data=tmp_path / "packed").out
    assert "It was trained on 1,080 of them." in printed


def test_an_image_is_known_when_renamed_relabelled_and_shrunk(
    classifier, shapes, tmp_path, lockstep, scored
):
    samples.write(tmp_path / "new/blue/a.jpg", (shapes / "train/=green/1.jpeg").read_bytes())
    samples.write(tmp_path / "new/blue/b.jpg", (shapes / "validation/blue/1.jpeg").read_bytes())
    lockstep("pack", input=tmp_path / "new", output=tmp_path / "small", max_side=9, holdout=0)
    assert scored(classifier / "run", data=tmp_path / "small")[:2] == (2, 1)


def test_validation_that_copies_training_or_is_replaced_is_noticed(
    arrays, tmp_path, lockstep, scored
):
    copy, run = shutil.copytree(arrays, tmp_path / "copy"), tmp_path / "run"
    printed = lockstep(
        "train", eval_data=copy, **tiny_run("arrays.gin", arrays, run, TRAIN_STEPS=2)
    )
    assert "600 of the 600 validation examples are in the training data" in printed.err
    assert "600 of them trained on" in (run / "report.html").read_text()
    samples.save_arrays(copy, samples.planted(30, seed=2))
    assert "is not what chose the best" in lockstep("evaluate", model_dir=run, status=2).err
    assert scored(run, data=copy)[:3] == (30, 0, f"all of {copy}")


def test_arrays_in_memory_are_scored_whole_unless_a_split_is_named(tmp_path):
    data, settings = samples.line_data(100), trainer.Settings(train_steps=1)
    trainer.train(samples.Regress(), data, tmp_path, settings)
    found = [trainer.evaluate(samples.Regress(), tmp_path, data, split=x) for x in (None, "val")]
    assert [(x["examples"], x["trained_on"]) for x in found] == [(100, 90), (10, 0)]


def test_what_the_starting_weights_were_trained_on_counts(
    finished, arrays, tmp_path, lockstep, scored
):
    line = tiny_run("arrays.gin", arrays, tmp_path, **{"Settings.init_from": str(finished)})
    lockstep("train", holdout=0.5, **line)
    assert scored(tmp_path)[:2] == (300, 240)


def test_tasks_with_other_inputs_hold_out_the_same_rows(arrays):
    def held(inputs):
        parsed = config.parse(["arrays.gin"], [f"INPUTS={inputs}"])
        return sources.open_sources(
            parsed.task(), arrays, None, parsed.settings()
        ).held_out.indexes.tolist()

    assert held(["x1"]) == held(["x2"]) != []


@pytest.mark.parametrize("change", ["rewritten", "cut"])
def test_an_array_that_changes_under_a_run_stops_it(tmp_path, lockstep, at_step, change):
    data = samples.save_arrays(tmp_path / "data", samples.planted(5000))
    rewrite = {
        "rewritten": lambda: np.save(data / "x2.npy", samples.planted(5000, seed=1)["x2"]),
        "cut": lambda: os.truncate(data / "x2.npy", 200),
    }
    at_step(500, rewrite[change])
    endless = {"TRAIN_STEPS": 10**5, "STEPS_PER_LOOP": 500, "CHECKPOINT_EVERY": 500}
    run = tiny_run("arrays.gin", data, tmp_path / "run", GLOBAL_BATCH_SIZE=256, **endless)
    assert "x2.npy was written to while it was in use" in lockstep("train", status=2, **run).err
