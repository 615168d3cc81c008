"""What the columns of a table of images mean."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Sequence

from data_io.base.errors import UserError, abridged
from data_io.base.text import number
from data_io.formats.image_lists.table import PATH_HEADERS, Row, Table

Edges = tuple[float, float, float, float]
LABEL_HEADERS = (
    ("label", "labels", "class", "classname", "labelname", "category", "target"),
    ("classid", "labelid", "categoryid", "classindex"),
)
SPLIT_HEADERS = ("split", "set", "subset", "partition", "dataset", "usage", "datasets")
MASK_HEADERS = ("mask", "maskpath", "maskfile", "maskfilename", "maskname", "masks", "segmentation")
_STARTS = ("xmin", "x1", "left", "xtl", "bboxx"), ("ymin", "y1", "top", "ytl", "bboxy")
_ENDS = ("xmax", "x2", "right", "xbr"), ("ymax", "y2", "bottom", "ybr")
_CENTRES = tuple(
    tuple(
        form.format(axis) for form in ("{}center", "{}centre", "center{}", "centre{}", "c{}", "{}c")
    )
    for axis in "xy"
)
_PLAIN = ("x",), ("y",)
_BOX_SIZES = ("w", "bboxwidth", "boxwidth", "bboxw"), ("h", "bboxheight", "boxheight", "bboxh")
_SIZES, _IMAGE_SIZES = (
    (("width",), ("height",)),
    (("imagewidth", "imgwidth"), ("imageheight", "imgheight")),
)
_CROWD_HEADERS, _DIFFICULT_HEADERS = ("iscrowd", "crowd", "isgroupof"), ("difficult",)
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_ONES = re.compile(r"1([.,]0+)?|true|yes", re.I)
_ZEROS = re.compile(r"0([.,]0+)?|false|no|", re.I)


@dataclasses.dataclass(frozen=True)
class BoxColumns:
    values: Sequence[int]  # Four, or one that holds a list of four.
    form: str  # 'corners', or the point that is given with the size: 'corner' or 'centre'.
    image_size: Sequence[int]
    crowd: int | None
    difficult: int | None

    @property
    def taken(self) -> list[int]:
        return [*self.values, *self.image_size, *(x for x in (self.crowd, self.difficult) if x)]

    def edges(self, row: Row) -> Edges | None:
        """None for an image without objects. Raises ValueError."""
        cells = [row.cells[column] for column in self.values]
        if len(cells) == 1:
            cells = re.findall(r"[^\s,;()\[\]]+", cells[0])
        if not any(cells):
            return None
        if len(cells) != 4:
            raise ValueError("its box is not four numbers")
        a, b, c, d = map(number, cells)
        if self.form == "centre":
            return a - c / 2, b - d / 2, a + c / 2, b + d / 2
        return (a, b, c, d) if self.form == "corners" else (a, b, a + c, b + d)


def is_set(row: Row, column: int | None) -> bool:
    return column is not None and bool(_ONES.fullmatch(row.cells[column]))


def box_columns(table: Table) -> BoxColumns | None:
    def pair(names: Sequence[Sequence[str]]) -> list[int]:
        found = [column for one in names if (column := table.column(one)) is not None]
        return found if len(found) == 2 else []

    ends, sizes = pair(_ENDS), pair(_BOX_SIZES) or pair(_SIZES)
    if pair(_STARTS) and ends:
        values, form = pair(_STARTS) + ends, "corners"
    elif sizes and (point := pair(_STARTS) or pair(_CENTRES) or pair(_PLAIN)):
        values, form = point + sizes, "centre" if point == pair(_CENTRES) else "corner"
    elif (listed := table.column(("bbox",))) is not None:
        values, form = [listed], "corner"  # As in COCO.
    elif any(table.column(names) is not None for names in (*_STARTS, *_ENDS)):
        raise UserError(
            f"{table.path}: boxes need the columns xmin, ymin, xmax and ymax, or x, y, w and h."
        )
    else:
        return None
    _refuse_thousands_points(table, values)
    image_size = pair(_IMAGE_SIZES) or [x for x in pair(_SIZES) if x not in values]
    found = BoxColumns(
        values, form, image_size, table.column(_CROWD_HEADERS), table.column(_DIFFICULT_HEADERS)
    )
    return _corner_or_centre(table, found) if values[:2] == pair(_PLAIN) else found


def _corner_or_centre(table: Table, corner: BoxColumns) -> BoxColumns:
    """In pixels, x and y are a corner. In fractions they are as often a centre, as in YOLO."""

    def extremes(columns: BoxColumns) -> tuple[float, float]:
        values = [0.0]
        for row in table.rows:
            with contextlib.suppress(ValueError):  # Reading the row reports it.
                values += columns.edges(row) or ()
        return min(values), max(values)

    if not 0 < extremes(corner)[1] <= 2:
        return corner
    readings = corner, dataclasses.replace(corner, form="centre")
    fitting = [one for one in readings if (found := extremes(one))[0] > -0.01 and found[1] < 1.01]
    if len(fitting) != 1:
        raise UserError(
            f"{table.path}: the columns x and y could be a box's corner or its centre. Name them "
            "xmin and ymin, or x_center and y_center."
        )
    return fitting[0]


def _refuse_thousands_points(table: Table, columns: list[int]) -> None:
    """1.491 is taken as a decimal only if another cell shows that the file writes them so."""
    cells = [(row, row.cells[column]) for row in table.rows for column in columns]
    pointed = [(row, cell) for row, cell in cells if "." in cell]
    if not pointed or not all(_MAYBE_THOUSANDS.fullmatch(cell) for _, cell in pointed):
        return
    if any(cell and "." not in cell for _, cell in cells):
        row, cell = pointed[0]
        raise UserError(
            f"{row.where}: '{cell}' could have a decimal or a thousands point. Save the numbers "
            "without thousands separators, or all with decimals."
        )


def has_named_labels(table: Table) -> bool:
    return table.column(*LABEL_HEADERS) is not None


def unclaimed(table: Table, taken: Sequence[int] = ()) -> list[int]:
    """The columns that have no known meaning."""
    known = {name for names in (*PATH_HEADERS, SPLIT_HEADERS, ("",)) for name in names}
    return [nth for nth, name in enumerate(table.header) if name not in known and nth not in taken]


def are_one_hot(table: Table, columns: Sequence[int]) -> bool:
    cells = (row.cells[column] for row in table.rows for column in columns)
    return len(columns) > 1 and all(_ONES.fullmatch(x) or _ZEROS.fullmatch(x) for x in cells)


def labeller(table: Table, boxes: BoxColumns | None) -> Callable[[Row], str]:
    """By the column with a label's usual name, the only one left, or a column for each class."""
    named, left = table.column(*LABEL_HEADERS), unclaimed(table, boxes.taken if boxes else ())
    if boxes and named is None and (not left or len(boxes.values) == 1):
        return lambda row: "object"
    if named is not None or len(left) == 1:
        return lambda row: row.cells[left[0] if named is None else named]
    if boxes or not are_one_hot(table, left):
        raise UserError(
            f"{table.path}: cannot tell which of the columns {abridged(table.header)} holds the "
            "class. Name it 'label'."
        )

    def of_one_hot(row: Row) -> str:
        if len(names := [table.titles[column] for column in left if is_set(row, column)]) > 1:
            raise several_labels(row, " and ".join(names))
        return "".join(names)

    return of_one_hot


def several_labels(row: Row, shown: str) -> UserError:
    return UserError(
        f"{row.where} has several labels ({shown}), and an image can have only one class. Give "
        "each combination a name of its own, or write a task for several labels."
    )
