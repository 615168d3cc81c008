"""Reads the files that name the values in masks, such as classes.txt and class_dict.csv."""

import re
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from data_io.base.errors import UserError
from data_io.base.numbers import parse_number
from data_io.formats.image_lists.table import find_table
from data_io.formats.listing import require_class_name
from data_io.formats.segmentation.mask_statistics import ValueCounts
from data_io.formats.segmentation.masks import COLOUR_OFFSET
from data_io.sources.tfrecord.classes.class_files import LIKE_BACKGROUND
from data_io.storage.text_files import read_names

NameByValues = dict[range, str]

BACKGROUND = "background"
IGNORED_NAMES = ("void", "ignore", "ignored", "__ignore__")

_NAME_HEADERS = (("name", "classname", "classnames", "labelname"), ("class", "label", "category"))
_CHANNEL_HEADERS = (("r", "red"), ("g", "green"), ("b", "blue"))
_INDEX_HEADERS = (("pixelvalue", "value"), ("index", "id", "classid", "labelid"))
_CELL_SEPARATOR = re.compile(r"[,;:=\t|]|(?<=\d) +| +(?=-?\d+\b)")
_HEX_COLOUR = re.compile(r"#([0-9a-f]{6})\b", re.I)
_RANGE = re.compile(r"(\d+)-(\d+)")
_MAX_CHANNEL = 255


class _ClassLine(NamedTuple):
    where: str
    name: str
    numbers: Sequence[str]  # An index, a range of them, or red, green and blue.


def read_classes(
    path: str, counts: ValueCounts, prefers_indexes: bool
) -> tuple[list[str], NameByValues]:
    """Returns the names in a list of classes, and the pixel values that it states for them, if any.

    Indexes are returned in rising order, and colours in the file's order.

    Args:
        path: A file whose lines have a name alone, or with an index, a range or a colour.
        counts: Those of the masks. Their own palettes turn colours into indexes.
        prefers_indexes: Whether to take the indexes from a table that has colours too.

    Raises:
        UserError: If the file is empty, a line is malformed, or two classes have the same value.
    """
    lines = [line for line in read_names(path, skip_comments=True) if re.search(r"\w", line)]
    if not lines:
        raise UserError(f"{path} names no class. Fill it in, or delete it.")
    class_lines = _parse_with_header(path, prefers_indexes) or _parse_without_header(path, lines)
    if not class_lines:
        return [require_class_name(line, path) for line in lines if line != "__ignore__"], {}

    index_by_colour = dict(zip(counts.colour.tolist(), counts.value.tolist(), strict=True))
    stated: NameByValues = {}
    for line in class_lines:
        name = require_class_name(line.name, line.where)
        values = _pixel_values(line, index_by_colour)
        for earlier, other in stated.items():
            if other != name and (values[0] in earlier or earlier[0] in values):
                raise UserError(f"{line.where}: '{name}' has the value of '{other}'. Correct one.")
        stated[values] = name
    if len(class_lines[0].numbers) == 1:
        stated = dict(sorted(stated.items(), key=lambda entry: entry[0].start))
    return list(dict.fromkeys(stated.values())), stated


def numbered(names: Iterable[str], values: Iterable[int]) -> NameByValues:
    """Gives each name the value at its position. Any further values are left over."""
    return {range(value, value + 1): name for name, value in zip(names, values, strict=False)}


def covers(name_by_values: NameByValues, values: Iterable[int]) -> bool:
    """Returns whether each of `values` has a name."""
    return all(any(value in named for named in name_by_values) for value in values)


def is_background(name: str) -> bool:
    """Returns whether a class is named like a background."""
    return bool(LIKE_BACKGROUND.search(name))


def number_in_order(names: Sequence[str], values: Sequence[int]) -> NameByValues:
    """Gives bare names the masks' sorted values. Returns none unless just one numbering fits."""
    has_background = any(map(is_background, names))
    if not has_background and 0 not in values:
        return {}
    # The list may leave out the background, and the masks may lack some of its classes.
    name_lists = [names] if has_background else [names, [BACKGROUND, *names]]
    as_indexes = [listed for listed in name_lists if set(values) <= set(range(len(listed)))]
    if len(as_indexes) == 1:
        return numbered(as_indexes[0], range(len(names) + 1))
    has_order = max(values, default=0) < COLOUR_OFFSET
    as_many = [listed for listed in name_lists if len(listed) == len(values)]
    return numbered(as_many[0], values) if has_order and as_many else {}


def _parse_with_header(path: str, prefers_indexes: bool) -> list[_ClassLine]:
    table = find_table(path, [header for headers in _NAME_HEADERS for header in headers])
    if table is None:
        return []
    name_column = table.column(*_NAME_HEADERS)
    if name_column is None:
        return []
    colour = [table.column(headers) for headers in _CHANNEL_HEADERS]
    index = [table.column(*_INDEX_HEADERS)]
    takes_index = None in colour or (prefers_indexes and None not in index)
    columns = [column for column in (index if takes_index else colour) if column is not None]
    if not columns:
        return []
    return [
        _ClassLine(row.where, row.cells[name_column], [row.cells[column] for column in columns])
        for row in table.rows
    ]


def _parse_without_header(path: str, lines: Sequence[str]) -> list[_ClassLine]:
    """Parses lines of a name and numbers. Returns none for bare names, even `type 1`, `type 2`."""
    class_lines = [_split_line(path, line) for line in lines]
    usual_count = statistics.median_high(len(line.numbers) for line in class_lines)
    if usual_count not in (1, 3):
        return []
    while not class_lines[0].numbers:  # A title, or a header with unknown names.
        del class_lines[0]
    has_repeated_names = len({line.name for line in class_lines}) < len(class_lines)
    if usual_count == 1 and has_repeated_names and re.search(r"[^\W\d] \d+$", lines[-1]):
        return []
    for line in class_lines:
        if len(line.numbers) != usual_count:
            expected = "its index" if usual_count == 1 else "its red, green and blue"
            raise UserError(f"{line.where}: give a name and {expected}, as the other lines do.")
    return class_lines


def _split_line(path: str, line: str) -> _ClassLine:
    text = _HEX_COLOUR.sub(lambda colour: ",{},{},{},".format(*bytes.fromhex(colour[1])), line)
    cells = [cell.strip(' "') for cell in _CELL_SEPARATOR.split(text)]
    numbers = [cell for cell in cells if re.fullmatch(r"-?\d+(\.0+)?|\d+-\d+", cell)]
    name = " ".join(cell for cell in cells if cell and cell not in numbers)
    return _ClassLine(f"{path}, at '{line}'", name, numbers)


def _pixel_values(line: _ClassLine, index_by_colour: dict[int, int]) -> range:
    """Returns the line's indexes or colour, in the form that `masks.pixel_values` gives."""
    is_colour = len(line.numbers) == 3
    ends = _RANGE.fullmatch(line.numbers[0])
    try:
        numbers = [parse_number(text) for text in (ends.groups() if ends else line.numbers)]
        is_in_range = not is_colour or all(0 <= number <= _MAX_CHANNEL for number in numbers)
        if not is_in_range or not all(number.is_integer() for number in numbers):
            raise ValueError(f"it has {', '.join(line.numbers)}")
    except ValueError as cause:
        raise UserError(
            f"{line.where}: {cause}. Give whole numbers, in a colour up to 255, or delete the row."
        ) from None
    if ends or not is_colour:
        return range(int(min(numbers)), int(max(numbers)) + 1)
    red, green, blue = map(int, numbers)
    colour = (red << 16) + (green << 8) + blue
    value = index_by_colour.get(colour, red if red == green == blue else COLOUR_OFFSET + colour)
    return range(value, value + 1)
