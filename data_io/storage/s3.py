"""File operations on s3:// paths, through boto3, since TensorFlow 2.20 has no client for them.

boto3 finds the credentials, the region and the endpoint in its usual `AWS_*` variables and files.
It also retries a request that fails, and gives each a deadline.
"""

import contextlib
import errno
import fnmatch
import functools
import io
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any

from data_io.base import extras
from data_io.base.errors import UserError
from data_io.storage.failures import storage_error
from data_io.storage.file_status import FileStatus

_SCHEME = "s3://"
_MAX_CONNECTIONS = 64
_DOWNLOAD_ATTEMPTS = 5
_FORBIDDEN = 403
_RANGE_IS_PAST_THE_END = 416


def is_s3(path: str) -> bool:
    return path.startswith(_SCHEME)


class Reader(io.RawIOBase):
    """A seekable binary file that fetches `request_bytes` at a time."""

    def __init__(self, path: str, request_bytes: int) -> None:
        self._path = path
        self._request_bytes = request_bytes
        self._position = 0
        self._fetched = memoryview(b"")
        self._fetched_from = 0
        self._length: int | None = None  # Once it is known.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._length is not None and self._position >= self._length:
            return 0
        if not 0 <= self._position - self._fetched_from < len(self._fetched):
            size = max(self._request_bytes, len(buffer))
            self._fetched = memoryview(read_range(self._path, self._position, size))
            self._fetched_from = self._position
            if 0 < len(self._fetched) < size:
                self._length = self._position + len(self._fetched)
        content = self._fetched[self._position - self._fetched_from :][: len(buffer)]
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += stat(self._path).length
        self._position = offset
        return offset


def read_range(path: str, offset: int, length: int) -> bytes:
    """Returns up to `length` bytes, in one request."""
    if not length:
        return b""
    with _errors(path):
        try:
            return _download(path, f"bytes={offset}-{offset + length - 1}")
        except _client().exceptions.ClientError as error:
            if _http_status(error) != _RANGE_IS_PAST_THE_END:
                raise
            return b""


def _download(path: str, byte_range: str) -> bytes:
    """boto3 retries a request, but not a response that breaks off."""
    from s3transfer.utils import S3_RETRYABLE_DOWNLOAD_ERRORS

    for _ in range(_DOWNLOAD_ATTEMPTS - 1):
        body = _client().get_object(**_object(path), Range=byte_range)["Body"]
        with contextlib.suppress(*S3_RETRYABLE_DOWNLOAD_ERRORS):
            return body.read()
    return _client().get_object(**_object(path), Range=byte_range)["Body"].read()


def stat(path: str) -> FileStatus:
    if _object(path)["Key"]:
        with contextlib.suppress(FileNotFoundError), _errors(path):
            head = _head(path)
            # The time has only whole seconds, so the content's ETag stands in for its fraction.
            fraction = zlib.crc32(head["ETag"].encode()) % 10**9
            changed_ns = int(head["LastModified"].timestamp()) * 10**9 + fraction
            return FileStatus(head["ContentLength"], changed_ns, is_directory=False)
    with _errors(path):
        listing = _client().list_objects_v2(**_within(path), MaxKeys=1)
    if _object(path)["Key"] and not listing.get("Contents"):
        raise _not_found(path)
    return FileStatus(0, 0, is_directory=True)


def _head(path: str) -> Any:
    try:
        return _client().head_object(**_object(path))
    except _client().exceptions.ClientError as error:
        if _http_status(error) == _FORBIDDEN:  # Only another kind of request is told why.
            _client().list_objects_v2(**_within(path), MaxKeys=1)
        raise


def list_names(folder: str) -> list[str]:
    within = _within(folder)
    keys = []
    with _errors(folder):
        for page in _client().get_paginator("list_objects_v2").paginate(**within, Delimiter="/"):
            keys += [entry["Key"] for entry in page.get("Contents", ())]
            keys += [entry["Prefix"] for entry in page.get("CommonPrefixes", ())]
    names = (key.removeprefix(within["Prefix"]).rstrip("/") for key in keys)
    return [name for name in names if name]  # Consoles mark a folder with an object of its name.


def glob(pattern: str) -> list[str]:
    """Returns the paths that match a pattern, in which `*` stays within one folder."""
    if not re.search(r"[*?\[]", _object(pattern)["Key"]):
        return []
    folder, name = pattern.rsplit("/", 1)
    return [
        f"{parent}/{match}"
        for parent in glob(folder) or [folder]
        for match in fnmatch.filter(list_names(parent), name)
    ]


def make_folder(path: str) -> None:
    """A bucket needs none."""


def upload(local: str, path: str) -> None:
    """A large file goes in parts, and still appears whole or not at all."""
    with open(local, "rb") as file, _errors(path):
        _client().upload_fileobj(file, **_object(path))


def rename(path: str, target: str) -> None:
    with _errors(path):
        _client().copy(_object(path), **_object(target))
        _client().delete_object(**_object(path))


def remove(path: str) -> None:
    """Deletes a file or an empty folder."""
    with _errors(path):
        is_folder = stat(path).is_directory
        _client().delete_object(**_object(f"{path}/" if is_folder else path))


def _object(path: str) -> dict[str, str]:
    bucket, _, key = path.removeprefix(_SCHEME).partition("/")
    return {"Bucket": bucket, "Key": key}


def _within(folder: str) -> dict[str, str]:
    bucket, prefix = _object(f"{folder.rstrip('/')}/").values()
    return {"Bucket": bucket, "Prefix": prefix}


@functools.cache
def _client() -> Any:
    import boto3
    from botocore.config import Config

    return boto3.Session().client("s3", config=Config(max_pool_connections=_MAX_CONNECTIONS))


os.register_at_fork(after_in_child=_client.cache_clear)  # Processes must not share connections.


@contextlib.contextmanager
def _errors(path: str) -> Iterator[None]:
    """Does for boto3 what `failures.tf_storage_errors` does for TensorFlow."""
    try:
        from botocore import exceptions
    except ImportError as error:
        raise UserError(f"{path} needs boto3. Run: {extras.install_command('s3')}") from error
    try:
        yield
    except exceptions.ClientError as error:
        if _http_status(error) == 404:
            raise _not_found(path) from error
        if error.response["Error"]["Code"] in ("InvalidAccessKeyId", "SignatureDoesNotMatch"):
            raise UserError(
                f"The server of {path} does not accept the credentials. Correct AWS_ACCESS_KEY_ID "
                "and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            ) from error
        raise storage_error(path, f"HTTP response code {_http_status(error)}") from error
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
        raise UserError(
            f"There are no credentials for {path}. Set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        ) from error
    except (exceptions.ParamValidationError, exceptions.ProfileNotFound) as error:
        cause = str(error).splitlines()[-1].partition(": Bucket name must")[0]
        raise UserError(f"{path} cannot be used: {cause}. Correct that.") from error
    except exceptions.BotoCoreError as error:
        raise storage_error(path, str(error)) from error


def _http_status(error: Any) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]


def _not_found(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
