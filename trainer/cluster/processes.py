"""Running Lockstep in child processes, whose logs are labelled and which die with their parent.

A child's standard input is a socket to the parent. The child writes its phase there, and sees the
socket close when the parent dies.
"""

import contextlib
import ctypes
import enum
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import IO

_CHILD_VARIABLE = "LOCKSTEP_EXIT_WITH_PARENT"
_STDIN = 0
_PR_SET_PDEATHSIG = 1
_prctl = getattr(ctypes.CDLL(None), "prctl", None)  # Only Linux has it.
_is_child = False


class Phase(enum.IntEnum):
    """How far a child has come."""

    STARTING = 0
    WAITING = 1  # For the other workers.
    JOINED = 2
    STOPPABLE = 3  # It now saves when it is signalled. Until then, it has nothing to lose.


class ChildProcess:
    """A `lockstep` command that starts at once in a process of its own."""

    def __init__(
        self, label: str, arguments: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        """Starts the process.

        Args:
            label: Precedes each line that the child writes to standard error.
            arguments: The arguments that follow `lockstep`.
            environment: Variables to set, in addition to this process's.
        """
        self.label = label
        self._phase = Phase.STARTING
        self._socket, childs_socket = socket.socketpair()
        with childs_socket:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "trainer", *arguments],
                env={**os.environ, **environment, _CHILD_VARIABLE: "1"},
                stdin=childs_socket.fileno(),
                stderr=subprocess.PIPE,
                start_new_session=True,  # So that Ctrl-C reaches it only once, through the parent.
                preexec_fn=_request_kill_on_parents_death,
            )
        self._log_thread = threading.Thread(
            target=self._relay_log, args=(self.process.stderr,), daemon=True
        )
        self._log_thread.start()
        print(f"[{label}] started as process {self.process.pid}", file=sys.stderr, flush=True)

    @property
    def phase(self) -> Phase:
        """The furthest phase that the child has reported."""
        with contextlib.suppress(OSError):  # There is no new report.
            reported = self._socket.recv(64, socket.MSG_DONTWAIT)
            self._phase = Phase(max([self._phase, *reported]))
        return self._phase

    def end(self) -> None:
        """Kills the child if it is still running, and relays the rest of its log."""
        self.process.kill()
        self.process.wait()
        self._log_thread.join(timeout=5)
        self._socket.close()

    def _relay_log(self, log: IO[bytes]) -> None:
        with log:
            for line in log:
                sys.stderr.write(f"[{self.label}] {line.decode(errors='replace')}")
                sys.stderr.flush()


def _request_kill_on_parents_death() -> None:
    """Asks the kernel to do it, since a frozen child could not notice that death by itself."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def exit_with_parent() -> None:
    """If this is a `ChildProcess`, makes it end when its parent does, even by SIGKILL."""
    global _is_child

    def die_when_socket_closes() -> None:
        with contextlib.suppress(OSError):
            os.read(_STDIN, 1)
        os.kill(os.getpid(), signal.SIGKILL)

    _is_child = bool(os.environ.pop(_CHILD_VARIABLE, None))
    if _is_child:
        threading.Thread(target=die_when_socket_closes, daemon=True).start()


def report_phase(phase: Phase) -> None:
    """If this is a `ChildProcess`, tells its parent that it has reached `phase`."""
    if _is_child:
        os.write(_STDIN, bytes([phase]))
