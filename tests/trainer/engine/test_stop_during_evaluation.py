"""A stop during an evaluation is prompt, and the resumed run is the same."""

import signal

from tests import samples
from tests.samples import tiny_run
from trainer.engine.runners import Evaluator


def test_a_stop_during_an_evaluation_saves_and_leaves_within_one_loop(
    arrays, tmp_path, lockstep, monkeypatch
):
    def line(name):
        averaging = {"EVAL_EVERY": 6, "Optimization.ema_decay": 0.9}
        return tiny_run("arrays.gin", arrays, tmp_path / name, **averaging)

    loops, taken = Evaluator.loops, []

    def stopped(self):
        for rows in loops(self):
            taken.append(rows)
            signal.raise_signal(signal.SIGTERM)
            yield rows

    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "loops", stopped)
        assert "Saved at step 6" in lockstep("train", status=143, **line("broken")).err
    assert [len(rows.tags) for rows in taken] == [16]  # Of 60.
    for name in ("whole", "broken"):
        lockstep("train", **line(name))
    samples.assert_same_bits(tmp_path / "whole", tmp_path / "broken")
    whole, broken = (samples.logged(tmp_path / name, "validation") for name in ("whole", "broken"))
    assert (broken, len(whole)) == (whole, 2)
