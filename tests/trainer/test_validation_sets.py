"""Several validation sets are scored apart, and one of them picks the best checkpoint."""

import json

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests import samples
from tests.samples import Regress, line_data, tiny_run
from trainer import validation_sets

SGD = trainer.Optimization("sgd", 0.05, "constant", warmup=0, momentum=0.0)


def test_each_set_has_its_own_score_and_monitor_says_which_picks_the_best(tmp_path):
    data = line_data(90)
    train, near, far = (
        {k: v[start : start + 30] for k, v in data.items()} for start in (0, 30, 60)
    )
    far["y"] = -far["y"]  # Training makes it worse.
    near = {name: np.concatenate([near[name], train[name][:4]]) for name in near}
    sets, seen = {"near": near, "far": far}, []
    settings = trainer.Settings(
        6, global_batch_size=8, eval_every=2, keep_every=6, optimization=SGD, monitor="min:far/loss"
    )
    hooks = [trainer.After("evaluation", lambda event: seen.append(dict(event)))]
    outcome = trainer.train(Regress(), train, tmp_path, settings, eval_data=sets, hooks=hooks)
    assert outcome.best_step == 2

    saved = samples.saved(tmp_path)
    for name, count in (("near", 30), ("far", 30)):  # The copies of training examples are left out.
        x, y = sets[name]["x"][:count], sets[name]["y"][:count]
        loss = np.mean((x @ saved["model/dense/kernel"][:, 0] + saved["model/dense/bias"] - y) ** 2)
        lines = samples.logged(tmp_path, f"validation/{name}")
        assert [(line["step"], line["examples"]) for line in lines] == [(2, 30), (4, 30), (6, 30)]
        assert lines[-1]["loss"] == seen[-1][f"{name}/loss"] == pytest.approx(loss, rel=1e-5)
        assert f"&#9679; validation/{name}" in (tmp_path / "report.html").read_text()
    assert seen[-1]["loss"] == seen[-1]["far/loss"]

    with pytest.raises(trainer.UserError, match=r"'near' .* in memory. Pass that one set"):
        trainer.evaluate(Regress(), tmp_path, split="validation/near")
    with pytest.raises(trainer.UserError, match="To score the data that you gave, give no split"):
        trainer.evaluate(Regress(), tmp_path, near, split="validation/near")


def test_the_command_takes_names_and_evaluates_each_set_again(
    arrays, tmp_path, lockstep, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["a", "year=2024"], 1):
        samples.save_arrays(tmp_path / name, samples.planted(20 * seed, seed))
    run = tiny_run("arrays.gin", arrays, "run", TRAIN_STEPS=2)
    assert (
        "a name of its own"
        in lockstep("train", "--eval_data=x=a", eval_data="year=2024", status=2, **run).err
    )
    lockstep("train", "--eval_data=day=a", eval_data="night=year=2024", **run)
    assert "Best validation/day" in (tmp_path / "run" / "report.html").read_text()

    scored = json.loads(
        lockstep("evaluate", model_dir="run", split="validation/night", json=True).out
    )
    assert scored["loss"] == pytest.approx(samples.logged("run", "validation/night")[0]["loss"])
    assert (scored["examples"], scored["chose_checkpoint"]) == (40, False)


@pytest.mark.long
def test_datasets_can_be_named_too_and_a_resume_logs_each_step_once(tmp_path):
    train, a, b = (tf.data.Dataset.from_tensor_slices(line_data(rows)) for rows in (32, 5, 7))
    for steps in (2, 4):
        settings = trainer.Settings(steps, global_batch_size=8, eval_every=2, optimization=SGD)
        trainer.train(Regress(), train, tmp_path, settings, eval_data={"a": a, "b": b})
    table = trainer.history(tmp_path).query("split != 'train'")
    assert table[["step", "split", "examples"]].values.tolist() == [
        [step, f"validation/{name}", count]
        for step in (2, 4)
        for name, count in (("a", 5), ("b", 7))
    ]


def test_a_dict_of_arrays_is_one_set_and_a_metric_may_have_a_slash():
    assert list(validation_sets.by_split(line_data(), None)) == ["validation"]
    sets = {"a": "x.csv", "b": "y.csv"}
    for monitor, first in (
        ("max:label/auc", "a"),
        ("max:b/label/auc", "b"),
        ("min:validation/b/loss", "b"),
    ):
        assert next(iter(validation_sets.by_split(sets, monitor))) == f"validation/{first}"
    with pytest.raises(trainer.UserError, match="A validation set is called"):
        validation_sets.by_split({"../up": "x.csv"}, None)
