"""Files on local disk or any file system of TensorFlow's: atomic writes, versions, locks."""

import contextlib
import fcntl
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from typing import IO, Any

import tensorflow as tf

from data_io.console import say
from data_io.errors import UserError

PARTIAL = ".partial-"


def is_local(path: str) -> bool:
    return "://" not in path


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path)) if is_local(path) else path.rstrip("/")


def open_binary(path: str, mode: str = "rb") -> IO[bytes]:
    return open(path, mode) if is_local(path) else tf.io.gfile.GFile(path, mode)


def read_bytes(path: str) -> bytes:
    with open_binary(path) as file:
        return file.read()


def list_names(folder: str) -> list[str]:
    if not tf.io.gfile.isdir(folder):
        return []
    return sorted(name.rstrip("/") for name in tf.io.gfile.listdir(folder))


def make_folder(path: str) -> None:
    try:
        os.makedirs(path, exist_ok=True) if is_local(path) else tf.io.gfile.makedirs(path)
    except (OSError, tf.errors.OpError) as error:
        raise UserError(f"Cannot make the folder {path}: {error}. Choose another path.") from error


def sync(path: str) -> None:
    """Waits until a file or folder is on the disk. Object stores commit on close."""
    if is_local(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def staged(path: str) -> Iterator[str]:
    """Yields a scratch path for a file or folder, which becomes `path` if the block succeeds."""
    folder, name = os.path.split(absolute(path))
    make_folder(folder)
    scratch = os.path.join(folder, f"{PARTIAL}{uuid.uuid4().hex[:8]}-{name}")
    try:
        yield scratch
        sync(scratch)
        _move(scratch, path)
    finally:
        remove(scratch)


def _move(source: str, target: str) -> None:
    if is_local(source) or not tf.io.gfile.isdir(source):
        tf.io.gfile.rename(source, target, overwrite=True)
        return
    make_folder(target)  # Object stores have no folders to rename, only the files in them.
    # In reverse, because ram:// lists "assets.extra" inside "assets" for as long as both exist.
    for name in reversed(list_names(source)):
        _move(os.path.join(source, name), os.path.join(target, name))
    remove(source)


def remove(path: str) -> None:
    if tf.io.gfile.exists(path):
        tf.io.gfile.rmtree(path) if tf.io.gfile.isdir(path) else tf.io.gfile.remove(path)


def remove_partial(folder: str) -> None:
    """Clears what killed writers left. Call it only while holding the folder's lock."""
    for name in list_names(folder):
        if name.startswith(PARTIAL):
            remove(os.path.join(folder, name))


def write_atomically(path: str, content: bytes | str) -> None:
    with staged(path) as scratch, open_binary(scratch, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_versioned(path: str, version: int, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"version": version, **content}, indent=1) + "\n")


def read_versioned(path: str, newest_version: int) -> dict[str, Any]:
    try:
        content = json.loads(read_bytes(path))
        version = int(content.pop("version"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or make it again.") from error
    require_version(path, version, newest_version)
    return content


def require_version(what: str, version: int, newest_version: int) -> None:
    if version > newest_version:
        raise UserError(
            f"{what} has format version {version}, and this Lockstep reads up to "
            f"{newest_version}. Upgrade Lockstep."
        )


@contextlib.contextmanager
def locked(folder: str, refusal: str | None = None) -> Iterator[None]:
    """Holds a folder's lock, waiting for it unless given a refusal to raise.

    The kernel drops the lock with its holder, so a killed process never blocks the next one.
    Object stores have no such lock.
    """
    make_folder(folder)
    if not is_local(folder):
        yield
        return
    with open(os.path.join(folder, ".lock"), "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if refusal:
                raise UserError(refusal) from None
            say(f"Waiting for another process that is writing {folder}")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def stamp(path: str) -> tuple[str, int, int]:
    """Changes whenever the file does."""
    if is_local(path):
        local = os.stat(path)
        # Copying tools restore the modification time, but nothing restores the change time.
        return os.path.abspath(path), local.st_size, max(local.st_mtime_ns, local.st_ctime_ns)
    remote = tf.io.gfile.stat(path)
    return path, remote.length, remote.mtime_nsec


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


def cache_path(kind: str, key: object) -> str:
    """Where something derived from users' data is kept. Their own folders may be read-only."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("LOCKSTEP_CACHE") or os.path.join(home, "lockstep")
    return os.path.join(root, kind, digest(key))
