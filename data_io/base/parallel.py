"""Running host work on all cores.

Threads are enough, since codecs, checksums and file reads release the GIL.
"""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def core_count() -> int:
    """Returns the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], cores: int = 0, ahead_per_core: int = 4
) -> Iterator[R]:
    """Maps in threads and in order, only a few items ahead of the consumer to keep memory flat."""
    pending: collections.deque[Future[R]] = collections.deque()
    cores = cores or core_count()
    with ThreadPoolExecutor(cores) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead_per_core * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
