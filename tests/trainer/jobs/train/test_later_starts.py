"""What a later start keeps of the earlier ones: checkpoints, hooks' states and weights."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests import samples
from tests.samples import Regress, line_data
from trainer.errors import Diverged
from trainer.store.checkpoints import Checkpoints

DATA = line_data(40)
SETTINGS = trainer.Settings(global_batch_size=8, steps_per_loop=1, checkpoint_every=1)


def train(folder, steps, hooks=(), task=None, **more):
    settings = dataclasses.replace(SETTINGS, train_steps=steps, **more)
    return trainer.train(task or Regress(), DATA, folder, settings, hooks=hooks)


def test_a_longer_run_keeps_the_finished_ones_checkpoints_and_as_many_more(tmp_path, capsys):
    train(tmp_path, 5, keep_checkpoints=4)
    train(tmp_path, 12)
    assert Checkpoints(str(tmp_path)).steps() == [2, 3, 4, 5, 9, 10, 11, 12]
    assert "now spans 12 steps, so learning_rate goes from" in capsys.readouterr().err


def test_keeping_fewer_deletes_none_that_were_kept(tmp_path):
    def fail(event):
        assert event.step < 4

    with pytest.raises(AssertionError):
        train(tmp_path, 8, [trainer.After("save", fail)], keep_checkpoints=100)
    train(tmp_path, 8, keep_checkpoints=1)
    assert Checkpoints(str(tmp_path)).steps() == [1, 2, 3, 4, 8]


@pytest.mark.long
def test_a_hook_keeps_its_state_when_another_of_its_name_is_put_before_it(tmp_path):
    seen = {}

    def counter(label):
        def count(event):
            event.state["calls"] = seen[label] = event.state.get("calls", 0) + 1

        return trainer.After("loop", count)

    train(tmp_path, 3, [counter("old")])
    train(tmp_path, 4, [counter("new"), counter("old")])
    assert seen == {"old": 4, "new": 1}
    train(tmp_path, 5)
    train(tmp_path, 6, [counter("old"), counter("new")])
    assert seen == {"old": 5, "new": 2}
    with pytest.raises(trainer.UserError, match="whose saved state is whose"):
        train(tmp_path, 7, [counter("new"), counter("new"), counter("old")])


def test_a_run_can_start_from_one_checkpoint_of_another(tmp_path):
    train(tmp_path / "first", 3, optimization=trainer.Optimization(learning_rate=0.1))
    still = trainer.Optimization(learning_rate=0.0)
    origin = tmp_path / "first" / "checkpoints" / "ckpt-2"
    model = train(tmp_path / "second", 1, init_from=origin, optimization=still).model
    wanted = trainer.load(Regress(), tmp_path / "first", checkpoint=2)
    np.testing.assert_array_equal(model.get_weights()[0], wanted.get_weights()[0])


def test_a_gradient_that_is_not_finite_is_blamed_on_its_own_step(tmp_path):
    class Root(Regress):
        def losses(self, targets, outputs):  # At step 3 the root is 0, and its slope is not finite.
            return {"root": tf.sqrt((outputs[:, 0] - targets) ** 2 * tf.abs(self.step - 2))}

    with pytest.raises(Diverged, match="gradient is not finite at step 3") as raised:
        train(tmp_path, 6, task=Root(), steps_per_loop=6, checkpoint_every=None)
    assert "trainer.replay with this run and step=3" in raised.value.message


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("evaluate", {"continuous": True, "checkpoint": 4}),
        ("evaluate", {"timeout": 5}),
        ("export", {"output": "model", "max_drop": 0.5}),
        ("export", {"output": "model", "data": "photos"}),
        ("export", {"output": "model.onnx", "format": "tflite"}),
        ("inspect", {"step": 1, "verify": True}),
        ("train", {"eval_data": "other", "holdout": 0.2}),
    ],
)
def test_a_flag_that_would_have_no_effect_is_refused(finished, lockstep, command, flags):
    before = samples.contents(finished)
    assert f"--{[*flags][-1]}" in lockstep(command, model_dir=finished, status=2, **flags).err
    assert samples.contents(finished) == before


def test_an_exports_format_follows_its_extension(finished, lockstep, tmp_path):
    printed = lockstep("export", model_dir=finished, output=tmp_path / "model.onnx", status=2)
    assert "has no TFLite or ONNX form" in printed.err
