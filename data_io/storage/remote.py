"""Files that only TensorFlow can reach, above all those in a gs:// bucket. `files` calls this.

`tf.io.gfile.isdir` answers False in an outage, and `listdir` and `rmtree` rely on it. None of the
three is used on a bucket.
"""

import io
import os
from typing import Any

import tensorflow as tf

from data_io.base import internals
from data_io.storage.failures import reaching_through_tensorflow as reaching

DEFAULT_BLOCK_BYTES = 64 << 20


def is_bucket(path: str) -> bool:
    """A bucket has no real folders, and an upload to it appears whole or not at all."""
    return path.startswith("gs://")


def block_bytes(path: str) -> int:
    """The least that TensorFlow fetches for any read of this file. `trainer` makes it 0."""
    if not is_bucket(path):
        return 0
    megabytes = os.environ.get("GCS_READ_CACHE_BLOCK_SIZE_MB", "")
    return int(megabytes) << 20 if megabytes.isdecimal() else DEFAULT_BLOCK_BYTES


class Reader(io.RawIOBase):
    """Fetches `request_bytes` at a time."""

    def __init__(self, path: str, request_bytes: int) -> None:
        self._path = path
        with reaching(path):
            self._stream = internals.open_stream(path, request_bytes)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._stream.tell()

    def readinto(self, buffer: Any) -> int:
        with reaching(self._path):
            content = self._stream.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET:  # Zip and Parquet keep their index at the end.
            offset += self.tell() if whence == io.SEEK_CUR else stat(self._path).length
        with reaching(self._path):
            try:
                self._stream.seek(offset)
            except tf.errors.OutOfRangeError:
                return self._stream.tell()  # Past the end, as in a local file, reads give nothing.
        return offset


def stat(path: str) -> Any:
    with reaching(path):
        return tf.io.gfile.stat(path)


def list_names(folder: str) -> list[str]:
    with reaching(folder):
        names = [name.rstrip("/") for name in internals.list_children(folder)]
        # ram:// lists "assets.extra" as ".extra" within "assets".
        return [n for n in names if is_bucket(folder) or tf.io.gfile.exists(f"{folder}/{n}")]


def glob(pattern: str) -> list[str]:
    with reaching(pattern):
        return tf.io.gfile.glob(pattern)


def make_folder(path: str) -> None:
    if not is_bucket(path):
        with reaching(path):
            tf.io.gfile.makedirs(path)


def upload(local: str, path: str) -> None:
    with reaching(path):
        tf.io.gfile.copy(local, path, overwrite=True)


def rename(path: str, target: str) -> None:
    with reaching(path):
        tf.io.gfile.rename(path, target, overwrite=True)


def remove(path: str) -> None:
    """A file, or an empty folder."""
    is_folder = stat(path).is_directory
    with reaching(path):
        if is_folder and not is_bucket(path):
            tf.io.gfile.rmtree(path)
        else:  # In a bucket, an empty folder is an object whose name ends in a slash.
            tf.io.gfile.remove(f"{path}/" if is_folder else path)
