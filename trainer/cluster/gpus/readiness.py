"""Refusing to start on a machine whose GPUs TensorFlow cannot use. It would only log a warning."""

import os
import re
import subprocess
import sys
import textwrap

import tensorflow as tf

from data_io.base import extras
from data_io.base.errors import UserError, abridged
from trainer.cluster.gpus import allocation

_ON_THE_CPU = "To train on the CPU, pass --cpu_replicas=1."


def require_found() -> None:
    """Raises UserError if the driver has a GPU for this process, and TensorFlow finds none."""
    is_hidden = allocation.VISIBLE_DEVICES in os.environ and not allocation.visible()
    if is_hidden or tf.config.list_physical_devices("GPU"):
        return
    listing = allocation.driver_listing().strip()
    if "version mismatch" in listing:
        raise UserError(
            f"NVIDIA's driver does not work ({listing.splitlines()[0]}). Restart the machine, or "
            f"install the driver again. {_ON_THE_CPU}"
        )
    if gpu := re.search(r"^GPU \d+: ([^(\n]*)", listing, re.MULTILINE):
        raise UserError(
            f"This machine has a GPU ({gpu[1].strip()}) that TensorFlow cannot use. "
            f"{_ON_THE_CPU} {_why_not_found()}"
        )


def _why_not_found() -> str:
    """Has another process look for GPUs, with the log that this one has turned off."""
    if not tf.test.is_built_with_cuda():
        return "This build of TensorFlow has no CUDA. Install tensorflow==2.20.0 on x86 Linux."
    search = subprocess.run(
        [sys.executable, "-c", "import tensorflow as tf; tf.config.list_physical_devices('GPU')"],
        env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "dso_loader=1"},
        capture_output=True,
        text=True,
    )
    libraries = re.findall(r"Could not load dynamic library '(.*?)'", search.stderr)
    if missing := [name for name in dict.fromkeys(libraries) if not name.startswith("libcuda.")]:
        return f"It cannot load {abridged(missing, 3)}. Run: {extras.install_command('cuda')}"
    complaints = re.findall(r"\] (.*(?:cuInit|libcuda|GPU).*)", search.stderr) or ["nothing"]
    return (
        f"Its log says: {textwrap.shorten(complaints[0], 300)} Check the driver, and "
        f"{allocation.VISIBLE_DEVICES}."
    )


def require_working(gpu_count: int) -> None:
    """Tries TensorFlow's own kernels, cuBLAS and cuDNN on each GPU, since any may not suit it."""
    for index in range(gpu_count):
        try:
            with tf.device(f"GPU:{index}"):
                ones = tf.cast(tf.ones([2, 2, 2, 2], tf.int64), tf.float32)
                tf.nn.conv2d(ones @ ones, ones, strides=1, padding="SAME").numpy()
        except tf.errors.OpError as error:
            raise UserError(
                f"TensorFlow cannot compute on GPU {index} ({textwrap.shorten(error.message, 300)})"
                f". {_ON_THE_CPU} Unless its memory is full, the GPU does not suit TensorFlow 2.20 "
                "or the CUDA libraries. For those that TensorFlow was built with, run: "
                f"{extras.install_command('cuda')}"
            ) from error
