"""Several workers on this machine, restarted together when one is killed."""

import contextlib
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Sequence

from trainer.processes import Child
from trainer.signals import StopRequest

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5  # For the other workers to print their own account of a failure.
_STOPS = (signal.SIGTERM, signal.SIGINT)


def launch(command: Sequence[str], workers: int, max_restarts: int) -> int:
    """Returns the job's exit status. A failure that a worker reports itself would only recur."""
    with StopRequest() as stop:
        for restart in range(1, max_restarts + 2):
            status = _attempt(command, workers, stop)
            if status >= 0:
                return status
            if stop.signal or -status in _STOPS:  # It came before the workers were ready for it.
                return 128 + (stop.signal or -status)
            plan = (
                f"Restart {restart} of {max_restarts}" if restart <= max_restarts else "Giving up"
            )
            print(
                f"A worker was killed by {signal.Signals(-status).name}. {plan}.", file=sys.stderr
            )
    return 1


def _attempt(command: Sequence[str], workers: int, stop: StopRequest) -> int:
    """Negative if a signal killed a worker."""
    cluster = {"worker": [f"127.0.0.1:{port}" for port in free_ports(workers)]}
    with contextlib.ExitStack() as stack:
        children = []
        for index in range(workers):
            config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
            environment = {"TF_CONFIG": json.dumps(config), **_gpu_share(index, workers)}
            children.append(Child(f"worker {index}", command, environment))
            stack.callback(children[-1].end)
        passed_on, deadline = False, float("inf")
        while True:
            statuses = [child.process.poll() for child in children]
            failed = [status for status in statuses if status]
            if None not in statuses or min(failed, default=0) < 0 or time.monotonic() > deadline:
                # The most telling: a kill, then a user's mistake or a stop, then "a peer failed".
                return min(failed, key=lambda status: (status > 0, status == 1), default=0)
            if failed:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if stop.signal and not passed_on:
                passed_on = True
                for child in children:
                    child.process.send_signal(stop.signal)
            time.sleep(_POLL_SECONDS)


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [one.getsockname()[1] for one in sockets]


def _gpu_share(index: int, workers: int) -> dict[str, str]:
    """Deals out the GPUs that CUDA_VISIBLE_DEVICES lists: two workers must not share one."""
    gpus = list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    each = len(gpus) // workers
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus[index * each : (index + 1) * each])}
