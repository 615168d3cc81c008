"""The journal of the rows that `predict` has finished, from which a later command carries on.

It has a name that no one would take for a result. Each row is stored with a digest of its input, so
the later command can tell which rows still hold, whatever was mended, added or removed meanwhile.
"""

import contextlib
import functools
import os
import struct
from collections.abc import Iterator, Mapping
from typing import IO

import filelock
import google_crc32c
import numpy as np
import pyarrow as pa
import tensorflow as tf

from data_io.base import json_values
from data_io.base.errors import UserError
from data_io.input_batches import InputBatch
from data_io.storage import cache, files, ownership

_TITLE = b"Unfinished work of `lockstep predict`, version "
_HEADING = _TITLE + b"2. Run it again to finish. "
# Records follow that line. Each has a header, a count of rows, their keys, and an Arrow stream.
_HEADER = struct.Struct("<QI")  # The size and the CRC of all that follows.
_ROW_COUNT = struct.Struct("<Q")
_KEY = np.dtype("S16")  # A digest of an input's ids, and one of its content.


def path_for(output: files.AnyPath, worker: int = 0) -> str:
    """Returns the path of an output's journal. It is local, since a bucket's files cannot grow."""
    output = files.as_string(output)
    suffix = f".{worker}{ownership.UNFINISHED}" if worker else ownership.UNFINISHED
    if files.is_local(output):
        return output + suffix
    return cache.entry_path("outputs", [output, suffix], on_disk=True)


def require_ours(path: str) -> None:
    """Raises UserError if a file other than a journal is at `path`."""
    if not ownership.has_content(path):
        return
    if not _TITLE.startswith(files.read_range(path, 0, len(_TITLE))):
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


def keys_of(
    batch: InputBatch, tensors: Mapping[str, tf.Tensor], with_indexes: bool = False
) -> np.ndarray:
    """Returns the key of each input. `tensors` are the batch's fields."""
    ids = [batch.ids, *batch.id_columns.values(), *([batch.indexes] if with_indexes else [])]
    digests = [_digests_of_rows(ids), _digests_of_rows(list(tensors.values()))]
    return np.hstack(digests).view(_KEY).ravel()


def _digests_of_rows(columns: list[np.ndarray | tf.Tensor]) -> np.ndarray:
    def as_bytes(column: np.ndarray | tf.Tensor) -> np.ndarray:
        is_text = tf.as_dtype(column.dtype) == tf.string
        values = np.ascontiguousarray(tf.fingerprint(column) if is_text else column)
        return values.reshape(len(values), -1).view(np.uint8)

    return tf.fingerprint(np.hstack([as_bytes(column) for column in columns])).numpy()


class RowJournal:
    """An open journal. Append all of a command's rows in order, also those that `find` gave.

    Iterating over it then gives those rows, as the tables that were appended.
    """

    def __init__(self, file: IO[bytes], heading: bytes) -> None:
        self._file = file
        file.seek(0)
        if file.readline() != heading:
            file.truncate(0)
            file.write(heading)
            file.flush()
        self._first_record = len(heading)
        self._read_earlier = functools.lru_cache(4)(self._read)
        self._offsets: list[int] = []  # Of this command's records.
        self._row_count = 0
        self._index_earlier_records()

    def _index_earlier_records(self) -> None:
        keys, places = [np.zeros(0, _KEY)], [np.zeros((0, 2), np.int64)]
        offset, file_size = self._first_record, self._file.seek(0, os.SEEK_END)
        while offset + _HEADER.size <= file_size:
            size, checksum = _HEADER.unpack(self._bytes_at(offset, _HEADER.size))
            if not _ROW_COUNT.size <= size <= file_size - offset - _HEADER.size:
                break  # A kill has cut it short.
            body = self._bytes_at(offset + _HEADER.size, size)
            if google_crc32c.value(body) == checksum:  # Damaged rows are made again.
                keys.append(_keys_in(body).copy())
                rows = np.arange(len(keys[-1]))
                places.append(np.stack([np.full_like(rows, offset), rows], axis=1))
            offset += _HEADER.size + size
        self._end = self._file.truncate(offset)
        self._earlier_keys, first_rows = np.unique(np.concatenate(keys), return_index=True)
        self._earlier_places = np.concatenate(places)[first_rows]  # The record, and the row in it.

    @property
    def is_empty(self) -> bool:
        """Whether the file has no rows, from this command or an earlier one."""
        return self._end == self._first_record

    def __len__(self) -> int:
        return self._row_count

    def __iter__(self) -> Iterator[pa.Table]:
        return map(self._read, self._offsets)

    def find(self, keys: np.ndarray) -> list[tuple[np.ndarray, pa.Table]]:
        """Returns an earlier command's rows for these keys, each table with its places in `keys`.

        Any thread may call it.
        """
        if not len(self._earlier_keys):
            return []
        nearest = np.searchsorted(self._earlier_keys, keys).clip(max=len(self._earlier_keys) - 1)
        found = np.flatnonzero(self._earlier_keys[nearest] == keys)
        offsets, rows = self._earlier_places[nearest[found]].T
        return [
            (found[offsets == offset], self._read_earlier(offset).take(rows[offsets == offset]))
            for offset in np.unique(offsets).tolist()
        ]

    def append(self, keys: np.ndarray, table: pa.Table) -> None:
        stream = pa.BufferOutputStream()
        stream.write(_ROW_COUNT.pack(len(keys)) + keys.tobytes())
        with pa.ipc.new_stream(stream, table.schema) as writer:
            writer.write_table(table)
        self.append_record(stream.getvalue().to_pybytes())

    def records(self) -> Iterator[bytes]:
        """Yields this command's records, for `append_record` of another worker's journal."""
        return map(self._body_at, self._offsets)

    def append_record(self, body: bytes) -> None:
        self._offsets.append(self._end)
        self._row_count += len(_keys_in(body))
        self._end += self._file.write(_HEADER.pack(len(body), google_crc32c.value(body)) + body)
        self._file.flush()

    def _read(self, offset: int) -> pa.Table:
        body = self._body_at(offset)
        stream = pa.py_buffer(body).slice(_ROW_COUNT.size + _keys_in(body).nbytes)
        return pa.ipc.open_stream(stream).read_all()

    def _body_at(self, offset: int) -> bytes:
        size, _ = _HEADER.unpack(self._bytes_at(offset, _HEADER.size))
        return self._bytes_at(offset + _HEADER.size, size)

    def _bytes_at(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)


def _keys_in(body: bytes) -> np.ndarray:
    (count,) = _ROW_COUNT.unpack_from(body)
    return np.frombuffer(body, _KEY, count, offset=_ROW_COUNT.size)
