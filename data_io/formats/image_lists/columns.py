"""Finds which columns of a table of images hold the labels, the boxes, the split and the mask."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from data_io.base.errors import UserError, abridged
from data_io.base.numbers import parse_number
from data_io.formats.image_lists.table import ALL_PATH_HEADERS, Row, Table
from data_io.formats.listing import Edges, edges_from_centre
from data_io.hints import refuse_ambiguity

# A column of names is preferred to a column of indexes.
LABEL_HEADERS = (
    ("label", "labels", "class", "classname", "labelname", "category", "target"),
    ("classid", "labelid", "categoryid", "classindex"),
)
SPLIT_HEADERS = ("split", "set", "subset", "partition", "dataset", "usage", "datasets")
MASK_HEADERS = ("mask", "maskpath", "maskfile", "maskfilename", "maskname", "masks", "segmentation")


class _HeaderPair(NamedTuple):
    """The headers of two columns that belong together, one for each axis."""

    x: tuple[str, ...]
    y: tuple[str, ...]


_TOP_LEFT = _HeaderPair(
    ("xmin", "x1", "left", "xtl", "bboxx"), ("ymin", "y1", "top", "ytl", "bboxy")
)
_BOTTOM_RIGHT = _HeaderPair(("xmax", "x2", "right", "xbr"), ("ymax", "y2", "bottom", "ybr"))
_CENTRE = _HeaderPair(
    ("xcenter", "xcentre", "centerx", "centrex", "cx", "xc"),
    ("ycenter", "ycentre", "centery", "centrey", "cy", "yc"),
)
_CORNER_OR_CENTRE = _HeaderPair(("x",), ("y",))
_BOX_SIZE = _HeaderPair(
    ("w", "bboxwidth", "boxwidth", "bboxw"), ("h", "bboxheight", "boxheight", "bboxh")
)
_IMAGE_SIZE = _HeaderPair(("imagewidth", "imgwidth"), ("imageheight", "imgheight"))
_BOX_OR_IMAGE_SIZE = _HeaderPair(("width",), ("height",))
CROWD_HEADERS = ("iscrowd", "crowd", "isgroupof")
_DIFFICULT_HEADERS = ("difficult",)

_LIKE_A_LABEL_HEADER = re.compile(r"label|class|categ|diagnos|^dx$|target|species|breed|defect")
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_TRUE = re.compile(r"1([.,]0+)?|true|yes", re.I)
_FALSE = re.compile(r"0([.,]0+)?|false|no|", re.I)

BoxForm = Literal["two_corners", "corner_and_size", "centre_and_size"]


@dataclasses.dataclass(frozen=True)
class BoxColumns:
    """The indexes of the columns that describe a row's box.

    Attributes:
        coordinates: Four columns, or one that holds a list of four numbers.
        form: What the four numbers are.
        image_size: The columns of the image's width and height, or none.
        crowd: The column that flags a box around a crowd.
        difficult: The column that flags a difficult object.
    """

    coordinates: Sequence[int]
    form: BoxForm
    image_size: Sequence[int]
    crowd: int | None
    difficult: int | None

    @property
    def indexes(self) -> list[int]:
        """All of these columns."""
        flags = [column for column in (self.crowd, self.difficult) if column is not None]
        return [*self.coordinates, *self.image_size, *flags]

    def edges(self, row: Row) -> Edges | None:
        """Returns a row's box, or None for an image without objects. Raises ValueError."""
        cells = [row.cells[column] for column in self.coordinates]
        if len(cells) == 1:
            cells = re.findall(r"[^\s,;()\[\]]+", cells[0])
        if not any(cells):
            return None
        if len(cells) != 4:
            raise ValueError("its box is not four numbers")
        if self.form == "two_corners":
            xmin, ymin, xmax, ymax = map(parse_number, cells)
            return xmin, ymin, xmax, ymax
        x, y, width, height = map(parse_number, cells)
        if self.form == "centre_and_size":
            return edges_from_centre(x, y, width, height)
        return x, y, x + width, y + height


def is_true(row: Row, column: int | None) -> bool:
    """Returns whether the column exists, and the row has 1, true or yes in it."""
    return column is not None and bool(_TRUE.fullmatch(row.cells[column]))


def find_box_columns(table: Table) -> BoxColumns | None:
    """Returns the columns of the table's boxes, if it has any.

    Raises:
        UserError: If the columns are incomplete, or their numbers can be read in two ways.
    """
    located = _find_coordinates(table)
    if located is None:
        return None
    coordinates, form = located
    _refuse_thousands_points(table, coordinates)
    image_size = _find_pair(table, _IMAGE_SIZE) or [
        column for column in _find_pair(table, _BOX_OR_IMAGE_SIZE) if column not in coordinates
    ]
    box_columns = BoxColumns(
        coordinates,
        form,
        image_size,
        crowd=table.column(CROWD_HEADERS),
        difficult=table.column(_DIFFICULT_HEADERS),
    )
    if coordinates[:2] == _find_pair(table, _CORNER_OR_CENTRE):
        return _choose_corner_or_centre(table, box_columns)
    return box_columns


def _find_coordinates(table: Table) -> tuple[list[int], BoxForm] | None:
    bottom_right = _find_pair(table, _BOTTOM_RIGHT)
    size = _find_pair(table, _BOX_SIZE) or _find_pair(table, _BOX_OR_IMAGE_SIZE)
    top_left = _find_pair(table, _TOP_LEFT)
    if top_left and bottom_right:
        return top_left + bottom_right, "two_corners"
    if size:
        centre = _find_pair(table, _CENTRE)
        if point := top_left or centre or _find_pair(table, _CORNER_OR_CENTRE):
            return point + size, "centre_and_size" if point == centre else "corner_and_size"
    list_column = table.column(("bbox",))
    if list_column is not None:
        return [list_column], "corner_and_size"  # As in COCO.
    if any(table.column(headers) is not None for headers in (*_TOP_LEFT, *_BOTTOM_RIGHT)):
        raise UserError(
            f"{table.path}: boxes need the columns xmin, ymin, xmax and ymax, or x, y, w and h."
        )
    return None


def _find_pair(table: Table, headers: _HeaderPair) -> list[int]:
    """Returns both columns, or an empty list unless the table has both."""
    x = table.column(headers.x)
    y = table.column(headers.y)
    return [] if x is None or y is None else [x, y]


def _choose_corner_or_centre(table: Table, as_corner: BoxColumns) -> BoxColumns:
    """Decides what the columns x and y are.

    In pixels they are a corner. In fractions they are as often a centre, as in YOLO, so the form
    that keeps every box inside its image is taken.
    """
    _, largest = _edge_range(table, as_corner)
    are_fractions = 0 < largest <= 2
    if not are_fractions:
        return as_corner
    fitting = []
    for candidate in (as_corner, dataclasses.replace(as_corner, form="centre_and_size")):
        smallest, largest = _edge_range(table, candidate)
        if smallest > -0.01 and largest < 1.01:
            fitting.append(candidate)
    if len(fitting) != 1:
        raise UserError(
            f"{table.path}: the columns x and y could be a box's corner or its centre. Name them "
            "xmin and ymin, or x_center and y_center."
        )
    return fitting[0]


def _edge_range(table: Table, box_columns: BoxColumns) -> tuple[float, float]:
    """Returns the smallest and the largest of zero and the edges of all boxes."""
    edges = [0.0]
    for row in table.rows:
        with contextlib.suppress(ValueError):  # Reading the row reports it.
            edges += box_columns.edges(row) or ()
    return min(edges), max(edges)


def _refuse_thousands_points(table: Table, columns: list[int]) -> None:
    """Refuses numbers like 1.491 beside whole ones, unless a cell shows that points are decimal."""
    cells = [(row, row.cells[column]) for row in table.rows for column in columns]
    with_point = [(row, cell) for row, cell in cells if "." in cell]
    if not with_point or not all(_MAYBE_THOUSANDS.fullmatch(cell) for _, cell in with_point):
        return
    if any(cell and "." not in cell for _, cell in cells):
        row, cell = with_point[0]
        raise UserError(
            f"{row.where}: '{cell}' could have a decimal or a thousands point. Save the numbers "
            "without thousands separators, or all with decimals."
        )


def has_label_column(table: Table) -> bool:
    """Returns whether a column has one of the usual names for labels."""
    return table.column(*LABEL_HEADERS) is not None


def may_have_labels(table: Table) -> bool:
    """Returns whether a table seems to annotate its images, rather than only list them."""
    return has_header_like_labels(table) or has_readable_labels(table)


def has_header_like_labels(table: Table) -> bool:
    """Returns whether a column is named for masks, or somewhat as labels are."""
    return any(name in MASK_HEADERS or _LIKE_A_LABEL_HEADER.search(name) for name in table.header)


def has_readable_labels(table: Table) -> bool:
    """Returns whether a table has boxes, or classes that `find_label_columns` can find."""
    remaining = remaining_columns(table)
    return (
        has_label_column(table)
        or len(remaining) == 1
        or find_box_columns(table) is not None
        or _are_one_hot(table, remaining)
    )


def remaining_columns(table: Table, taken: Sequence[int] = ()) -> list[int]:
    """Returns the named columns other than the image's, the split's and those in `taken`."""
    known = {*ALL_PATH_HEADERS, *SPLIT_HEADERS, ""}
    return [
        column
        for column, name in enumerate(table.header)
        if name not in known and column not in taken
    ]


def _are_one_hot(table: Table, columns: Sequence[int]) -> bool:
    """Returns whether there are several `columns`, and they hold nothing but yes and no."""
    cells = (row.cells[column] for row in table.rows for column in columns)
    return len(columns) > 1 and all(
        _TRUE.fullmatch(cell) or _FALSE.fullmatch(cell) for cell in cells
    )


def find_label_columns(table: Table, boxes: BoxColumns | None = None) -> list[int]:
    """Returns the column with a usual name for labels, or the only one left, or one-hot columns.

    Boxes may have none.

    Raises:
        UserError: If it is not clear which column holds the labels.
    """
    label_column = table.column(*LABEL_HEADERS)
    if label_column is not None:
        return [label_column]
    remaining = remaining_columns(table, boxes.indexes if boxes else ())
    titles = abridged(table.titles[column] for column in remaining)
    problem = f"{table.path}: cannot tell which column holds the class (candidates: {titles})"
    if boxes and (not remaining or len(boxes.coordinates) == 1):
        if any(_LIKE_A_LABEL_HEADER.search(table.header[column]) for column in remaining):
            refuse_ambiguity(problem, "Name it 'label'")
        return []
    if len(remaining) != 1 and (boxes or not _are_one_hot(table, remaining)):
        raise UserError(f"{problem}. Name it 'label'.")
    return remaining
