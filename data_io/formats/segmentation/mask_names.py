"""Reads the files that name the values in masks, such as classes.txt and class_dict.csv."""

import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from data_io.base.errors import UserError
from data_io.base.text import parse_number
from data_io.formats.image_lists.table import Table, find_table, refuse_totals_or_units
from data_io.formats.listing import require_class_name
from data_io.formats.segmentation.masks import COLOUR_OFFSET
from data_io.storage.text_files import read_names

NameByValue = dict[int, str]

_NAME_HEADERS = (("name", "classname", "classnames", "labelname"), ("class", "label", "category"))
_CHANNEL_HEADERS = (("r", "red"), ("g", "green"), ("b", "blue"))
_INDEX_HEADERS = (("pixelvalue", "value"), ("index", "id", "classid", "labelid"))
_CELL_SEPARATOR = re.compile(r"[,;:\t|]|(?<=\d) +| +(?=\d+\b)")
_BACKGROUND_NAME = re.compile("background|^bg$|unlabell?ed", re.I)
_MAX_INDEX = 65535
_MAX_CHANNEL = 255


class _ClassLine(NamedTuple):
    where: str
    name: str
    numbers: Sequence[str]  # An index, or red, green and blue.


def read_class_names(path: str) -> NameByValue:
    """Returns the class name of each pixel value.

    The file has a line for each class: its name alone, with its index, or with its red, green and
    blue. Indexes are returned in rising order, and colours in the file's order.

    Raises:
        UserError: If the file is empty, a line is malformed, or two classes have the same value.
    """
    lines = [line for line in read_names(path) if re.search(r"\w", line) and line[0] != "#"]
    if not lines:
        raise UserError(f"{path} names no class. Fill it in, or delete it.")
    class_lines = _parse_with_header(path) or _parse_without_header(path, lines)
    if not class_lines:
        return _number_in_order(path, lines)

    names: NameByValue = {}
    for line in class_lines:
        name = require_class_name(line.name, line.where)
        first_name = names.setdefault(_pixel_value(line), name)
        if first_name != name:
            raise UserError(f"{line.where}: '{name}' has the value of '{first_name}'. Correct one.")
    has_colours = max(names) >= COLOUR_OFFSET
    return names if has_colours else dict(sorted(names.items()))


def _number_in_order(path: str, lines: Sequence[str]) -> NameByValue:
    """Numbers bare names from 1, or from 0 if the first is the background."""
    names = [line for line in lines if line != "__ignore__"]
    first_value = 0 if names and _BACKGROUND_NAME.search(names[0]) else 1
    return {value: require_class_name(name, path) for value, name in enumerate(names, first_value)}


def _parse_with_header(path: str) -> list[_ClassLine]:
    table = find_table(path, [header for headers in _NAME_HEADERS for header in headers])
    if table is None:
        return []
    name_column = table.column(*_NAME_HEADERS)
    if name_column is None:
        return []
    value_columns = _value_columns(table)
    if not value_columns:
        return []
    refuse_totals_or_units(table, table.rows[-1])
    class_lines = []
    for row in table.rows:
        numbers = [row.cells[column] for column in value_columns]
        class_lines.append(_ClassLine(row.where, row.cells[name_column], numbers))
    return class_lines


def _value_columns(table: Table) -> list[int]:
    """Returns the columns of red, green and blue, or else the column of indexes, or none."""
    channels = [table.column(headers) for headers in _CHANNEL_HEADERS]
    index = table.column(*_INDEX_HEADERS)
    columns = [index] if None in channels else channels
    return [column for column in columns if column is not None]


def _parse_without_header(path: str, lines: Sequence[str]) -> list[_ClassLine]:
    """Parses lines of a name and numbers. Returns none for bare names, even `type 1`, `type 2`."""
    class_lines = [_split_line(path, line) for line in lines]
    usual_count = statistics.median_high(len(line.numbers) for line in class_lines)
    if usual_count not in (1, 3):
        return []
    while not class_lines[0].numbers:  # A title, or a header with unknown names.
        del class_lines[0]
    has_repeated_names = len({line.name for line in class_lines}) < len(class_lines)
    if usual_count == 1 and has_repeated_names:
        return []
    for line in class_lines:
        if len(line.numbers) != usual_count:
            expected = "its index" if usual_count == 1 else "its red, green and blue"
            raise UserError(f"{line.where}: give a name and {expected}, as the other lines do.")
    return class_lines


def _split_line(path: str, line: str) -> _ClassLine:
    cells = [cell.strip(' "') for cell in _CELL_SEPARATOR.split(line)]
    numbers = [cell for cell in cells if re.fullmatch(r"\d+(\.0+)?", cell)]
    name = " ".join(cell for cell in cells if cell and cell not in numbers)
    return _ClassLine(f"{path}, at '{line}'", name, numbers)


def _pixel_value(line: _ClassLine) -> int:
    """Returns the line's index or colour, in the form that `masks.pixel_values` gives."""
    limit = _MAX_INDEX if len(line.numbers) == 1 else _MAX_CHANNEL
    try:
        values = [parse_number(text) for text in line.numbers]
        if not all(value.is_integer() and 0 <= value <= limit for value in values):
            raise ValueError(f"it has {', '.join(line.numbers)}")
    except ValueError as cause:
        raise UserError(
            f"{line.where}: {cause}. Give whole numbers from 0 to {limit}, or delete the row."
        ) from None
    if len(set(values)) == 1:  # An index, or a level of grey.
        return int(values[0])
    red, green, blue = map(int, values)
    return COLOUR_OFFSET + (red << 16) + (green << 8) + blue
