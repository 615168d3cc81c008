"""Notices and progress, on standard error so that standard output holds only results."""

import contextlib
import io
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import tqdm

T = TypeVar("T")
_SECONDS_BETWEEN_LINES = 10


def say(text: str) -> None:
    tqdm.tqdm.write(text, file=sys.stderr)


def hushed() -> contextlib.AbstractContextManager[object]:
    return contextlib.redirect_stderr(io.StringIO())


def progress(items: Iterable[T], title: str, total: int | None, unit: str) -> Iterator[T]:
    """A bar on a terminal, and a plain line now and then elsewhere."""
    if sys.stderr.isatty():
        yield from tqdm.tqdm(items, title, total, leave=False, unit=f" {unit}", delay=1)
        return
    last_line = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(f"{title}: {done:,}{f' of {total:,}' if total else ''} {unit}")
