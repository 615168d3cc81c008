"""Parses the rows of a delimited file with pyarrow, and sets apart those that are not examples."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from data_io.base.errors import UserError
from data_io.delimited.footers import find_footer
from data_io.delimited.header import Header, trim_cells
from data_io.delimited.quotes import standard_blocks

BadRowHandler = Callable[[str, str], None]  # Takes the row's place and the cause.

_UNIT = re.compile(
    r"-*|[(\[]\D*[)\]]|[$€£¥%]|px|pixels?|[cmµk]?m|[km]?g|°[CF]"
    r"|text|name|string|str|int|float|units?",
    re.I,
)
_PADDING = " \t\xa0\u200b\ufeff\x1a"


class Rows(NamedTuple):
    """Some rows of a file: the line on which each starts, and their cells as text."""

    lines: np.ndarray
    cells: pa.Table

    def drop_rows(self, rows: Sequence[int] | np.ndarray) -> "Rows":
        """Returns all but those rows."""
        if not len(rows):
            return self
        kept = np.delete(np.arange(len(self.lines)), rows)
        return Rows(self.lines[kept], self.cells.take(kept))


def refuse_row(where: str, cause: str) -> None:
    """Raises UserError. It is the `BadRowHandler` of files whose rows cannot be skipped."""
    raise UserError(f"{where} {cause.removeprefix('it ')}. Correct or delete it.")


def read_rows(
    path: str, header: Header, on_bad_row: BadRowHandler, allow_short_rows: bool = False
) -> Iterator[Rows]:
    """Yields the rows below the header in blocks, without empty rows and repeats of the header.

    Args:
        path: The file.
        header: Its header.
        on_bad_row: Is told of each row of units or totals, each note, and each row of the wrong
            width. These are left out too.
        allow_short_rows: Whether a row may end after any cell, as that of an image without boxes.

    Raises:
        UserError: If the file is not text, or its quotes are wrong.
    """

    def report(line: int, cause: str) -> None:
        on_bad_row(f"{path}, line {line}", cause)

    def parse_blocks(report: Callable[[int, str], None]) -> Iterator[Rows]:
        for line, text in standard_blocks(path, header):
            rows, other_widths = _parse(line, text, header)
            rows = rows.drop_rows(_rows_equal_to(rows.cells, [""] * len(header.names)))
            rows = _add_other_widths(rows, other_widths, header, allow_short_rows, report)
            rows = rows.drop_rows(_rows_equal_to(rows.cells, header.names))
            if len(rows.lines):
                yield rows

    def read_all_but_last(count: int) -> Iterator[pa.Table]:
        end_line = rows.lines[-count]
        for block in parse_blocks(report=lambda line, cause: None):
            yield block.cells.filter(block.lines < end_line)

    blocks = itertools.pairwise(itertools.chain(parse_blocks(report), [Rows(np.zeros(0), None)]))
    for index, (rows, following) in enumerate(blocks):
        causes = {}
        if index == 0 and _starts_with_units(rows.cells):
            causes[0] = "it is a row of units, and no example"
        if not len(following.lines):
            causes |= find_footer(rows.cells, read_all_but_last, has_notes=not allow_short_rows)
        for row, cause in causes.items():
            report(rows.lines[row], cause)
        if len(causes) < len(rows.lines):
            yield rows.drop_rows(list(causes))


def _parse(line: int, text: str, header: Header) -> tuple[Rows, dict[int, str]]:
    """Returns the rows that are as wide as the header, and the text of each other by its line."""
    other_widths = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        other_widths[row.number - 1] = row.text
        return "skip"

    content = text.encode()
    names = [str(position) for position in range(len(header.names))]
    cells = pyarrow.csv.read_csv(
        pa.py_buffer(content),
        # Only a single thread numbers the rows that it sets aside.
        pyarrow.csv.ReadOptions(column_names=names, block_size=len(content), use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=header.delimiter, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), check_utf8=False
        ),
    )
    # Each row takes one line, and one more for each line break between its quotes.
    heights = np.ones(len(cells) + len(other_widths), int)
    parsed = np.delete(np.arange(len(heights)), list(other_widths))
    if '"' in text and text.count("\n") > len(heights):
        heights[parsed] += sum(pc.count_substring(column, "\n").to_numpy() for column in cells)
        heights[list(other_widths)] += np.array([x.count("\n") for x in other_widths.values()], int)
    lines = line + heights.cumsum() - heights
    return Rows(lines[parsed], cells), {lines[row]: text for row, text in other_widths.items()}


def _add_other_widths(
    rows: Rows,
    text_by_line: dict[int, str],
    header: Header,
    allow_short_rows: bool,
    report: Callable[[int, str], None],
) -> Rows:
    """Adds the rows that differ from the header only in empty cells at the end. Reports others."""
    if not text_by_line:
        return rows
    width = len(header.names)
    named_width = len(trim_cells(header.names))
    # If the last column can be empty, an empty cell beyond it may have been pushed there.
    can_end_empty = pc.any(pc.equal(rows.cells[named_width - 1], "")).as_py()
    cell_pattern = re.compile(rf'(?:"((?:[^"]|"")*)"|(.*?))[{header.delimiter}]')
    added = {}
    for line, text in text_by_line.items():
        matches = cell_pattern.findall(text + header.delimiter)
        cells = [quoted.replace('""', '"') or plain for quoted, plain in matches]
        filled_width = len(trim_cells(cell.strip(_PADDING) for cell in cells))
        is_long = filled_width > named_width or (len(cells) > width and can_end_empty)
        is_short = len(cells) < named_width and not allow_short_rows
        widths = f"it has {len(cells)} values, and the header has {width}"
        if not filled_width:
            continue
        if is_short:
            report(line, f"{widths} (is it cut short, or a note?)")
        elif is_long and len(cells) > width:
            report(line, f"{widths} (does a value hold {header.delimiter!r} without quotes?)")
        else:
            added[line] = dict(zip(rows.cells.column_names, cells + [""] * width, strict=False))
    lines = np.array([*rows.lines, *added], int)
    table = pa.concat_tables(
        [rows.cells, pa.Table.from_pylist([*added.values()], rows.cells.schema)]
    )
    return Rows(np.sort(lines), table.take(np.argsort(lines)))


def _rows_equal_to(table: pa.Table, cells: Sequence[str]) -> np.ndarray:
    """Returns the indexes of the rows that have those cells. One column usually rules out all."""
    rows = np.arange(len(table))
    for column, cell in zip(table, cells, strict=True):
        candidates = column if len(rows) == len(table) else column.take(rows)
        rows = rows[pc.equal(pc.utf8_trim(candidates, _PADDING), cell).to_numpy()]
        if not len(rows):
            break
    return rows


def _starts_with_units(table: pa.Table) -> bool:
    """Returns whether the first row has only units, and one of them stands above a number."""
    columns = [[cell.strip(_PADDING) for cell in column[:2].to_pylist()] for column in table]
    if len(table) < 2 or not all(_UNIT.fullmatch(first) for first, _ in columns):
        return False
    return any(first.strip("-") and re.match(r"\W?\d", second) for first, second in columns)
