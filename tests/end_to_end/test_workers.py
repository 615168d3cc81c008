"""Two workers are one job, and a process that is killed loses nothing."""

import signal

import numpy as np
import pytest

import trainer
from tests import samples, two_workers


def test_a_run_that_is_killed_resumes_bit_for_bit(tmp_path, capsys):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    scenario = two_workers.with_state_of_every_kind
    assert two_workers.run_alone(scenario, broken, 10) == -signal.SIGKILL
    scenario(broken)
    assert "Resuming after step" in capsys.readouterr().err  # 4, or 8 if that was written in time.
    scenario(whole)
    samples.assert_same_bits(whole, broken)
    assert samples.losses(broken) == samples.losses(whole)
    assert [line["step"] for line in samples.logged(broken)] == [2, 4, 6, 8, 10, 12]


def test_a_lost_peer_ends_the_other_worker_with_the_fix(tmp_path):
    statuses, printed = two_workers.run(two_workers.losing_the_chief, tmp_path / "run")
    assert statuses == [-signal.SIGKILL, 1], printed
    assert "Another worker died or failed. Start all workers again" in printed[1]
    assert "Traceback" not in printed[1]


@pytest.mark.long
def test_an_own_input_that_is_killed_ends_as_an_unbroken_run(tmp_path):
    (files := tmp_path / "files").mkdir()
    table = np.column_stack([two_workers.DATA["x"], two_workers.DATA["y"]])
    for nth, part in enumerate(np.split(table, 4)):
        np.savetxt(files / f"{nth}.csv", part, delimiter=",")
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert two_workers.run(two_workers.from_files, whole, str(files))[0] == [0, 0]
    assert min(two_workers.run(two_workers.from_files, broken, str(files), 8)[0]) == -9
    statuses, printed = two_workers.run(two_workers.from_files, broken, str(files))
    assert (statuses, "Resuming after step 4" in printed[0]) == ([0, 0], True)
    assert not any("read again" in text for text in printed)
    samples.assert_same_bits(whole, broken)

    (logged,) = samples.logged(broken, "validation")
    alone = trainer.evaluate(two_workers.FromFiles(files), broken)
    assert (logged["examples"], logged["loss"]) == (48, pytest.approx(alone["loss"]))


@pytest.mark.parametrize("scenario", [two_workers.with_own_starts, two_workers.with_uneven_slices])
def test_they_give_the_run_that_the_chief_would_alone(tmp_path, scenario):
    statuses, printed = two_workers.run(scenario, tmp_path / "two")
    assert statuses == [0, 0], printed
    scenario(0, tmp_path / "one")
    assert samples.losses(tmp_path / "two") == pytest.approx(samples.losses(tmp_path / "one"), 1e-4)


@pytest.mark.parametrize(
    ("what", "named"),
    [
        ("rate", "learning_rate: 0.05 on the chief, 0.2 there"),
        ("length", "TRAIN_STEPS: 12 on the chief, 20 there"),
        ("loop", "STEPS_PER_LOOP"),
        ("validation", "validation data examples: 20 on the chief, 21 there"),
        ("model", "(Dense) units: 1 on the chief, 4 there"),
        ("preprocess", "what the task's preprocess gives"),
    ],
)
def test_a_difference_is_named_on_both_before_the_first_step(tmp_path, what, named):
    statuses, printed = two_workers.run(two_workers.differing, tmp_path / "run", what)
    assert statuses == [2, 2], printed
    assert all(named in text for text in printed), printed
    assert not (tmp_path / "run" / "run.json").exists()


@pytest.mark.parametrize(("when", "status"), [("starting", 2), ("training", 1)])
def test_a_fault_on_one_ends_both_and_both_show_its_cause(tmp_path, when, status):
    statuses, printed = two_workers.run(two_workers.failing, tmp_path / "run", when)
    assert statuses == [status, status], printed
    assert all("The disk of worker 1 is gone" in text for text in printed), printed
