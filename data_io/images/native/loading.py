"""Loading the kernel, once it has shown that it gives the graph's bytes on this machine."""

import functools
import io
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from data_io.base.errors import StorageError, UserError
from data_io.images.graph_rendering import Look
from data_io.images.graph_rendering import paint as in_graph
from data_io.images.native import build
from data_io.images.native.ops import Kernel
from data_io.storage import cache

SWITCH = "LOCKSTEP_NATIVE"


def load() -> Kernel | str:
    """The kernel, or why there is none."""
    return f"{SWITCH} is 0" if os.environ.get(SWITCH) == "0" else _load_once()


@functools.cache
def _load_once() -> Kernel | str:
    with ThreadPoolExecutor(1) as pool:  # A new thread is in no graph and on no other machine.
        return pool.submit(_load).result()


def _load() -> Kernel | str:
    try:
        kernel = Kernel(tf.load_op_library(str(_library())))
    except build.CannotBuild as cause:
        return f"the native kernel cannot be built: {cause}"
    except (OSError, UserError, StorageError, tf.errors.OpError) as error:
        return f"the native kernel does not load ({getattr(error, 'message', error)})"
    if not hasattr(kernel.ops, "lockstep_render"):
        return "the native kernel does not fit this build of TensorFlow"
    if differing := first_difference(kernel):
        return f"on this machine, the native kernel gives other bytes for {differing}"
    return kernel


def _library() -> Path:
    """Installing builds it. If that could not be done, or the sources have changed, this does."""
    name = build.library_name()
    if (installed := build.FOLDER / name).exists():
        return installed
    with cache.folder_entry("kernels", name, lambda x: build.build(Path(x, name))) as (folder, _):
        return Path(folder, name)


def first_difference(kernel: Kernel) -> str | None:
    """The first sample that the kernel paints otherwise than the graph does."""
    with tf.device("CPU:0"):
        for name, content, look in _samples():
            painted = (paint(tf.constant(content), look)[0] for paint in (kernel.paint, in_graph))
            if not np.array_equal(*painted):
                return name
    return None


def _samples() -> Iterator[tuple[str, bytes, Look]]:
    """One for each of libjpeg's transforms and ways to upsample, and each of TensorFlow's sums."""
    noise = np.random.RandomState(0).randint(0, 256, (131, 149, 3), np.uint8)

    def saved(kind: str, **options: Any) -> bytes:
        Image.fromarray(noise).save(buffer := io.BytesIO(), kind, **options)
        return buffer.getvalue()

    def look(side: int, **more: Any) -> Look:
        return Look(side, lambda size: tf.constant([11, 19, 115, 127]), **more)

    colour_by_half, full_colour = saved("JPEG", subsampling=2), saved("JPEG", subsampling=0)
    for side in (97, 50, 27, 13):
        yield f"a JPEG at {side} pixels", colour_by_half, look(side)
    yield "a JPEG with colour at full resolution", full_colour, look(150, rounds=True)
    lit = {"lighting": 0.3, "light_draws": tf.constant([0.9, 0.7]), "flips": (True, True)}
    yield "raw pixels", saved("BMP"), look(50, frame=lambda _: tf.constant([-3, 4, 59, 41]), **lit)
