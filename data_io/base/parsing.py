"""Parsing users' JSON and YAML, within limits on nesting and on the expansion of aliases."""

import dataclasses
import json
from typing import Any

import numpy as np
import yaml

from data_io.base.errors import UserError
from data_io.base.limits import MAX_ALIASED_SIZE, MAX_NESTING

TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"
_ALL_BUT_BRACKETS_AND_QUOTES = bytes(set(range(256)) - set(b'[]{}"'))


def too_deep_error(origin: str) -> UserError:
    """Returns the error for a file, named by `origin`, that is nested beyond the limit."""
    return UserError(f"{origin} is {TOO_DEEP}. Check that it is the right file.")


def parse_json(text: str) -> Any:
    """Parses JSON as `json.loads` does, with a limit on nesting.

    Raises:
        json.JSONDecodeError: If the text is not JSON.
        RecursionError: If it is nested deeper than MAX_NESTING. Otherwise this error would come
            later, from whatever code walked the result.
    """
    content = json.loads(text)
    could_be_too_deep = text.count("[") + text.count("{") > MAX_NESTING
    if could_be_too_deep and _json_depth(text) > MAX_NESTING:
        raise RecursionError(TOO_DEEP)
    return content


def _json_depth(text: str) -> int:
    """Measures valid JSON by its brackets. Walking its values would take longer than parsing."""
    unescaped = text.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _ALL_BUT_BRACKETS_AND_QUOTES), np.uint8)
    is_quote = marks == ord('"')
    is_in_string = is_quote | np.logical_xor.accumulate(is_quote)
    brackets = marks[~is_in_string]
    is_opening = (brackets == ord("[")) | (brackets == ord("{"))
    depths = np.cumsum(np.where(is_opening, np.int8(1), np.int8(-1)), dtype=np.int32)
    return int(depths.max(initial=0))


def parse_yaml(text: str, origin: str, loader: Any) -> Any:
    """Parses the YAML from `origin`, within the limits. `loader` must be one that runs no code.

    Raises:
        UserError: If the document is not valid, or is beyond a limit.
    """
    try:
        _check_yaml_limits(text, origin)
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{origin} is not valid YAML: {cause}") from error


@dataclasses.dataclass
class _YamlExtent:
    """The size and depth that a YAML value would have with every alias written out."""

    anchor: str | None
    size: int = 1
    depth: int = 0


def _check_yaml_limits(text: str, origin: str) -> None:
    """Measures a document without building it: ten lines of aliases can mean a billion values."""
    open_collections = [_YamlExtent(anchor=None)]  # The first stands for the whole document.
    extent_by_anchor: dict[str, _YamlExtent] = {}
    aliased_size = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            if len(open_collections) > MAX_NESTING:
                raise too_deep_error(origin)
            open_collections.append(_YamlExtent(event.anchor))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            extent = open_collections.pop()
        elif isinstance(event, yaml.ScalarEvent):
            extent = _YamlExtent(event.anchor, size=1 + len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in extent_by_anchor:
                raise ValueError(f"the alias *{event.anchor} does not follow a whole value")
            extent = extent_by_anchor[event.anchor]
            aliased_size += extent.size
        else:
            continue

        if aliased_size > MAX_ALIASED_SIZE:
            raise UserError(
                f"The YAML aliases of {origin} stand for over {MAX_ALIASED_SIZE:,} characters. "
                "Write out the values that are needed."
            )
        if len(open_collections) - 1 + extent.depth > MAX_NESTING:
            raise too_deep_error(origin)
        if extent.anchor:
            extent_by_anchor[extent.anchor] = extent
        parent = open_collections[-1]
        parent.size += extent.size
        parent.depth = max(parent.depth, extent.depth + 1)
