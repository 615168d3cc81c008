"""Noticing that a mapped file has changed, before its new bytes are used."""

import contextlib
import fcntl
import os
import signal
from collections.abc import Iterator

from data_io.base.errors import UserError


class Watch:
    def __init__(self, path: str) -> None:
        self._path, self._then = path, os.stat(path)

    @property
    def fault(self) -> str | None:
        try:
            now = os.stat(self._path)
        except FileNotFoundError:
            return None
        # A file that was moved, deleted or replaced by another lives on in the map, unchanged.
        is_same_file = os.path.samestat(now, self._then)
        was = self._then.st_size, self._then.st_mtime_ns
        if is_same_file and (now.st_size, now.st_mtime_ns) != was:
            return f"{self._path} was written to while it was in use"
        return None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Reading a map of a file that was cut short kills the process, with SIGBUS.

        So where Linux grants a lease, a writer has to wait until this read is over.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, AttributeError):
                stack.callback(os.close, descriptor := os.open(self._path, os.O_RDONLY))
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # SIGIO would be fatal.
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            self._require_unchanged()
            yield
            self._require_unchanged()

    def _require_unchanged(self) -> None:
        if fault := self.fault:
            raise UserError(f"{fault}. Wait until it is whole, and run the command again.")
