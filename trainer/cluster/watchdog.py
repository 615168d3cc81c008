"""A thread that says what this process is waiting for, and ends it if the wait has no end.

TensorFlow cannot interrupt a collective or a read that is stuck, so the thread ends the process
itself. A run survives that as it does any kill.
"""

import contextlib
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import RunFailed, UserError, abridged
from trainer.cluster import failures
from trainer.internals import tf_runtime

T = TypeVar("T")
DEADLINE_VARIABLE = "LOCKSTEP_DEADLINE_SECONDS"
_DEFAULT_DEADLINE_SECONDS = 1800
_FIRST_NOTICE_SECONDS = 30
_POLLS_BEFORE_A_NOTICE = 6
_ANSWER_SECONDS = 5

# What a worker may be waiting for.
INPUT = "its input"
DEVICES = "its devices to finish a step"
PEERS = "the other workers"
_NO_ANSWER = "a machine that does not answer"
_NOTHING = "nothing"


class Waiting(NamedTuple):
    """What a process is waiting for. The wait begins anew whenever either field changes."""

    reason: str
    progress: float = 0


@dataclasses.dataclass(frozen=True, eq=False)
class _Wait:
    get_status: Callable[[], Waiting]
    deadline_seconds: float
    has_deadline: bool


def deadline_seconds() -> float:
    """How long a process waits without progress. Raises UserError if the setting is no number."""
    text = os.environ.get(DEADLINE_VARIABLE) or str(_DEFAULT_DEADLINE_SECONDS)
    if not text.isdecimal() or int(text) == 0:
        raise UserError(f"{DEADLINE_VARIABLE} is '{text}'. Give whole seconds, such as 3600.")
    return int(text)


class _Watchdog:
    def __init__(self) -> None:
        self._wait: _Wait | None = None
        self._thread: threading.Thread | None = None
        self._role = ""
        self._peers: Sequence[str] = ()
        self._published_reason = ""

    def set_peers(self, role: str, roles: Sequence[str]) -> None:
        """From now on, the workers tell each other what they wait for. Call it once joined."""
        self._role = role
        self._peers = [other for other in roles if other != role]
        self._publish(_NOTHING)

    @contextlib.contextmanager
    def watching(
        self, get_status: Callable[[], Waiting], has_deadline: bool = True
    ) -> Iterator[None]:
        """Wraps a call that may block.

        Args:
            get_status: Another thread calls it now and then.
            has_deadline: Whether the wait has a deadline.
        """
        outer_wait = self._wait
        self._wait = _Wait(get_status, deadline_seconds(), has_deadline)
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()
        try:
            yield
        finally:
            self._wait = outer_wait

    def _run(self) -> None:
        while True:
            wait = self._wait
            time.sleep(1)  # Shorter waits are ignored.
            if wait and wait is self._wait:
                self._follow(wait)

    def _follow(self, wait: _Wait) -> None:
        """Returns when the wait ends or makes progress."""
        notice_seconds = min(_FIRST_NOTICE_SECONDS, wait.deadline_seconds / 2)
        interval = notice_seconds / _POLLS_BEFORE_A_NOTICE
        get_status = functools.partial(_try, wait.get_status, default=Waiting(_NO_ANSWER))
        waiting = get_status()
        began_at = time.monotonic()
        time.sleep(interval)
        while wait is self._wait and get_status() == waiting:
            self._publish(waiting.reason)
            seconds = time.monotonic() - began_at
            if seconds >= wait.deadline_seconds and wait.has_deadline:
                self._give_up(seconds, self._cause(waiting.reason))
            if seconds >= notice_seconds:
                notice_seconds *= 2
                cause = self._cause(waiting.reason)
                if cause != DEVICES:  # A large model may take minutes to compile.
                    say(f"{self._subject} has waited {seconds:.0f} s for {cause}.")
            time.sleep(interval)
        self._publish(_NOTHING)

    @property
    def _subject(self) -> str:
        return self._role.capitalize() or "This process"

    def _cause(self, reason: str) -> str:
        """Names the workers that hold this one up, if it is they that do."""
        if reason not in (DEVICES, PEERS):
            return reason
        reasons: dict[str, str] = _try(self._reasons_of_peers, default={})
        if reading := [peer for peer in reasons if reasons[peer] == INPUT]:
            return f"{abridged(reading)}, whose input has stalled"
        if busy := [peer for peer in reasons if reasons[peer] != reason]:
            return f"{abridged(busy)} to catch up"
        return reason

    def _reasons_of_peers(self) -> dict[str, str]:
        return {peer: tf_runtime.shared_value(f"waiting/{peer}") for peer in self._peers}

    def _publish(self, reason: str) -> None:
        if self._peers and reason != self._published_reason:
            _try(lambda: tf_runtime.share_value(f"waiting/{self._role}", reason), default=None)
            self._published_reason = reason

    def _give_up(self, seconds: float, cause: str) -> None:
        failure = RunFailed(
            f"{self._subject} gave up after waiting {seconds:.0f} s for {cause}. Run the same "
            "command, to carry on from the last checkpoint. If so long a wait is usual, raise "
            f"{DEADLINE_VARIABLE}."
        )
        say(f"lockstep: {failure.message}")
        if self._peers:
            _try(lambda: failures.report_to_peers(self._role, failure), default=None)
        os._exit(1)


def _try(ask: Callable[[], T], default: T) -> T:
    """Returns `ask()`, or `default` if it fails or is slow: the machine it asks may be gone."""
    answers = [default]

    def note_answer() -> None:
        with contextlib.suppress(tf.errors.OpError):
            answers.append(ask())

    thread = threading.Thread(target=note_answer, daemon=True)
    thread.start()
    thread.join(_ANSWER_SECONDS)
    return answers[-1]


_watchdog = _Watchdog()
set_peers = _watchdog.set_peers
watching = _watchdog.watching
