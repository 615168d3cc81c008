"""Loading the native kernel, and checking that it gives the graph's bytes on this machine."""

import functools
import io
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image

from data_io.base.errors import StorageError, UserError
from data_io.images import decode, graph_rendering
from data_io.images.graph_rendering import Look
from data_io.images.native import build
from data_io.images.native.ops import Kernel
from data_io.storage import cache

_SWITCH_VARIABLE = "LOCKSTEP_NATIVE"
_WINDOW = (11, 19, 115, 127)


def load() -> Kernel | str:
    """Returns the kernel, or else the reason why it cannot be used."""
    if os.environ.get(_SWITCH_VARIABLE) == "0":
        return f"{_SWITCH_VARIABLE} is 0"
    return _load_once()


@functools.cache
def _load_once() -> Kernel | str:
    # The caller may be tracing a graph, or placing ops on another machine. A new thread is not.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_load_and_check).result()


def _load_and_check() -> Kernel | str:
    try:
        kernel = Kernel(tf.load_op_library(str(library_path())))
    except build.CannotBuild as cause:
        return f"the native kernel cannot be built: {cause}"
    except (OSError, UserError, StorageError, tf.errors.OpError) as error:
        return f"the native kernel does not load ({getattr(error, 'message', error)})"
    if not hasattr(kernel.ops, "lockstep_render"):
        return "the native kernel does not fit this build of TensorFlow"
    if sample_name := first_difference(kernel):
        return f"on this machine, the native kernel gives other bytes for {sample_name}"
    return kernel


def library_path() -> Path:
    """Returns the installed library, or builds one in the cache if that is missing or stale."""
    name = build.library_name()
    installed = build.FOLDER / name
    if installed.exists():
        return installed

    def build_in(folder: str) -> None:
        build.build(Path(folder, name))

    with cache.folder_entry("kernels", name, build_in) as (folder, _):
        return Path(folder, name)


def first_difference(kernel: Kernel) -> str | None:
    """Returns the name of the first sample that the kernel and the graph render differently."""
    with tf.device("CPU:0"):
        for sample in _samples():
            from_kernel, _ = kernel.render(tf.constant(sample.content), sample.look)
            from_graph, _ = graph_rendering.render(tf.constant(sample.content), sample.look)
            if not np.array_equal(from_kernel, from_graph):
                return sample.name
        content = tf.constant(_encode_noise("JPEG", subsampling=2))
        decoder = functools.partial(tf.io.decode_jpeg, channels=3)
        window, shape = tf.constant(_WINDOW), tf.constant([40, 70])
        fused = kernel.slice_and_resize(decoder, kernel.open_for(decoder, content), window, shape)
        in_graph = tf.image.resize(decode.slice_window(decoder(content), window), shape)
        if not np.array_equal(fused, in_graph):
            return "a slice of a JPEG"
    return None


def _encode_noise(image_format: str, **options: Any) -> bytes:
    noise = np.random.RandomState(0).randint(0, 256, (131, 149, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(noise).save(buffer, image_format, **options)
    return buffer.getvalue()


class _Sample(NamedTuple):
    name: str
    content: bytes
    look: Look


def _samples() -> Iterator[_Sample]:
    """Covers each of libjpeg's transforms and ways to upsample, and each of TensorFlow's sums."""

    def window(size: tf.Tensor) -> tf.Tensor:
        return tf.constant(_WINDOW)

    half_colour = _encode_noise("JPEG", subsampling=2)
    for side in (97, 50, 27, 13):  # These decode at full size, and at 1/2, 1/4 and 1/8 of it.
        yield _Sample(f"a JPEG at {side} pixels", half_colour, Look(side, window))

    yield _Sample("an accurate JPEG", half_colour, Look((40, 70), window, accurate=True))

    full_colour = _encode_noise("JPEG", subsampling=0)
    enlarged = Look(150, window, rounds=True)
    yield _Sample("a JPEG with colour at full resolution", full_colour, enlarged)

    augmented = Look(
        50,
        window,
        frame=lambda _: tf.constant([-3, 4, 59, 41]),
        lighting=0.3,
        light_draws=tf.constant([0.9, 0.7]),
        flips=(True, True),
    )
    yield _Sample("raw pixels", _encode_noise("BMP"), augmented)
