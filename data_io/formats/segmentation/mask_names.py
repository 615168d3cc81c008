"""The files that name the values in masks, such as classes.txt and class_dict.csv."""

import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from data_io.base.errors import UserError
from data_io.base.text import number
from data_io.formats.image_lists.table import Table, find_table, refuse_as_no_example
from data_io.formats.listing import require_name
from data_io.formats.segmentation.masks import COLOUR
from data_io.storage.text_files import read_names

_NAME = ("name", "classname", "classnames", "labelname"), ("class", "label", "category")
_CHANNELS = ("r", "red"), ("g", "green"), ("b", "blue")
_INDEX = ("pixelvalue", "value"), ("index", "id", "classid", "labelid")
_BETWEEN = re.compile(r"[,;:\t|]|(?<=\d) +| +(?=\d+\b)")


class _Entry(NamedTuple):
    where: str
    name: str
    numbers: Sequence[str]  # An index, or red, green and blue.


def read(path: str) -> dict[int, str]:
    """A line for each class: its name alone, or with its index, or with its red, green and blue."""
    lines = [line for line in read_names(path) if re.search(r"\w", line) and line[0] != "#"]
    if not lines:
        raise UserError(f"{path} names no class. Fill it in, or delete it.")
    if not (entries := _under_a_header(path) or _numbered(path, lines)):
        kept = [line for line in lines if line != "__ignore__"]
        has_background = bool(re.search("background|^bg$|unlabell?ed", "".join(kept[:1]), re.I))
        return {nth: require_name(x, path) for nth, x in enumerate(kept, not has_background)}
    found: dict[int, str] = {}
    for entry in entries:
        name = require_name(entry.name, entry.where)
        if (first := found.setdefault(_value(entry), name)) != name:
            raise UserError(f"{entry.where}: '{name}' has the value of '{first}'. Correct one.")
    return found if max(found) >= COLOUR else dict(sorted(found.items()))


def _under_a_header(path: str) -> list[_Entry]:
    table = find_table(path, [name for names in _NAME for name in names])
    if not table or (name := table.column(*_NAME)) is None or not (columns := _valued(table)):
        return []
    refuse_as_no_example(table, table.rows[-1])
    return [_Entry(x.where, x.cells[name], [x.cells[n] for n in columns]) for x in table.rows]


def _valued(table: Table) -> list[int]:
    channels = [nth for names in _CHANNELS if (nth := table.column(names)) is not None]
    index = table.column(*_INDEX)
    return channels if len(channels) == 3 else [] if index is None else [index]


def _numbered(path: str, lines: Sequence[str]) -> list[_Entry]:
    """Without a known header. Nothing, if they are only names, as `type 1` and `type 2` are."""
    entries = []
    for line in lines:
        cells = [cell for x in _BETWEEN.split(line) if (cell := x.strip(' "'))]
        numbers = [x for x in cells if re.fullmatch(r"\d+(\.0+)?", x)]
        name = " ".join(x for x in cells if x not in numbers)
        entries.append(_Entry(f"{path}, at '{line}'", name, numbers))
    if (usual := statistics.median_high(len(x.numbers) for x in entries)) not in (1, 3):
        return []
    rows = entries[next(nth for nth, x in enumerate(entries) if x.numbers) :]
    if len({x.name for x in rows}) < len(rows) and usual == 1:
        return []
    for odd in (x for x in rows if len(x.numbers) != usual):
        wanted = "its index" if usual == 1 else "its red, green and blue"
        raise UserError(f"{odd.where}: give a name and {wanted}, as the other lines do.")
    return rows


def _value(entry: _Entry) -> int:
    most = 65535 if len(entry.numbers) == 1 else 255
    try:
        values = [number(text) for text in entry.numbers]
        if not all(x.is_integer() and 0 <= x <= most for x in values):
            raise ValueError(f"it has {', '.join(entry.numbers)}")
    except ValueError as cause:
        raise UserError(
            f"{entry.where}: {cause}. Give whole numbers from 0 to {most}, or delete the row."
        ) from None
    is_colour = len(set(values)) > 1
    return COLOUR + int.from_bytes(bytes(map(int, values)), "big") if is_colour else int(values[0])
