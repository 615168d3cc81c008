"""What the workers of one job must settle between them before they start."""

import contextlib
import json
import os
import secrets
from typing import Any

import numpy as np

from data_io.base.errors import UserError
from data_io.storage import files
from trainer.cluster.strategy import Cluster


def sharing_the_cache(cluster: Cluster) -> contextlib.AbstractContextManager[None]:
    """Around opening data. A bucket has no lock to make the others wait while one packs."""
    return cluster.in_turn(chief_first=not files.is_local(files.cache_root()))


def require_shared(cluster: Cluster, folder: str) -> None:
    """Refuses a run folder in which some worker cannot see what the chief writes."""
    if cluster.workers == 1:
        return
    number = secrets.randbits(62)
    if cluster.is_chief:
        files.write_atomically(_token(folder, number), "")
    token = _token(folder, cluster.exchange([number * cluster.is_chief]).max())
    seen = cluster.exchange([files.exists(token)])
    if cluster.is_chief:
        files.remove(token)
    if not seen.all():
        raise UserError(
            f"Not every worker sees the chief's files in {folder}. Give all the same model_dir, on "
            "a shared file system or in a bucket."
        )


def _token(folder: str, number: int) -> str:
    return os.path.join(folder, f"{files.PARTIAL}00000000-{number}")


def from_all(cluster: Cluster, value: Any) -> list[Any]:
    """Every worker's JSON `value`, with the chief's first."""
    if cluster.workers == 1:
        return [value]
    text = json.dumps(value).encode()
    words = -(-int(cluster.exchange([len(text)]).max()) // 8)
    rows = cluster.exchange(np.frombuffer(text.ljust(8 * words), np.int64))
    return [json.loads(row.tobytes()) for row in rows]


def from_chief(cluster: Cluster, value: Any) -> Any:
    return from_all(cluster, value if cluster.is_chief else None)[0]
