"""Where the kernel may run. Only the standard input allows it, and only in this process.

So an export, or any graph that is sent to another machine, holds nothing but TensorFlow's own ops.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

from data_io.images.native import loading
from data_io.images.native.ops import Kernel


@dataclasses.dataclass(frozen=True)
class Permit:
    memo_bytes: int = 0  # What the kernel may spend on keeping images decoded.


_current = contextvars.ContextVar[Permit | None]("permit", default=None)


@contextlib.contextmanager
def granting(permit: Permit | None) -> Iterator[None]:
    """For the ops that are traced within."""
    token = _current.set(permit)
    try:
        yield
    finally:
        _current.reset(token)


def permitted_kernel() -> Kernel | None:
    if (permit := _current.get()) is None or isinstance(kernel := loading.load(), str):
        return None
    return dataclasses.replace(kernel, memo_bytes=permit.memo_bytes)
