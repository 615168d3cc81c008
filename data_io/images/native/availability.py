"""Where the native kernel may run: only in the standard input pipeline, and in this process.

So an export, or any graph that is sent to another machine, holds nothing but TensorFlow's own ops.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from data_io.images.native import fusing, loading
from data_io.images.native.ops import Kernel


@dataclasses.dataclass(frozen=True)
class KernelOptions:
    """How an input pipeline uses the native kernel."""

    decoded_cache_bytes: int = 0  # The memory that it may spend on keeping images decoded.


_current_options = contextvars.ContextVar[KernelOptions | None]("kernel_options", default=None)


@contextlib.contextmanager
def use_native_kernel(options: KernelOptions | None) -> Iterator[None]:
    """Lets the ops that are traced within the block use the kernel, unless `options` is None."""
    token = _current_options.set(options)
    try:
        yield
    finally:
        _current_options.reset(token)


def active_kernel() -> Kernel | None:
    """Returns the kernel, or None outside `use_native_kernel` or if the kernel does not load."""
    options = _current_options.get()
    if options is None:
        return None
    kernel = loading.load()
    if not isinstance(kernel, Kernel):
        return None
    return dataclasses.replace(kernel, decoded_cache_bytes=options.decoded_cache_bytes)


def with_kernel(preprocess: Callable[..., Any], options: KernelOptions | None) -> Any:
    """Returns `preprocess` so that it uses the kernel for `render`, and for what `fusing` finds."""

    def preprocess_with_kernel(*arguments: Any) -> Any:
        with use_native_kernel(options):
            results = preprocess(*arguments)
            chains = fusing.find_chains(tf.compat.v1.get_default_graph(), results)
            kernel = active_kernel() if chains else None  # Loading it takes a moment.
        return fusing.fuse(chains, kernel, results) if kernel else results

    return preprocess_with_kernel
