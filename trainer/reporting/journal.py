"""A log file that loses nothing when a write fails, on a disk or in a bucket."""

import collections
import os

from data_io.storage import files


class Journal:
    """A file that only grows. Whatever one `write` could not store, the next one stores.

    One thread may call `add` while another is in `write`.
    """

    def __init__(self, path: str, start: bytes = b"") -> None:
        """Begins the file with `start`. The first `write` replaces any file at `path`."""
        self.path = path
        self._queue = collections.deque([start])
        self._tail = bytearray()  # What the file should hold from `_tail_offset` on.
        self._tail_offset = 0
        self._is_tail_stored = False

    def add(self, content: bytes) -> None:
        """Queues bytes for the next `write`."""
        self._queue.append(content)

    def write(self) -> None:
        """Stores everything that has been added, or raises StorageError."""
        for _ in range(len(self._queue)):
            self._tail += self._queue.popleft()
            self._is_tail_stored = False
        if self._is_tail_stored:
            return
        if self._tail_offset:
            with files.open_binary(self.path, "ab") as file:
                size = file.seek(0, os.SEEK_END)
                file.truncate(min(self._tail_offset, size))  # A failed write may have left a part.
                file.write(self._tail)
        else:
            files.write_atomically(self.path, bytes(self._tail))
        self._is_tail_stored = True
        # An object in a bucket cannot grow, so there the tail stays the whole file.
        if files.is_local(self.path):
            self._tail_offset += len(self._tail)
            self._tail.clear()
