"""Parses delimited text as spreadsheets save it: with titles, rows of units, totals and notes.

Both lists of images and tables of any size are read with it.
"""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence

from data_io.base import text
from data_io.base.errors import UserError
from data_io.base.text import normalize_header as normalize_header
from data_io.storage import text_files

DELIMITERS = ",;\t|"
TOTALS_WORD = re.compile(
    r"(grand |sub)?totals?|sum(me)?|gesamt\w*|average|mean|count|итого|合计|合計", re.I
)
UNIT_CELL = re.compile(
    r"|-+|[(\[]?(px|pixels?|[cmµ]?m|%|text|name|string|str|int|float|units?)[)\]]?|[(\[].*[)\]]",
    re.I,
)
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_TWO_LETTERS = re.compile(r"[^\W\d]{2}")
_WORD_THEN_SPACE = re.compile(r"[^\W\d]:? ")
_LINES_TO_TRY = 200  # The delimiter and the header are found from these.
_FOOTER_ROWS = 5  # Only the last rows can be totals or notes.
_MIN_COLUMNS_FOR_NOTES = 3  # In a narrower table, a row with one value is not unusual.
_MAX_TOTALS_WORD_LENGTH = 7
_MAX_REMEMBERED_WORDS = 1000

NumberedRow = tuple[int, list[str]]  # The number of a row's first line, and its cells.
BadRowHandler = Callable[[str, str], None]  # Takes the row's place and the cause.


def parse_rows(
    path: str, lines: Iterable[str], delimiter: str, strict: bool = True
) -> Iterator[NumberedRow]:
    """Yields the rows that are not empty.

    Raises:
        UserError: If the quotes are wrong. Unless `strict`, the rows just end there.
    """
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if strict and reader.line_num > line and _has_swallowed_rows(cells, delimiter):
                raise csv.Error("a quote is not closed, and swallows the next rows")
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise UserError(f"{path}, line {line}: {error}. Check its quotes.") from error


def _has_swallowed_rows(cells: Sequence[str], delimiter: str) -> bool:
    """Returns whether a cell has exactly one row's worth of delimiters for each line break.

    That happens when an unclosed quote runs on to another in the same column of a later row.
    """
    if len(cells) <= 2:
        return False
    delimiters_per_row = len(cells) - 1
    return any(
        "\n" in cell and cell.count(delimiter) == cell.count("\n") * delimiters_per_row
        for cell in cells
    )


def trim_cells(cells: Iterable[str]) -> list[str]:
    """Returns the cells cleaned, and without the empty ones at the end."""
    trimmed = [text.clean_name(cell) for cell in cells]
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return trimmed


class Sheet:
    """A delimited file that is read as a stream. Its header is found by its shape alone.

    Attributes:
        path: Where the file is.
        delimiter: The character between cells.
        header: The names of the columns, as written.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        first_lines = list(itertools.islice(self._lines(), _LINES_TO_TRY))
        self.delimiter, first_rows = _detect_delimiter(path, first_lines)
        self._header_line, self.header = _find_header(path, first_rows)

    def data_rows(self, on_bad_row: BadRowHandler) -> Iterator[NumberedRow]:
        """Yields the rows below the header, each with a cell for every column.

        Rows of units, totals and notes, and rows of the wrong width, go to `on_bad_row` instead.
        """
        rows = self._rows_below_header(on_bad_row)
        # Rows wait here until it is known that they are not among the last.
        pending: collections.deque[NumberedRow] = collections.deque()
        if first_row := next(rows, None):
            line, cells = first_row
            if _is_row_of_units(cells):
                on_bad_row(f"{self.path}, line {line}", "it is a row of units, and no example")
            else:
                pending.append(first_row)

        # If "total" or "mean" also starts a row in the body, it is a value and marks no footer.
        first_words: set[str] = set()
        for row in rows:
            pending.append(row)
            if len(pending) > _FOOTER_ROWS:
                line, cells = pending.popleft()
                word = cells[0]
                could_be_totals = len(word) <= _MAX_TOTALS_WORD_LENGTH and word.isalpha()
                if could_be_totals and len(first_words) < _MAX_REMEMBERED_WORDS:
                    first_words.add(word)
                yield line, cells

        for line, cells in pending:
            if cause := _why_footer(cells, first_words):
                on_bad_row(f"{self.path}, line {line}", cause)
            else:
                yield line, cells

    def _rows_below_header(self, on_bad_row: BadRowHandler) -> Iterator[NumberedRow]:
        width = len(self.header)
        last_name = self.header[-1]
        with contextlib.closing(self._lines()) as lines:
            for line, cells in parse_rows(self.path, lines, self.delimiter):
                if line <= self._header_line:
                    continue
                # The fast path: the row has the right width, and cannot be a repeated header.
                if len(cells) == width and last_name not in cells[-1]:
                    yield line, cells
                    continue
                filled = trim_cells(cell.strip("\ufeff\x1a") for cell in cells)
                if not filled:
                    continue
                if len(filled) > width or len(cells) < width:
                    on_bad_row(f"{self.path}, line {line}", self._describe_wrong_width(len(cells)))
                elif filled != self.header:  # Concatenated files repeat the header.
                    yield line, cells[:width]

    def _lines(self) -> Generator[str, None, None]:
        for _, block in text_files.read_blocks(self.path):
            yield from io.StringIO(block)

    def _describe_wrong_width(self, cell_count: int) -> str:
        width = len(self.header)
        if cell_count > width:
            question = f"does a value hold {self.delimiter!r} without quotes?"
        else:
            question = "is it cut short, or a note?"
        return f"it has {cell_count} values, and the header has {width} ({question})"


def _detect_delimiter(path: str, lines: Sequence[str]) -> tuple[str, list[NumberedRow]]:
    """Returns the delimiter that gives the most rows of one width, and the rows that it gives."""
    # A comma loses a tie, since commas also occur in numbers and in names.
    rows_by_delimiter = {
        delimiter: list(parse_rows(path, lines, delimiter, strict=False))
        for delimiter in reversed(DELIMITERS)
    }

    def rows_of_commonest_width(delimiter: str) -> int:
        widths = (len(cells) for _, cells in rows_by_delimiter[delimiter] if len(cells) > 1)
        return max(collections.Counter(widths).values(), default=0)

    best = max(rows_by_delimiter, key=rows_of_commonest_width)
    return best, rows_by_delimiter[best]


def _find_header(path: str, first_rows: Sequence[NumberedRow]) -> NumberedRow:
    """Returns the first row that is as wide as most, and mostly filled. Rows above are titles."""
    trimmed_rows = [(line, trim_cells(cells)) for line, cells in first_rows]
    rows = [(line, cells) for line, cells in trimmed_rows if cells]
    width_counts = collections.Counter(len(cells) for _, cells in rows)
    usual_width = max(width_counts, key=lambda width: (width_counts[width], width), default=0)
    for line, cells in rows:
        names = list(itertools.dropwhile(lambda cell: not cell, cells))
        is_narrow = len(cells) < usual_width or len(names) < min(2, usual_width)
        is_sparse = names.count("") > len(names) // 4
        if is_narrow or is_sparse:
            continue
        # Years and wavelengths may name columns, but then they rise from left to right.
        numbers = [float(name.replace(",", ".")) for name in names if _NUMBER.fullmatch(name)]
        if numbers != sorted(set(numbers)):
            raise UserError(
                f"{path}, line {line} holds values, and no line above it names each column. Add "
                "such a header."
            )
        return line, cells
    raise UserError(f"{path} has no header. Put the columns' names in its first line.")


def _is_row_of_units(cells: Sequence[str]) -> bool:
    has_digits = re.search(r"\d", "".join(cells))
    return not has_digits and all(UNIT_CELL.fullmatch(cell) for cell in cells)


def _why_footer(cells: Sequence[str], ordinary_words: set[str]) -> str | None:
    """Returns why one of the last rows is a footer rather than an example, if it is."""
    filled = [cell for cell in trim_cells(cells) if cell]
    if not filled:
        return None
    first, *others = filled
    starts_with_totals = TOTALS_WORD.fullmatch(first.rstrip(":")) and first not in ordinary_words
    if starts_with_totals and not any(_TWO_LETTERS.search(cell) for cell in others):
        return "it is a row of totals, and no example"
    if not others and len(cells) >= _MIN_COLUMNS_FOR_NOTES and _WORD_THEN_SPACE.search(first):
        return "it is a note, and no example"
    return None
