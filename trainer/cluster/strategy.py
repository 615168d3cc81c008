"""The only module that knows about TPUs, GPUs and clusters."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from trainer import internals
from trainer.cluster import failures, gpus, loopback, processes, replicas, slurm
from trainer.errors import RunFailed

T = TypeVar("T")
Resolver: TypeAlias = tf.distribute.cluster_resolver.ClusterResolver
_COORDINATOR = "/job:localhost/replica:0/task:0"
_FIRST = (
    "Call `train`, or else `trainer.connect(hardware)`, before any other TensorFlow op. Making an "
    "optimizer is one."
)
_EXCHANGE_WORDS, _BROADCAST_WORDS = 512, 1 << 18  # Of 64 bits.


@dataclasses.dataclass(frozen=True)
class Hardware:
    """What to ask for. By default: all GPUs or else the CPU, on every worker of the job."""

    cpu_replicas: int | None = None
    tpu: str | None = None  # 'local' on a TPU VM, or a pod's name.


@dataclasses.dataclass
class Cluster:
    strategy: tf.distribute.Strategy
    description: str  # Of the hardware, and so the same on every worker.
    device: str = "CPU"
    workers: int = 1  # Processes that run this program.
    is_chief: bool = True
    remote_input: bool = False  # Whether datasets run on machines other than this one.
    role: str = ""  # This worker's name among several.
    _has_failed: bool = False  # If so, the other workers know.

    @property
    def replicas(self) -> int:
        return int(self.strategy.num_replicas_in_sync)

    @property
    def hosts(self) -> int:
        """The machines or processes that each run an input pipeline."""
        if not self.remote_input:
            return self.workers
        devices = map(tf.DeviceSpec.from_string, self.strategy.extended.worker_devices)
        return len({device.task for device in devices})

    @functools.cached_property
    def index(self) -> int:
        """This worker's number. The chief's is 0."""
        if self.workers == 1:
            return 0
        numbers = self.strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        first = self.strategy.experimental_local_results(numbers)[0]
        return int(first) * self.workers // self.replicas

    def exchange(
        self, values: Sequence[int] | np.ndarray, width: int = _EXCHANGE_WORDS
    ) -> np.ndarray:
        """Every worker's `values`, a row each. All wait here for one another.

        They travel in pieces of one `width`. One shape means one collective key, which still
        matches after the workers have traced different models.
        """
        if self.workers == 1:
            return np.array([values])
        padded = np.pad(np.asarray(values, np.int64), (0, -len(values) % width))
        pieces = [self._gather(tf.constant(x[None])).numpy() for x in padded.reshape(-1, width)]
        return np.hstack(pieces)[:: self.replicas // self.workers, : len(values)]

    def broadcast(self, content: bytes) -> bytes:
        """The chief's `content`. Every worker passes as many bytes."""
        words = np.frombuffer(content + bytes(-len(content) % 8), np.int64)
        pieces = (
            words[start : start + _BROADCAST_WORDS]
            for start in range(0, len(words), _BROADCAST_WORDS)
        )
        return b"".join(self.exchange(x, _BROADCAST_WORDS)[0].tobytes() for x in pieces)[
            : len(content)
        ]

    @functools.cached_property
    def _gather(self) -> tf.types.experimental.GenericFunction:
        strategy = self.strategy
        return tf.function(lambda row: strategy.gather(strategy.run(tf.identity, (row,)), axis=0))

    @contextlib.contextmanager
    def in_turn(self, chief_first: bool) -> Iterator[None]:
        """If `chief_first`, the other workers start the block only once the chief has ended it."""
        waits = chief_first and not self.is_chief
        if waits:
            self.exchange([0])
        yield
        if not waits:
            self.exchange([0])

    def on_this_machine(self) -> contextlib.AbstractContextManager[None]:
        """Ops within it run in this process, but for those in `on_devices`.

        On a pod they could otherwise run on its first host, which cannot see this machine's files,
        and return before they had finished.
        """
        return tf.device(_COORDINATOR if self.remote_input else "")

    @contextlib.contextmanager
    def coordinating(self) -> Iterator[None]:
        """Around a whole job. With several workers, it must itself make their variables equal."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.on_this_machine())
            stack.enter_context(self.watching_peers())
            if self.workers > 1:
                stack.enter_context(internals.without_broadcast_of_initial_values(self.strategy))
            yield

    @contextlib.contextmanager
    def watching_peers(self) -> Iterator[None]:
        """A failure here ends the other workers too, and one of theirs is explained here."""
        try:
            yield
        except Exception as error:
            if isinstance(error, tf.errors.OpError) and (cause := self._failure_elsewhere(error)):
                self._has_failed = True
                raise cause from error
            if self.workers > 1 and not self._has_failed:
                self._has_failed = True
                failures.report(self.role, error)
            raise

    def _failure_elsewhere(self, error: tf.errors.OpError) -> Exception | None:
        if self.workers > 1:
            return failures.of_another_worker(error)
        if self.remote_input and isinstance(error, failures.LOST_CONNECTION):
            return RunFailed(
                "A host of the pod was lost or preempted. Bring the pod back, and run the same "
                f"command, to carry on from the last checkpoint. ({type(error).__name__})"
            )
        return None


def loop_device(strategy: tf.distribute.Strategy) -> str:
    """Where the loop around `strategy.run` belongs: for a TPU, on the host of its first core."""
    if not isinstance(strategy, tf.distribute.TPUStrategy):
        return ""  # Wherever TensorFlow likes.
    core = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0])
    return core.replace(device_type="CPU", device_index=0).to_string()


def reads_elsewhere(strategy: tf.distribute.Strategy) -> bool:
    """Whether its datasets run in other processes than this one."""
    return tf.DeviceSpec.from_string(loop_device(strategy)).job not in (None, "localhost")


def on_devices(
    strategy: tf.distribute.Strategy, function: Callable[..., T], autograph: bool = True
) -> Callable[..., T]:
    """`function` as a graph that runs beside the replicas, so that no step waits for a coordinator.

    It needs a name of its own: TPUStrategy names its programs after it, and refuses `<lambda>`.
    """
    graph = tf.function(function, autograph=autograph)

    def call(*args: Any) -> T:
        with tf.device(loop_device(strategy)):
            return graph(*args)

    return call


def gather(strategy: tf.distribute.Strategy, values: Any) -> tf.Tensor:
    """All replicas' values, one after the other, on every worker."""
    if strategy.num_replicas_in_sync == 1:
        return strategy.experimental_local_results(values)[0]
    dtype = strategy.experimental_local_results(values)[0].dtype
    carrier = replicas.carrier(dtype)
    if carrier == dtype or not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return strategy.gather(values, axis=0)
    widened = strategy.run(lambda own: tf.cast(own, carrier), (values,))
    return tf.cast(strategy.gather(widened, axis=0), dtype)


def local() -> Cluster:
    """This process alone, without distribution."""
    return Cluster(tf.distribute.get_strategy(), "1 CPU replica")


@functools.cache  # A second strategy in one process can clash with the first on collective keys.
def connect(hardware: Hardware) -> Cluster:
    """Must come before any TensorFlow op runs."""
    if hardware.tpu is not None:
        return _connect_tpu(hardware.tpu)
    devices = _cpu_devices(hardware.cpu_replicas) if hardware.cpu_replicas else []
    resolver = _resolver(use_gpus=not devices)  # It may choose the GPUs, so it precedes counting.
    devices = devices or [f"GPU:{n}" for n in range(len(tf.config.get_visible_devices("GPU")))]
    device = "GPU" if devices and not hardware.cpu_replicas else "CPU"
    if resolver is not None:
        return _connect_workers(resolver, device, len(devices))
    if len(devices) > 1:
        reduction = tf.distribute.ReductionToOneDevice() if device == "CPU" else None
        strategy = tf.distribute.MirroredStrategy(devices, reduction)
        return Cluster(strategy, f"{len(devices)} {device} replicas (MirroredStrategy)", device)
    if device == "GPU":
        return Cluster(tf.distribute.OneDeviceStrategy("GPU:0"), "1 GPU replica", device)
    return local()


def _cpu_devices(count: int) -> list[str]:
    cpu = tf.config.list_physical_devices("CPU")[0]
    try:
        tf.config.set_visible_devices([], "GPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * count
        )
    except RuntimeError as error:
        present = len(tf.config.list_logical_devices("CPU"))
        if present == 1 < count:
            internals.split_cpu_after_start(count)
        elif present < count:
            raise UserError(
                f"The CPU is already split into {present} devices, so it cannot be split into "
                f"{count} replicas. {_FIRST}"
            ) from error
    return [f"CPU:{nth}" for nth in range(count)]


def _resolver(use_gpus: bool = True) -> Resolver | None:
    if text := os.environ.get("TF_CONFIG"):
        try:
            config = json.loads(text) or {"cluster": {}}
            if not config["cluster"]:
                return None
            config["cluster"][config["task"]["type"]][int(config["task"]["index"])]
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(
                f"TF_CONFIG does not name this worker in a cluster ({error!r}). It should read: "
                '{"cluster": {"worker": ["HOST:PORT", ...]}, '
                '"task": {"type": "worker", "index": 0}}'
            ) from error
        if config["task"]["type"] == "evaluator":
            return None
        return tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if step := slurm.current_step(use_gpus):
        return _slurm_resolver(step)
    return None


def _slurm_resolver(step: slurm.Step) -> Resolver:
    if step.gpus:
        os.environ[gpus.VISIBLE] = ",".join(step.gpus)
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


def _connect_workers(resolver: Resolver, device: str, devices: int) -> Cluster:
    if device == "CPU" and devices > 1:
        raise UserError("A worker of a cluster has one CPU replica. Drop --cpu_replicas.")
    jobs = resolver.cluster_spec().as_dict()
    workers = len(jobs.get("chief", ())) + len(jobs.get("worker", ()))
    kinds = tf.distribute.experimental.CommunicationImplementation
    # Unless asked, TensorFlow sends GPUs' gradients through the hosts' memory and not by NCCL.
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=kinds.NCCL if device == "GPU" else kinds.AUTO
    )
    processes.reach(processes.Phase.WAITING)
    try:
        with loopback.confining(jobs[resolver.task_type][int(resolver.task_id)]):
            strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver, options)  # Waits.
    except RuntimeError as error:
        raise UserError(f"This worker cannot join the others ({error}). {_FIRST}") from error
    processes.reach(processes.Phase.JOINED)
    description = (
        f"{strategy.num_replicas_in_sync} {device} replicas on {workers} workers "
        "(MultiWorkerMirroredStrategy)"
    )
    is_chief, role = strategy.extended.should_checkpoint, f"{resolver.task_type} {resolver.task_id}"
    return Cluster(strategy, description, device, workers, is_chief, role=role)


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
