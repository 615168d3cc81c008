"""A single bad step is seen, named, and on request skipped."""

import dataclasses
import time

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given, strategies

import trainer
from data_io.sources.arrays.source import ArraySource
from tests import samples, two_workers
from tests.samples import Regress, line_data, sequential
from trainer.engine.spikes import example_flags
from trainer.errors import Diverged
from trainer.store.checkpoints import Checkpoints

SGD = trainer.Optimization("sgd", 0.05, "constant", warmup=0, momentum=0.0)
SETTINGS = trainer.Settings(
    12, global_batch_size=8, steps_per_loop=4, optimization=SGD, data=trainer.DataOptions(holdout=0)
)


def with_bad_example(value, step=7):
    """Data in which one example of that step has this target. Also returns that one's row."""
    data = line_data(96)
    order = ArraySource.from_memory(data).order(seed=0)
    row = int(order.indexes(tf.constant([8 * (step - 1) + 5], tf.int64))[0])
    data["y"][row] = value
    return data, row


class Passing(Regress):
    """Makes the large target NaN, since data that holds a NaN is refused before any step."""

    def losses(self, targets, outputs):
        targets = tf.where(targets > 1e6, np.nan, targets)
        return {"squared": tf.square(outputs[:, 0] - targets), "small": 0.001 * outputs[:, 0] ** 2}


@given(strategies.data())
def test_the_flags_of_a_batch_in_pieces_add_up_to_those_of_its_examples(data):
    size = data.draw(strategies.integers(1, 70))
    members = data.draw(strategies.sets(strategies.integers(0, size - 1)))
    cut = data.draw(strategies.integers(0, size))
    pieces = np.split(np.array(data.draw(strategies.permutations(range(size)))), [cut])
    total = sum(example_flags.encode(5 * size + x, np.isin(x, [*members]), size) for x in pieces)
    assert example_flags.decode(total.numpy()).tolist() == sorted(members)


def test_a_loop_logs_its_worst_step_and_a_spike_is_announced(tmp_path, capsys):
    data, _ = with_bad_example(100)
    trainer.train(Regress(), data, tmp_path / "loops", SETTINGS)
    assert "at step 7, and at most" in capsys.readouterr().err
    trainer.train(
        Regress(), data, tmp_path / "steps", dataclasses.replace(SETTINGS, steps_per_loop=1)
    )
    steps = trainer.history(tmp_path / "steps").set_index("step")
    for line in samples.logged(tmp_path / "loops"):
        loop = steps.loc[line["step"] - 3 : line["step"]]
        for name in ("loss", "gradient_norm"):
            assert line[name] == pytest.approx(loop[name].mean())
            assert line[f"max_{name}"] == loop[name].max()
            assert line[f"max_{name}_step"] == loop[name].idxmax()
    assert samples.logged(tmp_path / "loops")[1]["max_loss_step"] == 7


@pytest.mark.parametrize(
    "more", samples.only_quick([{"microbatch_size": 2}, {"xla": True}], {"microbatch_size": 2})
)
def test_a_loss_that_is_not_finite_names_its_term_and_its_example(tmp_path, more):
    data, row = with_bad_example(1e7)
    settings = dataclasses.replace(SETTINGS, **more)
    expected = rf"at step 7, in the term 'squared', for 1 of 8 examples: .*row {row}\. .*step=7"
    with pytest.raises(Diverged, match=expected):
        trainer.train(Passing(), data, tmp_path, settings, hardware=trainer.Hardware(2))


def normalized():
    return sequential(tf_keras.layers.BatchNormalization(), tf_keras.layers.Dense(1))


@pytest.mark.parametrize(
    ("value", "replicas", "more"),
    [
        (1e7, 2, {"microbatch_size": 2, "virtual_batch_size": 2}),
        (1e4, 1, {}),
        pytest.param(1e7, 2, {"shard_optimizer": True}, marks=pytest.mark.long),
        pytest.param(1e7, 1, {"precision": "float16"}, marks=pytest.mark.long),
    ],
)
def test_a_skipped_step_changes_nothing_but_the_step(tmp_path, value, replicas, more):
    data, _ = with_bad_example(value)
    adam = trainer.Optimization("adamw", 0.05, "constant", warmup=0, weight_decay=0.1)
    settings = dataclasses.replace(
        SETTINGS, skip_steps_over=100, keep_every=1, optimization=adam, **more
    )
    trainer.train(
        Passing(normalized), data, tmp_path, settings, hardware=trainer.Hardware(replicas)
    )
    assert [line["step"] for line in samples.logged(tmp_path) if line["skipped_steps"]][-1] == 7

    store = Checkpoints(str(tmp_path))
    before, skipped, after = (store.read(step).values for step in (6, 7, 8))
    names = {name for name in before if not name.startswith("loss_scale")}
    assert {name for name in names if (before[name] != skipped[name]).any()} == {"step"}
    assert all((after[name] != skipped[name]).any() for name in names)


def test_the_means_leave_skipped_steps_out_and_only_skipping_is_a_failure(tmp_path):
    data, _ = with_bad_example(1e7)
    trainer.train(
        Passing(), data, tmp_path / "a", dataclasses.replace(SETTINGS, skip_steps_over=99)
    )
    line = samples.logged(tmp_path / "a")[1]
    assert (line["skipped_steps"], line["max_loss"], line["max_loss_step"]) == ([7], None, 7)
    assert 0 < line["loss"] < 20
    with pytest.raises(Diverged, match="The 12 updates up to step 12 were all skipped"):
        trainer.train(
            Passing(), data, tmp_path / "b", dataclasses.replace(SETTINGS, skip_steps_over=0)
        )


def test_steps_that_were_skipped_before_a_restart_still_count(tmp_path):
    def fail(event):
        if event.kind == "loop" and event.step == 8:
            raise ZeroDivisionError

    settings = dataclasses.replace(SETTINGS, skip_steps_over=0)
    with pytest.raises(ZeroDivisionError):
        trainer.train(Passing(), line_data(96), tmp_path, settings, hooks=[fail])
    assert Checkpoints(str(tmp_path)).steps() == [8]
    with pytest.raises(Diverged, match="The 12 updates up to step 12 were all skipped"):
        trainer.train(Passing(), line_data(96), tmp_path, settings)


@pytest.mark.long
def test_a_branch_that_turns_skipping_off_within_a_loop_lists_the_steps_before(tmp_path):
    data, _ = with_bad_example(1e7)
    trainer.train(
        Passing(), data, tmp_path / "a", dataclasses.replace(SETTINGS, skip_steps_over=99)
    )
    trainer.branch(Passing(), tmp_path / "a", 7, tmp_path / "b", data=data)
    trainer.train(Passing(), data, tmp_path / "b", SETTINGS)
    assert samples.logged(tmp_path / "b")[1]["skipped_steps"] == [7]


def with_a_slow_worker(index, folder, data):
    class Slow(Regress):
        def losses(self, targets, outputs):
            pause = tf.numpy_function(
                lambda _: np.float32(time.sleep(0.1 * index) or 0), [targets], tf.float32
            )
            return super().losses(targets + tf.reshape(pause, []), outputs)

    settings = dataclasses.replace(SETTINGS, skip_steps_over=100, profile_steps=(2, 3))
    trainer.train(Slow(), data, folder, settings)


def test_workers_skip_alike_and_each_is_measured_and_traced(tmp_path):
    data, _ = with_bad_example(1e4)
    statuses, logs = two_workers.run(with_a_slow_worker, run := tmp_path / "run", data)
    assert statuses == [0, 0], logs
    lines = samples.logged(run)
    assert [step for line in lines for step in line["skipped_steps"]] == [7]
    workers = lines[-1]["workers"]
    assert workers["worker 1"]["step_seconds"] >= 0.09
    assert all(usage["peak_memory_bytes"] > 1e8 for usage in workers.values())
    assert "The others wait for worker 1" in (run / "report.html").read_text()
    traces = sorted(path.name[:8] for path in run.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
    assert traces == ["worker_0", "worker_1"]
