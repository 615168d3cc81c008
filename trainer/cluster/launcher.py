"""Running several workers on this machine, and restarting them together when one is killed.

An exit status here follows `subprocess`: it is the negated signal for a process that was killed.
"""

import contextlib
import json
import math
import signal
import socket
import sys
import time
from collections.abc import Sequence

from trainer.cluster.gpus import allocation
from trainer.cluster.processes import ChildProcess, Phase
from trainer.cluster.signals import STOP_SIGNALS, StopRequest, exit_status_for

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5  # For the other workers to print their own account of a failure.
_JOIN_SECONDS = 60  # From when the first worker is ready. TensorFlow would wait for ever.


def launch(command: Sequence[str], workers: int, max_restarts: int) -> int:
    """Runs a Lockstep command on several local workers, and returns the job's exit status.

    Args:
        command: The arguments that follow `lockstep`.
        workers: The number of processes. The machine's GPUs are divided among them.
        max_restarts: How often to restart after a worker is killed. A failure that a worker
            reports itself would only recur, so it ends the job.

    Raises:
        UserError: If the machine has GPUs, but fewer than `workers`.
    """
    fix = (
        f"Use fewer workers, or set {allocation.VISIBLE_DEVICES}= (to nothing) to train on the CPU."
    )
    on_cpus = any(argument.startswith("--cpu_replicas") for argument in command)
    gpus_of_workers = allocation.divide([] if on_cpus else allocation.visible(), workers, fix)
    with StopRequest() as stop:
        for attempt in range(1, max_restarts + 2):
            status = _run_workers(command, gpus_of_workers, stop)
            if status >= 0:
                return status
            killed_by = signal.Signals(-status)
            if stop.signal or killed_by in STOP_SIGNALS:
                # The request to stop came before the workers were ready to handle it.
                return exit_status_for(stop.signal or killed_by)
            plan = "Giving up" if attempt > max_restarts else f"Restart {attempt} of {max_restarts}"
            print(f"A worker was killed by {killed_by.name}. {plan}.", file=sys.stderr)
    return 1


def free_ports(count: int) -> list[int]:
    """Returns `count` different ports that are free on the loopback address."""
    with contextlib.ExitStack() as stack:
        ports = []
        for _ in range(count):
            server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            ports.append(server.getsockname()[1])
        return ports


def _run_workers(
    command: Sequence[str], gpus_of_workers: list[list[str]], stop: StopRequest
) -> int:
    """Starts the workers once, and returns the job's status when they have ended."""
    addresses = [f"127.0.0.1:{port}" for port in free_ports(len(gpus_of_workers))]
    with contextlib.ExitStack() as stack:
        children = []
        for index, worker_gpus in enumerate(gpus_of_workers):
            config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
            environment = {
                "TF_CONFIG": json.dumps(config),
                allocation.VISIBLE_DEVICES: ",".join(worker_gpus),
            }
            child = ChildProcess(f"worker {index}", command, environment)
            stack.callback(child.end)
            children.append(child)
        return _supervise(children, stop)


def _supervise(children: Sequence[ChildProcess], stop: StopRequest) -> int:
    """Waits for the workers, forwards a request to stop, and kills any that fails to join."""
    has_forwarded_signal = False
    exit_deadline = math.inf
    join_deadline = math.inf
    while True:
        statuses = [child.process.poll() for child in children]
        now = time.monotonic()
        failures = [status for status in statuses if status]
        was_killed = any(status < 0 for status in failures)
        if None not in statuses or was_killed or now > exit_deadline:
            return min(failures, key=_failure_rank, default=0)
        if failures:
            exit_deadline = min(exit_deadline, now + _GRACE_SECONDS)

        slowest = min(children, key=lambda child: child.phase)
        if stop.signal and not has_forwarded_signal:
            if slowest.phase < Phase.STOPPABLE:
                return exit_status_for(stop.signal)
            has_forwarded_signal = True
            for child in children:
                child.process.send_signal(stop.signal)

        if any(child.phase >= Phase.WAITING for child in children):
            join_deadline = min(join_deadline, now + _JOIN_SECONDS)
        if slowest.phase < Phase.JOINED and now > join_deadline:
            print(f"{slowest.label} has not joined after {_JOIN_SECONDS} s.", file=sys.stderr)
            slowest.process.kill()
            slowest.process.wait()
        time.sleep(_POLL_SECONDS)


def _failure_rank(status: int) -> int:
    """Orders statuses by how much they say of the cause, with the most telling first."""
    if status < 0:
        return 0  # The worker was killed.
    if status != 1:
        return 1  # A user's mistake, or a request to stop.
    return 2  # This may mean only that a peer failed.
