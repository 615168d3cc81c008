"""Reading users' text files: as UTF-8, as UTF-16 with its byte order mark, or as `--encoding`."""

import codecs
import contextlib
import contextvars
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

from data_io.base.errors import UserError
from data_io.base.parsing import TOO_DEEP, parse_json, too_deep_error
from data_io.base.text import clean_name
from data_io.hints import refuse_ambiguity
from data_io.storage import files

_START_BYTES = 1 << 16
_DOS_END_OF_FILE = "\x1a"
# No text holds a NUL. Bytes that do not decode become one, so that one search finds either fault.
_AS_NUL = "lockstep.nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", cast(UnicodeDecodeError, error).end))

# It is None while no data is being read, as for a gin file, to which `--encoding` does not apply.
_data_encoding = contextvars.ContextVar[str | None]("data_encoding", default=None)


@contextlib.contextmanager
def using_encoding(name: str | None) -> Iterator[None]:
    """Makes this thread read files without a byte order mark in that encoding, or else as UTF-8.

    Raises:
        UserError: If Python knows no such encoding of text.
    """
    try:
        "".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise UserError(
            f"--encoding is {name!r}, which names no encoding of text. Use one of Python's names, "
            "such as cp1252, cp1251, gbk, shift_jis or utf-16-le."
        ) from None
    token = _data_encoding.set(codecs.lookup(name or "utf-8").name)
    try:
        yield
    finally:
        _data_encoding.reset(token)


def read_blocks(path: str, size: int = 1 << 22) -> Iterator[tuple[int, str]]:
    """Yields a file's text in blocks of whole lines, each after the number of its first line.

    A block has about `size` characters, and a line feed for every line ending.

    Raises:
        UserError: If the file is not text in the encoding that is in use.
    """
    with _open(path) as file:
        start = file.read(_START_BYTES)
        file.seek(0)
        encoding = _encoding_of(start)
        if not encoding.startswith("utf") and _is_utf8_beyond_ascii(start):
            refuse_ambiguity(
                f"{path} is valid UTF-8, which --encoding={encoding} would garble",
                "Save all of the data's text files as UTF-8, and leave out --encoding",
            )
        stream = io.TextIOWrapper(file, encoding, _AS_NUL)
        line = 1
        while block := stream.read(size) + stream.readline():
            if "\0" in block:
                line += block.count("\n", 0, block.index("\0"))
                raise _undecodable_error(f"{path}, line {line}", encoding)
            yield line, block.lstrip("\ufeff").rstrip(_DOS_END_OF_FILE)
            line += block.count("\n")


def read_text(path: str) -> str:
    """Returns a file's whole text. It is decoded, or refused, as by `read_blocks`."""
    return "".join(block for _, block in read_blocks(path))


def read_numbered_lines(path: str) -> Iterator[tuple[int, str]]:
    """Yields each line after its number, without holding the file. See `read_blocks`."""
    for first_number, block in read_blocks(path):
        yield from enumerate(block.removesuffix("\n").split("\n"), first_number)


def read_start(path: str, size: int = _START_BYTES) -> str:
    """Returns a file's first `size` bytes, or all for -1, as text that shows what the file is.

    What does not decode is dropped, and is refused only if a reader then uses the file.
    """
    with _open(path) as file:
        content = file.read(size)
    text = content.decode(_encoding_of(content), "ignore").replace("\0", "")
    return re.sub(r"\r\n?", "\n", text.lstrip("\ufeff"))


def read_names(path: str, skip_comments: bool = False) -> list[str]:
    """Returns the lines of a file that are not blank. A comment is a line that starts with #."""
    names = map(clean_name, read_text(path).split("\n"))
    return [name for name in names if name and not (skip_comments and name.startswith("#"))]


def read_json(path: str) -> Any:
    """Returns the content of a user's JSON file.

    Raises:
        UserError: If the file is not valid JSON, or is nested too deeply.
    """
    try:
        return parse_json(read_text(path))
    except json.JSONDecodeError as error:
        message = f"{path}, line {error.lineno}: not valid JSON ({error.msg})."
        if error.msg == "Extra data":
            message += " For an object on each line, name it .jsonl."
        raise UserError(message) from error
    except RecursionError:
        raise too_deep_error(path) from None


def read_json_lines(
    path: str, on_bad_line: Callable[[str, str], None]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the object on each line after its place in the file.

    `on_bad_line` is given the place of any other line, and the cause.
    """
    for number, line in read_numbered_lines(path):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            parsed = parse_json(line)
        except RecursionError:
            parsed = TOO_DEEP
        except ValueError as error:
            parsed = getattr(error, "msg", error)
        if isinstance(parsed, dict):
            yield where, parsed
        else:
            on_bad_line(where, f"it is not one JSON object ({parsed!s:.40})")


@contextlib.contextmanager
def _open(path: str) -> Iterator[IO[bytes]]:
    with files.open_binary(path) as file:
        try:
            is_compressed = path.lower().endswith(".gz")
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_compressed else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"{path} is cut off or damaged ({error}). Copy it again.") from error


def _encoding_of(start: bytes) -> str:
    if start.startswith(codecs.BOM_UTF8):
        return "utf-8"
    has_utf16_mark = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if has_utf16_mark and not start.startswith(codecs.BOM_UTF32_LE):
        return "utf-16"
    encoding = _data_encoding.get() or "utf-8"
    return f"{encoding}-le" if encoding in ("utf-16", "utf-32") else encoding  # Windows' order.


def _is_utf8_beyond_ascii(start: bytes) -> bool:
    text = start.decode("utf-8", _AS_NUL).removesuffix("\0")  # The last character may be cut.
    return not text.isascii() and "\0" not in text


def _undecodable_error(where: str, encoding: str) -> UserError:
    message = f"{where} is not {encoding.upper()} text. Save the file as UTF-8"
    if _data_encoding.get():
        message += (
            ", or name its encoding, such as --encoding=cp1252 for Windows in Western Europe and "
            "America, or --encoding=utf-16-le"
        )
    return UserError(f"{message}.")
