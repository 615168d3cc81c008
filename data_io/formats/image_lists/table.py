"""Tables that name images, whose header is known by such a column."""

import dataclasses
import io
import re
from collections.abc import Collection, Iterator, Sequence

from data_io.base.errors import UserError, abridged
from data_io.formats.image_lists import json_rows, sheets
from data_io.formats.image_lists.sheets import DELIMITERS, TOTALS, UNIT
from data_io.formats.tree import has_image_name
from data_io.storage.text_files import read_text

_ROWS_BEFORE_HEADER = 50
# The headers that name an image, the most exact first. Spaces, case and punctuation are ignored.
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


@dataclasses.dataclass(frozen=True)
class Row:
    where: str
    cells: list[str]


@dataclasses.dataclass(frozen=True)
class Table:
    path: str
    header: list[str]  # Lower case, with letters and digits only.
    rows: list[Row]
    titles: Sequence[str] = ()  # The header as it is written.

    def without(self, columns: Collection[int | None]) -> "Table":
        """With those columns unnamed, so that none is taken for the labels."""
        header = ["" if nth in columns else name for nth, name in enumerate(self.header)]
        return dataclasses.replace(self, header=header)

    def titled(self, title: str | None) -> int | None:
        return self.column(_as_header([title])) if title and _as_header([title])[0] else None

    def column(self, *choices: Sequence[str]) -> int | None:
        """The column named in the first of `choices` that names any."""
        for names in choices:
            found = [nth for nth, name in enumerate(self.header) if name in names]
            if len(found) > 1:
                both = " and ".join(f"'{self.header[nth]}'" for nth in found)
                raise UserError(f"{self.path}: the columns {both} mean the same. Keep only one.")
            if found:
                return found[0]
        return None


def read_table(path: str, least_columns: int = 2) -> Table:
    """The rows below the header that names an image column. Empty rows are left out."""
    if path.lower().endswith(json_rows.EXTENSIONS):
        return _of_json(path)
    known = [name for names in PATH_HEADERS for name in names]
    if (table := find_table(path, known, least_columns)) is None:
        first = next((line for line in read_text(path).split("\n") if line.strip()), "")
        raise UserError(
            f"{path} has no header with an image column; its first line is {first[:80]!r}. "
            f"Add a header such as 'path,label'. The image column may be called: {abridged(known)}."
        )
    return table


def find_table(path: str, known: Collection[str], least_columns: int = 2) -> Table | None:
    """The rows below a header that has one of the `known` names, if there is one."""
    text = read_text(path)
    if "\0" in text:
        raise UserError(f"{path} is not a text table. Save it as CSV in UTF-8.")
    if not set(DELIMITERS) & set(text):  # Caffe's lists have a space before the label.
        text = re.sub(r"(\.\w{3,4}) +(?=\S)", "\\1\t", text)
    starts = [(x, d) for d in DELIMITERS if (x := _find_start(path, text, d, known, least_columns))]
    if not starts:
        return None
    (first_line, header), delimiter = min(starts, key=lambda s: (s[0][0], -len(s[0][1])))
    rows, titles = [], header
    for line, cells in _rows(path, text, delimiter):
        if line < first_line:
            continue
        if _as_header(cells) == header:  # Joined files repeat the header.
            titles = cells
            continue
        if len(cells) > len(header):
            raise UserError(
                f"{path}, line {line} has {len(cells)} values, and the header has {len(header)}. "
                f"Put quotes around values that hold {delimiter!r}, or name the extra column."
            )
        rows.append(Row(f"{path}, line {line}", cells + [""] * (len(header) - len(cells))))
    if not rows:
        raise UserError(f"{path} has no rows below its header.")
    return Table(path, header, rows, titles)


def _of_json(path: str) -> Table:
    found = list(json_rows.read(path))
    titles = list({key: None for _, cells in found for key in cells})
    rows = [Row(where, [cells.get(key, "") for key in titles]) for where, cells in found]
    if (table := Table(path, _as_header(titles), rows, titles)).column(*PATH_HEADERS) is None:
        raise UserError(f"{path} has no key that names an image. Call it 'path' or 'file_name'.")
    return table


def refuse_as_no_example(table: Table, row: Row) -> None:
    """For a row whose image cannot be found, if a spreadsheet would have it for another purpose."""
    if any(TOTALS.fullmatch(cell.rstrip(":")) for cell in row.cells):
        raise UserError(f"{row.where} is a row of totals, and no example. Delete it.")
    if row is table.rows[0] and all(map(UNIT.fullmatch, row.cells)):
        raise UserError(f"{row.where} is a row of units, and no example. Delete it.")


def _find_start(
    path: str, text: str, delimiter: str, known: Collection[str], least_columns: int
) -> tuple[int, list[str]] | None:
    """The line where the table starts, and its header."""
    head = "\n".join(text.split("\n", _ROWS_BEFORE_HEADER)[:_ROWS_BEFORE_HEADER])
    start = None
    for line, cells in _rows(path, head, delimiter, strict=False):
        if any(map(has_image_name, cells)) and len(cells) > 1:
            return start or ((line, implied) if (implied := _implied_header(cells)) else None)
        # A title row such as "File, labels.csv" may look like a header, so the last one wins.
        if len(cells) >= least_columns and set(header := _as_header(cells)) & set(known):
            start = start if start and start[1] == header else (line, header)
    return start


def _implied_header(cells: Sequence[str]) -> list[str] | None:
    """Of a list without one: a class, or a box as keras-retinanet has it."""
    is_number = [bool(re.fullmatch(r"-?[\d.]+", cell)) for cell in cells]
    if has_image_name(cells[0]) and is_number[1:] == [True] * 4 + [False]:
        return ["path", "xmin", "ymin", "xmax", "ymax", "label"]
    return ["path", "label"] if has_image_name(cells[0]) and len(cells) == 2 else None


def _rows(
    path: str, text: str, delimiter: str, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    for line, raw in sheets.rows(path, io.StringIO(text), delimiter, strict):
        cells = sheets.trimmed(raw)
        if strict and any("\n" in cell and has_image_name(_first_word(cell)) for cell in cells):
            raise UserError(
                f"{path}, line {line}: a quote is not closed, and swallows the next rows. Check "
                "its quotes."
            )
        if cells:
            yield line, cells


def _first_word(cell: str) -> str:
    """The start of a cell's second line."""
    return re.split(f"[{DELIMITERS}]", cell.split("\n")[1])[0].strip()


def _as_header(cells: Sequence[str]) -> list[str]:
    return list(map(sheets.folded, cells))
