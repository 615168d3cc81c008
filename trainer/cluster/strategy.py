"""Choosing a distribution strategy, and connecting to the CPUs, GPUs, workers or TPU behind it."""

import dataclasses
import functools
import json
import os
from typing import TypeAlias

import tensorflow as tf

from data_io.base.errors import UserError
from trainer.cluster import gpus, loopback, processes, slurm
from trainer.cluster.coordination import Cluster
from trainer.internals import tf_runtime

_Resolver: TypeAlias = tf.distribute.cluster_resolver.ClusterResolver
_CONNECT_FIRST = (
    "Call `train`, or else `trainer.connect(hardware)`, before any other TensorFlow op. Making an "
    "optimizer is one."
)


@dataclasses.dataclass(frozen=True)
class Hardware:
    """The hardware to train on. The default is all GPUs or else the CPU, on every worker.

    Attributes:
        cpu_replicas: Splits the CPU into this many replicas, and uses no GPU.
        tpu: 'local' on a TPU VM, or the name of a pod.
    """

    cpu_replicas: int | None = None
    tpu: str | None = None


def single_replica() -> Cluster:
    """Returns a cluster of this process alone, with TensorFlow's default strategy."""
    return Cluster(tf.distribute.get_strategy(), "1 CPU replica")


@functools.cache  # A second strategy in one process can clash with the first on collective keys.
def connect(hardware: Hardware) -> Cluster:
    """Sets up the devices, and joins any other workers. Call it before any TensorFlow op runs.

    Other workers are found through TF_CONFIG, or else through Slurm's variables.

    Args:
        hardware: The hardware to use. Calls with the same hardware return the same cluster.

    Raises:
        UserError: If the hardware cannot be used, or TensorFlow has already set up its devices.
    """
    if hardware.tpu is not None:
        return _connect_tpu(hardware.tpu)
    devices = _split_cpu(hardware.cpu_replicas) if hardware.cpu_replicas else []
    resolver = _find_workers(use_gpus=not devices)  # This may choose the GPUs, so it comes first.
    if not devices:
        devices = [f"GPU:{index}" for index in range(len(tf.config.get_visible_devices("GPU")))]
    device_type = "GPU" if devices and not hardware.cpu_replicas else "CPU"

    if resolver is not None:
        return _connect_workers(resolver, device_type, len(devices))
    if len(devices) > 1:
        reduction = tf.distribute.ReductionToOneDevice() if device_type == "CPU" else None
        strategy = tf.distribute.MirroredStrategy(devices, reduction)
        description = f"{len(devices)} {device_type} replicas (MirroredStrategy)"
        return Cluster(strategy, description, device_type)
    if device_type == "GPU":
        return Cluster(tf.distribute.OneDeviceStrategy("GPU:0"), "1 GPU replica", device_type)
    return single_replica()


def _split_cpu(count: int) -> list[str]:
    """Splits the CPU into `count` logical devices, hides the GPUs, and returns the devices."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    try:
        tf.config.set_visible_devices([], "GPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * count
        )
    except RuntimeError as error:  # TensorFlow has already set up its devices.
        existing = len(tf.config.list_logical_devices("CPU"))
        if existing == 1 and count > 1:
            tf_runtime.split_cpu_after_start(count)
        elif existing < count:
            raise UserError(
                f"The CPU is already split into {existing} devices, so it cannot be split into "
                f"{count} replicas. {_CONNECT_FIRST}"
            ) from error
    return [f"CPU:{index}" for index in range(count)]


def _find_workers(use_gpus: bool = True) -> _Resolver | None:
    """Returns a resolver for the job's workers, or None if this process works alone."""
    if tf_config := os.environ.get("TF_CONFIG"):
        return _tf_config_resolver(tf_config)
    if step := slurm.current_step(use_gpus):
        return _slurm_resolver(step)
    return None


def _tf_config_resolver(tf_config: str) -> _Resolver | None:
    try:
        config = json.loads(tf_config)
        if not config or not config["cluster"]:
            return None
        task = config["task"]
        _ = config["cluster"][task["type"]][int(task["index"])]  # This worker must have an address.
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"TF_CONFIG does not name this worker in a cluster ({error!r}). It should read: "
            '{"cluster": {"worker": ["HOST:PORT", ...]}, '
            '"task": {"type": "worker", "index": 0}}'
        ) from error
    if task["type"] == "evaluator":
        return None
    return tf.distribute.cluster_resolver.TFConfigClusterResolver()


def _slurm_resolver(step: slurm.JobStep) -> _Resolver:
    if step.gpus:
        os.environ[gpus.VISIBLE_DEVICES] = ",".join(step.gpus)
        if len(tf.config.list_physical_devices("GPU")) > len(step.gpus):
            raise UserError(
                "TensorFlow has already found this node's GPUs, so they cannot be shared out. "
                "Call `train` before any other use of TensorFlow, or ask for --gpus-per-task."
            )
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": step.addresses}),
        task_type="worker",
        task_id=step.index,
        rpc_layer="grpc",
        num_accelerators={"GPU": len(tf.config.get_visible_devices("GPU"))},
    )


def _connect_workers(resolver: _Resolver, device_type: str, local_devices: int) -> Cluster:
    if device_type == "CPU" and local_devices > 1:
        raise UserError("A worker of a cluster has one CPU replica. Drop --cpu_replicas.")
    addresses = resolver.cluster_spec().as_dict()
    workers = len(addresses.get("chief", ())) + len(addresses.get("worker", ()))
    implementations = tf.distribute.experimental.CommunicationImplementation
    # Unless asked, TensorFlow sends GPUs' gradients through the hosts' memory and not by NCCL.
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=implementations.NCCL if device_type == "GPU" else implementations.AUTO
    )
    processes.report_phase(processes.Phase.WAITING)
    try:
        with loopback.confining(addresses[resolver.task_type][int(resolver.task_id)]):
            # This blocks until all the workers have joined.
            strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
    except RuntimeError as error:
        raise UserError(
            f"This worker cannot join the others ({error}). {_CONNECT_FIRST}"
        ) from error
    processes.report_phase(processes.Phase.JOINED)
    description = (
        f"{strategy.num_replicas_in_sync} {device_type} replicas on {workers} workers "
        "(MultiWorkerMirroredStrategy)"
    )
    return Cluster(
        strategy,
        description,
        device_type,
        workers,
        is_chief=strategy.extended.should_checkpoint,
        role=f"{resolver.task_type} {resolver.task_id}",
    )


def _connect_tpu(name: str) -> Cluster:
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(name)
        tf.config.experimental_connect_to_cluster(resolver, make_master_device_default=False)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except (tf.errors.OpError, ValueError, RuntimeError, ImportError) as error:
        raise UserError(
            f"Cannot use the TPU '{name}' ({str(error).splitlines()[0]}). Check the name, and that "
            "tensorflow-tpu is installed in place of tensorflow: see docs/tpu.md."
        ) from error
    strategy = tf.distribute.TPUStrategy(resolver)
    description = f"{strategy.num_replicas_in_sync} TPU replicas (TPUStrategy)"
    return Cluster(strategy, description, "TPU", remote_input=name != "local")
