"""Private folders for work in progress. The next process deletes those that a killed one left."""

import contextlib
import fcntl
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator

from data_io.storage import heartbeat
from data_io.storage.failures import os_storage_errors

NAME = re.compile(r"\.lockstep-scratch-[0-9a-f]{8}")
_SECONDS_PER_DAY = 24 * 60 * 60


@contextlib.contextmanager
def create_in(parent: str) -> Iterator[str]:
    """Yields a new local folder that only this user can enter, and deletes it afterwards."""
    clear_abandoned(parent)
    with contextlib.ExitStack() as stack:
        with os_storage_errors(parent):
            folder = _make_and_lock(parent, stack)
        yield folder


def clear_abandoned(parent: str) -> None:
    """Deletes this user's scratch folders in `parent` that are not in use. Errors are ignored."""
    try:
        names = os.listdir(parent)
    except OSError:
        return
    for name in names:
        if NAME.fullmatch(name):
            with contextlib.suppress(OSError):
                _delete_if_abandoned(os.path.join(parent, name))


def _make_and_lock(parent: str, stack: contextlib.ExitStack) -> str:
    """Makes a locked folder, which `stack` will unlock and delete."""
    while True:
        folder = os.path.join(parent, f"{_prefix_of_this_machine()}{uuid.uuid4().hex[:4]}")
        try:
            os.mkdir(folder, 0o700)
        except FileExistsError:
            continue
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        # Until the folder is locked, another process may take it for abandoned.
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            stack.enter_context(_locked(folder))
            return folder


def _delete_if_abandoned(folder: str) -> None:
    status = os.lstat(folder)
    if os.path.islink(folder) or status.st_uid != os.geteuid():
        return
    # On some cluster file systems, a lock holds only on the machine that took it.
    is_recent = time.time() - status.st_mtime < _SECONDS_PER_DAY
    if is_recent and not os.path.basename(folder).startswith(_prefix_of_this_machine()):
        return
    with _locked(folder):
        shutil.rmtree(folder, ignore_errors=True)
    os.rmdir(folder)  # NFS keeps the folder for as long as its lock file is open.


def _prefix_of_this_machine() -> str:
    host_hash = zlib.crc32(socket.gethostname().encode()) & 0xFFFF
    return f".lockstep-scratch-{host_hash:04x}"


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Holds a scratch folder's lock.

    Raises:
        BlockingIOError: If the folder is in use.
        FileNotFoundError: If another process has deleted the folder.
    """
    with open(os.path.join(folder, ".lock"), "ab") as lock_file, contextlib.ExitStack() as stack:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in heartbeat.NO_FLOCK_ERRNOS:
                raise
            stack.enter_context(heartbeat.heartbeat_lock(folder))
        os.stat(lock_file.name)  # The folder may have been deleted between opening and locking.
        yield
