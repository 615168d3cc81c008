"""Which client serves a URL, and what its storage is like. `files` wraps the clients."""

import os
from types import ModuleType

from data_io.storage import gfile, s3

DEFAULT_BLOCK_BYTES = 64 << 20


def client(path: str) -> ModuleType:
    """Returns `s3` or `gfile`, which have the same functions."""
    return s3 if s3.is_s3(path) else gfile


def is_bucket(path: str) -> bool:
    """Returns whether a path is in a bucket, where uploads are atomic and folders are not real."""
    return gfile.is_in_gcs(path) or s3.is_s3(path)


def block_bytes(path: str) -> int:
    """Returns the least that is fetched for any read of this file.

    For TensorFlow's client, importing `trainer` before TensorFlow sets that to 0.
    """
    if not gfile.is_in_gcs(path):
        return 0
    megabytes = os.environ.get("GCS_READ_CACHE_BLOCK_SIZE_MB", "")
    return int(megabytes) << 20 if megabytes.isdecimal() else DEFAULT_BLOCK_BYTES
