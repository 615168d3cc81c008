"""Locking a folder, so that only one process writes to it at a time."""

import contextlib
import os
from collections.abc import Iterator

import filelock

from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.storage import files, heartbeat
from data_io.storage.failures import os_storage_errors


@contextlib.contextmanager
def locked(folder: files.AnyPath, refusal: str | None = None) -> Iterator[bool]:
    """Makes a folder if need be, and holds its lock.

    The kernel drops the lock when its holder dies, so a killed process never blocks the next one.

    If another process has the lock, this raises with the message `refusal`, or without one waits.

    Yields:
        Whether the lock is held. If not, the caller must tolerate a second writer. Object stores
        have no locks. On a file system without `flock`, only a caller with a `refusal` gets one,
        by way of a heartbeat.

    Raises:
        UserError: With `refusal`, or if the folder has a file named `.lock` that is the user's.
    """
    folder = files.as_string(folder)
    files.make_folder(folder)
    if not files.is_local(folder):
        yield False
        return
    path = os.path.join(folder, ".lock")
    if files.exists(path) and files.stamp(path).size:
        raise UserError(f"{path} is not Lockstep's. Move it, or choose another folder.")
    # A marker file in place of the kernel's lock would outlive a killed holder.
    lock = filelock.FileLock(path, fallback_to_soft=False)
    with contextlib.ExitStack() as stack:
        stack.callback(lock.release)
        with os_storage_errors(path):
            try:
                is_held = _acquire(lock, folder, wait=not refusal)
                if refusal and not is_held:
                    stack.enter_context(heartbeat.heartbeat_lock(folder))
                    is_held = True
            except (filelock.Timeout, BlockingIOError):
                raise UserError(refusal) from None
        yield is_held


def _acquire(lock: filelock.BaseFileLock, folder: str, *, wait: bool) -> bool:
    """Takes the lock, or returns False if the file system has no `flock`."""
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        if not wait:
            raise
        say(f"Waiting for another process that is writing {folder}")
        lock.acquire()
    except OSError as error:
        if error.errno not in heartbeat.NO_FLOCK_ERRNOS:
            raise
    return lock.is_locked
