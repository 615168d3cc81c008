"""Files on local disk or any file system of TensorFlow's: atomic writes, versions, locks.

Every function here raises StorageError when the storage fails, and never takes that for an answer.
"""

import contextlib
import errno
import hashlib
import io
import json
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from typing import IO, Any

import filelock

from data_io.base.console import say
from data_io.base.errors import StorageError, UserError
from data_io.storage import cache_folder, heartbeat, remote, scratch_folders
from data_io.storage.failures import ABSENT, reaching

AnyPath = str | os.PathLike[str]
PARTIAL = ".partial-"
_PARTIAL_NAME = re.compile(r"\.partial-[0-9a-f]{8}(-|$)")
_REQUEST_BYTES = 16 << 20
_SHORTENED_SCHEME = re.compile(r"^(gs|s3|ram):/(?!/)")


def as_string(path: AnyPath) -> str:
    """`pathlib` turns gs://bucket into gs:/bucket, which would name a local folder."""
    return path if isinstance(path, str) else _SHORTENED_SCHEME.sub(r"\1://", os.fspath(path))


def is_local(path: AnyPath) -> bool:
    return "://" not in as_string(path)


def absolute(path: AnyPath) -> str:
    path = as_string(path)
    return os.path.abspath(os.path.expanduser(path)) if is_local(path) else path.rstrip("/")


@contextlib.contextmanager
def open_binary(path: AnyPath, mode: str = "rb") -> Iterator[IO[bytes]]:
    """A remote file can only be read, or written whole."""
    path = as_string(path)
    if is_local(path):
        with reaching(path), open(path, mode) as file:
            yield file
    elif mode == "rb":
        yield io.BufferedReader(remote.Reader(path, _REQUEST_BYTES))
    else:
        with staged(path) as scratch, open_binary(scratch, "wb") as file:
            if mode == "ab" and exists(path):
                file.write(read_bytes(path))
            yield file


def read_bytes(path: AnyPath) -> bytes:
    with open_binary(path) as file:
        return file.read()


def read_range(path: AnyPath, offset: int, length: int) -> bytes:
    """Fewer bytes if the file ends. It fetches no more than that from a bucket."""
    path = as_string(path)
    with open_binary(path) if is_local(path) else remote.Reader(path, length) as file:
        file.seek(offset)
        return file.read(length)


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in ABSENT:
            raise


def _kind(path: AnyPath) -> int | None:
    path = as_string(path)
    with _unless_absent(), reaching(path):
        if is_local(path):
            return stat.S_IFMT(os.stat(path).st_mode)
        return stat.S_IFDIR if remote.stat(path).is_directory else stat.S_IFREG
    return None


def exists(path: AnyPath) -> bool:
    return _kind(path) is not None


def is_folder(path: AnyPath) -> bool:
    return _kind(path) == stat.S_IFDIR


def list_names(folder: AnyPath) -> list[str]:
    """Nothing if there is no such folder."""
    folder = as_string(folder)
    with _unless_absent(), reaching(folder):
        return sorted(set(os.listdir(folder) if is_local(folder) else remote.list_names(folder)))
    return []


def make_folder(path: AnyPath) -> None:
    path = as_string(path)
    try:
        with reaching(path):
            os.makedirs(path, exist_ok=True) if is_local(path) else remote.make_folder(path)
    except OSError as error:
        raise UserError(f"Cannot make the folder {path}: {error}. Choose another path.") from error


def sync(path: AnyPath) -> None:
    """Waits until a file, or a folder's list of names, is on the disk. Buckets commit on close."""
    path = as_string(path)
    if is_local(path):
        with reaching(path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno != errno.EINVAL:  # Some file systems cannot sync a folder.
                    raise
            finally:
                os.close(descriptor)


def sync_all(path: str) -> None:
    """As `sync`, with all that a local folder holds."""
    for folder, _, names in os.walk(path):
        for name in names:
            sync(os.path.join(folder, name))
        sync(folder)
    if not os.path.isdir(path):
        sync(path)


def rename(path: AnyPath, target: AnyPath) -> None:
    path, target = as_string(path), as_string(target)
    with reaching(target):
        os.replace(path, target) if is_local(path) else remote.rename(path, target)


@contextlib.contextmanager
def staged(path: AnyPath) -> Iterator[str]:
    """Yields a local scratch path for a file or folder, which becomes `path` if all goes well."""
    folder, name = os.path.split(absolute(path))
    with scratch_beside(folder) as scratch:
        yield f"{scratch}{name}"
        publish(f"{scratch}{name}", path)


@contextlib.contextmanager
def scratch_beside(folder: AnyPath) -> Iterator[str]:
    """Yields a local prefix for files that `publish` will put in `folder`, and clears the rest."""
    folder = as_string(folder)
    make_folder(folder)
    if not is_local(folder):
        with scratch_folder() as private:
            yield os.path.join(private, PARTIAL)
        return
    prefix = f"{PARTIAL}{uuid.uuid4().hex[:8]}-"
    try:
        yield os.path.join(folder, prefix)
    except BaseException:
        with contextlib.suppress(StorageError, OSError):  # The first failure says more.
            _remove_starting(folder, prefix)
        raise


def scratch_folder(near: AnyPath | None = None) -> contextlib.AbstractContextManager[str]:
    """A private local folder, which a later process clears if this one is killed.

    It lies in the folder `near` if that is on a disk, so that a rename can publish what it holds.
    """
    if near is None or not is_local(near):
        return scratch_folders.within(tempfile.gettempdir())
    make_folder(near)
    return scratch_folders.within(as_string(near))


def publish(scratch: AnyPath, path: AnyPath) -> None:
    """Moves a local file to `path`, where it appears whole. A folder does so only on a disk."""
    scratch, path = as_string(scratch), as_string(path)
    if is_local(path):
        sync_all(scratch)
        rename(scratch, path)
        return
    if is_folder(scratch):
        make_folder(path)
        for name in list_names(scratch):
            publish(os.path.join(scratch, name), os.path.join(path, name))
    elif remote.is_bucket(path):
        remote.upload(scratch, path)
    else:
        beside = os.path.join(os.path.dirname(path), f"{PARTIAL}{uuid.uuid4().hex[:8]}")
        remote.upload(scratch, beside)
        rename(beside, path)
    remove(scratch)


def fetch(path: AnyPath, local: AnyPath) -> None:
    """Copies a file or folder to this machine."""
    path = as_string(path)
    if is_folder(path):
        make_folder(local)
        for name in list_names(path):
            fetch(os.path.join(path, name), os.path.join(local, name))
        return
    with open_binary(path) as file, open_binary(local, "wb") as copy:
        # Each read has its own guard, so that a failure is blamed on the right one of the two.
        for chunk in iter(reaching(path)(lambda: file.read(_REQUEST_BYTES)), b""):
            copy.write(chunk)


def remove(path: AnyPath) -> None:
    """A remote folder goes in the reverse of the order in which `publish` fills it."""
    path = as_string(path)
    with _unless_absent(), reaching(path):
        if not is_local(path):
            for name in reversed(list_names(path)) if is_folder(path) else ():
                remove(os.path.join(path, name))
            remote.remove(path)
        elif is_folder(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.remove(path)


def remove_partial(folder: AnyPath) -> None:
    """Clears what killed writers left. Call it only while holding the folder's lock."""
    folder = as_string(folder)
    for name in filter(_PARTIAL_NAME.match, list_names(folder)):
        remove(os.path.join(folder, name))


def _remove_starting(folder: str, prefix: str) -> None:
    for name in list_names(folder):
        if name.startswith(prefix):
            remove(os.path.join(folder, name))


def write_atomically(path: AnyPath, content: bytes | str) -> None:
    with staged(path) as scratch, open_binary(scratch, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_versioned(path: AnyPath, version: int, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"version": version, **content}, indent=1) + "\n")


def read_versioned(path: AnyPath, newest_version: int) -> dict[str, Any]:
    path = as_string(path)
    with interpreting(path):
        content = json.loads(read_bytes(path))
        version = int(content.pop("version"))
    require_version(path, version, newest_version)
    return content


@contextlib.contextmanager
def interpreting(path: AnyPath) -> Iterator[None]:
    """Around code that takes apart what one of Lockstep's own files held."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is damaged ({cause}). Restore it, or make it again.") from error


def require_version(what: str, version: int, newest_version: int) -> None:
    if version > newest_version:
        raise UserError(
            f"{what} has format version {version}, and this Lockstep reads up to "
            f"{newest_version}. Upgrade Lockstep."
        )


@contextlib.contextmanager
def locked(folder: AnyPath, refusal: str | None = None) -> Iterator[bool]:
    """Holds a folder's lock, waiting for it unless given a refusal to raise.

    The kernel drops the lock with its holder, so a killed process never blocks the next one.
    Yields False in object stores, which have no locks. On a file system without `flock`, a caller
    with a refusal is guarded by a heartbeat. The others get False, and must bear a second writer.
    """
    folder = as_string(folder)
    make_folder(folder)
    if not is_local(folder):
        yield False
        return
    if exists(path := os.path.join(folder, ".lock")) and stamp(path)[1]:
        raise UserError(f"{path} is not Lockstep's. Move it, or choose another folder.")
    # A marker file in place of the kernel's lock would outlive a killed holder.
    lock = filelock.FileLock(path, fallback_to_soft=False)
    with contextlib.ExitStack() as stack:
        stack.callback(lock.release)
        with reaching(path):
            try:
                is_held = _take(lock, folder, waits=not refusal)
                if refusal and not is_held:
                    stack.enter_context(heartbeat.held(folder))
                    is_held = True
            except (filelock.Timeout, BlockingIOError):
                raise UserError(refusal) from None
        yield is_held


def _take(lock: filelock.BaseFileLock, folder: str, waits: bool) -> bool:
    """False if the file system has no `flock`."""
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        if not waits:
            raise
        say(f"Waiting for another process that is writing {folder}")
        lock.acquire()
    except OSError as error:
        if error.errno not in heartbeat.NO_FLOCK:
            raise
    return lock.is_locked


def stamp(path: AnyPath) -> tuple[str, int, int]:
    """Changes whenever the file does."""
    path = as_string(path)
    if not is_local(path):
        facts = remote.stat(path)
        return path, facts.length, facts.mtime_nsec
    with reaching(path):
        local = os.stat(path)
    # Copying tools restore the modification time, but nothing restores the change time.
    return os.path.abspath(path), local.st_size, max(local.st_mtime_ns, local.st_ctime_ns)


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


def cache_path(kind: str, key: object, on_disk: bool = False) -> str:
    """Where something derived from users' data is kept. Their own folders may be read-only."""
    return os.path.join(_prepared(cache_root(on_disk)), kind, digest(key))


def room_on_disk() -> str:
    """For temporary files that grow with the data. The system's own folder may be in memory."""
    root = _prepared(cache_root(on_disk=True))
    make_folder(root)
    return root


def _prepared(root: str) -> str:
    if is_local(root):
        with contextlib.suppress(OSError):  # Whatever then needs to write there says why it cannot.
            cache_folder.prepare(root)
    return root


def cache_root(on_disk: bool = False) -> str:
    """With `on_disk`, never in a bucket."""
    chosen = os.environ.get("LOCKSTEP_CACHE")
    if chosen and (is_local(chosen) or not on_disk):
        return chosen
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "lockstep")
