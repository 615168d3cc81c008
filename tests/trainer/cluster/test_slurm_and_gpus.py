"""Slurm's layouts and the sharing of GPUs, without either."""

import os

import pytest
import tensorflow as tf

from trainer import UserError
from trainer.cluster import gpus, slurm, strategy

TWO_ON_A_NODE = {"STEP_NUM_TASKS": 2, "STEP_NODELIST": "a", "STEP_TASKS_PER_NODE": 2}


@pytest.fixture
def task(monkeypatch):
    def enter(rank, visible, **variables):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        for name, value in {**TWO_ON_A_NODE, "PROCID": rank, **variables}.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return enter


@pytest.mark.parametrize(
    ("visible", "variables", "own"),
    [
        ("2,3", {"GPUS_ON_NODE": 2}, ["3"]),
        ("4,5,6,7", {}, ["6", "7"]),
        ("GPU-aa,GPU-bb", {}, ["GPU-bb"]),
        ("0", {"GPUS_PER_TASK": 1}, ["0"]),
        ("2,3", {"GPUS_PER_TASK": "a100:2"}, ["2", "3"]),
        ("2,3", {"GPUS_PER_TASK": 1, "GPU_BIND": "none"}, ["3"]),
        ("3", {"TRES_BIND": "gres/gpu:per_task:1"}, ["3"]),
        ("3", {"GPUS_ON_NODE": 2}, ["3"]),
        ("NoDevFiles", {}, []),
        ("", {}, []),
    ],
)
def test_a_task_takes_its_share_of_what_slurm_allocated(task, visible, variables, own):
    task(1, visible, **variables)
    assert slurm.current_step().gpus == own


def test_tasks_that_would_share_a_gpu_are_refused_unless_they_ask_for_the_cpu(task):
    task(1, "2", GPUS_ON_NODE=1)
    with pytest.raises(UserError, match="--gpus-per-task=1"):
        slurm.current_step()
    assert slurm.current_step(use_gpus=False).gpus == []


def test_hosts_keep_slurms_order(task):
    layout = {"STEP_NUM_TASKS": 3, "STEP_NODELIST": "n[9-10]", "STEP_TASKS_PER_NODE": "2,1"}
    task(0, "", JOB_ID=7, **layout)
    resolver = strategy._find_workers()
    assert resolver.cluster_spec().as_dict() == {"worker": ["n9:20112", "n9:20113", "n10:20112"]}
    assert (resolver.task_type, resolver.task_id) == ("worker", 0)


def test_cyclic_ranks_each_get_an_address_on_their_own_node(task):
    layout = {"STEP_NUM_TASKS": 4, "STEP_NODELIST": "a,b", "STEP_TASKS_PER_NODE": "2(x2)"}
    addresses = []
    for rank in range(4):
        task(rank, "", NODEID=rank % 2, LOCALID=rank // 2, **layout)
        step = slurm.current_step()
        addresses.append(step.addresses[step.index])
    assert addresses == ["a:20000", "b:20000", "a:20001", "b:20001"]


@pytest.mark.parametrize(
    ("hostlist", "hosts"),
    [
        ("n[08-10,12],m", "n08 n09 n10 n12 m"),
        ("r[1-2]-n[3,5].ib", "r1-n3.ib r1-n5.ib r2-n3.ib r2-n5.ib"),
    ],
)
def test_host_lists_are_expanded_as_slurm_does(hostlist, hosts):
    assert slurm.expand_hosts(hostlist) == hosts.split()


def test_gpus_are_counted_once_chosen_and_their_workers_use_nccl(task, monkeypatch):
    def found(kind):
        return os.environ["CUDA_VISIBLE_DEVICES"].split(",")

    def no_cluster(resolver, options):
        raise LookupError(resolver.num_accelerators(), options.implementation.name)

    task(1, "2,3")
    monkeypatch.setattr(tf.config, "list_physical_devices", found)
    monkeypatch.setattr(tf.config, "get_visible_devices", found)
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", no_cluster)
    with pytest.raises(LookupError) as asked:
        strategy.connect.__wrapped__(strategy.Hardware())
    assert (asked.value.args, found("GPU")) == (({"GPU": 1}, "NCCL"), ["3"])


def test_without_the_variable_the_driver_lists_the_gpus(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'GPU 0: A100 (UUID: GPU-a)'; echo 'GPU 1: A100 (GPU-b)'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert gpus.visible() == ["0", "1"]


def test_launch_refuses_more_workers_than_gpus(lockstep, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    message = lockstep("launch", "--workers=2", "--", "train", status=2).err
    assert "need a GPU each, and it has 1" in message
