"""Loads a small table into memory. Its header is the row that names a known column."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from data_io.base.errors import UserError, abridged
from data_io.base.text import clean_name, normalize_header
from data_io.delimited.header import (
    START_SIZE,
    Header,
    StartRow,
    header_at,
    split_start,
    trim_cells,
)
from data_io.delimited.rows import read_rows, refuse_row
from data_io.formats.image_lists import json_rows
from data_io.formats.tree import has_image_name
from data_io.storage.text_files import read_start

ID_HEADERS = ("id", "idcode")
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
    ID_HEADERS,
)
ALL_PATH_HEADERS = tuple(name for names in PATH_HEADERS for name in names)
_CAFFE_ROW = re.compile(r"(.+?\.\w{3,4}) +(.+)")  # A path, a space and a label.


class Row(NamedTuple):
    """A row with a cell for every column. `where` is its file and line, for messages."""

    where: str
    cells: list[str]


@dataclasses.dataclass(frozen=True)
class Table:
    """A table of text cells.

    Attributes:
        path: The file that it was read from.
        header: The names of the columns in lower case, with letters and digits only.
        titles: The names of the columns as they are written.
        load_rows: Returns the rows.
    """

    path: str
    header: list[str]
    titles: Sequence[str]
    load_rows: Callable[[], list[Row]]

    @property
    def rows(self) -> list[Row]:
        """The rows that are not empty. They are read, or refused, when they are first needed."""
        return self.load_rows()

    def column(self, *choices: Sequence[str]) -> int | None:
        """Returns the index of the column named in the first of these groups of synonyms, if any.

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


def read_table(path: str, least_columns: int = 2) -> Table:
    """Reads a delimited or JSON file whose header has `least_columns`, with one for images.

    Raises:
        UserError: If the file has no column of images.
    """
    if path.lower().endswith(json_rows.EXTENSIONS):
        return _read_json_table(path)
    if table := find_table(path, ALL_PATH_HEADERS, least_columns):
        return table
    first_line = next((line for line in read_start(path).split("\n") if line.strip()), "")
    raise UserError(
        f"{path} has no header with an image column; its first line is {first_line[:80]!r}. Add a "
        "header such as 'path,label'. The image column may be called: "
        f"{abridged(ALL_PATH_HEADERS)}."
    )


def find_table(path: str, known_headers: Collection[str], least_columns: int = 2) -> Table | None:
    """Opens a delimited file whose header has one of `known_headers`, or that needs no header."""
    delimiter, rows = split_start(read_start(path, START_SIZE))
    above_images = list(itertools.takewhile(lambda row: not _lists_an_image(row.cells), rows))
    names = [[normalize_header(cell) for cell in row.cells] for row in above_images]
    known = [row for row in names if len(row) >= least_columns and set(row) & set(known_headers)]
    if known:
        index = names.index(known[-1])  # A title such as "File, labels.csv" may look like a header.
        header = header_at(delimiter, rows[index], rows[index + 1 :])
        header = header._replace(names=trim_cells(header.names))
        return _table(path, header.names, lambda: _read_rows(path, header))
    if len(above_images) == len(rows):
        return None
    return _table_without_header(path, delimiter, rows[len(above_images)])


def _lists_an_image(cells: Sequence[str]) -> bool:
    """Returns whether a row has an image and something beside it."""
    if len(cells) > 1:
        return any(map(has_image_name, cells))
    return has_image_name(_split_at_space(cells[0])[0]) and not has_image_name(cells[0])


def _split_at_space(line: str) -> list[str]:
    match = _CAFFE_ROW.fullmatch(line)
    return list(match.groups()) if match else [line, ""]


def _table_without_header(path: str, delimiter: str, first: StartRow) -> Table | None:
    """Returns a list whose rows are an image with its class, or with a box and its class."""
    are_numbers = [bool(re.fullmatch(r"-?[\d.]+", cell)) for cell in first.cells[1:]]
    names = ["path", "label"]
    if len(first.cells) == 1:
        header = Header(delimiter, ["path"], first.line)
        return _table(
            path,
            names,
            lambda: [
                Row(where, _split_at_space(line)) for where, (line,) in _read_rows(path, header)
            ],
        )
    if are_numbers == [True, True, True, True, False]:  # The form of keras-retinanet.
        names = ["path", "xmin", "ymin", "xmax", "ymax", "label"]
    if len(first.cells) != len(names) or not has_image_name(first.cells[0]):
        return None
    return _table(path, names, lambda: _read_rows(path, Header(delimiter, names, first.line)))


def _table(path: str, titles: Sequence[str], load_rows: Callable[[], list[Row]]) -> Table:
    return Table(path, list(map(normalize_header, titles)), titles, functools.cache(load_rows))


def _read_json_table(path: str) -> Table:
    objects = list(json_rows.read_rows(path))
    titles = list(dict.fromkeys(key for _, cells in objects for key in cells))
    rows = [Row(where, [cells.get(key, "") for key in titles]) for where, cells in objects]
    table = _table(path, titles, lambda: rows)
    if table.path_column() is None:
        raise UserError(f"{path} has no key that names an image. Call it 'path' or 'file_name'.")
    return table


def _read_rows(path: str, header: Header) -> list[Row]:
    rows = []
    for lines, cells in read_rows(path, header, refuse_row, allow_short_rows=True):
        columns = (map(clean_name, column.to_pylist()) for column in cells)
        numbered = zip(lines.tolist(), *columns, strict=True)
        rows += [Row(f"{path}, line {line}", row) for line, *row in numbered]
    if not rows:
        raise UserError(f"{path} has no rows below its header.")
    return rows
