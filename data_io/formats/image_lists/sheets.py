"""Delimited text as spreadsheets save it, for lists of images and for tables of any size."""

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from data_io.base import text
from data_io.base.errors import UserError
from data_io.storage import text_files

DELIMITERS = ",;\t|"
TOTALS = re.compile(
    r"(grand |sub)?totals?|sum(me)?|gesamt\w*|average|mean|count|итого|合计|合計", re.I
)
UNIT = re.compile(
    r"|-+|[(\[]?(px|pixels?|[cmµ]?m|%|text|name|string|str|int|float|units?)[)\]]?|[(\[].*[)\]]",
    re.I,
)
_LINES_TO_TELL = 200
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_FOOTER_ROWS, _NOTE_COLUMNS = 5, 3

Line = tuple[int, list[str]]  # Its number, and its cells.
OnBad = Callable[[str, str], None]  # Takes the place and the cause.


def rows(path: str, lines: Iterable[str], delimiter: str, strict: bool = True) -> Iterator[Line]:
    """Those that are not empty. Unless `strict`, they end quietly at a fault."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if strict and reader.line_num > line and _holds_rows(cells, delimiter):
                raise csv.Error("a quote is not closed, and swallows the next rows")
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise UserError(f"{path}, line {line}: {error}. Check its quotes.") from error


def _holds_rows(cells: Sequence[str], delimiter: str) -> bool:
    """From a quote to another in the same column of a later row, there lie whole rows."""
    spans = ((cell.count(delimiter), cell.count("\n")) for cell in cells)
    return len(cells) > 2 and any(found == n * (len(cells) - 1) > 0 for found, n in spans)


def trimmed(cells: Iterable[str]) -> list[str]:
    found = list(map(text.clean, cells))
    while found and not found[-1]:
        found.pop()
    return found


def folded(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


class Sheet:
    """A table whose header is known by its shape alone. It is read as a stream."""

    def __init__(self, path: str) -> None:
        self.path, self._encoding = path, text_files.encoding_of(path)
        with text_files.lines_of(path, self._encoding) as lines:
            head = list(itertools.islice(lines, _LINES_TO_TELL))
        if any("\0" in line for line in head):
            raise UserError(f"{path} is not a text table. Save it as CSV in UTF-8.")
        readings = {x: list(rows(path, head, x, strict=False)) for x in reversed(DELIMITERS)}
        # Commas come last, since they also stand in numbers and in names.
        self.delimiter = max(readings, key=lambda x: _rows_alike(readings[x]))
        start = [(line, x) for line, cells in readings[self.delimiter] if (x := trimmed(cells))]
        self._header_line, self.header = _header(path, start)

    def body(self, on_bad: OnBad) -> Iterator[Line]:
        """The rows below the header, each with a cell for every column."""
        last: collections.deque[Line] = collections.deque()
        firsts: set[str] = set()  # Words for totals that are plainly values here.
        below = self._below_the_header(on_bad)
        for line, cells in itertools.islice(below, 1):
            if all(map(UNIT.fullmatch, cells)) and not re.search(r"\d", "".join(cells)):
                on_bad(f"{self.path}, line {line}", "it is a row of units, and no example")
            else:
                last.append((line, cells))
        for row in below:
            last.append(row)
            if len(last) > _FOOTER_ROWS:
                if len(word := last[0][1][0]) < 8 and word.isalpha() and len(firsts) < 1000:
                    firsts.add(word)
                yield last.popleft()
        for line, cells in last:
            if cause := _as_a_footer(cells, firsts):
                on_bad(f"{self.path}, line {line}", cause)
            else:
                yield line, cells

    def _below_the_header(self, on_bad: OnBad) -> Iterator[Line]:
        width, last_name = len(self.header), self.header[-1]
        with text_files.lines_of(self.path, self._encoding) as lines:
            for line, cells in rows(self.path, lines, self.delimiter):
                if line <= self._header_line:
                    continue
                if len(cells) == width and last_name not in cells[-1]:  # As nearly all are.
                    yield line, cells
                elif not (filled := trimmed(x.strip("\ufeff\x1a") for x in cells)):
                    continue
                elif len(filled) > width or len(cells) < width:
                    on_bad(f"{self.path}, line {line}", self._misfit(len(cells)))
                elif filled != self.header:  # Joined files repeat it.
                    yield line, cells[:width]

    def _misfit(self, count: int) -> str:
        width = len(self.header)
        cause = "is it cut short, or a note?"
        if count > width:
            cause = f"does a value hold {self.delimiter!r} without quotes?"
        return f"it has {count} values, and the header has {width} ({cause})"


def _rows_alike(lines: Sequence[Line]) -> int:
    widths = collections.Counter(len(cells) for _, cells in lines if len(cells) > 1)
    return max(widths.values(), default=0)


def _header(path: str, start: Sequence[Line]) -> Line:
    """The first row that is as wide as most, and full. What stands above it is a title."""
    widths = collections.Counter(len(cells) for _, cells in start)
    usual = max(widths, key=lambda width: (widths[width], width), default=0)
    for line, cells in start:
        names = list(itertools.dropwhile(lambda cell: not cell, cells))
        if len(cells) < usual or names.count("") > len(names) // 4 or len(names) < min(2, usual):
            continue
        # Years and wavelengths may name columns, but they rise.
        numbers = [float(x.replace(",", ".")) for x in names if _NUMBER.fullmatch(x)]
        if numbers != sorted(set(numbers)):
            raise UserError(
                f"{path}, line {line} holds values, and no line above it names each column. Add "
                "such a header."
            )
        return line, cells
    raise UserError(f"{path} has no header. Put the columns' names in its first line.")


def _as_a_footer(cells: Sequence[str], usual_words: set[str]) -> str | None:
    first, *others = [cell for cell in trimmed(cells) if cell] or [""]
    has_only_figures = not any(re.search(r"[^\W\d]{2}", cell) for cell in others)
    if TOTALS.fullmatch(first.rstrip(":")) and has_only_figures and first not in usual_words:
        return "it is a row of totals, and no example"
    if not others and len(cells) >= _NOTE_COLUMNS and re.search(r"[^\W\d]:? ", first):
        return "it is a note, and no example"
    return None
