"""Futures for the work that the host does while the devices train."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

T = TypeVar("T")


def start(work: Callable[[], T]) -> Future[T]:
    """Runs `work` in a new thread. Unlike an executor's, it does not keep the process alive."""
    future = Future[T]()
    Thread(target=_settle, args=(future, work, BaseException), daemon=True).start()
    return future


def run_now(work: Callable[[], T]) -> Future[T]:
    """Runs `work` in this thread, and keeps any error for whoever asks for the result."""
    future = Future[T]()
    _settle(future, work, Exception)
    return future


def _settle(future: Future[T], work: Callable[[], T], kept_errors: type[BaseException]) -> None:
    try:
        future.set_result(work())
    except kept_errors as error:
        future.set_exception(error)
