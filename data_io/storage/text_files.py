"""Text files in whichever encoding they were saved."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import chardet

from data_io.base.errors import UserError
from data_io.base.text import clean, parse_json, too_deep
from data_io.storage import files

_BLOCK = 1 << 22
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-32")
_WINDOWS = ("cp1252", "gb18030", "big5hkscs", "cp932", "cp949")
# A few words of French look as much like Czech or Greek. So these need a sign of their own: bytes
# that are symbols in Windows-1252 and letters there, such as ł and ż, or a word with no ASCII.
_ONLY_WITH = {
    "cp1250": rb"[\x8d\x8f\x9d\xa3\xa5\xaf\xb3\xb9\xbc\xbe\xbf]",
    "cp1251": rb"[\x80-\xff]{3}",
    "cp1253": rb"[\x80-\xff]{3}",
    # Without a byte order mark. One stray NUL in UTF-8 must not turn it into Chinese.
    **dict.fromkeys(("utf-16-le", "utf-16-be"), rb"\0[^\0]\0"),
}


def read_text(path: str) -> str:
    """The file's text, with every line ending as a line feed."""
    content = files.read_bytes(path)
    try:
        text = content.decode(_encoding(content))
    except UnicodeDecodeError:
        raise _undecodable(path) from None
    return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a"))


def encoding_of(path: str) -> str:
    """Of a file of any size, by its first block that is not plain ASCII."""
    with files.open_binary(path) as file:
        blocks = iter(lambda: file.read(_BLOCK) + file.readline(_BLOCK), b"")
        return _encoding(next((x for x in blocks if not x.isascii() or b"\0" in x), b""))


@contextlib.contextmanager
def lines_of(path: str, encoding: str) -> Iterator[Iterator[str]]:
    with files.open_binary(path) as file:
        try:
            yield io.TextIOWrapper(file, encoding)
        except UnicodeError:
            raise _undecodable(path) from None


def _undecodable(path: str) -> UserError:
    return UserError(f"{path} is not text in a known encoding. Save it as UTF-8.")


def _encoding(content: bytes) -> str:
    if b"\0" not in content:
        if content.isascii():  # Twenty times as fast, for a million labels.
            return "ascii"
        content += b"\n" * 4  # Or an accent at the very end would pass for UTF-8 that is cut short.
    signalled = [name for name, sign in _ONLY_WITH.items() if re.search(sign, content)]
    offered = [*_UNICODE, *_WINDOWS, *signalled]
    found = chardet.detect(
        content, max_bytes=len(content), include_encodings=offered, compat_names=False
    )
    return found["encoding"] or "utf-8"


def read_names(path: str) -> list[str]:
    return [name for line in read_text(path).split("\n") if (name := clean(line))]


def read_start(path: str, size: int = 1 << 16) -> str:
    """Enough to tell what kind of text a file holds, however large or damaged it is."""
    content = files.read_range(path, 0, size)
    return re.sub(r"\r+\n?", "\n", content.decode(_encoding(content), "replace").lstrip("\ufeff"))


def read_json(path: str) -> Any:
    try:
        return parse_json(read_text(path))
    except json.JSONDecodeError as error:
        fix = " For an object on each line, name it .jsonl." * (error.msg == "Extra data")
        raise UserError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}).{fix}"
        ) from error
    except RecursionError:
        raise too_deep(path) from None
