"""Every recipe, and Model Garden's ResNet and RetinaNet, with BatchNorm live."""

import signal

import numpy as np
import pytest

import trainer
from tests import gardens, samples, two_workers
from tests.recipes import JOBS, parsed, train, train_as_a_worker
from tests.virtual_batches import by_the_definition
from trainer import testing
from trainer.store.checkpoints import WEIGHTS

pytestmark = pytest.mark.long

# Without its pretrained weights, that detector's activations are huge, and so is their rounding.
RATES = {"segment.gin": 1e-2, "finetune_detector.gin": 1e-4}
ADAMW = trainer.Optimization("adamw", 1e-3, weight_decay=0.01, clip_norm=1.0, ema_decay=0.9)


def data_of(name, request, tmp_path):
    _, fixture, _ = JOBS[name]
    return str(request.getfixturevalue(fixture) if fixture else gardens.write_data(name, tmp_path))


@pytest.mark.parametrize("name", JOBS)
def test_ten_steps_equal_a_plain_loop_over_virtual_batches(name, request, tmp_path, lockstep):
    data = data_of(name, request, tmp_path)
    rate = RATES.get(name, 1e-3)
    sgd = trainer.Optimization("sgd", rate, "constant", warmup=0, momentum=0.0, weight_decay=0.0)
    changes = {"train_steps": 10, "optimization": sgd}
    task, settings = parsed(name, **changes)
    parts = testing._assemble_copy(task, data, settings)
    initial = testing._weights_of(parts)
    expected = by_the_definition(parts, steps=10, rate=rate)
    assert max(np.abs(initial[key] - expected[key]).max() for key in initial) > 1e-3

    train(tmp_path / "one", name, data, changes)
    train(tmp_path / "microbatches", name, data, changes | {"microbatch_size": 8})
    train(tmp_path / "two", name, data, changes, replicas=2)
    assert two_workers.run_alone(train, str(tmp_path / "four"), name, data, changes, 4) == 0
    statuses, logs = two_workers.run(train_as_a_worker, tmp_path / "workers", name, data, changes)
    assert statuses == [0, 0], logs
    for run in ("one", "microbatches", "two", "four", "workers"):
        saved = samples.saved(tmp_path / run)
        for key, values in expected.items():
            actual = saved[WEIGHTS + key]
            np.testing.assert_allclose(actual, values, 1e-4, 1e-4, err_msg=f"{run}: {key}")


@pytest.mark.parametrize("name", JOBS)
def test_bitwise_runs_are_equal_through_a_resume_on_other_hardware(name, request, tmp_path):
    data = data_of(name, request, tmp_path)
    changes = {
        "train_steps": 200,
        "global_batch_size": 8,
        "virtual_batch_size": 2,
        "steps_per_loop": 20,
        "checkpoint_every": 40,
        "optimization": ADAMW,
        "bitwise": True,
    }
    whole, broken = str(tmp_path / "whole"), str(tmp_path / "broken")
    assert two_workers.run_alone(train, whole, name, data, changes) == 0
    assert two_workers.run_alone(train, broken, name, data, changes, 4, 140) == -signal.SIGKILL
    statuses, logs = two_workers.run(train_as_a_worker, broken, name, data, changes)
    assert statuses == [0, 0] and "Resuming" in logs[0], logs
    samples.assert_same_bits(whole, broken)
