"""Compiling the native kernel. This imports nothing of Lockstep's, so that pip can run it."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

FOLDER = Path(__file__).parent
# Fusing a multiplication with an addition would round differently from TensorFlow.
FLAGS = ("-std=gnu11", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-Wall", "-Wextra")
LIBRARIES = ("-ljpeg", "-lm", "-ldl", "-pthread")
_SHARED_LIBRARY_FLAGS = ("-shared", "-fPIC", "-fvisibility=hidden")


class CannotBuild(Exception):
    """The kernel cannot be compiled on this machine. The message says why."""


def library_name() -> str:
    """Returns a file name that changes with the sources, so that no stale library is loaded."""
    sources = b"".join(path.read_bytes() for path in sorted(FOLDER.glob("*.[ch]")))
    digest = hashlib.sha256(repr((FLAGS, platform.machine())).encode() + sources)
    return f"kernel-{digest.hexdigest()[:20]}.so"


def build(target: Path, more_flags: Sequence[str] = ()) -> None:
    """Compiles the kernel to the shared library `target`, or raises CannotBuild."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if sys.platform != "linux":
        raise CannotBuild("it is written for Linux")
    if not shutil.which(compiler[0]):
        raise CannotBuild(f"there is no C compiler, {compiler[0]}. Install gcc")
    sources = sorted(map(str, FOLDER.glob("*.c")))
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as scratch:
        output = os.path.join(scratch, target.name)
        flags = [*FLAGS, *more_flags, *_SHARED_LIBRARY_FLAGS]
        command = [*compiler, *flags, "-o", output, *sources, *LIBRARIES]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise CannotBuild(
                f"it does not compile ({_first_error(result)}). It needs libjpeg-turbo's headers, "
                "which Debian calls libjpeg-dev"
            )
        os.replace(output, target)


def _first_error(result: subprocess.CompletedProcess[str]) -> str:
    for line in result.stderr.splitlines():
        if "error" in line:
            return line.rpartition("error: ")[2]
    return f"status {result.returncode}"
