"""Finds the delimiter and the header of a delimited file, from its first lines."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from data_io.base.errors import UserError
from data_io.base.numbers import parse_number
from data_io.base.text import clean_name
from data_io.hints import refuse_ambiguity
from data_io.schema import MISSING_VALUE_WORDS

EXTENSIONS = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
DELIMITERS = "|\t;,"  # The first wins a tie, since commas also occur in numbers and in names.
START_SIZE = 1 << 18
_ROWS_TO_TRY = 200
_YEARS = range(1900, 2100)


class Header(NamedTuple):
    """How a file is divided. `names` are as written, and the rows start at `first_row_line`."""

    delimiter: str
    names: list[str]
    first_row_line: int


class StartRow(NamedTuple):
    """One of a file's first rows, which ends before `next_line`. `cells` are trimmed."""

    line: int
    next_line: int
    cells: list[str]
    width: int  # With the empty cells at its end.


def trim_cells(cells: Iterable[str]) -> list[str]:
    """Returns the cells cleaned, and without the empty ones at the end."""
    trimmed = [clean_name(cell) for cell in cells]
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return trimmed


def split_start(text: str) -> tuple[str, list[StartRow]]:
    """Returns the delimiter that gives the most rows of one width, and those that are not empty."""
    is_from_r = re.match(r'"[^"\n]*" "', text)  # R's write.table puts spaces between quoted names.
    rows_by_delimiter = {mark: _split(text, mark) for mark in (" " if is_from_r else DELIMITERS)}

    def rows_of_commonest_width(delimiter: str) -> int:
        widths = (row.width for row in rows_by_delimiter[delimiter] if row.width > 1)
        return max(collections.Counter(widths).values(), default=0)

    delimiter = max(rows_by_delimiter, key=rows_of_commonest_width)
    rows = [row._replace(cells=trim_cells(row.cells)) for row in rows_by_delimiter[delimiter]]
    return delimiter, [row for row in rows if row.cells]


def _split(text: str, delimiter: str) -> list[StartRow]:
    """Splits rows of any width, such as titles, which pyarrow cannot."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows: list[StartRow] = []
    with contextlib.suppress(csv.Error):  # A fault is reported when the rows are read.
        for cells in itertools.islice(reader, _ROWS_TO_TRY):
            line = rows[-1].next_line if rows else 1
            rows.append(StartRow(line, reader.line_num + 1, cells, len(cells)))
    return rows


def find_header(path: str, text: str) -> Header:
    """Returns the first row that is as wide as most, and mostly filled. Rows above are titles.

    Args:
        path: The file, for messages.
        text: Its first lines.

    Raises:
        UserError: If there is no such row, or it is like the rows below it.
    """
    delimiter, rows = split_start(text)
    width_counts = collections.Counter(len(row.cells) for row in rows)
    usual_width = max(width_counts, key=lambda width: (width_counts[width], width), default=0)
    for index, row in enumerate(rows):
        below = rows[index + 1 :]
        names = list(itertools.dropwhile(lambda cell: not cell, row.cells))
        # One name beside an empty cell is a title, unless values follow, as for a pandas Series.
        is_series = usual_width == 2 and below and _numbers(below[0].cells)
        is_lone_name = len(names) < min(2, usual_width) and not is_series
        is_narrow = len(row.cells) < usual_width or is_lone_name
        is_sparse = names.count("") > len(names) // 4
        if _lacks_cell_for_row_names(delimiter, row, below):
            return header_at(delimiter, row, below)
        if is_narrow or is_sparse:
            continue
        if value := _value_among_names(row.cells, below):
            refuse_ambiguity(
                f"{path}, line {row.line} holds values, such as '{value}', and no line above it "
                "names each column",
                f"Add a first line with a name for each. If line {row.line} is the header, give "
                "its columns names that are unlike their values",
            )
        return header_at(delimiter, row, below)
    raise UserError(f"{path} has no header. Put the columns' names in its first line.")


def header_at(delimiter: str, row: StartRow, below: Sequence[StartRow]) -> Header:
    """Returns the header that starts at `row`. Two levels of names are joined, as in `price_mean`.

    pandas writes two levels after `agg` or `pivot`, and then a row that names only the index.
    """
    names = row.cells + [""] * (row.width - len(row.cells))
    if _lacks_cell_for_row_names(delimiter, row, below):
        return Header(delimiter, ["", *names], row.next_line)
    if len(below) < 3 or len(below[0].cells) != len(row.cells):
        return Header(delimiter, names, row.next_line)
    second, third = below[:2]
    index_width = len(third.cells)
    names_index = index_width < len(row.cells) and not any(row.cells[1:index_width])
    has_repeats = len(set(row.cells)) < len(row.cells) or not (row.cells[0] or second.cells[0])
    if not (has_repeats or names_index) or not _has_word_above_numbers(second.cells, below[2:]):
        return Header(delimiter, names, row.next_line)
    levels = itertools.zip_longest(names, second.cells)
    names = ["_".join(filter(None, pair)) for pair in levels]
    if names_index:
        return Header(delimiter, third.cells + names[index_width:], third.next_line)
    return Header(delimiter, names, second.next_line)


def _lacks_cell_for_row_names(delimiter: str, row: StartRow, below: Sequence[StartRow]) -> bool:
    """Returns whether `row` is a header of R's write.table, above rows that start with a name."""
    if row.line > 1 or row.width < 2 or delimiter == ",":  # There, decimal commas add cells too.
        return False
    below = below[:-1]  # The last may be cut short.
    if len({other.cells[0] for other in below}) < max(2, len(below)):
        return False
    are_one_wider = all(other.width == row.width + 1 for other in below)
    is_title = not (_numbers(below[0].cells[:1]) or _value_among_names(below[0].cells, below[1:]))
    return are_one_wider and len(below[0].cells) > row.width and not is_title


def _value_among_names(names: Sequence[str], below: Sequence[StartRow]) -> str | None:
    """Returns a cell which suggests that `names` are a row like the others, if there is one."""
    below = [row for row in below if row.cells != names]  # Joined files repeat the header.
    if _has_word_above_numbers(names, below):
        return None
    numbers: list[float] = []
    numbers_like_column = []
    for position, name in enumerate(names):
        cells = _column(below, position)
        if not _numbers([name]):
            if _without_digits(name) in map(_without_digits, cells):
                return name
            continue
        numbers += _numbers([name])
        values = _numbers(cells)
        if values and 2 * min(values) - max(values) <= numbers[-1] <= 2 * max(values) - min(values):
            numbers_like_column.append(name)
    # Positions, years and wavelengths may name columns, but then they rise from left to right.
    if numbers != sorted(set(numbers)):
        return next(name for name in names if _numbers([name]))
    if _are_positions_or_years(numbers) or 2 * len(numbers_like_column) < len(numbers):
        return None
    return numbers_like_column[0]


def _are_positions_or_years(numbers: Sequence[float]) -> bool:
    steps = {later - earlier for earlier, later in itertools.pairwise(numbers)}
    are_years = len(numbers) > 1 and all(number in _YEARS for number in numbers)
    return numbers == list(range(len(numbers))) or are_years or (len(numbers) > 2 and steps == {1})


def _has_word_above_numbers(names: Sequence[str], below: Sequence[StartRow]) -> bool:
    for position, name in enumerate(names):
        is_word = re.search(r"[^\W\d]", name) and name.lower() not in MISSING_VALUE_WORDS
        cells = _column(below, position)
        if is_word and not _numbers([name]) and len(_numbers(cells)) > 0.9 * len(cells):
            return True
    return False


def _column(rows: Sequence[StartRow], position: int) -> list[str]:
    """Returns the cells of a column that are not empty."""
    return [cell for row in rows for cell in row.cells[position : position + 1] if cell]


def _numbers(cells: Iterable[str]) -> list[float]:
    numbers = []
    for cell in cells:
        with contextlib.suppress(ValueError):
            numbers.append(parse_number(cell))
    return numbers


def _without_digits(cell: str) -> str:
    """Returns what dates, or ids such as A17 and A18, have in common."""
    return re.sub(r"\d+", "0", cell)
