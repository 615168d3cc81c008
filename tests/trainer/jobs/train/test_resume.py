"""A resumed run equals an unbroken one, survives damage, and refuses a different job."""

import json
import shutil
import signal

import numpy as np
import pytest
import tensorflow as tf

from data_io.order import ORDER_VERSION
from data_io.storage import files, locks
from tests import samples
from tests.samples import assert_same_bits, logged, losses, tiny_run
from trainer.store.checkpoints import Checkpoints


@pytest.mark.parametrize(
    ("recipe", "data", "flags", "bindings"),
    [
        (
            "classify_small.gin",
            "shapes",
            {"cpu_replicas": 2},
            {"small_net.norm": "batch", "Optimization.ema_decay": 0.9},
        ),
        pytest.param("arrays.gin", "table", {}, {}, marks=pytest.mark.long),
        pytest.param("detect.gin", "voc", {}, {}, marks=pytest.mark.long),
        pytest.param(
            "segment.gin", "marked", {}, {"Segmentation.marked_images": 0.9}, marks=pytest.mark.long
        ),
    ],
    ids=["classifier", "table", "detector", "segmenter"],
)
def test_a_stop_in_mid_epoch_changes_no_bit(
    request, tmp_path, lockstep, at_step, recipe, data, flags, bindings
):
    def run(name, status=0):
        line = tiny_run(recipe, request.getfixturevalue(data), tmp_path / name, **bindings)
        return lockstep("train", status=status, **line, **flags)

    run("whole")
    at_step(6, lambda: signal.raise_signal(signal.SIGTERM))
    run("broken", status=143)
    assert "Resuming after step 6" in run("broken").err
    assert_same_bits(tmp_path / "whole", tmp_path / "broken")
    assert losses(tmp_path / "whole") == losses(tmp_path / "broken")


def test_a_resume_may_change_replicas_and_microbatches(
    finished, arrays, tmp_path, lockstep, at_step
):
    at_step(6, lambda: signal.raise_signal(signal.SIGINT))
    lockstep("train", status=130, cpu_replicas=2, **tiny_run("arrays.gin", arrays, tmp_path))
    lockstep("train", **tiny_run("arrays.gin", arrays, tmp_path, MICROBATCH_SIZE=2))
    assert losses(tmp_path) == pytest.approx(losses(finished), rel=1e-5)


def test_raising_the_steps_continues_a_finished_run_whose_data_has_moved(
    copy, arrays, tmp_path, lockstep
):
    moved = shutil.copytree(arrays, tmp_path / "moved")
    assert "finished at step 12" in lockstep("train", **tiny_run("arrays.gin", moved, copy)).err
    lockstep("train", **tiny_run("arrays.gin", moved, copy, TRAIN_STEPS=16))
    assert [line["step"] for line in logged(copy)] == list(range(2, 17, 2))


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        ({"SEED": 1}, "SEED: was 0, now 1"),
        ({"GLOBAL_BATCH_SIZE": 16}, "GLOBAL_BATCH_SIZE: was 8, now 16"),
        ({"mlp.activation": "relu"}, "activation: was swish, now relu"),
        ({"mlp.widths": (32,)}, "units: was 16, now 32"),
        ({"INPUTS": ["x2", "x1"]}, "was ['x1', 'x2'], now ['x2', 'x1']"),
        ({"OUTPUTS": {"y1": "regression", "y2": "regression"}}, "regression"),
        ({"Optimization.optimizer": "lamb"}, "optimizer: was adamw, now lamb"),
    ],
)
def test_a_different_run_is_refused_and_nothing_is_touched(
    copy, arrays, lockstep, bindings, message
):
    before = samples.contents(copy)
    assert (
        message
        in lockstep("train", status=2, **tiny_run("arrays.gin", arrays, copy, **bindings)).err
    )
    assert samples.contents(copy) == before


def test_one_changed_value_in_the_data_is_refused(copy, tmp_path, lockstep):
    changed = samples.planted(600)
    changed["x1"][300, 2] += 1
    data = samples.save_arrays(tmp_path / "changed", changed)
    assert (
        "data content: was" in lockstep("train", status=2, **tiny_run("arrays.gin", data, copy)).err
    )


@pytest.mark.parametrize("damage", ["cut data", "flipped byte", "empty index", "no data"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(
    finished, copy, arrays, lockstep, damage
):
    data, index = sorted((copy / "checkpoints").glob("ckpt-12.*"))
    content = data.read_bytes()
    {
        "cut data": lambda: data.write_bytes(content[:-9]),
        "flipped byte": lambda: data.write_bytes(
            content[:900] + bytes([content[900] ^ 1]) + content[901:]
        ),
        "empty index": lambda: index.write_bytes(b""),
        "no data": data.unlink,
    }[damage]()
    with open(copy / "metrics.jsonl", "a") as log:
        log.write('{"step": 13, "spl')
    printed = lockstep("train", **tiny_run("arrays.gin", arrays, copy)).err
    assert "ckpt-12 is damaged" in printed
    assert "Resuming after step 8" in printed
    assert_same_bits(copy, finished)
    assert [line["step"] for line in logged(copy)] == list(range(2, 13, 2))


def test_a_full_disk_loses_no_checkpoint(finished, copy, arrays, lockstep, monkeypatch):
    def fail(prefix, **_):
        samples.write(type(copy)(prefix + ".data-00000-of-00001"), b"half")
        raise tf.errors.ResourceExhaustedError(None, None, "No space left on device")

    monkeypatch.setattr(tf.raw_ops, "SaveV2", fail)
    line = tiny_run("arrays.gin", arrays, copy, TRAIN_STEPS=16, **{"Settings.keep_checkpoints": 1})
    assert "No space left" in lockstep("train", status=1, **line).err
    assert files.list_names(str(copy / "checkpoints")) == files.list_names(
        str(finished / "checkpoints")
    )
    assert_same_bits(copy, finished)


def test_a_second_trainer_on_the_folder_is_refused(copy, arrays, lockstep):
    with locks.locked(str(copy)):
        assert (
            "Another trainer"
            in lockstep("train", status=2, **tiny_run("arrays.gin", arrays, copy)).err
        )


def test_a_newer_run_format_is_refused(copy, lockstep):
    record = json.loads((copy / "run.json").read_text())
    record["order"]["version"] = ORDER_VERSION + 1
    (copy / "run.json").write_text(json.dumps(record))
    assert "Upgrade Lockstep" in lockstep("evaluate", model_dir=copy, status=2).err


def test_the_best_checkpoint_outlives_the_newest_few_and_patience_stops_the_run(
    arrays, tmp_path, lockstep
):
    # The loss falls, so by this measure the first evaluation stays the best.
    settings = {
        "Settings.monitor": "max:loss",
        "Settings.patience": 4,
        "Settings.keep_checkpoints": 2,
    }
    line = tiny_run("arrays.gin", arrays, tmp_path, TRAIN_STEPS=99, EVAL_EVERY=4, **settings)
    assert "Stopped early" in lockstep("train", **line).err
    assert Checkpoints(str(tmp_path)).steps() == [4, 16, 20]
    assert tf.train.latest_checkpoint(str(tmp_path / "checkpoints")).endswith("ckpt-20")
    scored = json.loads(lockstep("evaluate", model_dir=tmp_path, json=True).out)
    assert (scored["step"], scored["loss"]) == (
        4,
        pytest.approx(logged(tmp_path, "validation")[0]["loss"]),
    )


def test_checkpoints_can_be_timed_by_the_clock(arrays, tmp_path, lockstep):
    line = tiny_run(
        "arrays.gin",
        arrays,
        tmp_path,
        CHECKPOINT_EVERY=None,
        **{"Settings.checkpoint_seconds": 1e-6},
    )
    lockstep("train", **line)
    assert Checkpoints(str(tmp_path)).steps() == [8, 10, 12]


def test_a_non_finite_loss_names_the_step_whose_examples_hold_the_cause(tmp_path, lockstep):
    data = samples.planted(100) | {"w": np.ones(100)}
    folder = samples.save_arrays(tmp_path / "data", data)
    line = tiny_run("arrays.gin", folder, tmp_path / "good", **{"Arrays.sample_weight": "w"})
    lockstep("train", **line)
    culprit = json.loads(lockstep("inspect", model_dir=tmp_path / "good", step=7, json=True).out)[
        "examples"
    ][3]
    data["w"][int(culprit.rpartition("row ")[2])] = 1e100  # Infinite as a float32.
    samples.save_arrays(folder, data)
    message = lockstep("train", status=1, **line | {"model_dir": tmp_path / "bad"}).err
    assert "not finite at step 7" in message
    assert f"1 of 8 examples: {culprit}. The last good checkpoint is of step 4" in message
    assert all(np.isfinite(value).all() for value in samples.saved(tmp_path / "bad").values())


@pytest.mark.parametrize("damage", ["flip", "cut between records"])
def test_a_record_that_goes_bad_is_named(shapes, tmp_path, lockstep, damage):
    lockstep("pack", input=shapes, output=tmp_path / "p")
    shard, offsets = (
        tmp_path / "p/train-00000.tfrecord",
        samples.opened(tmp_path / "p")["train"].shards[0].index.entries["offset"],
    )
    content = bytearray(shard.read_bytes())
    content[offsets[40] + 50] ^= 1
    shard.write_bytes(content if damage == "flip" else content[: offsets[40]])
    line = tiny_run("classify_small.gin", tmp_path / "p", tmp_path / "run")
    assert "train-00000.tfrecord, record 41" in lockstep("train", status=2, **line).err
