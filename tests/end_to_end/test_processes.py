"""Real worker processes, on loopback."""

import json
import os
import re
import signal
import sys
import time

import psutil
import pytest

from benchmarks import soak
from tests import samples
from tests.samples import losses, tiny_run
from trainer.cluster import launcher
from trainer.store.checkpoints import Checkpoints

LONG = {"TRAIN_STEPS": 400, "STEPS_PER_LOOP": 10, "CHECKPOINT_EVERY": 20}


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


TWO_WORKERS = ("launch", "--workers=2", "--", "train")


@pytest.mark.parametrize(
    ("recipe", "data"),
    [
        ("classify_small.gin", "shapes"),
        pytest.param("arrays.gin", "table", marks=pytest.mark.long),
        pytest.param("detect.gin", "voc", marks=pytest.mark.long),
        pytest.param("segment.gin", "marked", marks=pytest.mark.long),
    ],
)
def test_every_topology_gives_the_same_losses(request, tmp_path, lockstep, start, recipe, data):
    def line(name, **bindings):
        return tiny_run(recipe, request.getfixturevalue(data), tmp_path / name, **bindings)

    workers = start(*TWO_WORKERS, **line("workers"))
    lockstep("train", **line("one"))
    if data not in ("voc", "table"):  # The detector's and the table's own tests cover these.
        lockstep("train", cpu_replicas=2, **line("replicas"))
        lockstep("train", **line("microbatches", MICROBATCH_SIZE=2))
    assert "[worker 1] Running on 2 CPU replicas on 2 workers" in workers.ends_with(0)
    (expected,) = samples.logged(tmp_path / "one", "validation")
    for folder in (path for path in tmp_path.iterdir() if path.is_dir()):
        assert losses(folder) == pytest.approx(losses(tmp_path / "one"), rel=1e-4)
        (scored,) = samples.logged(folder, "validation")
        assert (scored["examples"], scored["loss"]) == (
            expected["examples"],
            pytest.approx(expected["loss"], rel=1e-4),
        )


@pytest.mark.long
def test_workers_survive_a_kill_stop_together_and_hand_over_to_one(tmp_path, lockstep, start):
    # One plain file for both workers, and one validation example, so that a worker has none.
    def records(name, rows):
        data = samples.planted(rows)
        columns = {key: values.reshape(rows, -1).tolist() for key, values in data.items()}
        samples.write_records(
            tmp_path / "data" / name, [{k: v[n] for k, v in columns.items()} for n in range(rows)]
        )

    records("train", 300)
    records("validation", 1)
    bindings = {**LONG, "EVAL_EVERY": 20, "RecordFields.images": False}

    def line(name, **more):
        return tiny_run("arrays.gin", tmp_path / "data", tmp_path / name, **bindings, **more)

    job, saved = start(*TWO_WORKERS, **line("moved")), Checkpoints(str(tmp_path / "moved"))
    job.until(saved.steps)
    first = [job.pid_of(f"worker {n}") for n in (0, 1)]
    os.kill(first[1], signal.SIGKILL)
    job.finds("Resuming after")
    resumed = saved.steps()[-1]
    job.until(lambda: max(saved.steps()) > resumed)
    os.kill(job.pid_of("worker 1"), signal.SIGTERM)
    printed = job.ends_with(143)
    assert re.findall(r"Saved at step (\d+)", printed) == [str(saved.steps()[-1])] * 2
    assert "Restart 1 of 3" in printed
    assert all(map(gone, first))

    lockstep("train", **line("moved"))
    lockstep("train", **line("one"))
    lockstep("train", cpu_replicas=2, **line("replicas"))
    lockstep("train", **line("microbatches", MICROBATCH_SIZE=2))
    for name in ("moved", "replicas", "microbatches"):
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "one"), rel=1e-4)
    assert [x["examples"] for x in samples.logged(tmp_path / "moved", "validation")] == [1] * 20


@pytest.mark.long
def test_a_frozen_peer_ends_the_other_worker(arrays, tmp_path, start):
    cluster = {"worker": [f"127.0.0.1:{port}" for port in launcher.free_ports(2)]}
    line = tiny_run("arrays.gin", arrays, tmp_path / "run", **LONG | {"TRAIN_STEPS": 10**7})
    configs = [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": n}}) for n in (0, 1)
    ]
    chief, other = (start("train", environment={"TF_CONFIG": text}, **line) for text in configs)
    chief.until(Checkpoints(str(tmp_path / "run")).steps)
    chief.process.send_signal(signal.SIGSTOP)
    assert "Another worker" in other.ends_with(1)


def test_a_killed_launcher_leaves_no_orphans(arrays, tmp_path, start):
    job = start(*TWO_WORKERS, **tiny_run("arrays.gin", arrays, tmp_path / "run", TRAIN_STEPS=10**7))
    workers = [job.pid_of(f"worker {n}") for n in (0, 1)]
    os.kill(workers[1], signal.SIGSTOP)  # It could not notice by itself.
    job.process.kill()
    for _ in range(600):
        time.sleep(0.1)
        if all(map(gone, workers)):
            break
    assert all(map(gone, workers))


def test_a_worker_that_is_frozen_at_the_start_does_not_deafen_the_launcher(arrays, tmp_path, start):
    job = start(*TWO_WORKERS, **tiny_run("arrays.gin", arrays, tmp_path / "run"))
    workers = [job.pid_of(f"worker {n}") for n in (0, 1)]
    os.kill(workers[1], signal.SIGSTOP)
    job.process.terminate()
    job.ends_with(143)
    assert all(map(gone, workers))


@pytest.mark.long
def test_a_worker_that_never_joins_is_replaced(arrays, tmp_path, start):
    impatient = "from trainer.cluster import launcher; launcher._JOIN_SECONDS = 20"
    program = (
        sys.executable,
        "-c",
        f"{impatient}; from trainer.cli.main import console; console()",
    )
    job = start(*TWO_WORKERS, program=program, **tiny_run("arrays.gin", arrays, tmp_path / "run"))
    os.kill(job.pid_of("worker 1"), signal.SIGSTOP)
    assert "worker 1 has not joined after 20 s" in job.ends_with(0)
    assert max(losses(tmp_path / "run")) == 12


@pytest.mark.long
def test_kills_at_random_moments_change_no_bit(tmp_path):
    outcome = soak.soak(tmp_path, kills=6, seed=0)  # Each kind, and two in an evaluation.
    assert (outcome.kills, outcome.identical, outcome.each_step_once) == (6, True, True)
    assert outcome.during_an_evaluation


@pytest.mark.long
def test_continuous_evaluation_follows_a_trainer_to_its_end(arrays, tmp_path, lockstep, start):
    job = start("evaluate", model_dir=tmp_path / "run", continuous=True, json=True)
    trainer = start(
        "train",
        **tiny_run(
            "arrays.gin",
            arrays,
            tmp_path / "run",
            TRAIN_STEPS=10**7,
            STEPS_PER_LOOP=50,
            CHECKPOINT_EVERY=500,
        ),
    )
    job.until(lambda: job.log.read_text().count('"step"') > 1)
    trainer.process.send_signal(signal.SIGINT)
    trainer.ends_with(130)
    last = Checkpoints(str(tmp_path / "run")).steps()[-1] + 4
    lockstep("train", **tiny_run("arrays.gin", arrays, tmp_path / "run", TRAIN_STEPS=last))
    lines = job.ends_with(0).splitlines()  # With standard error, which says how data was read.
    scored = [json.loads(line) for line in lines if not line.startswith("Reading ")]
    assert (scored[-1]["step"], {line["examples"] for line in scored}) == (last, {60})
    assert scored[-1]["loss"] == pytest.approx(
        samples.logged(tmp_path / "run", "validation")[-1]["loss"]
    )


def test_the_data_service_gives_the_run_that_local_input_does(arrays, tmp_path, lockstep, start):
    service = start("data_service", workers=1, port=0)
    lockstep("pack", input=arrays, output=tmp_path / "packed")
    (address,) = service.finds(r"--data_service=(\S+)")
    service.finds("Ready")
    brisk = {"TRAIN_STEPS": 100, "STEPS_PER_LOOP": 10, "CHECKPOINT_EVERY": 100}
    line = tiny_run("arrays.gin", tmp_path / "packed", tmp_path / "run", **brisk)
    lockstep("train", data_service=address, **line)
    lockstep("train", **line | {"model_dir": tmp_path / "local"})
    samples.assert_same_bits(tmp_path / "run", tmp_path / "local")
    service.process.terminate()
    service.ends_with(143)
    assert gone(service.pid_of("worker 0"))


@pytest.mark.long
def test_a_lost_worker_of_the_data_service_changes_no_loss(arrays, tmp_path, lockstep, start):
    service = start("data_service", workers=2, port=0)
    (address,) = service.finds(r"--data_service=(\S+)")
    service.until(lambda: service.log.read_text().count("Ready") == 2)
    line = tiny_run(
        "arrays.gin",
        arrays,
        tmp_path / "run",
        **LONG | {"TRAIN_STEPS": 3000, "CHECKPOINT_EVERY": 100},
    )
    assert "lockstep pack" in lockstep("train", data_service=address, status=2, **line).err
    lockstep("pack", input=arrays, output=tmp_path / "packed")
    job = start("train", data_service=address, **line | {"data": tmp_path / "packed"})
    job.until(Checkpoints(str(tmp_path / "run")).steps)
    os.kill(service.pid_of("worker 0"), signal.SIGKILL)
    assert max(losses(tmp_path / "run")) < 1500
    job.ends_with(0)
    lockstep("train", **line | {"data": tmp_path / "packed", "model_dir": tmp_path / "local"})
    assert losses(tmp_path / "run") == losses(tmp_path / "local")
    service.process.terminate()
    service.ends_with(143)
    assert gone(service.pid_of("worker 1"))


NARROW_TYPES = """
import numpy as np, tensorflow as tf
from tests.samples import Regress

class Narrow(Regress):
    def observe(self, targets, outputs):
        return {t.name: tf.cast(abs(targets), t) for t in (tf.bool, tf.uint8, tf.bfloat16)}

    def summarize(self, observed, source):
        return {n: f"{v.dtype} {v.astype(np.float32).tolist()}" for n, v in observed.items()}
"""


@pytest.mark.long
def test_workers_gather_narrow_types_unchanged(tmp_path, lockstep, start):
    task = samples.write(tmp_path / "narrow_task.py", NARROW_TYPES)
    data = samples.save_arrays(tmp_path / "data", samples.line_data(50))
    flags = {"task": task, "data": data, "bindings": {"TRAIN_STEPS": 1, "GLOBAL_BATCH_SIZE": 2}}
    workers = start(*TWO_WORKERS, model_dir=tmp_path / "workers", **flags)
    lockstep("train", model_dir=tmp_path / "one", **flags)
    workers.ends_with(0)
    (found,), (expected,) = (samples.logged(tmp_path / n, "validation") for n in ("workers", "one"))
    for name in ("bool", "uint8", "bfloat16"):
        assert found[name] == expected[name]
        assert found[name].startswith(name)


@pytest.mark.long
def test_slurm_tasks_that_do_not_share_their_folder_stop_before_training(arrays, tmp_path, start):
    step = {"STEP_NUM_TASKS": 2, "STEP_NODELIST": "localhost", "STEP_TASKS_PER_NODE": 2}
    jobs = []
    for rank in (0, 1):
        own = step | {"PROCID": rank, "JOB_ID": os.getpid()}
        variables = {f"SLURM_{name}": str(value) for name, value in own.items()}
        line = tiny_run("arrays.gin", arrays, tmp_path / f"run{rank}")
        jobs.append(start("train", environment=variables, **line))
    for job in jobs:
        assert "Not every worker sees the chief's files" in job.ends_with(2)
    assert not (tmp_path / "run0" / "run.json").exists()


@pytest.mark.long
def test_the_command_fixes_the_threads_of_a_bitwise_run_before_it_connects(arrays, tmp_path, start):
    run = samples.tiny_run("arrays.gin", arrays, tmp_path, **{"Settings.bitwise": True})
    as_on_five_cores = {"TF_NUM_INTRAOP_THREADS": "5"}
    start("train", environment=as_on_five_cores, cpu_replicas=2, **run).ends_with(0)
