"""Slurm's layouts and the sharing of GPUs, without either."""

import os
import re

import pytest
import tensorflow as tf

from trainer import UserError
from trainer.cluster import slurm, strategy
from trainer.cluster.gpus import allocation, readiness
from trainer.errors import RunFailed

TWO_ON_A_NODE = {"STEP_NUM_TASKS": 2, "STEP_NODELIST": "a", "STEP_TASKS_PER_NODE": 2}
TWO_GPUS = "GPU 0: A100 (UUID: GPU-a)\nGPU 1: A100 (UUID: GPU-b)"


@pytest.fixture
def driver(tmp_path, monkeypatch):
    def install(listing):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho '{listing}'\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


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
    with pytest.raises(UserError, match="--gpus-per-node"):
        slurm.current_step()
    assert slurm.current_step(use_gpus=False).gpus == []


def test_hosts_keep_slurms_order(task):
    layout = {"STEP_NUM_TASKS": 3, "STEP_NODELIST": "n[9-10]", "STEP_TASKS_PER_NODE": "2,1"}
    task(0, "", JOB_ID=7, **layout)
    workers = strategy._find_workers()
    assert workers.addresses == {"worker": ["n9:20112", "n9:20113", "n10:20112"]}
    assert workers.role == "worker 0"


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


def test_without_the_variable_the_driver_lists_the_gpus(driver, monkeypatch):
    driver(TWO_GPUS)
    assert allocation.visible() == ["0", "1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,MIG-c")
    assert allocation.visible_uuids() == ["GPU-b", "MIG-c"]


def test_a_gpu_that_tensorflow_cannot_use_stops_a_run_with_the_reason(driver, monkeypatch):
    driver(TWO_GPUS)
    with pytest.raises(UserError, match=r"GPU \(A100\) that TensorFlow cannot use") as refusal:
        strategy.connect.__wrapped__(strategy.Hardware())
    assert re.search(r"cannot load libcu.*nvidia-cudnn-cu12==|has no CUDA", str(refusal.value))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert strategy.connect.__wrapped__(strategy.Hardware()).device == "CPU"


def test_a_broken_driver_stops_a_run_and_a_machine_without_gpus_does_not(driver):
    driver("NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver.")
    readiness.require_found()
    driver("Failed to initialize NVML: Driver/library version mismatch")
    with pytest.raises(UserError, match="driver does not work"):
        readiness.require_found()


def test_a_gpu_that_has_no_kernels_stops_a_run(monkeypatch):
    def conv2d(*args, **kwargs):
        raise tf.errors.InternalError(None, None, "CUDA_ERROR_INVALID_PTX")

    readiness.require_working(1)
    monkeypatch.setattr(tf.nn, "conv2d", conv2d)
    with pytest.raises(UserError, match=r"cannot compute on GPU 0 \(CUDA_ERROR_INVALID_PTX"):
        readiness.require_working(1)


@pytest.mark.parametrize("kind", [tf.errors.InternalError, tf.errors.UnavailableError])
def test_a_fault_of_nccl_is_not_taken_for_a_dead_worker(kind):
    error = kind(None, None, "Graph execution error:\nNCCL: invalid device ordinal\n[[node]]")
    with (
        pytest.raises(RunFailed, match=r"\(NCCL: invalid device ordinal\).*NCCL_DEBUG=INFO"),
        strategy.single_replica().watching_peers(),
    ):
        raise error


def test_launch_refuses_more_workers_than_gpus(lockstep, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    message = lockstep("launch", "--workers=2", "--", "train", status=2).err
    assert "need a GPU each, and it has 1" in message
