"""What is printed. Notices and progress go to standard error, and only results to the output."""

import contextlib
import io
import re
import sys
import time
from collections.abc import Iterable, Iterator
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
    """With control characters spelt as Python does, so that users' data cannot drive a terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class PrintableStream:
    """Writes `printable` text to a stream, and escapes what the stream's encoding lacks."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        self._stream.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def say(text: str) -> None:
    with tqdm.tqdm.external_write_mode(sys.stderr):  # Clears any progress bar, and redraws it.
        PrintableStream(sys.stderr).write(f"{text}\n")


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
