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

from data_io.base.errors import StorageError

ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP}
_WRONG_PATH = ABSENT | {errno.EACCES, errno.EPERM, errno.EROFS, errno.EEXIST, errno.EISDIR}
_FULL = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
_WRITE_FAILURES = (*_FULL, *map(os.strerror, (errno.EFBIG, errno.EIO, errno.ESTALE)))
_FAILURES = "|".join(re.escape(os.strerror(n)) for n in errno.errorcode.keys() - _WRONG_PATH)

# How TensorFlow's ops name a file that they could not read or write.
_IN_BUCKET = re.compile(r"when [a-z ]+ (gs://.*?)(?: \[|$)", re.MULTILINE)
_ON_DISK = re.compile(rf"(?:^|\s)(/[^;\n]*); (?:{_FAILURES})")
_CAUSE = re.compile(
    rf"HTTP response code \d+|libcurl code \d+ meaning '[^']*'|(?<=; )({_FAILURES})"
)


@contextlib.contextmanager
def reaching(path: str) -> Iterator[None]:
    """Around Python's calls on `path`. A wrong path stays an OSError, and all else is a failure."""
    try:
        yield
    except OSError as error:
        if error.errno in _WRONG_PATH:
            raise
        raise _failure(path, error.strerror or str(error)) from error


@contextlib.contextmanager
def reaching_through_tensorflow(path: str) -> Iterator[None]:
    """The same around TensorFlow's calls, whose "not found" becomes FileNotFoundError."""
    try:
        with reaching(path):
            yield
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path) from error
    except tf.errors.OpError as error:
        raise _failure(path, _cause(error)) from error


@contextlib.contextmanager
def naming_failed_files() -> Iterator[None]:
    """Around graphs, which may fail on any of their files, or for quite another reason."""
    try:
        yield
    except tf.errors.OpError as error:
        named = _IN_BUCKET.search(error.message) or _ON_DISK.search(error.message)
        if not named or isinstance(error, tf.errors.NotFoundError):
            raise
        raise _failure(named[1], _cause(error)) from error


def storage_failure_behind(error: BaseException | None, path: str) -> StorageError | None:
    """For libraries that wrap a failure to write at `path` in errors of their own."""
    while error is not None:
        if isinstance(error, StorageError):
            return error
        for cause in _WRITE_FAILURES:
            if cause in str(error):
                return _failure(path, cause)
        error = error.__cause__ or error.__context__
    return None


def _cause(error: tf.errors.OpError) -> str:
    if known := _CAUSE.search(error.message):
        return known[0]
    return re.sub(r"\{\{.*?\}\} |\[Op:.*", "", error.message.partition("\n")[0]).strip()


def _failure(path: str, cause: str) -> StorageError:
    fix = "When it works again"
    if cause in _FULL:
        fix = "Make room on the disk. Then"
    elif cause == os.strerror(errno.EFBIG):
        fix = "Raise the limit on a file's size (ulimit -f), or use another disk. Then"
    elif cause.endswith(("code 401", "code 403")):
        fix = "Give this machine's account, and a pod's, access to the bucket. Then"
    return StorageError(path, cause, fix)
