"""Joining a job's other workers, and checking that their devices can work together."""

import contextlib
import itertools
import json
import os
import socket
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from data_io.base.errors import RunFailed, UserError, abridged
from trainer.cluster import loopback, processes, signals, watchdog
from trainer.cluster.gpus import allocation
from trainer.cluster.roles import Workers
from trainer.internals import tf_runtime

_ABSENT_WORKERS_SHOWN = 3
_CONNECT_SECONDS = 1


def join(workers: Workers, gpu_count: int) -> tf.distribute.Strategy:
    """Waits for all the workers, and returns their strategy.

    Raises:
        UserError: If the workers' GPUs cannot work together.
        RunFailed: If this worker cannot open its port, or the others turn it away.
        RuntimeError: If TensorFlow has already set up its devices.
    """
    address_by_role = workers.address_by_role
    bypass_proxy(address_by_role.values())
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(workers.addresses),
        task_type=workers.task_type,
        task_id=workers.task_index,
        rpc_layer="grpc",
        num_accelerators={"GPU": gpu_count},
    )
    implementations = tf.distribute.experimental.CommunicationImplementation
    # Unless asked, TensorFlow sends GPUs' gradients through the hosts' memory and not by NCCL.
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=implementations.NCCL if gpu_count else implementations.AUTO
    )

    processes.report_phase(processes.Phase.WAITING)
    try:
        with (
            loopback.confining(address_by_role[workers.role]),
            tf_runtime.joining_in_a_thread(meanwhile=signals.restore_sigterm_handler),
            watchdog.watching(lambda: _absent_workers(workers)),
        ):
            strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
            _require_compatible_gpus(workers, gpu_count)
    except tf.errors.OpError as error:
        raise RunFailed(
            f"{workers.role} at {address_by_role[workers.role]} could not join the others "
            f"({error.message.splitlines()[0]}). See that its port is free, and start all workers "
            "again."
        ) from error
    watchdog.set_peers(workers.role, list(address_by_role))
    processes.report_phase(processes.Phase.JOINED)
    return strategy


def bypass_proxy(addresses: Iterable[str]) -> None:
    """Has gRPC reach these hosts directly. It would send even loopback through `https_proxy`."""
    if not any(map(os.environ.get, ("grpc_proxy", "https_proxy", "http_proxy"))):
        return
    exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", "")).split(",")  # noqa: SIM112
    hosts = [address.rpartition(":")[0].strip("[]") for address in addresses]
    os.environ["no_grpc_proxy"] = ",".join(dict.fromkeys(filter(None, [*exempt, *hosts])))  # noqa: SIM112


def _absent_workers(workers: Workers) -> watchdog.Waiting:
    absent = (
        f"{role} at {address}"
        for role, address in workers.address_by_role.items()
        if role != workers.role and not _is_listening(address)
    )
    names = ", ".join(itertools.islice(absent, _ABSENT_WORKERS_SHOWN))
    return watchdog.Waiting(f"{names or 'the other workers'} to join")


def _is_listening(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


def _require_compatible_gpus(workers: Workers, gpu_count: int) -> None:
    """Raises UserError if the workers' GPUs differ in number, or overlap.

    It uses no collective, since one would then hang.
    """
    own_gpus = {"count": gpu_count, "uuids": allocation.visible_uuids() if gpu_count else []}
    tf_runtime.share_value(f"gpus/{workers.role}", json.dumps(own_gpus))
    roles = list(workers.address_by_role)
    if workers.role == roles[0]:
        by_role = {role: json.loads(tf_runtime.shared_value(f"gpus/{role}")) for role in roles}
        tf_runtime.share_value("verdict_on_gpus", json.dumps(_describe_mismatch(by_role)))
    if mismatch := json.loads(tf_runtime.shared_value("verdict_on_gpus")):
        with contextlib.suppress(tf.errors.OpError):  # The chief may be the first to leave.
            tf_runtime.wait_at_barrier("all_have_the_verdict", seconds=60)
        raise UserError(mismatch)


def _describe_mismatch(gpus_by_role: Mapping[str, Any]) -> str | None:
    role_by_count = {own["count"]: role for role, own in gpus_by_role.items()}
    if len(role_by_count) > 1:
        counts = abridged([f"{role} has {count}" for count, role in role_by_count.items()])
        return (
            f"The workers have different numbers of GPUs: {counts}. Give each the same number, "
            "as Slurm's --gpus-per-node does."
        )
    role_by_uuid: dict[str, str] = {}
    for role, own in gpus_by_role.items():
        for uuid in own["uuids"]:
            if role_by_uuid.setdefault(uuid, role) != role:
                return (
                    f"{role_by_uuid[uuid]} and {role} would both use {uuid}. Give each its own "
                    f"{allocation.VISIBLE_DEVICES}, or ask Slurm for --gpus-per-node with no "
                    "--gpu-bind."
                )
    return None
