"""Printing to the console.

Notices and progress go to standard error, so that standard output holds only results.
"""

import contextlib
import io
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO, TypeVar

import tqdm

T = TypeVar("T")
_SECONDS_BETWEEN_LINES = 10
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f"  # Control characters, except the tab and the line feed.
    r"\u2028-\u202e\u2066-\u2069"  # Unicode's line breaks, and marks that reorder text.
    r"\ud800-\udfff]"  # Bytes of a file name that could not be decoded.
)


def printable(text: str) -> str:
    """Escapes control characters as Python does, so that users' data cannot drive a terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class PrintableStream:
    """Wraps a text stream to escape control characters, and those that its encoding lacks."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        encoded = printable(text).encode(encoding, "backslashreplace")
        self._stream.write(encoded.decode(encoding))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def say(text: str) -> None:
    """Prints a notice to standard error."""
    with tqdm.tqdm.external_write_mode(sys.stderr):  # Clears any progress bar, and redraws it.
        PrintableStream(sys.stderr).write(f"{text}\n")


def silenced() -> contextlib.AbstractContextManager[object]:
    """Returns a context in which notices and progress are discarded."""
    return contextlib.redirect_stderr(io.StringIO())


def progress(
    items: Iterable[T],
    title: str,
    total: int | None,
    unit: str,
    size_of: Callable[[T], int] = lambda _: 1,
) -> Iterator[T]:
    """Yields `items` while showing a progress bar, or an occasional line if not on a terminal.

    `title` is what is being done, such as "Reading train", and `unit` is a plural.
    """
    if sys.stderr.isatty():
        with tqdm.tqdm(desc=title, total=total, leave=False, unit=f" {unit}", delay=1) as bar:
            for item in items:
                yield item
                bar.update(size_of(item))
        return
    of_total = f" of {total:,}" if total else ""
    last_line_time = time.monotonic()
    done = 0
    for item in items:
        yield item
        done += size_of(item)
        if time.monotonic() - last_line_time > _SECONDS_BETWEEN_LINES:
            last_line_time = time.monotonic()
            say(f"{title}: {done:,}{of_total} {unit}")
