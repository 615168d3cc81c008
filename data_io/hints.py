"""What a user may say about data that does not say it clearly itself."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from data_io.base.console import say
from data_io.base.errors import UserError

Layout: TypeAlias = Literal[
    "tfrecords",
    "arrays",
    "coco",
    "voc",
    "cvat",
    "labelme",
    "yolo",
    "kitti",
    "table",
    "folders",
    "masks",
    "text",
    "columns",
]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)
# How a table's column is read. docs/tables.md says what each means.
ColumnKind: TypeAlias = Literal[
    "number",
    "decimal_comma",
    "time",
    "category",
    "code",
    "boolean",
    "date",
    "day_first",
    "month_first",
    "year_first",
    "list",
    "image",
    "id",
]
COLUMN_KINDS: tuple[ColumnKind, ...] = get_args(ColumnKind)
BoxFrame: TypeAlias = Literal["image", "annotation"]
PixelRange: TypeAlias = tuple[float, float]  # The value of black, and the first one beyond white.
SIXTEEN_BITS = (0, 1 << 16)
_doubts_are_accepted = contextvars.ContextVar("doubts_are_accepted", default=False)


class Legend(NamedTuple):
    """What the values in a set's masks stand for."""

    names: tuple[str, ...]  # The first is the background.
    values: tuple[int, ...] = ()  # Of each, as the files have it. Polygons have none.
    ignored: int | None = None
    is_soft: bool = False  # Whether there are two classes, and edges that blend them.


@dataclasses.dataclass(frozen=True)
class Hints:
    layout: Layout | None = None
    images: str | None = None  # The folder that holds the images which annotations name.
    box_frame: BoxFrame | None = None  # Whose size boxes go by, where the two differ.
    pixel_range: PixelRange | None = None  # Of images with more than 8 bits.
    # The layout was given for a run's training data, and need not fit this.
    is_other_data: bool = False
    # Whether splits also come from lists, YAML files, and the names of neighbouring files and
    # folders. If not, only a folder or file that is plainly named for a split makes one.
    infers_splits: bool = True
    # Whether to take the first layout that fits, and look no further, in place of refusing a doubt.
    takes_first_layout: bool = False
    # Whether to compare what the data states twice, such as class names and counts of records.
    cross_checks: bool = True
    group: str | None = None  # A column, or a pattern of file names.
    masks: bool | None = None  # Whether they are wanted. None takes any that are files.
    mask_ignore: int | None = None  # The value of pixels that count for nothing.
    legend: Legend | None = None  # That of a run's training data.
    tabular: bool | None = None  # Whether a table is wanted as columns. None goes by what it holds.
    columns: Mapping[str, ColumnKind] = dataclasses.field(default_factory=dict)
    trained: Any = None  # The Schema of a run's table, which another is read to match.

    @property
    def is_settled(self) -> bool:
        """Whether to go on, though something about the layout is doubtful."""
        return self.layout is not None or self.takes_first_layout

    def refuse_unless_settled(self, doubt: str, fix: str, layout: Layout) -> None:
        """For data that may well be right as it is, which the user says by naming its layout."""
        if self.is_settled:
            say(f"{doubt}.")
        elif self.is_other_data:  # `evaluate` has no --layout, and goes by the run's.
            refuse_doubt(doubt, fix)
        else:
            refuse_doubt(doubt, f"{fix}. To read it as it is, pass --layout={layout}")


def refuse_doubt(doubt: str, fix: str) -> None:
    """For what could give a wrong result. Within `accepting_doubts`, it is only mentioned."""
    if not _doubts_are_accepted.get():
        raise UserError(f"{doubt}. {fix}.")
    say(f"{doubt}.")


@contextlib.contextmanager
def accepting_doubts() -> Iterator[None]:
    """Around opening data whose reading is not in question.

    A run that has checkpoints must go on reading its data as it began, and its record shows any
    change. `predict` uses no labels.
    """
    token = _doubts_are_accepted.set(True)
    try:
        yield
    finally:
        _doubts_are_accepted.reset(token)
