"""Choosing a distribution strategy, and connecting to the CPUs, GPUs, workers or TPU behind it."""

import dataclasses
import functools
import os

import tensorflow as tf

from data_io.base.errors import UserError
from trainer.cluster import joining, roles, slurm, watchdog
from trainer.cluster.coordination import Cluster
from trainer.cluster.gpus import allocation, readiness
from trainer.internals import tf_runtime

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
    """Returns a cluster of this process alone, with TensorFlow's default strategy and device."""
    device_type = "GPU" if tf.config.list_logical_devices("GPU") else "CPU"
    return Cluster(tf.distribute.get_strategy(), f"1 {device_type} replica", device_type)


@functools.cache  # A second strategy in one process can clash with the first on collective keys.
def connect(hardware: Hardware) -> Cluster:
    """Sets up the devices, and joins any other workers. Call it before any TensorFlow op runs.

    Other workers are found through TF_CONFIG, or else through Slurm's variables.

    Args:
        hardware: The hardware to use. Calls with the same hardware return the same cluster.

    Raises:
        UserError: If the hardware cannot be used, or TensorFlow has already set up its devices.
    """
    watchdog.deadline_seconds()  # This refuses a bad value.
    if hardware.tpu is not None:
        return _connect_tpu(hardware.tpu)
    # This may choose the GPUs, so it comes before TensorFlow looks for any.
    workers = _find_workers(use_gpus=not hardware.cpu_replicas)
    if hardware.cpu_replicas:
        return _connect_cpus(hardware.cpu_replicas, workers)

    readiness.require_found()
    gpu_count = len(tf.config.get_visible_devices("GPU"))
    cluster = _connect_workers(workers, gpu_count) if workers else _connect_gpus(gpu_count)
    with cluster.watching_peers():
        readiness.require_working(gpu_count)
    return cluster


def _connect_gpus(count: int) -> Cluster:
    if count == 0:
        return single_replica()
    if count == 1:
        return Cluster(tf.distribute.OneDeviceStrategy("GPU:0"), "1 GPU replica", "GPU")
    strategy = tf.distribute.MirroredStrategy([f"GPU:{index}" for index in range(count)])
    return Cluster(strategy, f"{count} GPU replicas (MirroredStrategy)", "GPU")


def _connect_cpus(count: int, workers: roles.Workers | None) -> Cluster:
    if workers and count > 1:
        raise UserError("A worker of a cluster has one CPU replica. Drop --cpu_replicas.")
    split_cpu(count)
    if workers:
        return _connect_workers(workers, gpu_count=0)
    if count == 1:
        return single_replica()
    devices = [f"CPU:{index}" for index in range(count)]
    strategy = tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
    return Cluster(strategy, f"{count} CPU replicas (MirroredStrategy)")


def split_cpu(count: int) -> None:
    """Splits the CPU into at least `count` logical devices, and hides the GPUs."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    if len(tf.config.get_logical_device_configuration(cpu) or ()) >= count:
        return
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
                f"{count}. {_CONNECT_FIRST}"
            ) from error


def _find_workers(use_gpus: bool = True) -> roles.Workers | None:
    """Returns the job's workers, or None if this process works alone."""
    if roles.has_tf_config():
        return roles.workers_from_tf_config()
    step = slurm.current_step(use_gpus)
    if step is None:
        return None
    if step.gpus:
        os.environ[allocation.VISIBLE_DEVICES] = ",".join(step.gpus)
        if len(tf.config.list_physical_devices("GPU")) > len(step.gpus):
            raise UserError(
                "TensorFlow has already found this node's GPUs, so they cannot be shared out. "
                "Call `train` before any other use of TensorFlow, or start one task on each node."
            )
    return roles.Workers({roles.WORKER: step.addresses}, roles.WORKER, step.index)


def _connect_workers(workers: roles.Workers, gpu_count: int) -> Cluster:
    try:
        strategy = joining.join(workers, gpu_count)
    except RuntimeError as error:
        raise UserError(
            f"This worker cannot join the others ({error}). {_CONNECT_FIRST}"
        ) from error
    device_type = "GPU" if gpu_count else "CPU"
    worker_count = len(workers.address_by_role)
    description = (
        f"{strategy.num_replicas_in_sync} {device_type} replicas on {worker_count} workers "
        "(MultiWorkerMirroredStrategy)"
    )
    return Cluster(
        strategy,
        description,
        device_type,
        worker_count,
        is_chief=strategy.extended.should_checkpoint,
        role=workers.role,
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
