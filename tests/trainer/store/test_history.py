"""A run's record says which settings held for which steps, and its best checkpoint survives."""

import json
import re
import signal

import numpy as np
import pytest

import trainer
from tests import samples
from tests.samples import contents, tiny_run
from trainer.store.checkpoints import Checkpoints
from trainer.store.record import RunRecord

WEIGHTED = {"y1": {"kind": "regression", "weight": 2}, "y2": "classification"}
DATA = samples.line_data(40)
SETTINGS = {"global_batch_size": 4, "steps_per_loop": 2, "eval_every": 2, "checkpoint_every": 100}


class Scripted(samples.Regress):
    """Its `score` at each evaluation is the next of a list, or what that raises."""

    monitor, higher_is_better = "score", True

    def __init__(self, *scores):
        super().__init__()
        self._scores = iter(scores)

    def summarize(self, observed, source):
        if isinstance(score := next(self._scores), Exception):
            raise score
        return {"score": score}


def train(task, folder, steps, **settings):
    return trainer.train(task, DATA, folder, trainer.Settings(steps, **SETTINGS | settings))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"OUTPUTS": WEIGHTED}, "Arrays.outputs y1: was regression"),
        ({"Settings.monitor": "max:y2/accuracy"}, "monitored metric: was min:loss"),
        ({"TRAIN_STEPS": 6}, "is at step 12, past the 6 steps"),
        ({"TRAIN_STEPS": 16, "Settings.monitor": "max:y2/acuracy"}, "Did you mean 'y2/accuracy'"),
    ],
)
def test_a_setting_that_no_step_would_run_with_is_refused(copy, arrays, lockstep, change, message):
    before = contents(copy)
    assert (
        message in lockstep("train", status=2, **tiny_run("arrays.gin", arrays, copy, **change)).err
    )
    assert contents(copy) == before


def test_running_a_finished_run_again_changes_nothing(finished, arrays, lockstep):
    before = contents(finished)
    line = tiny_run("arrays.gin", arrays, finished, STEPS_PER_LOOP=3, LEARNING_RATE=0.5)
    assert "Not applied, since the run has no step left" in lockstep("train", **line).err
    assert contents(finished) == before


def test_the_record_and_the_report_say_when_a_setting_changed(copy, arrays, lockstep):
    more = {"TRAIN_STEPS": 16, "LEARNING_RATE": 0.01}
    lockstep("train", **tiny_run("arrays.gin", arrays, copy, **more))
    periods = RunRecord.load(str(copy)).history
    rates = [(x.after, x.settings["optimization"]["learning_rate"]) for x in periods]
    assert rates == [(0, 0.002), (12, 0.01)]
    row = "<td>12</td><td>optimization learning_rate: was 0.002, now 0.01</td>"
    assert row in (copy / "report.html").read_text()


def test_a_stopped_run_may_be_ended_where_it_is_and_is_then_scored(
    arrays, tmp_path, lockstep, at_step
):
    at_step(6, lambda: signal.raise_signal(signal.SIGTERM))
    lockstep("train", status=143, **tiny_run("arrays.gin", arrays, tmp_path))
    lockstep("train", **tiny_run("arrays.gin", arrays, tmp_path, TRAIN_STEPS=6))
    assert [line["step"] for line in samples.logged(tmp_path, "validation")] == [6]
    assert [x.total_steps for x in RunRecord.load(str(tmp_path)).history] == [12, 6]


@pytest.mark.long
def test_new_validation_data_leaves_one_best_and_keeps_the_old_checkpoint(
    arrays, tmp_path, lockstep
):
    first, second = (samples.save_arrays(tmp_path / str(n), samples.planted(n, n)) for n in (9, 30))
    run, worst = tmp_path / "run", {"Settings.monitor": "max:loss", "Settings.keep_checkpoints": 1}

    def line(steps):
        return tiny_run("arrays.gin", arrays, run, TRAIN_STEPS=steps, EVAL_EVERY=4, **worst)

    lockstep("train", eval_data=first, **line(8))
    assert "no step left" in lockstep("train", eval_data=second, status=2, **line(8)).err
    said = re.search(
        r"loss: (\S+), at step 12", lockstep("train", eval_data=second, **line(20)).err
    )
    scored = json.loads(lockstep("evaluate", model_dir=run, json=True).out)
    assert (scored["step"], f"{scored['loss']:.4g}") == (12, said[1])
    assert f"{said[1]}</strong>at step 12, on 30 examples" in (run / "report.html").read_text()
    assert Checkpoints(str(run)).steps() == [4, 8, 12, 20]  # 8 ended the first run.


def test_a_monitor_that_only_summarize_could_give_is_checked_before_the_first_step(tmp_path):
    with pytest.raises(trainer.UserError, match="Did you mean 'score'"):
        train(Scripted(1), tmp_path, 2, monitor="max:scor")
    assert contents(tmp_path) == {}


def test_numpy_values_from_summarize_are_figures_like_any(tmp_path):
    outcome = train(Scripted(np.float32(0.5), np.array(0.25)), tmp_path, 4)
    assert (outcome.best_step, outcome.metrics["score"]) == (2, 0.5)
    assert [line["score"] for line in samples.logged(tmp_path, "validation")] == [0.5, 0.25]


def test_training_is_saved_before_an_evaluation_fails_and_scored_at_the_next_start(tmp_path):
    train(Scripted(1, 2), tmp_path / "whole", 4)
    with pytest.raises(ZeroDivisionError):
        train(Scripted(1, ZeroDivisionError()), tmp_path / "broken", 4)
    assert Checkpoints(str(tmp_path / "broken")).steps() == [2, 4]
    assert train(Scripted(2), tmp_path / "broken", 4).best_step == 4
    samples.assert_same_bits(tmp_path / "whole", tmp_path / "broken")
    assert len({str(samples.logged(x, "validation")) for x in tmp_path.iterdir()}) == 1


def test_the_best_that_is_left_takes_the_place_of_a_damaged_one(tmp_path, capsys):
    train(Scripted(1, 9, 5, 3), tmp_path, 8, checkpoint_every=2)
    samples.write(tmp_path / "checkpoints/ckpt-4.index", "")
    assert train(Scripted(5), tmp_path, 8).best_step == 6
    assert "ckpt-4, is damaged or missing. Step 6 is the best" in capsys.readouterr().err
    assert trainer.export(Scripted(), tmp_path, tmp_path / "export") == 6


def test_a_figure_that_is_nan_is_never_the_best(tmp_path):
    outcome = train(Scripted(np.nan, 1.0, np.inf, np.nan), tmp_path, 8)
    assert (outcome.best_step, outcome.metrics["score"]) == (4, 1.0)
    assert [x["score"] for x in samples.logged(tmp_path, "validation")] == [None, 1.0, None, None]


def test_a_foreign_line_in_the_log_is_kept_and_ignored(copy, arrays, lockstep):
    foreign = 'my note\n{"step": 99}\n[1]\n{"step": "x", "split": "train"}\n'
    with open(copy / "metrics.jsonl", "a") as log:
        log.write(foreign)
    lockstep("train", **tiny_run("arrays.gin", arrays, copy, TRAIN_STEPS=14))
    assert foreign in (copy / "metrics.jsonl").read_text()
    assert "step 14 of 14" in (copy / "report.html").read_text()


@pytest.mark.parametrize("content", ['{"version": 1}', "[]", '{"version": 1, "order": 3}'])
def test_a_damaged_record_is_named(copy, arrays, lockstep, content):
    samples.write(copy / "run.json", content)
    for command, flags in (
        ("train", tiny_run("arrays.gin", arrays, copy)),
        ("evaluate", {"model_dir": copy}),
    ):
        assert "run.json is damaged" in lockstep(command, status=2, **flags).err
