"""Chiefs, workers and evaluators as real processes, and what each does when it is kept waiting."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import time

import pytest

import trainer
from tests import clusters, samples, two_workers
from tests.two_workers import Member, cluster_of, finish
from trainer.jobs.evaluate import new_checkpoints
from trainer.store.checkpoints import Checkpoints
from trainer.store.record import RunRecord


@pytest.mark.long
def test_a_master_a_worker_and_an_evaluator_finish_from_one_program(tmp_path):
    cluster, run = cluster_of(master=1, worker=1), tmp_path / "run"
    task_types = ("evaluator", "worker", "master")
    statuses, logs = finish(
        [Member(cluster, x, 0, clusters.behind_a_proxy, run) for x in task_types]
    )
    assert statuses == [0, 0, 0], logs
    assert "2 CPU replicas on 2 workers" in logs[1] and "This is an evaluator" in logs[0]
    *_, last_scores, outcome = logs[0].splitlines()
    expected = samples.logged(run, "validation")[-1]["loss"]
    assert json.loads(last_scores)["loss"] == pytest.approx(expected, rel=1e-5)
    assert {log.splitlines()[-1] for log in logs} == {outcome}


@pytest.mark.long
@pytest.mark.parametrize("order", [(3, 2, 0, 1), (0, 1, 3, 2)])
def test_four_commands_start_a_minute_apart_and_finish(order, start, arrays, tmp_path):
    cluster = cluster_of(chief=1, worker=2, evaluator=1)
    tasks = [("chief", 0), ("worker", 0), ("worker", 1), ("evaluator", 0)]
    line = samples.tiny_run("arrays.gin", arrays, tmp_path / "run", GLOBAL_BATCH_SIZE=12)
    jobs = {}
    for nth in order:
        time.sleep(60 * bool(jobs))
        task = dict(zip(("type", "index"), tasks[nth], strict=True))
        config = json.dumps({"cluster": cluster, "task": task, "environment": "cloud"})
        jobs[nth] = start("train", environment={"TF_CONFIG": config}, **line)
    logs = {nth: job.ends_with(0) for nth, job in jobs.items()}
    assert '"step": 12' in logs[3] and "3 CPU replicas on 3 workers" in logs[0]
    first_trainer, *_, last_trainer = (nth for nth in order if nth != 3)
    assert "{} {} at 127.0.0.1".format(*tasks[last_trainer]) in logs[first_trainer]


def test_a_worker_names_the_chief_that_never_starts_and_gives_up(tmp_path):
    cluster = cluster_of(chief=1, worker=1)
    (status,), (log,) = finish([Member(cluster, "worker", 0, clusters.training, tmp_path, 3)])
    assert status == 1
    assert f"s for chief 0 at {cluster['chief'][0]} to join.\n" in log and "gave up" in log


def test_a_stop_signal_is_heard_while_joining(tmp_path):
    worker = Member(cluster_of(worker=2), "worker", 1, clusters.training, tmp_path / "run", 6)
    worker.wait_for("has waited")
    worker.process.terminate()
    assert finish([worker])[0] == [-signal.SIGTERM]


def test_a_stop_signal_is_heard_between_joining_and_training(tmp_path):
    statuses, logs = two_workers.run(clusters.signalled_while_building, tmp_path / "run")
    assert -signal.SIGTERM in statuses and 0 not in statuses, logs


@pytest.mark.parametrize("split", samples.only_quick(["train", "validation"], "train"))
def test_stalled_input_is_named_on_both_workers_and_ends_them(tmp_path, split):
    statuses, logs = two_workers.run(clusters.stalling, tmp_path / "run", split)
    assert statuses == [1, 1], logs
    assert "s for worker 1, whose input has stalled" in logs[0]
    assert "Worker 1 has waited" in logs[1] and "s for its input" in logs[1]


@pytest.mark.parametrize(
    ("uuids", "message"),
    [
        ([["GPU-a", "GPU-b"], ["GPU-c"]], "worker 0 has 2, worker 1 has 1"),
        ([["GPU-a"], ["GPU-a"]], "worker 0 and worker 1 would both use GPU-a"),
    ],
)
def test_gpus_that_cannot_work_together_are_refused_before_any_collective(tmp_path, uuids, message):
    statuses, logs = two_workers.run(clusters.with_gpus, tmp_path / "run", uuids)
    assert statuses == [2, 2] and all(message in log for log in logs), logs


@pytest.mark.parametrize(
    ("seconds", "status"), [(2, 0), pytest.param(99, 2, marks=pytest.mark.long)]
)
def test_a_folder_may_be_slow_to_appear_on_another_worker(tmp_path, seconds, status):
    statuses, logs = two_workers.run(clusters.on_slow_nfs, tmp_path / "run", seconds)
    assert statuses == [status, status] and "Waiting up to" in logs[1], logs


@pytest.mark.long
def test_the_deadline_holds_though_no_other_machine_answers():
    program = """if True:
        import time
        from trainer.cluster import failures, watchdog
        from trainer.internals import tf_runtime
        def hang(*_): time.sleep(99)
        tf_runtime.share_value = tf_runtime.shared_value = failures.report_to_peers = hang
        watchdog._ANSWER_SECONDS = 0.1
        watchdog.set_peers("worker 1", ["worker 0", "worker 1"])
        with watchdog.watching(hang): hang()
    """
    environment = {**os.environ, "LOCKSTEP_DEADLINE_SECONDS": "1"}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, env=environment)
    assert done.returncode == 1 and b"for a machine that does not answer" in done.stderr


def test_an_evaluator_ends_if_the_checkpoint_that_it_scored_becomes_the_last(tmp_path):
    data = samples.save_arrays(tmp_path / "data", samples.line_data(16))
    run, settings = str(tmp_path / "run"), trainer.Settings(4, global_batch_size=4)
    trainer.train(samples.Regress(), data, run, settings)
    record = RunRecord.load(run)
    dataclasses.replace(record, total_steps=8).save(run)
    checkpoints = new_checkpoints.follow_checkpoints(run, timeout_seconds=600)
    progress = next(checkpoints).progress
    Checkpoints(run).amend(dataclasses.replace(progress, stopped_at_length=8))
    started = time.monotonic()
    assert list(checkpoints) == [] and time.monotonic() - started < 300
