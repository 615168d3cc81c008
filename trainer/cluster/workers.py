"""What the workers of one job must settle between them before they start."""

import contextlib
import json
import math
import os
import secrets
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from data_io.base import job_workers
from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.base.job_workers import JobWorkers
from data_io.storage import files, locks
from trainer.cluster.coordination import WORD_BYTES, Cluster

# An NFS client remembers for up to a minute that a file or a folder was absent.
_SECONDS_TO_APPEAR = 90


@contextlib.contextmanager
def sharing_data_work(cluster: Cluster) -> Iterator[None]:
    """Within it, the workers share the indexing and the packing of data. All leave it together."""

    def wait_for_all(has_left: bool = False) -> bool:
        return bool(cluster.exchange([has_left], has_deadline=False).all())

    with job_workers.sharing_with(JobWorkers(cluster.index, cluster.workers, wait_for_all)):
        yield
    # A worker whose cache or data is another may wait more often than this one has.
    while not wait_for_all(has_left=True):
        pass


@contextlib.contextmanager
def locking(cluster: Cluster, folder: str, refusal: str) -> Iterator[None]:
    """Keeps other jobs out of the folder, and checks that all workers see the same one."""
    with locks.locked(folder, refusal) if cluster.is_chief else contextlib.nullcontext():
        require_shared(cluster, folder)
        yield


def require_shared(cluster: Cluster, folder: str) -> None:
    """Raises UserError unless every worker can see a file that the chief writes in `folder`."""
    if cluster.workers == 1:
        return
    token = 0
    if cluster.is_chief:
        token = secrets.randbits(62)
        files.write_atomically(_token_path(folder, token), "")
    chiefs_path = _token_path(folder, cluster.exchange([token]).max())
    is_visible = cluster.exchange([_appears(chiefs_path)])
    if cluster.is_chief:
        files.remove(chiefs_path)
    if not is_visible.all():
        raise UserError(
            f"Not every worker sees the chief's files in {folder}. Give all the same folder, on "
            "a shared file system or in a bucket."
        )


def _appears(path: str) -> bool:
    if files.exists(path):
        return True
    say(f"Waiting up to {_SECONDS_TO_APPEAR} s for the chief's files in {os.path.dirname(path)}")
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not files.exists(path):
        if time.monotonic() > deadline:
            return False
        time.sleep(1)
    return True


def _token_path(folder: str, token: int) -> str:
    """Names the token as a partial file, so that one left by a killed job is cleared."""
    return os.path.join(folder, f"{files.PARTIAL}00000000-{token}")


def from_all(cluster: Cluster, value: Any) -> list[Any]:
    """Returns every worker's `value`, which is any JSON value, with the chief's first."""
    if cluster.workers == 1:
        return [value]
    encoded = json.dumps(value).encode()
    longest = int(cluster.exchange([len(encoded)]).max())
    padded = encoded.ljust(WORD_BYTES * math.ceil(longest / WORD_BYTES))
    rows = cluster.exchange(np.frombuffer(padded, np.int64))
    return [json.loads(row.tobytes()) for row in rows]


def from_chief(cluster: Cluster, value: Any) -> Any:
    """Returns the chief's `value`, which is any JSON value, on every worker."""
    return from_all(cluster, value if cluster.is_chief else None)[0]
