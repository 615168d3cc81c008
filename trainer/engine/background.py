"""Work that the host does while the devices train."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import Generic, TypeVar

T = TypeVar("T")


class Errand(Generic[T]):
    """It starts at once, in a thread that does not keep the process alive."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._outcome = Future[T]()
        Thread(target=self._run, args=(work,), daemon=True).start()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._outcome.set_result(work())
        except BaseException as error:
            self._outcome.set_exception(error)

    @property
    def is_over(self) -> bool:
        return self._outcome.done()

    def result(self) -> T:
        """Waits for it, and raises what it raised."""
        return self._outcome.result()
