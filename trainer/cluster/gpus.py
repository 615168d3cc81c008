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
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    return re.findall(r"^GPU (\d+)", listing, re.MULTILINE)


def divide(gpus: list[str], workers: int, fix: str) -> list[list[str]]:
    """Returns an equal number of GPUs for each worker.

    Raises:
        UserError: If there are GPUs, but fewer than workers. Two workers cannot share one, since
            each would take all of its memory. The message ends with `fix`.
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
