"""What a tracker's hook is told, and `trainer.MLflow` on a real local store."""

import dataclasses
import os
import shutil
import signal

import pytest
import tensorflow as tf

import trainer
from tests import samples, two_workers
from tests.samples import Regress, line_data
from trainer.errors import Diverged

DATA = line_data(48)
SETTINGS = dataclasses.replace(two_workers.SETTINGS, checkpoint_every=4, eval_every=4)


class Failing(Regress):
    def losses(self, targets, outputs):
        return {"squared": tf.square(outputs[:, 0] - targets) / tf.cast(self.step != 6, tf.float32)}


def test_only_a_hook_that_asks_is_told_of_the_start_and_of_a_failure(tmp_path):
    plain, told = [], []

    def track(event):
        told.append((event.kind, event.step, event.checkpoint, type(event.error)))
        assert (event.model_dir, event.config["global_batch_size"]) == (str(tmp_path), 8)
        if event.kind == "loop":
            assert event["examples_per_second"] > 0 <= event["input_wait"]

    hooks = [
        lambda event: plain.append(event["loss"]),
        trainer.After(["start", "loop", "save", "failure"], track),
    ]
    with pytest.raises(Diverged):
        trainer.train(Failing(), DATA, tmp_path, SETTINGS, hooks=hooks)
    path, no_error = f"{tmp_path}/checkpoints/ckpt-4", type(None)
    assert [each for each in told if each[0] != "loop"] == [
        ("start", 0, None, no_error),
        ("save", 4, path, no_error),
        ("failure", 6, path, Diverged),
    ]
    assert len(plain) == 5
    with pytest.raises(trainer.UserError, match="depend on its restarts"):
        hooks = [trainer.After("start", lambda event: event.scale_learning_rate(0.5))]
        trainer.train(Failing(), DATA, tmp_path, SETTINGS, hooks=hooks)


def tracked(folder, store, killed_at=None, task=Regress, settings=SETTINGS):
    def kill(event):
        if event.kind == "loop" and event.step == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    trainer.train(task(), DATA, folder, settings, hooks=[trainer.MLflow("tests", store), kill])


def runs_in(store):
    client = pytest.importorskip("mlflow").MlflowClient(store)
    return client, client.search_runs([client.get_experiment_by_name("tests").experiment_id])


@pytest.fixture
def store(tmp_path, monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.chdir(tmp_path)
    return f"sqlite:///{tmp_path}/mlflow.db"


def test_a_run_that_is_killed_twice_is_one_run_with_each_step_once(tmp_path, store):
    folder = tmp_path / "run"
    for step in (2, 8):  # Before the first checkpoint, and with steps logged after the last.
        assert two_workers.run_alone(tracked, folder, store, step) == -signal.SIGKILL
    tracked(folder, store)

    client, (run,) = runs_in(store)
    for split in ("train", "validation"):
        history = client.get_metric_history(run.info.run_id, f"{split}/loss")
        expected = [(line["step"], line["loss"]) for line in samples.logged(folder, split)]
        assert sorted((metric.step, metric.value) for metric in history) == expected
    assert len(client.get_metric_history(run.info.run_id, "train/examples_per_second")) == 6
    assert (run.info.status, run.data.params["optimization.learning_rate"]) == ("FINISHED", "0.05")
    assert run.data.tags["lockstep.checkpoint"] == f"{folder}/checkpoints/ckpt-12"


@pytest.mark.long
def test_a_failure_a_change_and_a_branch_all_show(tmp_path, store):
    with pytest.raises(Diverged):
        tracked(tmp_path / "run", store, task=Failing)
    client, (run,) = runs_in(store)
    assert run.info.status == "FAILED"
    assert "not finite at step 7" in run.data.tags["lockstep.failure"]

    skipping = dataclasses.replace(SETTINGS, skip_steps_over=1e9)
    tracked(tmp_path / "run", store, task=Failing, settings=skipping)
    _, (run,) = runs_in(store)
    assert run.data.tags["changed.skip_steps_over"] == "1000000000.0, after step 4"

    trainer.branch(Failing(), tmp_path / "run", 8, tmp_path / "branch", data=DATA)
    tracked(tmp_path / "branch", store, task=Failing, settings=skipping)
    _, (branch, _) = runs_in(store)
    assert len(client.get_metric_history(branch.info.run_id, "train/loss")) == 6


@pytest.mark.long
def test_a_moved_folder_keeps_its_run_and_a_copy_gets_another(tmp_path, store):
    tracked(tmp_path / "first", store)
    (tmp_path / "first").rename(tmp_path / "moved")
    shutil.copytree(tmp_path / "moved", tmp_path / "copy")
    (tmp_path / "link").symlink_to("moved")
    trainer.train(Regress(), DATA, tmp_path / "first", SETTINGS)  # Another run takes its place.
    for name, steps in (("moved", 14), ("copy", 16), ("link", 18)):
        tracked(tmp_path / name, store, settings=dataclasses.replace(SETTINGS, train_steps=steps))

    client, runs = runs_in(store)
    assert [run.info.run_name for run in runs] == ["copy", "first"]
    for run, name in zip(runs, ("copy", "moved"), strict=True):
        history = client.get_metric_history(run.info.run_id, "train/loss")
        expected = [(line["step"], line["loss"]) for line in samples.logged(tmp_path / name)]
        assert sorted((metric.step, metric.value) for metric in history) == expected
