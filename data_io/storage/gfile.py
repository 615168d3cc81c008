"""File operations that go through TensorFlow, above all on gs:// buckets. `remote` chooses them.

`tf.io.gfile.isdir` answers False in an outage, and `listdir` and `rmtree` rely on it. None of the
three is used on a bucket.
"""

import io
from typing import Any

import tensorflow as tf

from data_io.base import internals
from data_io.storage.failures import tf_storage_errors
from data_io.storage.file_status import FileStatus


def is_in_gcs(path: str) -> bool:
    """Returns whether a path is in the one kind of bucket that TensorFlow's own ops can read."""
    return path.startswith("gs://")


class Reader(io.RawIOBase):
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


def stat(path: str) -> FileStatus:
    with tf_storage_errors(path):
        status = tf.io.gfile.stat(path)
    return FileStatus(status.length, status.mtime_nsec, status.is_directory)


def list_names(folder: str) -> list[str]:
    with tf_storage_errors(folder):
        names = [name.rstrip("/") for name in internals.list_children(folder)]
        if is_in_gcs(folder):
            return names
        # ram:// lists "assets.extra" as ".extra" within "assets".
        return [name for name in names if tf.io.gfile.exists(f"{folder}/{name}")]


def glob(pattern: str) -> list[str]:
    """Returns the remote paths that match a pattern."""
    with tf_storage_errors(pattern):
        return tf.io.gfile.glob(pattern)


def make_folder(path: str) -> None:
    if not is_in_gcs(path):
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
        elif is_in_gcs(path):  # There, an empty folder is an object whose name ends in a slash.
            tf.io.gfile.remove(f"{path}/")
        else:
            tf.io.gfile.rmtree(path)
