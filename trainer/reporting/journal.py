"""A log file that loses nothing when a write fails, on a disk or in a bucket."""

import collections
import os

from data_io.storage import files


class Journal:
    """A file that only grows. What `write` could not store, the next `write` does.

    One thread may `add` while another is in `write`.
    """

    def __init__(self, path: str, start: bytes = b"") -> None:
        """The first `write` replaces any file at `path`."""
        self.path = path
        self._added = collections.deque([start])
        self._held = bytearray()  # The file from `_offset` on.
        self._offset = 0
        self._is_stored = False

    def add(self, content: bytes) -> None:
        self._added.append(content)

    def write(self) -> None:
        for _ in range(len(self._added)):
            self._held += self._added.popleft()
            self._is_stored = False
        if self._is_stored:
            return
        if self._offset:
            with files.open_binary(self.path, "ab") as file:
                # A failed write may have left part of what is still held.
                file.truncate(min(self._offset, file.seek(0, os.SEEK_END)))
                file.write(self._held)
        else:
            files.write_atomically(self.path, bytes(self._held))
        self._is_stored = True
        if files.is_local(self.path):  # An object cannot grow, so all of it is held and sent again.
            self._offset += len(self._held)
            self._held.clear()
