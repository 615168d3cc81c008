"""What a user may say about data that does not say it clearly itself."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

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
    # For a run begun before Lockstep looked for doubts. Its record shows any other reading.
    is_legacy: bool = False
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
        return self.layout is not None or self.is_legacy
