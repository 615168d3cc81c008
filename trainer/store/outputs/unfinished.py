"""The journal of the rows that `predict` has finished, from which a later command carries on.

It has a name that no one would take for a result. Each row is stored with a digest of its input, so
the later command can tell which rows still hold, whatever was mended, added or removed meanwhile.
"""

import array
import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from typing import IO

import filelock
import numpy as np

from data_io.base import json_values
from data_io.base.errors import UserError
from data_io.storage import cache, files, ownership
from data_io.unlabelled import Input
from tasks.exhibits import Row

_HEADING = b"Unfinished work of `lockstep predict`, version 1. Run it again to finish. "
# Each later line holds an input's key and a checksum, both in hex, and then the row as JSON.
_KEY_LENGTH = 24
_CHECKSUM_LENGTH = 8
_ROW_START = _KEY_LENGTH + _CHECKSUM_LENGTH
_NO_ROW = -1


def path_for(output: files.AnyPath) -> str:
    """Returns the path of an output's journal. It is local, since a bucket's files cannot grow."""
    output = files.as_string(output)
    if files.is_local(output):
        return output + ownership.UNFINISHED
    return cache.entry_path("outputs", [output, ownership.UNFINISHED], on_disk=True)


def require_ours(path: str) -> None:
    """Raises UserError if a file other than a journal is at `path`."""
    if not ownership.has_content(path):
        return
    if not _HEADING.startswith(files.read_range(path, 0, len(_HEADING))):
        raise UserError(
            f"{path} was not written by this Lockstep. Move it, or choose another --output."
        )


@contextlib.contextmanager
def open_journal(path: str, identity: object) -> Iterator["RowJournal"]:
    """Opens a journal for the block. It is deleted afterwards, unless the block raises.

    Args:
        path: What `path_for` returned.
        identity: JSON for the model and the options. Rows that were made with others are dropped.

    Raises:
        UserError: If another process has the journal open.
    """
    files.make_folder(os.path.dirname(path))
    with files.open_binary(path, "a+b") as file:
        with contextlib.suppress(OSError):  # Not every file system has locks.
            if not filelock.lock_descriptor(file.fileno(), blocking=False):
                raise UserError(f"Another process is writing {path}. Wait for it.")
        journal = RowJournal(file, _HEADING + json_values.json_digest(identity).encode() + b"\n")
        try:
            yield journal
        except BaseException:
            if journal.is_empty:
                files.remove(path)
            raise
    files.remove(path)


class RowJournal:
    """An open journal. Call `reserve` for each input in order, and `add` for those without a row.

    Iterating over it then gives the rows in the order of the inputs.

    Attributes:
        reused_count: How many of the inputs so far had a row from an earlier command.
    """

    def __init__(self, file: IO[bytes], heading: bytes) -> None:
        self._file = file
        self._earlier_offsets: dict[bytes, int] = {}  # Of an earlier command's lines, by key.
        self._offsets = array.array("q")  # Of the line of each reserved input, or _NO_ROW.
        self.reused_count = 0
        file.seek(0)
        if file.readline() != heading:
            file.truncate(0)
            file.write(heading)
        self._start = file.seek(len(heading))
        self._end = self._start
        self._index_earlier_lines()

    def _index_earlier_lines(self) -> None:
        for line in self._file:
            if not line.endswith(b"\n"):  # A kill has cut it short.
                break
            key = line[:_KEY_LENGTH]
            if line == _format_line(key, line[_ROW_START:-1]):  # A damaged row is made again.
                self._earlier_offsets[key] = self._end
            self._end += len(line)
        self._file.truncate(self._end)

    @property
    def is_empty(self) -> bool:
        """Whether the file has no rows, from this command or an earlier one."""
        return self._end == self._start

    def __len__(self) -> int:
        return len(self._offsets) - self._offsets.count(_NO_ROW)

    def __iter__(self) -> Iterator[Row]:
        for offset in self._offsets:
            if offset != _NO_ROW:
                self._file.seek(offset + _ROW_START)
                yield json.loads(self._file.readline())

    def reserve(self, item: Input) -> int | None:
        """Registers the next input. Returns its index for `add`, or None if it has a row."""
        offset = _NO_ROW
        if self._earlier_offsets:  # Spares a first command from hashing each input twice.
            offset = self._earlier_offsets.get(_key_of(item), _NO_ROW)
        self._offsets.append(offset)
        if offset == _NO_ROW:
            return len(self._offsets) - 1
        self.reused_count += 1
        return None

    def add(self, index: int, item: Input, row: Row) -> None:
        """Appends the row of the input to which `reserve` gave this index."""
        self._offsets[index] = self._end
        self._end += self._file.write(_format_line(_key_of(item), json.dumps(row).encode()))


def _format_line(key: bytes, row: bytes) -> bytes:
    return b"%b%08x%b\n" % (key, zlib.crc32(key + row), row)


def _key_of(item: Input) -> bytes:
    """Returns a hex digest of an input's id and content."""
    digest = hashlib.blake2b(repr(item.id).encode(), digest_size=_KEY_LENGTH // 2)
    if item.id_columns:
        digest.update(repr(item.id_columns).encode())
    for value in item.fields.values():
        digest.update(value if isinstance(value, bytes) else _to_bytes(np.asarray(value)))
    return digest.hexdigest().encode()


def _to_bytes(values: np.ndarray) -> bytes:
    return repr(values.tolist()).encode() if values.dtype == object else values.tobytes()
