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
from trainer.store.record import RunRecord

ORDERS = {"OUTPUTS": ["y1"], "TRAIN_STEPS": 2}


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
    line = tiny_run("arrays.gin", arrays, run, TRAIN_STEPS=2)
    refusal = lockstep("train", eval_data=copy, status=2, **line).err
    assert "All 600 validation examples are trained on too" in refusal
    printed = lockstep("train", eval_data=copy, score_trained_examples=True, **line)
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
    printed = lockstep("train", holdout=0.5, **line).err
    assert "240 more validation examples are trained on too, and are not scored" in printed
    assert scored(tmp_path)[:2] == (60, 0)


def test_copies_of_training_rows_are_not_scored_wherever_the_data_moves(tmp_path, lockstep, scored):
    rows, run = samples.orders(400), tmp_path / "run"
    for name, part in ("train", rows[:300]), ("val", rows[280:350]), ("test", rows[290:]):
        samples.write(tmp_path / f"data/{name}.csv", part.to_csv(index=False))
    lockstep("train", **tiny_run("arrays.gin", tmp_path / "data", run, **ORDERS))
    assert samples.logged(run, "validation")[-1]["examples"] == 50
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    (run / "trained_on.npz").unlink()
    assert scored(run, data=moved)[:3] == (50, 0, "the run's validation data")
    test = f"the test split of {moved}, without 10 that were trained on"
    assert scored(run, data=moved, split="test")[:3] == (100, 0, test)


@pytest.mark.long
def test_groups_that_were_found_hold_through_a_resume_and_a_move(tmp_path, lockstep):
    rows, run = samples.orders(40), tmp_path / "run"
    rows = rows.assign(kind="é", patient=range(100, 140)).loc[rows.index.repeat(4)]
    rows.assign(visit=np.arange(160) % 4).to_csv(tmp_path / "a.csv", index=False, encoding="cp1252")
    line = tiny_run("arrays.gin", tmp_path / "a.csv", run, **ORDERS)
    printed = lockstep("train", encoding="cp1252", **line).err
    assert "Validating on whole groups of 'patient'" in printed
    assert "patient" not in RunRecord.load(str(run)).schema.fields
    (run / "trained_on.npz").unlink()
    line = tiny_run("arrays.gin", tmp_path / "a.csv", run, **ORDERS | {"TRAIN_STEPS": 4})
    assert "Resuming after step 2" in lockstep("train", encoding="cp1252", **line).err
    moved = (tmp_path / "a.csv").rename(tmp_path / "b.csv")
    results = json.loads(lockstep("evaluate", model_dir=run, data=moved, json=True).out)
    assert (results["examples"], results["groups"]) == (16, 4)


@pytest.mark.long
def test_a_resume_keeps_the_holdout_without_its_flag(table, tmp_path, lockstep):
    lockstep("train", holdout_by="day", **tiny_run("arrays.gin", table, tmp_path, **ORDERS))
    line = tiny_run("arrays.gin", table, tmp_path, **ORDERS | {"TRAIN_STEPS": 4})
    assert "Validating on the latest rows by 'day'" in lockstep("train", **line).err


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
