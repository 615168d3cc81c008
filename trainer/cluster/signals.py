"""Noting SIGTERM and Ctrl-C, so that the loop can stop at a step that all workers agree on.

TensorFlow's PreemptionCheckpointHandler is no use here: it always calls a cloud metadata server.
"""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from trainer.cluster import processes

T = TypeVar("T")
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def exit_status_for(signal_number: int) -> int:
    """Returns the status by which shells know that a signal ended a process."""
    return 128 + signal_number


def exit_on_sigterm() -> None:
    """Makes SIGTERM end the process at once, until there is something to save.

    The kernel keeps it from the first process of a container, unless that has a handler. Any other
    process is better off without one, since a handler must wait for TensorFlow's present call.
    """
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda number, frame: os._exit(exit_status_for(number)))


def restore_sigterm_handler() -> None:
    """Puts Python's handler back. A worker's server installs one that only takes a note."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


class _Interrupted(BaseException):
    """Raised by the signal handler to leave the work of `StopRequest.unless_signalled`."""


class StopRequest:
    """A context in which SIGTERM and Ctrl-C are recorded, and do not end the process.

    Attributes:
        signal: The number of the last signal that came, or 0 if none has.
    """

    def __init__(self) -> None:
        self.signal = 0
        self._previous_handlers: dict[int, Any] = {}
        self._should_interrupt = False

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():  # Only it may handle signals.
            for number in STOP_SIGNALS:
                self._previous_handlers[number] = signal.signal(number, self._handle)
            processes.report_phase(processes.Phase.STOPPABLE)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def unless_signalled(self, work: Callable[[], T]) -> T | None:
        """Returns `work()`, or None as soon as a signal comes. `work` must be safe to abandon."""
        try:  # The signal may also come during the inner `finally`.
            try:
                self._should_interrupt = True
                return None if self.signal else work()
            finally:
                self._should_interrupt = False
        except _Interrupted:
            return None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.signal = number
        if self._should_interrupt:
            self._should_interrupt = False
            raise _Interrupted
