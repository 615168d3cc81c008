"""Each second of a run is booked once, and steps that a kill loses do not count as kept."""

import time

import pytest

import trainer
from tests import samples
from tests.samples import Regress, line_data
from trainer.engine.run_log import LoopSeconds, WorkerUsage
from trainer.reporting import goodput
from trainer.reporting.log import ChiefLog, FlopCounts
from trainer.store import time_spent
from trainer.store.time_spent import Activity


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


def test_the_times_of_two_starts_are_those_worked_out_by_hand(tmp_path, monkeypatch):
    monkeypatch.setattr(goodput, "time", clock := Clock())

    def spend(log, activity, seconds):
        with log.spending(activity):
            clock.now += seconds

    def start(step, last_step):
        log = ChiefLog(str(tmp_path), step, 4, 8, False, clock.now - 7, FlopCounts(1e6, 1e7))
        for loop in range(step + 1, last_step + 1):
            tracing = 3 if loop == step + 1 else 0
            spend(log, Activity.TRAINING, 10 + tracing)
            seconds = LoopSeconds(10 + tracing, tracing, input_wait=1)
            metrics = {"max_loss": 1.0, "max_loss_step": loop}
            log.train(loop, metrics, 8, seconds, {"": WorkerUsage(10, 0.1, None)})
            spend(log, Activity.EVALUATING, 2)
        spend(log, Activity.SAVING, 5)
        log.close()
        clock.now += 1000  # Between starts, nothing is rented.

    start(0, 3)
    start(1, 4)
    assert time_spent.load(str(tmp_path)) == {
        Activity.TRAINING: 4 * 9,
        Activity.STARTING: 2 * (7 + 3),
        Activity.INPUT: 6,
        Activity.EVALUATING: 6 * 2,
        Activity.SAVING: 2 * 5,
        Activity.REPEATED: 2 * 9,
        Activity.OTHER: 0,
    }
    first, *_, last = samples.logged(tmp_path)
    assert first["flops_per_second"] == last["flops_per_second"]  # Tracing is no part of it.
    assert last["goodput"] == pytest.approx(36 / (102 - 2 - 5))
    assert (last["flops_per_second"], last["flops_utilization"]) == pytest.approx((8e5, 0.08))


def test_a_real_run_accounts_for_its_time_and_the_report_shows_it(tmp_path):
    def wait(event):
        time.sleep(0.2)

    settings = trainer.Settings(4, global_batch_size=8, steps_per_loop=2)
    began = time.monotonic()
    trainer.train(Regress(), line_data(40), tmp_path, settings, hooks=[trainer.After("loop", wait)])
    seconds = time_spent.load(str(tmp_path))
    assert sum(seconds.values()) <= time.monotonic() - began
    assert seconds[Activity.OTHER] >= 0.4
    assert {each for each in Activity if not seconds[each]} <= {Activity.REPEATED, Activity.INPUT}
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("Goodput", "Arithmetic", "steps done twice"))


def test_a_users_file_of_the_same_name_is_left_alone(tmp_path):
    path = samples.write(tmp_path / time_spent.TIME_SPENT, '{"mine": 1}')
    with pytest.raises(trainer.UserError, match="was not written by Lockstep"):
        trainer.train(Regress(), line_data(40), tmp_path, trainer.Settings(1))
    assert path.read_text() == '{"mine": 1}'
