"""File operations that go through TensorFlow, above all on gs:// buckets. `files` wraps them.

`tf.io.gfile.isdir` answers False in an outage, and `listdir` and `rmtree` rely on it. None of the
three is used on a bucket.
"""

import io
import os
from typing import Any

import tensorflow as tf

from data_io.base import internals
from data_io.storage.failures import tf_storage_errors

DEFAULT_BLOCK_BYTES = 64 << 20


def is_bucket(path: str) -> bool:
    """Returns whether a path is in a bucket, where uploads are atomic and folders are not real."""
    return path.startswith("gs://")


def block_bytes(path: str) -> int:
    """Returns the least that TensorFlow fetches for any read of this file.

    Importing `trainer` before TensorFlow sets that to 0.
    """
    if not is_bucket(path):
        return 0
    megabytes = os.environ.get("GCS_READ_CACHE_BLOCK_SIZE_MB", "")
    return int(megabytes) << 20 if megabytes.isdecimal() else DEFAULT_BLOCK_BYTES


class RemoteReader(io.RawIOBase):
    """A seekable binary file that fetches `request_bytes` at a time."""

    def __init__(self, path: str, request_bytes: int) -> None:
        self._path = path
        with tf_storage_errors(path):
            self._stream = internals.open_stream(path, request_bytes)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._stream.tell()

    def readinto(self, buffer: Any) -> int:
        with tf_storage_errors(self._path):
            content = self._stream.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self.tell()
        elif whence == io.SEEK_END:  # Zip and Parquet keep their index at the end.
            offset += stat(self._path).length
        with tf_storage_errors(self._path):
            try:
                self._stream.seek(offset)
            except tf.errors.OutOfRangeError:
                return self._stream.tell()  # Past the end, as in a local file, reads give nothing.
        return offset


def stat(path: str) -> Any:
    with tf_storage_errors(path):
        return tf.io.gfile.stat(path)


def list_names(folder: str) -> list[str]:
    with tf_storage_errors(folder):
        names = [name.rstrip("/") for name in internals.list_children(folder)]
        if is_bucket(folder):
            return names
        # ram:// lists "assets.extra" as ".extra" within "assets".
        return [name for name in names if tf.io.gfile.exists(f"{folder}/{name}")]


def glob(pattern: str) -> list[str]:
    """Returns the remote paths that match a pattern."""
    with tf_storage_errors(pattern):
        return tf.io.gfile.glob(pattern)


def make_folder(path: str) -> None:
    if not is_bucket(path):
        with tf_storage_errors(path):
            tf.io.gfile.makedirs(path)


def upload(local: str, path: str) -> None:
    with tf_storage_errors(path):
        tf.io.gfile.copy(local, path, overwrite=True)


def rename(path: str, target: str) -> None:
    with tf_storage_errors(path):
        tf.io.gfile.rename(path, target, overwrite=True)


def remove(path: str) -> None:
    """Deletes a file or an empty folder."""
    is_folder = stat(path).is_directory
    with tf_storage_errors(path):
        if not is_folder:
            tf.io.gfile.remove(path)
        elif is_bucket(path):  # There, an empty folder is an object whose name ends in a slash.
            tf.io.gfile.remove(f"{path}/")
        else:
            tf.io.gfile.rmtree(path)
