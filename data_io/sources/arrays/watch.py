"""Noticing that a memory-mapped file has changed, before its new bytes are used."""

import contextlib
import fcntl
import os
import signal
from collections.abc import Iterator

from data_io.base.errors import UserError


class FileWatch:
    """Compares a file with how it was when the watch was made."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._original = os.stat(path)

    def describe_change(self) -> str | None:
        """Returns a message if the file has been written to."""
        # A file that was moved, deleted or replaced by another lives on in the map, unchanged.
        try:
            current = os.stat(self._path)
        except FileNotFoundError:
            return None
        original = self._original
        if not os.path.samestat(current, original):
            return None
        if current.st_size == original.st_size and current.st_mtime_ns == original.st_mtime_ns:
            return None
        return f"{self._path} was written to while it was in use"

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Guards one read of the map, and raises UserError if the file has been written to.

        Reading the map of a file that was cut short kills the process with SIGBUS. So where Linux
        grants a lease, this takes one, and a writer has to wait until the read is over.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, AttributeError):
                descriptor = os.open(self._path, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # SIGIO would be fatal.
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            self._require_unchanged()
            yield
            self._require_unchanged()

    def _require_unchanged(self) -> None:
        if change := self.describe_change():
            raise UserError(f"{change}. Wait until it is whole, and run the command again.")
