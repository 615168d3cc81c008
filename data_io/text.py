"""Text files in whichever encoding they were saved, and the JSON or YAML that they hold."""

import contextlib
import dataclasses
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import chardet
import numpy as np
import yaml

from data_io import files
from data_io.errors import UserError
from data_io.limits import MAX_ALIASED_SIZE, MAX_NESTING

TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"
_NOT_JSON_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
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


def clean(text: str) -> str:
    """One spelling for names that look the same. macOS, for one, stores accents apart."""
    return unicodedata.normalize("NFC", text.replace("\xa0", " ").replace("\u200b", "")).strip()


def as_meant(name: str) -> str:
    """Alike for names that differ only by a slip in typing."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def read_names(path: str) -> list[str]:
    return [name for line in read_text(path).split("\n") if (name := clean(line))]


def number(text: str) -> float:
    """Reads a decimal point or a decimal comma. Raises ValueError with the cause."""
    if text.isascii() and text.replace(".", "", 1).isdigit():
        return float(text)
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"'{text}' could have a decimal or a thousands comma; use a point or none")
    if re.fullmatch(r"-?\d{1,3}([ ,.'\u2019\u202f]\d{3})+([.,]\d+)?", text) and not re.fullmatch(
        r"-?\d+[.,]\d+", text
    ):
        raise ValueError(f"'{text}' has a thousands separator; save the numbers without any")
    if not re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?", text):
        raise ValueError(f"'{text}' is not a number")
    return float(text.replace(",", "."))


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


def too_deep(origin: str) -> UserError:
    return UserError(f"{origin} is {TOO_DEEP}. Check that it is the right file.")


def parse_json(text: str) -> Any:
    """As `json.loads`, but its RecursionError comes at MAX_NESTING, and not in some later walk."""
    content = json.loads(text)
    if text.count("[") + text.count("{") > MAX_NESTING and _json_depth(text) > MAX_NESTING:
        raise RecursionError(TOO_DEEP)
    return content


def _json_depth(text: str) -> int:
    """Of valid JSON, by its brackets. Walking the parsed values would take longer than parsing."""
    unescaped = text.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_JSON_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~(is_quote | np.logical_xor.accumulate(is_quote))]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.cumsum(np.where(opens, np.int8(1), np.int8(-1)), dtype=np.int32).max(initial=0))


def parse_yaml(text: str, origin: str, loader: Any) -> Any:
    """`loader` is a PyYAML loader that runs no code. `origin` names the text in messages."""
    try:
        _require_modest_yaml(text, origin)
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from error


@dataclasses.dataclass
class _YamlExtent:
    """Of a YAML value, as it would be with every alias written out."""

    anchor: str | None
    size: int = 1
    depth: int = 0


def _require_modest_yaml(text: str, origin: str) -> None:
    """Ten lines of aliases can stand for a billion values. This measures them, and builds none."""
    unclosed, anchored, aliased_size = [_YamlExtent(None)], dict[str, _YamlExtent](), 0
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            if len(unclosed) > MAX_NESTING:
                raise too_deep(origin)
            unclosed.append(_YamlExtent(event.anchor))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            value = unclosed.pop()
        elif isinstance(event, yaml.ScalarEvent):
            value = _YamlExtent(event.anchor, 1 + len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise ValueError(f"the alias *{event.anchor} does not follow a whole value")
            value = anchored[event.anchor]
            aliased_size += value.size
        else:
            continue
        if aliased_size > MAX_ALIASED_SIZE:
            raise UserError(
                f"The YAML aliases of {origin} stand for over {MAX_ALIASED_SIZE:,} characters. "
                "Write out the values that are needed."
            )
        if len(unclosed) - 1 + value.depth > MAX_NESTING:
            raise too_deep(origin)
        if value.anchor:
            anchored[value.anchor] = value
        unclosed[-1].size += value.size
        unclosed[-1].depth = max(unclosed[-1].depth, value.depth + 1)
