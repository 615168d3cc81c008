"""Loads a small table into memory. Its header is the row that names a known column."""

import dataclasses
import io
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from data_io.base.errors import UserError, abridged
from data_io.formats.image_lists import json_rows, sheets
from data_io.formats.image_lists.sheets import DELIMITERS, NumberedRow, normalize_header
from data_io.formats.tree import has_image_name
from data_io.storage.text_files import read_text

# The headers of a column of images, the most exact first. Spaces, case and punctuation are ignored.
PATH_HEADERS = (
    ("path", "filepath", "imagepath", "imgpath"),
    (
        "filename",
        "file",
        "fname",
        "image",
        "img",
        "imagename",
        "imagefile",
        "imagefilename",
        "filepaths",
        "filenames",
        "images",
        "imgname",
    ),
    ("imageid", "imgid"),
    ("id", "idcode"),
)
ALL_PATH_HEADERS = tuple(name for names in PATH_HEADERS for name in names)
_LINES_TO_TRY = 50  # The header must be among these.


@dataclasses.dataclass(frozen=True)
class Row:
    """A row with a cell for every column. `where` is its file and line, for messages."""

    where: str
    cells: list[str]


@dataclasses.dataclass(frozen=True)
class Table:
    """A table of text cells.

    Attributes:
        path: The file that it was read from.
        header: The names of the columns in lower case, with letters and digits only.
        rows: The rows below the header, except empty ones.
        titles: The names of the columns as they are written.
    """

    path: str
    header: list[str]
    rows: list[Row]
    titles: Sequence[str] = ()

    def column(self, *choices: Sequence[str]) -> int | None:
        """Returns the index of a column by its name, or None if the table has no such column.

        Args:
            *choices: Groups of synonyms, in order of preference.

        Raises:
            UserError: If two columns have names from the same group.
        """
        for synonyms in choices:
            columns = [column for column, name in enumerate(self.header) if name in synonyms]
            if len(columns) > 1:
                names = " and ".join(f"'{self.header[column]}'" for column in columns)
                raise UserError(f"{self.path}: the columns {names} mean the same. Keep only one.")
            if columns:
                return columns[0]
        return None

    def path_column(self) -> int | None:
        """Returns the index of the column that names the images."""
        return self.column(*PATH_HEADERS)

    def column_titled(self, title: str) -> int | None:
        """Returns the index of the column that a user calls `title`."""
        name = normalize_header(title)
        return self.column([name]) if name else None

    def with_unnamed(self, columns: Collection[int | None]) -> "Table":
        """Returns a copy in which `columns` have no name, and so no meaning."""
        header = ["" if column in columns else name for column, name in enumerate(self.header)]
        return dataclasses.replace(self, header=header)


class _TableStart(NamedTuple):
    """The line where a table starts, if it is split at `delimiter`."""

    line: int
    header: list[str]
    delimiter: str


def read_table(path: str, least_columns: int = 2) -> Table:
    """Reads a delimited or JSON file that has a column of images.

    Args:
        path: The file.
        least_columns: A row with fewer cells is not taken for the header.

    Raises:
        UserError: If the file has no column of images, or is malformed.
    """
    if path.lower().endswith(json_rows.EXTENSIONS):
        return _read_json_table(path)
    if table := find_table(path, ALL_PATH_HEADERS, least_columns):
        return table
    first_line = next((line for line in read_text(path).split("\n") if line.strip()), "")
    raise UserError(
        f"{path} has no header with an image column; its first line is {first_line[:80]!r}. Add a "
        "header such as 'path,label'. The image column may be called: "
        f"{abridged(ALL_PATH_HEADERS)}."
    )


def find_table(path: str, known_headers: Collection[str], least_columns: int = 2) -> Table | None:
    """Reads a delimited file below a header that has one of `known_headers`, if it has any.

    Raises:
        UserError: If the file is not text, or the table is empty or malformed.
    """
    text = read_text(path)
    if not set(DELIMITERS) & set(text):  # Caffe's lists have a space before the label.
        text = re.sub(r"(\.\w{3,4}) +(?=\S)", "\\1\t", text)
    starts = []
    for delimiter in DELIMITERS:
        if start := _find_start(path, text, delimiter, known_headers, least_columns):
            starts.append(start)
    if not starts:
        return None
    earliest_and_widest = min(starts, key=lambda start: (start.line, -len(start.header)))
    return _read_from(path, text, earliest_and_widest)


def refuse_totals_or_units(table: Table, row: Row) -> None:
    """Raises UserError if a row that could not be read is a spreadsheet's totals or units."""
    if any(sheets.TOTALS_WORD.fullmatch(cell.rstrip(":")) for cell in row.cells):
        raise UserError(f"{row.where} is a row of totals, and no example. Delete it.")
    if row is table.rows[0] and all(sheets.UNIT_CELL.fullmatch(cell) for cell in row.cells):
        raise UserError(f"{row.where} is a row of units, and no example. Delete it.")


def _read_json_table(path: str) -> Table:
    objects = list(json_rows.read_rows(path))
    titles = list(dict.fromkeys(key for _, cells in objects for key in cells))
    rows = [Row(where, [cells.get(key, "") for key in titles]) for where, cells in objects]
    table = Table(path, _as_header(titles), rows, titles)
    if table.path_column() is None:
        raise UserError(f"{path} has no key that names an image. Call it 'path' or 'file_name'.")
    return table


def _read_from(path: str, text: str, start: _TableStart) -> Table:
    header = start.header
    titles = header
    rows = []
    for line, cells in _parse_rows(path, text, start.delimiter):
        if line < start.line:
            continue
        if _as_header(cells) == header:  # Concatenated files repeat the header.
            titles = cells
            continue
        if len(cells) > len(header):
            raise UserError(
                f"{path}, line {line} has {len(cells)} values, and the header has {len(header)}. "
                f"Put quotes around values that hold {start.delimiter!r}, or name the extra column."
            )
        padding = [""] * (len(header) - len(cells))
        rows.append(Row(f"{path}, line {line}", cells + padding))
    if not rows:
        raise UserError(f"{path} has no rows below its header.")
    return Table(path, header, rows, titles)


def _find_start(
    path: str, text: str, delimiter: str, known_headers: Collection[str], least_columns: int
) -> _TableStart | None:
    """Returns the last header above the first image or, without one, the first image's row."""
    first_lines = "\n".join(text.split("\n", _LINES_TO_TRY)[:_LINES_TO_TRY])
    start = None
    for line, cells in _parse_rows(path, first_lines, delimiter, strict=False):
        if len(cells) > 1 and any(has_image_name(cell) for cell in cells):
            implied = _implied_header(cells)
            if implied and start is None:
                return _TableStart(line, implied, delimiter)
            return start
        # A title row such as "File, labels.csv" may look like a header, so the last one wins.
        header = _as_header(cells)
        is_header = len(cells) >= least_columns and any(name in known_headers for name in header)
        if is_header and (start is None or start.header != header):
            start = _TableStart(line, header, delimiter)
    return start


def _implied_header(cells: Sequence[str]) -> list[str] | None:
    """Returns the header of a list that has none: an image with a class, or with a box."""
    if not has_image_name(cells[0]):
        return None
    are_numbers = [bool(re.fullmatch(r"-?[\d.]+", cell)) for cell in cells[1:]]
    if are_numbers == [True, True, True, True, False]:  # The form of keras-retinanet.
        return ["path", "xmin", "ymin", "xmax", "ymax", "label"]
    return ["path", "label"] if len(cells) == 2 else None


def _parse_rows(path: str, text: str, delimiter: str, strict: bool = True) -> Iterator[NumberedRow]:
    for line, raw_cells in sheets.parse_rows(path, io.StringIO(text), delimiter, strict):
        cells = sheets.trim_cells(raw_cells)
        if strict and any("\n" in cell and _continues_with_image(cell) for cell in cells):
            raise UserError(
                f"{path}, line {line}: a quote is not closed, and swallows the next rows. Check "
                "its quotes."
            )
        if cells:
            yield line, cells


def _continues_with_image(cell: str) -> bool:
    """Returns whether the second line of a cell starts with an image, as a row would."""
    second_line = cell.split("\n")[1]
    return has_image_name(re.split(f"[{DELIMITERS}]", second_line)[0].strip())


def _as_header(cells: Sequence[str]) -> list[str]:
    return [normalize_header(cell) for cell in cells]
