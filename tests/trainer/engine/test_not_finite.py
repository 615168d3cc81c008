"""Not-a-number is never a result."""

import json

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests import samples
from tests.samples import Regress, line_data, tiny_run
from trainer.errors import RunFailed
from trainer.store.checkpoints import Checkpoints


def with_value(folder, value):
    data = samples.planted(20, seed=3)
    data["x2"][7, 0, 0] = value
    return samples.save_arrays(folder, data)


def test_float16_that_skips_every_update_is_a_failure(tmp_path):
    class Kinked(Regress):
        def losses(self, targets, outputs):
            return {"root": tf.sqrt(0 * outputs[:, 0])}  # Zero, with a gradient of NaN.

    settings = trainer.Settings(train_steps=40, global_batch_size=4, precision="float16")
    with pytest.raises(RunFailed, match="float16 skips every update"):
        trainer.train(Kinked(), line_data(), tmp_path, settings)
    assert Checkpoints(str(tmp_path)).steps() == []


def test_a_term_named_loss_does_not_stand_for_the_total(tmp_path):
    class Shadowing(Regress):
        other = 100.0

        def losses(self, targets, outputs):
            return {"loss": outputs[:, 0] * 0 + 1, "other": outputs[:, 0] * 0 + self.other}

    task, settings = Shadowing(), trainer.Settings(train_steps=2, global_batch_size=4)
    figures = trainer.train(task, line_data(), tmp_path / "fine", settings).metrics
    assert (figures["loss"], figures["task/loss"]) == (101, 1)
    task.other = np.nan
    with pytest.raises(RunFailed, match="The loss is not finite at step 1"):
        trainer.train(task, line_data(), tmp_path / "bad", settings)


@pytest.mark.parametrize("value", [1e300, 1e100])
def test_a_huge_value_is_named_and_never_scored_or_answered(finished, tmp_path, lockstep, value):
    data, output = with_value(tmp_path / "data", value), tmp_path / "answers.jsonl"
    printed = lockstep("evaluate", model_dir=finished, data=data, json=True, status=2)
    assert (printed.out, "row 7 h" in printed.err) == ("", True)
    lockstep("export", model_dir=finished, output=tmp_path / "export")
    flags = {"model": tmp_path / "export", "input": data, "output": output}
    assert "row 7" in lockstep("predict", status=2, **flags).err
    assert not output.exists()
    assert "Wrote 19" in lockstep("predict", skip_bad=True, **flags).out


def test_a_huge_value_in_validation_costs_no_training(arrays, tmp_path, lockstep):
    run = tiny_run("arrays.gin", arrays, tmp_path / "run", CHECKPOINT_EVERY=99)
    message = lockstep("train", eval_data=with_value(tmp_path / "v", 1e100), status=2, **run).err
    assert "row 7 has a loss that is not finite" in message
    assert "LEARNING_RATE" not in message
    mended = lockstep("train", eval_data=with_value(tmp_path / "v", 50), **run).err
    assert "Resuming after step 12" in mended
    scored = json.loads(lockstep("evaluate", model_dir=tmp_path / "run", json=True).out)
    assert scored["loss"] == pytest.approx(
        samples.logged(tmp_path / "run", "validation")[0]["loss"]
    )
