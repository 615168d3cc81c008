"""Reading text files in whichever encoding they were saved."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import chardet

from data_io.base.errors import UserError
from data_io.base.parsing import parse_json, too_deep_error
from data_io.base.text import clean_name
from data_io.storage import files

_BLOCK_BYTES = 1 << 22
_BYTE_ORDER_MARK = "\ufeff"
_DOS_END_OF_FILE = "\x1a"
_UNICODE_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32")
_WINDOWS_ENCODINGS = ("cp1252", "gb18030", "big5hkscs", "cp932", "cp949")
# A few words of French look as much like Czech or Greek. So these encodings are considered only on
# evidence: bytes that are symbols in Windows-1252 and letters there, such as ł and ż, or a word
# with no ASCII.
_EVIDENCE_BY_ENCODING = {
    "cp1250": rb"[\x8d\x8f\x9d\xa3\xa5\xaf\xb3\xb9\xbc\xbe\xbf]",
    "cp1251": rb"[\x80-\xff]{3}",
    "cp1253": rb"[\x80-\xff]{3}",
    # These have no byte order mark. A single NUL in UTF-8 must not turn it into Chinese.
    "utf-16-le": rb"\0[^\0]\0",
    "utf-16-be": rb"\0[^\0]\0",
}


def read_text(path: str) -> str:
    """Returns a file's text, with a line feed for every line ending.

    Raises:
        UserError: If the file is not text in a known encoding.
    """
    content = files.read_bytes(path)
    try:
        text = content.decode(_detect_encoding(content))
    except UnicodeDecodeError:
        raise _undecodable_error(path) from None
    return _normalize_lines(text.rstrip(_DOS_END_OF_FILE))


def read_start(path: str, size: int = 1 << 16) -> str:
    """Returns a file's first `size` bytes as text, however large or damaged the file is."""
    content = files.read_range(path, 0, size)
    return _normalize_lines(content.decode(_detect_encoding(content), "replace"))


def read_names(path: str) -> list[str]:
    """Returns the names in a file that has one on each line. Blank lines are skipped."""
    names = map(clean_name, read_text(path).split("\n"))
    return [name for name in names if name]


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


def encoding_of(path: str) -> str:
    """Detects the encoding of a file of any size, from its first block that is not plain ASCII."""
    with files.open_binary(path) as file:
        # Each block runs to the end of a line, so that no character is cut in two.
        while block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES):
            if not block.isascii() or b"\0" in block:
                return _detect_encoding(block)
    return "ascii"


@contextlib.contextmanager
def open_lines(path: str, encoding: str) -> Iterator[Iterator[str]]:
    """Opens a file to iterate over its lines.

    Raises:
        UserError: If a line is not in that encoding.
    """
    with files.open_binary(path) as file:
        try:
            yield io.TextIOWrapper(file, encoding)
        except UnicodeError:
            raise _undecodable_error(path) from None


def _normalize_lines(text: str) -> str:
    return re.sub(r"\r+\n?", "\n", text.lstrip(_BYTE_ORDER_MARK))


def _undecodable_error(path: str) -> UserError:
    return UserError(f"{path} is not text in a known encoding. Save it as UTF-8.")


def _detect_encoding(content: bytes) -> str:
    if b"\0" not in content:
        if content.isascii():  # Twenty times as fast as chardet, for a million labels.
            return "ascii"
        # Without padding, an accent at the very end would pass for UTF-8 that is cut short.
        content += b"\n" * 4
    candidates = [*_UNICODE_ENCODINGS, *_WINDOWS_ENCODINGS]
    for encoding, evidence in _EVIDENCE_BY_ENCODING.items():
        if re.search(evidence, content):
            candidates.append(encoding)
    detection = chardet.detect(
        content, max_bytes=len(content), include_encodings=candidates, compat_names=False
    )
    return detection["encoding"] or "utf-8"
