"""Finds the delimiter and the header of a delimited file, from its first lines."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.base.numbers import parse_number
from data_io.base.text import clean_name
from data_io.hints import refuse_ambiguity
from data_io.schema import MISSING_VALUE_WORDS

EXTENSIONS = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
DELIMITERS = "|\t;,"  # The first wins a tie, since commas also occur in numbers and in names.
START_SIZE = 1 << 18
_ROWS_TO_TRY = 200
_MAX_PREAMBLE_ROWS = 30
_MIN_CELLS_FOR_CATEGORIES = 10
_TRAITS = (r"\d", " ", "[A-Z]", r"[^\w ]")  # What the values of a column of text may all have.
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
    first, *others = text.split("\n", _ROWS_TO_TRY)[:-1] or [""]
    is_even = delimiter == "\t" and all(line.count("\t") == first.count("\t") for line in others)
    quotechar = None if is_even and '"' not in first else '"'  # There, quotes may be just text.
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, quotechar=quotechar, skipinitialspace=True
    )
    rows: list[StartRow] = []
    with contextlib.suppress(csv.Error):  # A fault is reported when the rows are read.
        for cells in itertools.islice(reader, _ROWS_TO_TRY):
            line = rows[-1].next_line if rows else 1
            rows.append(StartRow(line, reader.line_num + 1, cells, len(cells)))
    return rows


def find_header(path: str, text: str) -> Header:
    """Returns the first row that is as wide as most, and mostly filled. Rows above are titles.

    Raises:
        UserError: If there is no such row, or it is like the rows below it.
    """
    delimiter, rows = split_start(text)
    rows = _drop_preamble(path, rows)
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


def _drop_preamble(path: str, rows: list[StartRow]) -> list[StartRow]:
    """Drops comments, and pairs of a key and a value, which may be as wide as the header."""
    for index, row in enumerate(rows[1:_MAX_PREAMBLE_ROWS], 1):
        above, below = rows[:index], rows[index + 1 :]
        are_comments = all(re.match("#[# ]", other.cells[0]) for other in above)
        are_pairs = len(row.cells) == max(len(set(other.cells) - {""}) for other in above) == 2
        are_names = all(re.match(r"[^\W\d]", cell) for cell in row.cells)
        is_new = len(set(row.cells)) == len(row.cells) and row.cells != rows[0].cells
        if not (are_names and is_new and (are_comments or are_pairs)):
            continue
        are_unlike = _are_unlike(row.cells, below)
        if are_comments:
            # NumPy writes the header itself as a comment.
            is_header = len(above[-1].cells) != len(row.cells) or any(are_unlike)
            return rows[index:] if is_header and not _value_among_names(row.cells, below) else rows
        is_set_off = row.line > above[-1].next_line or above[-1].cells[0].endswith(":")
        is_set_off &= all(a.next_line == b.line for a, b in itertools.pairwise([row, *below]))
        has_numbers = _has_word_above_numbers(row.cells, below)
        if is_set_off and (has_numbers or all(are_unlike)):
            say(f"{path}: the header is line {row.line}, and the lines above it are skipped.")
            return rows[index:]
        if has_numbers and all(are_unlike):
            refuse_ambiguity(
                f"{path}: line {row.line} seems to name the columns, and other rows precede it",
                "If it is the header, delete the lines above it. If not, correct or delete it",
            )
    return rows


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
    has_index = names_index or not (row.cells[0] or second.cells[0])
    # Without an index, only a name that is repeated above numbers shows a second level.
    lower_names = [
        lower if has_index or row.cells.count(upper) > 1 else ""
        for upper, lower in zip(row.cells, second.cells, strict=True)
    ]
    if _numbers(second.cells) or not _has_word_above_numbers(lower_names, below[2:]):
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
    unlike_count = sum(_are_unlike(names, below))
    below = [row for row in below if row.cells != names]  # Joined files repeat the header.
    if _has_word_above_numbers(names, below):
        return None
    numbers = _numbers(names)
    texts_like_column = []
    numbers_like_column = []
    for position, name in enumerate(names):
        cells = _column(below, position)
        if not _numbers([name]):
            if _without_digits(name) in map(_without_digits, cells):
                texts_like_column.append(name)
        elif values := _numbers(cells):
            spread = max(values) - min(values)
            if min(values) - spread <= parse_number(name) <= max(values) + spread:
                numbers_like_column.append(name)
    # A column may be named for one of its classes, if the other names show that this is a header.
    if len(texts_like_column) > unlike_count or re.search(r"\d", "".join(texts_like_column)):
        return texts_like_column[0]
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


def _are_unlike(names: Sequence[str], below: Sequence[StartRow]) -> list[bool]:
    return [_is_unlike(name, _column(below, position)) for position, name in enumerate(names)]


def _is_unlike(name: str, cells: Sequence[str]) -> bool:
    """Returns whether a word lacks what nearly all cells have: a trait, or another of its kind."""
    counts = collections.Counter(cells)
    shares = [
        sum(bool(re.search(trait, cell)) for cell in cells)
        for trait in _TRAITS
        if not re.search(trait, name)
    ]
    if name not in counts and len(cells) >= _MIN_CELLS_FOR_CATEGORIES:
        shares.append(sum(count for count in counts.values() if count > 1))
    is_sentence = name.count(" ") > 1
    return _is_word(name) and not is_sentence and max(shares, default=0) > 0.9 * len(cells)


def _is_word(cell: str) -> bool:
    has_letter = re.search(r"[^\W\d]", cell)
    return bool(has_letter and cell.lower() not in MISSING_VALUE_WORDS and not _numbers([cell]))


def _has_word_above_numbers(names: Sequence[str], below: Sequence[StartRow]) -> bool:
    for position, name in enumerate(names):
        cells = _column(below, position)
        if _is_word(name) and len(_numbers(cells)) > 0.9 * len(cells):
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
