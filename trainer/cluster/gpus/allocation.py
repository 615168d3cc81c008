"""Dividing a machine's GPUs among its workers, without starting CUDA."""

import itertools
import os
import re
import shutil
import subprocess

from data_io.base.console import say
from data_io.base.errors import UserError

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_GPU_NAME = re.compile(r"\d+$|GPU-|MIG-")


def visible() -> list[str]:
    """Returns the GPUs that this process may use, as CUDA names them."""
    if VISIBLE_DEVICES in os.environ:
        # CUDA stops at the first name that is no GPU's, such as -1 or Slurm's NoDevFiles.
        names = (name.strip() for name in os.environ[VISIBLE_DEVICES].split(","))
        return list(itertools.takewhile(_GPU_NAME.match, names))
    return re.findall(r"^GPU (\d+)", driver_listing(), re.MULTILINE)


def visible_uuids() -> list[str]:
    """Names those GPUs as every process and every machine would, as far as the driver tells."""
    uuid_by_index = dict(re.findall(r"^GPU (\d+):.*UUID: (.*)\)", driver_listing(), re.MULTILINE))
    names = (uuid_by_index.get(name, name) for name in visible())
    return [name for name in names if not name.isdecimal()]


def driver_listing() -> str:
    """Returns NVIDIA's list of this machine's GPUs, or its complaint. It is empty without one."""
    if not shutil.which("nvidia-smi"):
        return ""
    return subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout


def divide(gpus: list[str], workers: int, fix: str) -> list[list[str]]:
    """Returns an equal number of GPUs for each worker.

    Raises:
        UserError: If there are GPUs, but fewer than workers. Two workers cannot share one, since
            NCCL refuses that. The message ends with `fix`.
    """
    per_worker, idle = divmod(len(gpus), workers)
    if gpus and not per_worker:
        raise UserError(
            f"{workers} workers on this machine need a GPU each, and it has {len(gpus)} "
            f"({','.join(gpus)}). {fix}"
        )
    if idle:
        say(f"{workers} workers cannot share {len(gpus)} GPUs equally, so {idle} will be idle.")
    return [gpus[index * per_worker : (index + 1) * per_worker] for index in range(workers)]
