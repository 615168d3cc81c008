"""Reading and atomically writing files, on a local disk, in S3 or on TensorFlow's file systems.

Every function here raises StorageError when the storage fails. None takes a failure to mean that a
file is absent.
"""

import contextlib
import errno
import io
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from typing import IO, NamedTuple

from data_io.base.errors import StorageError, UserError
from data_io.storage import remote, scratch_folders
from data_io.storage.failures import ABSENT_ERRNOS, os_storage_errors

AnyPath = str | os.PathLike[str]
PARTIAL = ".partial-"  # Starts the name of a file that is still being written.
_PARTIAL_NAME = re.compile(r"\.partial-[0-9a-f]{8}(-|$)")
_REQUEST_BYTES = 16 << 20
_SHORTENED_SCHEME = re.compile(r"^(gs|s3|ram):/(?!/)")


class FileStamp(NamedTuple):
    """Facts about a file that change whenever its content does."""

    path: str
    size: int
    changed_ns: int


def as_string(path: AnyPath) -> str:
    """Converts a path to a string, restoring the `gs://` that pathlib shortens to `gs:/`."""
    if isinstance(path, str):
        return path
    return _SHORTENED_SCHEME.sub(r"\1://", os.fspath(path))


def is_local(path: AnyPath) -> bool:
    """Returns whether a path is on this machine's file system, and not a URL."""
    return "://" not in as_string(path)


def absolute(path: AnyPath) -> str:
    """Returns the absolute form of a path or URL, without a trailing slash."""
    path = as_string(path)
    if is_local(path):
        return os.path.abspath(os.path.expanduser(path))
    return path.rstrip("/")


def exists(path: AnyPath) -> bool:
    """Returns whether there is a file or a folder at `path`."""
    return _file_type(path) is not None


def is_folder(path: AnyPath) -> bool:
    """Returns whether there is a folder at `path`."""
    return _file_type(path) == stat.S_IFDIR


def list_names(folder: AnyPath) -> list[str]:
    """Returns the sorted names in a folder, or none if there is no such folder."""
    folder = as_string(folder)
    with _ignoring_absence(), os_storage_errors(folder):
        names = os.listdir(folder) if is_local(folder) else remote.client(folder).list_names(folder)
        return sorted(set(names))
    return []


def stamp(path: AnyPath) -> FileStamp:
    """Returns a file's path, size and time of change, by which a cache can tell if it is stale."""
    path = as_string(path)
    if not is_local(path):
        remote_status = remote.client(path).stat(path)
        return FileStamp(path, remote_status.length, remote_status.changed_ns)
    with os_storage_errors(path):
        status = os.stat(path)
    # Copying tools restore the modification time, but nothing restores the change time.
    changed_ns = max(status.st_mtime_ns, status.st_ctime_ns)
    return FileStamp(os.path.abspath(path), status.st_size, changed_ns)


@contextlib.contextmanager
def open_binary(path: AnyPath, mode: str = "rb") -> Iterator[IO[bytes]]:
    """Opens a file in a binary mode. A remote file that is written is uploaded whole on closing."""
    path = as_string(path)
    if is_local(path):
        with os_storage_errors(path), open(path, mode) as file:
            yield file
    elif mode == "rb":
        yield io.BufferedReader(remote.client(path).Reader(path, _REQUEST_BYTES))
    else:
        with staged(path) as scratch, open_binary(scratch, "wb") as file:
            if mode == "ab" and exists(path):
                file.write(read_bytes(path))
            yield file


def read_bytes(path: AnyPath) -> bytes:
    """Returns a file's whole content."""
    with open_binary(path) as file:
        return file.read()


def read_range(path: AnyPath, offset: int, length: int) -> bytes:
    """Returns up to `length` bytes from `offset`, and fetches no more than that from a bucket."""
    path = as_string(path)
    opened = open_binary(path) if is_local(path) else remote.client(path).Reader(path, length)
    with opened as file:
        file.seek(offset)
        return file.read(length)


def fetch(path: AnyPath, local: AnyPath) -> None:
    """Copies a file or a folder to the path `local` on this machine."""
    path = as_string(path)
    if is_folder(path):
        make_folder(local)
        for name in list_names(path):
            fetch(os.path.join(path, name), os.path.join(local, name))
        return
    with open_binary(path) as original, open_binary(local, "wb") as copy:
        while True:
            with os_storage_errors(path):  # Otherwise a failed read would be blamed on the copy.
                chunk = original.read(_REQUEST_BYTES)
            if not chunk:
                return
            copy.write(chunk)


def make_folder(path: AnyPath) -> None:
    """Makes a folder and its parents, unless they exist.

    Raises:
        UserError: If the path cannot be a folder, as when permission is denied.
    """
    path = as_string(path)
    try:
        with os_storage_errors(path):
            if is_local(path):
                os.makedirs(path, exist_ok=True)
            else:
                remote.client(path).make_folder(path)
    except OSError as error:
        raise UserError(f"Cannot make the folder {path}: {error}. Choose another path.") from error


def rename(path: AnyPath, target: AnyPath) -> None:
    """Renames a file, replacing any that is at `target`."""
    path = as_string(path)
    target = as_string(target)
    with os_storage_errors(target):
        if is_local(path):
            os.replace(path, target)
        else:
            remote.client(path).rename(path, target)


def remove(path: AnyPath) -> None:
    """Deletes a file or a whole folder, if it exists.

    A remote folder is emptied in the reverse of the order in which `publish` fills it.
    """
    path = as_string(path)
    with _ignoring_absence(), os_storage_errors(path):
        if not is_local(path):
            if is_folder(path):
                for name in reversed(list_names(path)):
                    remove(os.path.join(path, name))
            remote.client(path).remove(path)
        elif is_folder(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.remove(path)


def remove_partial(folder: AnyPath) -> None:
    """Deletes the unfinished files of killed writers. Call it only with the folder's lock held."""
    folder = as_string(folder)
    for name in list_names(folder):
        if _PARTIAL_NAME.match(name):
            remove(os.path.join(folder, name))


def sync(path: AnyPath) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    path = as_string(path)
    if not is_local(path):
        return  # A bucket commits a file when it is closed.
    with os_storage_errors(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some file systems cannot sync a folder.
                raise
        finally:
            os.close(descriptor)


def sync_all(path: str) -> None:
    """Waits until a local file, or a local folder with everything in it, is on the disk."""
    for folder, _, names in os.walk(path):
        for name in names:
            sync(os.path.join(folder, name))
        sync(folder)
    if not os.path.isdir(path):
        sync(path)


def write_atomically(path: AnyPath, content: bytes | str) -> None:
    """Writes a file so that readers see either its old content or all of the new."""
    with staged(path) as scratch, open_binary(scratch, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def staged(path: AnyPath) -> Iterator[str]:
    """Yields a local scratch path for a file or folder, which becomes `path` if all goes well."""
    folder, name = os.path.split(absolute(path))
    with scratch_prefix(folder) as prefix:
        scratch = f"{prefix}{name}"
        yield scratch
        publish(scratch, path)


@contextlib.contextmanager
def scratch_prefix(folder: AnyPath) -> Iterator[str]:
    """Yields a local path prefix for files that `publish` will move into `folder`.

    If the block fails, the files with that prefix are deleted.
    """
    folder = as_string(folder)
    make_folder(folder)
    if not is_local(folder):
        with scratch_folder() as private_folder:
            yield os.path.join(private_folder, PARTIAL)
        return
    prefix = f"{_new_partial_name()}-"
    try:
        yield os.path.join(folder, prefix)
    except BaseException:
        with contextlib.suppress(StorageError, OSError):  # The first failure says more.
            for name in list_names(folder):
                if name.startswith(prefix):
                    remove(os.path.join(folder, name))
        raise


def scratch_folder(near: AnyPath | None = None) -> contextlib.AbstractContextManager[str]:
    """Returns a context with a private local folder, which is deleted afterwards.

    If this process is killed, a later one deletes the folder. If `near` is a local folder, it is
    made in there, so that a rename can publish its files.
    """
    if near is None or not is_local(near):
        return scratch_folders.create_in(tempfile.gettempdir())
    make_folder(near)
    return scratch_folders.create_in(as_string(near))


def publish(scratch: AnyPath, path: AnyPath) -> None:
    """Moves a local file or folder to `path`.

    A file appears whole or not at all. So does a folder, but only on a local disk.
    """
    scratch = as_string(scratch)
    path = as_string(path)
    if is_local(path):
        sync_all(scratch)
        rename(scratch, path)
        return
    if is_folder(scratch):
        make_folder(path)
        for name in list_names(scratch):
            publish(os.path.join(scratch, name), os.path.join(path, name))
    elif remote.is_bucket(path):
        remote.client(path).upload(scratch, path)
    else:
        partial_path = os.path.join(os.path.dirname(path), _new_partial_name())
        remote.client(path).upload(scratch, partial_path)
        rename(partial_path, path)
    remove(scratch)


def _new_partial_name() -> str:
    return f"{PARTIAL}{uuid.uuid4().hex[:8]}"


def _file_type(path: AnyPath) -> int | None:
    """Returns one of the `stat.S_IF*` constants, or None if nothing is at `path`."""
    path = as_string(path)
    with _ignoring_absence(), os_storage_errors(path):
        if is_local(path):
            return stat.S_IFMT(os.stat(path).st_mode)
        return stat.S_IFDIR if remote.client(path).stat(path).is_directory else stat.S_IFREG
    return None


@contextlib.contextmanager
def _ignoring_absence() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in ABSENT_ERRNOS:
            raise
