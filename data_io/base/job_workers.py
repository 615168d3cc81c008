"""Shares the work of preparing data among a job's workers, which all see the same cache.

Every worker asks for every result, and makes any that it does not find stored. So a worker whose
cache is its own still gets the right results. `pack` shares its output folder in the same way.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class JobWorkers(NamedTuple):
    """This process's place among a job's workers."""

    number: int = 0
    total: int = 1
    wait_for_all: Callable[[], object] = lambda: None


_ALONE = JobWorkers()
_workers = contextvars.ContextVar("workers", default=_ALONE)


@contextlib.contextmanager
def sharing_with(workers: JobWorkers) -> Iterator[None]:
    """Within it, this thread shares its work with those workers."""
    token = _workers.set(workers)
    try:
        yield
    finally:
        _workers.reset(token)


def alone() -> contextlib.AbstractContextManager[None]:
    """Within it, this thread shares nothing and waits for nobody, as any new thread does."""
    return sharing_with(_ALONE)


def is_first() -> bool:
    return _workers.get().number == 0


def wait_for_all() -> None:
    _workers.get().wait_for_all()


def do_own_share(items: Sequence[T], store_results: Callable[[Sequence[T]], object]) -> None:
    """Calls `store_results` on every n-th item, and waits until the other workers have done so.

    A single worker does nothing here, since it is about to ask for all results anyway.
    """
    workers = _workers.get()
    if workers.total > 1:
        store_results(items[workers.number :: workers.total])
        workers.wait_for_all()


@contextlib.contextmanager
def first_worker_first() -> Iterator[None]:
    """Lets the others start the block only when the first has finished it."""
    if not is_first():
        wait_for_all()
    yield
    if is_first():
        wait_for_all()
