"""The rows that `predict` has so far, kept under a name that no one takes for a result.

Each is kept with a digest of its input, so a later command can tell which are still right,
whatever was mended, added or removed in between.
"""

import array
import contextlib
import fcntl
import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np

from data_io.base.errors import UserError
from data_io.storage import cache, files, ownership
from data_io.unlabelled import Input
from tasks.exhibits import Row

_HEADING = b"Unfinished work of `lockstep predict`, version 1. Run it again to finish. "
# A line is its input's key and a checksum, in so many hex digits, and then the row as JSON.
_KEY, _CHECKSUM = 24, 8


def path_for(output: files.AnyPath) -> str:
    """An object in a bucket cannot grow, so the rows for one are kept on this machine."""
    output = files.as_string(output)
    if files.is_local(output):
        return output + ownership.UNFINISHED
    return cache.entry("outputs", [output, ownership.UNFINISHED], on_disk=True)


def require_ours(path: str) -> None:
    if ownership.has_content(path) and not _HEADING.startswith(
        files.read_range(path, 0, len(_HEADING))
    ):
        raise UserError(
            f"{path} was not written by this Lockstep. Move it, or choose another --output."
        )


@contextlib.contextmanager
def opened(path: str, job: object) -> Iterator["Rows"]:
    """Rows that were made for another `job`, such as another model, are dropped."""
    files.make_folder(os.path.dirname(path))
    with files.open_binary(path, "a+b") as file:
        with contextlib.suppress(OSError):  # Not every file system has locks.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"Another process is writing {path}. Wait for it.") from None
        rows = Rows(file, _HEADING + files.digest(job).encode() + b"\n")
        try:
            yield rows
        except BaseException:
            if rows.is_empty:
                files.remove(path)
            raise
    files.remove(path)


class Rows:
    def __init__(self, file: IO[bytes], heading: bytes) -> None:
        self._file = file
        self._earlier: dict[bytes, int] = {}
        self._places = array.array("q")  # In the file, for each input in turn. -1 for no row.
        file.seek(0)
        if file.readline() != heading:
            file.truncate(0)
            file.write(heading)
        self._start = self._end = file.seek(len(heading))
        for line in file:
            if not line.endswith(b"\n"):  # A kill has cut it short.
                break
            key, row = line[:_KEY], line[_KEY + _CHECKSUM : -1]
            if line == _line(key, row):  # Or it is damaged, and is made again.
                self._earlier[key] = self._end
            self._end += len(line)
        file.truncate(self._end)
        self.reused = 0

    @property
    def is_empty(self) -> bool:
        return self._end == self._start

    def __len__(self) -> int:
        return len(self._places) - self._places.count(-1)

    def reserve(self, one: Input) -> int | None:
        """Gives the next input its turn. Returns that, unless its row is here already."""
        self._places.append(self._earlier.get(_key(one), -1) if self._earlier else -1)
        self.reused += self._places[-1] >= 0
        return None if self._places[-1] >= 0 else len(self._places) - 1

    def add(self, turn: int, one: Input, row: Row) -> None:
        self._places[turn] = self._end
        self._end += self._file.write(_line(_key(one), json.dumps(row).encode()))

    def __iter__(self) -> Iterator[Row]:
        for place in self._places:
            if place >= 0:
                self._file.seek(place + _KEY + _CHECKSUM)
                yield json.loads(self._file.readline())


def _line(key: bytes, row: bytes) -> bytes:
    return b"%b%08x%b\n" % (key, zlib.crc32(key + row), row)


def _key(one: Input) -> bytes:
    digest = hashlib.blake2b(repr(one.id).encode(), digest_size=_KEY // 2)
    if one.names:
        digest.update(repr(one.names).encode())
    for value in one.fields.values():
        if not isinstance(value, bytes):
            value = np.asarray(value)
            value = repr(value.tolist()).encode() if value.dtype == object else value.tobytes()
        digest.update(value)
    return digest.hexdigest().encode()
