"""Locking a folder on file systems without `flock`, such as many Lustre mounts.

The holder keeps rewriting a marker file. A marker that has stopped changing was left by a dead
process.
"""

import contextlib
import errno
import hashlib
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil

_NFS_ENOTSUPP = 524
NO_FLOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, _NFS_ENOTSUPP)
MARKER = re.compile(r"\.lock-(?P<machine>[0-9a-f]{8})-(?P<pid>\d+)-[0-9a-f]{8}")
BEAT_SECONDS = 1.0
DEAD_AFTER_SECONDS = 30.0


@contextlib.contextmanager
def heartbeat_lock(folder: str) -> Iterator[None]:
    """Holds a folder's lock, taking it over from any holder that has died.

    Raises:
        BlockingIOError: If a living process holds the lock.
    """
    marker = Path(folder, f".lock-{_machine_id()}-{os.getpid()}-{uuid.uuid4().hex[:8]}")
    # Each process writes its marker before it looks, so of two rivals at least one sees the other.
    marker.touch()
    released = threading.Event()
    threading.Thread(target=_beat, args=(marker, released), daemon=True).start()
    try:
        for other in Path(folder).iterdir():
            if other != marker and MARKER.fullmatch(other.name):
                if _is_alive(other):
                    raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN), folder)
                other.unlink(missing_ok=True)
        yield
    finally:
        released.set()
        with contextlib.suppress(OSError):  # The next holder clears it.
            marker.unlink()


def _beat(marker: Path, released: threading.Event) -> None:
    while not released.wait(BEAT_SECONDS):
        with contextlib.suppress(OSError), marker.open("r+") as file:
            file.write(uuid.uuid4().hex)


def _is_alive(marker: Path) -> bool:
    """Returns whether a marker's owner still runs. It may watch for DEAD_AFTER_SECONDS."""
    owner = MARKER.fullmatch(marker.name)
    assert owner is not None
    try:
        if owner["machine"] == _machine_id():
            status = psutil.Process(int(owner["pid"])).status()
            if status == psutil.STATUS_STOPPED:
                return True  # A suspended process cannot beat, but may yet carry on.
        # This compares content, since machines' clocks differ and NFS caches a file's times.
        first_content = marker.read_bytes()
        deadline = time.monotonic() + DEAD_AFTER_SECONDS
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            if marker.read_bytes() != first_content:
                return True
    except (psutil.NoSuchProcess, FileNotFoundError):
        pass
    return False


def _machine_id() -> str:
    """Identifies the processes that share process ids, which two containers on a host do not."""
    name = socket.gethostname() + os.path.basename(os.path.realpath("/proc/self/ns/pid"))
    return hashlib.sha256(name.encode()).hexdigest()[:8]
