"""Parsing the names, numbers, JSON and YAML that users type."""

import dataclasses
import json
import re
import unicodedata
from typing import Any

import numpy as np
import yaml

from data_io.base.errors import UserError
from data_io.base.limits import MAX_ALIASED_SIZE, MAX_NESTING

TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"
_NOT_JSON_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def clean(text: str) -> str:
    """One spelling for names that look the same. macOS, for one, stores accents apart."""
    return unicodedata.normalize("NFC", text.replace("\xa0", " ").replace("\u200b", "")).strip()


def as_meant(name: str) -> str:
    """Alike for names that differ only by a slip in typing."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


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


def as_json(content: Any) -> Any:
    """As it will come back from the disk, so that a new run and a resumed one see the same."""
    return json.loads(json.dumps(content, default=lambda value: value.tolist()))
