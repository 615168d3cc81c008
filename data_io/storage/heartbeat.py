"""A folder's lock on file systems that have no `flock`, as Lustre often has not.

The holder keeps rewriting a marker file. One that has stopped changing was left by a dead process.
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

NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)  # The last is NFS's ENOTSUPP.
MARKER = re.compile(r"\.lock-(?P<machine>[0-9a-f]{8})-(?P<pid>\d+)-[0-9a-f]{8}")
BEAT_SECONDS, DEAD_AFTER_SECONDS = 1.0, 30.0


@contextlib.contextmanager
def held(folder: str) -> Iterator[None]:
    """Raises BlockingIOError if the folder has a living holder."""
    marker = Path(folder, f".lock-{_this_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}")
    # Each writes its marker before it looks, so of two rivals at least one sees the other.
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
    owner = MARKER.fullmatch(marker.name)
    assert owner is not None
    try:
        if owner["machine"] == _this_machine():
            status = psutil.Process(int(owner["pid"])).status()
            if status == psutil.STATUS_STOPPED:
                return True
        # By content, since machines' clocks differ and NFS caches a file's times.
        first, deadline = marker.read_bytes(), time.monotonic() + DEAD_AFTER_SECONDS
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            if marker.read_bytes() != first:
                return True
    except (psutil.NoSuchProcess, FileNotFoundError):
        pass
    return False


def _this_machine() -> str:
    """Equal for processes that see the same process ids, which two containers do not."""
    name = socket.gethostname() + os.path.basename(os.path.realpath("/proc/self/ns/pid"))
    return hashlib.sha256(name.encode()).hexdigest()[:8]
