"""Dealing a machine's GPUs out to its workers, without starting CUDA."""

import itertools
import os
import re
import shutil
import subprocess

from data_io.base.console import say
from data_io.base.errors import UserError

VISIBLE = "CUDA_VISIBLE_DEVICES"


def visible() -> list[str]:
    """The GPUs that this process may use, as CUDA names them."""
    if VISIBLE in os.environ:
        # CUDA stops at the first name that is no GPU's, such as -1 or Slurm's NoDevFiles.
        names = (name.strip() for name in os.environ[VISIBLE].split(","))
        return list(itertools.takewhile(re.compile(r"\d+$|GPU-|MIG-").match, names))
    if not shutil.which("nvidia-smi"):
        return []
    listed = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    return re.findall(r"^GPU (\d+)", listed, re.MULTILINE)


def deal(gpus: list[str], workers: int, fix: str) -> list[list[str]]:
    """An equal share for each worker. Two cannot share one: each would take all its memory."""
    each, idle = divmod(len(gpus), workers)
    if gpus and not each:
        raise UserError(
            f"{workers} workers on this machine need a GPU each, and it has {len(gpus)} "
            f"({','.join(gpus)}). {fix}"
        )
    if idle:
        say(f"{workers} workers cannot share {len(gpus)} GPUs equally, so {idle} will be idle.")
    return [gpus[nth * each : (nth + 1) * each] for nth in range(workers)]
