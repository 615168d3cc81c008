"""A branch is its parent as that stood, and then goes its own way."""

import dataclasses

import numpy as np
import pytest

import trainer
from tests import samples, two_workers
from tests.samples import Regress, line_data, tiny_run
from tests.trainer.jobs.rewind.test_replay import noisy
from trainer.errors import RunFailed
from trainer.store.checkpoints import Checkpoints

DATA = line_data(80)
SETTINGS = trainer.Settings(
    20,
    global_batch_size=8,
    steps_per_loop=2,
    eval_every=2,
    checkpoint_every=4,
    keep_checkpoints=1,
    keep_every=8,
    optimization=trainer.Optimization("adamw", 0.3, ema_decay=0.5),
)


def follow_the_loss(event):
    event.state["loops"] = event.state.get("loops", 0) + (event.kind == "loop")
    if event.kind == "loop" and event.state["loops"] % 3 == 0:
        event.scale_learning_rate(1 / (1 + event["loss"] / event["max_loss"]))


HOOKS = [follow_the_loss, trainer.ReduceOnPlateau(patience=1, factor=0.8, min_delta=0.5)]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    trainer.train(Regress(noisy), DATA, folder, SETTINGS, hooks=HOOKS)
    return folder


def test_multiples_of_keep_every_are_never_deleted(parent):
    steps = set(Checkpoints(str(parent)).steps())
    assert {8, 16, 20} <= steps
    assert len(steps) <= 6  # Each may have a best of its own.


@pytest.mark.parametrize("step", samples.only_quick([1, 8, 11, 20], 11))
def test_with_unchanged_settings_it_equals_its_parent_bit_for_bit(parent, tmp_path, step):
    before = samples.contents(parent)
    trainer.branch(Regress(noisy), parent, np.float64(step), tmp_path, data=DATA, hooks=HOOKS)
    assert Checkpoints(str(tmp_path)).steps()[-1] == step
    trainer.train(Regress(noisy), DATA, tmp_path, SETTINGS, hooks=HOOKS)
    samples.assert_same_bits(parent, tmp_path)
    assert samples.losses(tmp_path) == samples.losses(parent)
    assert samples.logged(tmp_path, "validation") == samples.logged(parent, "validation")
    progress, expected = (Checkpoints(str(x)).read_progress(20) for x in (tmp_path, parent))
    assert (progress.hooks, progress.best_step) == (expected.hooks, expected.best_step)
    assert samples.contents(parent) == before


def test_what_would_not_be_the_parent_is_refused(parent, tmp_path):
    def branch(step, output=tmp_path / "new", **more):
        trainer.branch(
            Regress(noisy), parent, step, output, **{"data": DATA, "hooks": HOOKS} | more
        )

    with pytest.raises(trainer.UserError, match="was trained with hooks"):
        branch(1, hooks=[])
    with pytest.raises(trainer.UserError, match="has no step 21"):
        branch(21)
    with pytest.raises(trainer.UserError, match="is not empty"):
        branch(8, output=parent)
    with pytest.raises(trainer.UserError, match="holds a different run"):
        branch(1, data=DATA | {"y": -DATA["y"]})
    with pytest.raises(RunFailed, match=r"do not repeat|other learning rates"):
        branch(
            15,
            hooks=[
                trainer.After(
                    "loop", lambda event: event.step == 14 and event.set_learning_rate(0.1)
                )
            ],
        )
    with pytest.raises(trainer.UserError, match="is only at step"):
        trainer.train(Regress(noisy), DATA, tmp_path / "new", SETTINGS, hooks=HOOKS)


@pytest.mark.long
def test_the_command_crosses_a_change_of_settings_and_the_comparison_shows_it(
    arrays, tmp_path, lockstep
):
    old, new = tmp_path / "old", tmp_path / "new"
    common = {"Settings.keep_checkpoints": 1, "Optimization.schedule": "constant"}
    lockstep("train", **tiny_run("arrays.gin", arrays, old, TRAIN_STEPS=2, **common))
    lockstep("train", **tiny_run("arrays.gin", arrays, old, LEARNING_RATE=0.02, **common))
    for path in old.glob("checkpoints/ckpt-2.*"):
        path.unlink()
    lockstep("branch", model_dir=old, step=3, output=new)
    printed = lockstep("train", **tiny_run("arrays.gin", arrays, new, LEARNING_RATE=0.02, **common))
    assert "Resuming after step 3" in printed.err
    assert "Changed since" not in printed.err
    samples.assert_same_bits(old, new)

    lockstep("report", f"--model_dir={old}", model_dir=new, output=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<td>new</td><td>old</td><td>3</td>" in page
    assert "branch after step 3" in page


def train_or_branch(index, folder, parent=None):
    settings = dataclasses.replace(SETTINGS, shard_optimizer=True)
    if parent:
        trainer.branch(Regress(noisy), parent, 11, folder, data=DATA, hooks=HOOKS)
    trainer.train(Regress(noisy), DATA, folder, settings, hooks=HOOKS)


@pytest.mark.long
def test_two_workers_branch_together(tmp_path):
    for arguments in ([tmp_path / "old"], [tmp_path / "new", str(tmp_path / "old")]):
        statuses, logs = two_workers.run(train_or_branch, *arguments)
        assert statuses == [0, 0], logs
    samples.assert_same_bits(tmp_path / "old", tmp_path / "new")
