"""Private folders for work in progress. What a killed process leaves, the next one clears."""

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
from data_io.storage.failures import reaching

NAME = re.compile(r"\.lockstep-scratch-[0-9a-f]{8}")
_SECONDS_A_DAY = 24 * 60 * 60


@contextlib.contextmanager
def within(parent: str) -> Iterator[str]:
    """Yields a new folder on a disk, which only this user can enter, and deletes it afterwards."""
    clear_abandoned(parent)
    with contextlib.ExitStack() as stack:
        with reaching(parent):
            while True:
                folder = os.path.join(parent, f"{_this_machines_prefix()}{uuid.uuid4().hex[:4]}")
                try:
                    os.mkdir(folder, 0o700)
                except FileExistsError:
                    continue
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                # Until it is locked, another process may take it for abandoned.
                with contextlib.suppress(BlockingIOError, FileNotFoundError):
                    stack.enter_context(_held(folder))
                    break
        yield folder


def clear_abandoned(parent: str) -> None:
    """As far as it can. Those that are in use, or another user's, stay."""
    try:
        names = os.listdir(parent)
    except OSError:
        return
    for name in filter(NAME.fullmatch, names):
        folder = os.path.join(parent, name)
        with contextlib.suppress(OSError):
            facts = os.lstat(folder)
            if os.path.islink(folder) or facts.st_uid != os.geteuid():
                continue
            # On some cluster file systems, a lock holds only on the machine that took it.
            is_recent = time.time() - facts.st_mtime < _SECONDS_A_DAY
            if is_recent and not name.startswith(_this_machines_prefix()):
                continue
            with _held(folder):
                shutil.rmtree(folder, ignore_errors=True)
            os.rmdir(folder)  # NFS keeps it for as long as the lock's file is open.


def _this_machines_prefix() -> str:
    return f".lockstep-scratch-{zlib.crc32(socket.gethostname().encode()) & 0xFFFF:04x}"


@contextlib.contextmanager
def _held(folder: str) -> Iterator[None]:
    """Raises BlockingIOError if it is in use, and FileNotFoundError if it has been cleared."""
    with open(os.path.join(folder, ".lock"), "ab") as lock, contextlib.ExitStack() as stack:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in heartbeat.NO_FLOCK:
                raise
            stack.enter_context(heartbeat.held(folder))
        os.stat(lock.name)
        yield
