"""Saving, logging and summing up go on beside training, and change nothing else."""

import errno
import threading

import numpy as np
import pytest
import tensorflow as tf

import trainer
from data_io.base.errors import StorageError
from tasks.base import without_the_model
from tests import samples
from trainer.engine.runners import Trainer
from trainer.reporting.journal import Journal
from trainer.store import bundles
from trainer.store.checkpoints import Checkpoints

PATIENCE = 60


def train(folder, task=None, hooks=(), **settings):
    chosen = {"train_steps": 6, "steps_per_loop": 1, "checkpoint_every": 2, "eval_every": None}
    optimization = trainer.Optimization(learning_rate=0.1, ema_decay=0.5)
    options = trainer.Settings(global_batch_size=4, optimization=optimization, **chosen | settings)
    return trainer.train(
        task or samples.Regress(), samples.line_data(40), folder, options, hooks=hooks
    )


@pytest.fixture
def loops(monkeypatch):
    """An event for the end of each of the first loops, counted from 1."""
    events, own = [threading.Event() for _ in range(99)], Trainer.train
    events[0].set()

    def noting(self, steps):
        figures = own(self, steps)
        next(event for event in events if not event.is_set()).set()
        return figures

    monkeypatch.setattr(Trainer, "train", noting)
    return events


def test_a_checkpoint_holds_its_own_step_though_training_went_on(tmp_path, monkeypatch, loops):
    write = bundles.write_piece

    def late(path, *arguments):
        assert not path.endswith("-2") or loops[4].wait(PATIENCE)
        return write(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(bundles, "write_piece", late)
        train(tmp_path / "late")
    train(tmp_path / "prompt", hooks=[lambda event: None])  # A hook makes it wait.
    late, prompt = (Checkpoints(str(tmp_path / name)).read(2) for name in ("late", "prompt"))
    np.testing.assert_equal(
        (late.values, late.reference_outputs), (prompt.values, prompt.reference_outputs)
    )
    trainer.load(samples.Regress(), tmp_path / "late", checkpoint=2)  # Verifies the proof.
    assert late.reference_outputs


@pytest.mark.parametrize("step", [4, 6])
def test_a_save_that_fails_ends_the_run_and_the_one_before_stands(tmp_path, monkeypatch, step):
    write = bundles.write_piece

    def failing(path, *arguments):
        if path.endswith(f"-{step}"):
            raise StorageError(path, errno.errorcode[errno.EIO], "Later")
        return write(path, *arguments)

    monkeypatch.setattr(bundles, "write_piece", failing)
    with pytest.raises(StorageError, match=f"ckpt-{step}"):
        train(tmp_path)
    assert Checkpoints(str(tmp_path)).steps()[-1] == step - 2


def test_a_hook_hears_of_a_save_only_once_it_is_whole(tmp_path):
    seen = []
    train(tmp_path, hooks=[trainer.After("save", lambda _: seen.append(samples.saved(tmp_path)))])
    assert [int(values["step"]) for values in seen] == [2, 4, 6]


def test_training_does_not_wait_for_a_slow_log(tmp_path, monkeypatch, loops):
    write = Journal.write

    def slow(self):
        assert not loops[1].is_set() or loops[3].wait(PATIENCE)
        write(self)

    monkeypatch.setattr(Journal, "write", slow)
    train(tmp_path, checkpoint_every=None)
    assert list(samples.losses(tmp_path)) == [1, 2, 3, 4, 5, 6]


class Summed(samples.Regress):
    monitor = "worst"

    def observe(self, targets, outputs):
        return {"miss": tf.abs(outputs[:, 0] - targets)}

    def summarize(self, observed, source):
        return {"worst": -float(observed["miss"].max())}


@pytest.mark.parametrize("patience", [None, 1])
def test_a_summary_beside_training_gives_the_same_run(tmp_path, loops, patience):
    class Apart(Summed):
        @without_the_model
        def summarize(self, observed, source):
            assert loops[3].wait(PATIENCE)  # The first is of step 2.
            return super().summarize(observed, source)

    Apart.__name__ = "Summed"
    ends = [
        train(tmp_path / name, task, eval_every=2, patience=patience).step
        for name, task in (("apart", Apart()), ("in turn", Summed()))
    ]
    assert ends == [4 if patience else 6] * 2
    samples.assert_same_bits(tmp_path / "apart", tmp_path / "in turn")
    assert samples.losses(tmp_path / "apart") == samples.losses(tmp_path / "in turn")
    apart, in_turn = (samples.logged(tmp_path / x, "validation") for x in ("apart", "in turn"))
    assert apart == in_turn
