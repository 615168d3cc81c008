"""Telling a wrong path from failing storage, in the errors of Python and of TensorFlow.

Only "not found" means that a file is absent. Code that took an outage for that would start a run
afresh, or prune the checkpoints that it could not see.
"""

import contextlib
import errno
import os
import re
from collections.abc import Iterator

import tensorflow as tf

from data_io.base.errors import StorageError, UserError

ABSENT_ERRNOS = {errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP}
_FORBIDDEN_ERRNOS = {errno.EACCES, errno.EPERM, errno.EROFS, errno.EEXIST, errno.EISDIR}
_WRONG_PATH_ERRNOS = ABSENT_ERRNOS | _FORBIDDEN_ERRNOS
_FAILURE_ERRNOS = errno.errorcode.keys() - _WRONG_PATH_ERRNOS

_DISK_FULL_CAUSES = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
_WRITE_CAUSES = (*_DISK_FULL_CAUSES, *map(os.strerror, (errno.EFBIG, errno.EIO, errno.ESTALE)))
_ANY_FAILURE = "|".join(re.escape(os.strerror(number)) for number in _FAILURE_ERRNOS)
_NO_CLIENT = "File system scheme 's3' not implemented"

# How TensorFlow's ops name a file that they could not read or write, and the cause.
_FAILED_BUCKET_PATH = re.compile(r"when [a-z ]+ (gs://.*?)(?: \[|$)", re.MULTILINE)
_FAILED_LOCAL_PATH = re.compile(rf"(?:^|\s)(/[^;\n]*); (?:{_ANY_FAILURE})")
_FAILED_IN_PYTHON = re.compile(r"Storage failed at (\S.*?): (.*)\. What was saved")
_KNOWN_CAUSE = re.compile(
    rf"HTTP response code \d+|libcurl code \d+ meaning '[^']*'|(?<=; )({_ANY_FAILURE})"
)


@contextlib.contextmanager
def os_storage_errors(path: str) -> Iterator[None]:
    """Wraps Python's file operations on `path`, to tell a wrong path from failing storage.

    Raises:
        OSError: Unchanged, if the path is absent or forbidden.
        StorageError: In place of any other OSError.
    """
    try:
        yield
    except OSError as error:
        if error.errno in _WRONG_PATH_ERRNOS:
            raise
        raise storage_error(path, error.strerror or str(error)) from error


@contextlib.contextmanager
def tf_storage_errors(path: str) -> Iterator[None]:
    """Wraps TensorFlow's file operations on `path`, as `os_storage_errors` does Python's.

    Raises:
        FileNotFoundError: In place of TensorFlow's NotFoundError.
        StorageError: In place of any other OpError.
    """
    try:
        with os_storage_errors(path):
            yield
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path) from error
    except tf.errors.OpError as error:
        raise storage_error(path, _cause_of(error)) from error


@contextlib.contextmanager
def naming_failed_files() -> Iterator[None]:
    """Wraps the running of a graph, which may fail on any of its files or for another reason.

    Raises:
        StorageError: In place of an OpError that names a file whose storage failed.
    """
    try:
        yield
    except tf.errors.OpError as error:
        if failure := _FAILED_IN_PYTHON.search(error.message):
            raise storage_error(*failure.groups()) from error
        if _NO_CLIENT in error.message:
            raise UserError(
                "TensorFlow's own readers cannot open s3:// paths. Pass the path as --data, for "
                "Lockstep to read, or mount the bucket as a folder."
            ) from error
        path = _FAILED_BUCKET_PATH.search(error.message) or _FAILED_LOCAL_PATH.search(error.message)
        if not path or isinstance(error, tf.errors.NotFoundError):
            raise
        raise storage_error(path[1], _cause_of(error)) from error


def storage_failure_behind(error: BaseException | None, path: str) -> StorageError | None:
    """Finds a failure to write at `path` that a library has wrapped in an error of its own."""
    while error is not None:
        if isinstance(error, StorageError):
            return error
        for cause in _WRITE_CAUSES:
            if cause in str(error):
                return storage_error(path, cause)
        error = error.__cause__ or error.__context__
    return None


def _cause_of(error: tf.errors.OpError) -> str:
    if known := _KNOWN_CAUSE.search(error.message):
        return known[0]
    first_line = error.message.partition("\n")[0]
    return re.sub(r"\{\{.*?\}\} |\[Op:.*", "", first_line).strip()  # Drops the names of ops.


def storage_error(path: str, cause: str) -> StorageError:
    """Returns the error, with the fix that suits its cause."""
    if cause in _DISK_FULL_CAUSES:
        fix = "Make room on the disk. Then"
    elif cause == os.strerror(errno.EFBIG):
        fix = "Raise the limit on a file's size (ulimit -f), or use another disk. Then"
    elif cause.endswith(("code 401", "code 403")):
        fix = "Give this machine's account, and a pod's, access to the bucket. Then"
    else:
        fix = "When it works again"
    return StorageError(path, cause, fix)
