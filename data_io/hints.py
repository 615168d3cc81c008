"""Hints on how to read data that is ambiguous by itself, and the refusal to guess without them."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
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
    "year_month",
    "numeric_date",
    "list",
    "image",
    "id",
]
COLUMN_KINDS: tuple[ColumnKind, ...] = get_args(ColumnKind)
# Whose size boxes are measured in, when an image and its annotation disagree about the size.
BoxFrame: TypeAlias = Literal["image", "annotation"]
# The value of black, and the first value beyond white.
PixelRange: TypeAlias = tuple[float, float]
SIXTEEN_BITS = (0, 1 << 16)

_ambiguity_is_accepted = contextvars.ContextVar("ambiguity_is_accepted", default=False)


class MaskPalette(NamedTuple):
    """The class that each pixel value stands for in a data set's masks.

    It is stored as a JSON list, so the order of the fields must not change.

    Attributes:
        names: The class names. The first is the background.
        values: Each class's pixel value in the mask files. Empty for masks drawn from polygons.
        ignored: The value of pixels that do not count.
        is_soft: Whether there are just two classes, whose edges are blended.
        ranges: Further values, as (first, last, class index). They take precedence over `values`.
    """

    names: tuple[str, ...]
    values: tuple[int, ...] = ()
    ignored: int | None = None
    is_soft: bool = False
    ranges: tuple[tuple[int, int, int], ...] = ()


@dataclasses.dataclass(frozen=True)
class Hints:
    """What the user, the task or a stored run says about how to read some data.

    Attributes:
        layout: The format of the data. None detects it.
        images: The folder that holds the images which the annotations name.
        box_frame: Whose size boxes are measured in, when an image and its annotation disagree.
        pixel_range: How to scale images with more than 8 bits.
        is_other_data: Whether the hints were given for a run's training data, and so need not fit
            the data now being read.
        infers_splits: Like the next two, it differs only for a run of version 1.
            Whether splits also come from lists, YAML files, and the names of
            neighbouring files and folders. If not, only a folder or file that is plainly named for
            a split makes one.
        takes_first_layout: Whether to take the first layout that fits and look at no other file,
            instead of refusing data that is ambiguous.
        cross_checks: Whether to compare what the data states twice, such as class names and counts
            of records.
        checks_all_pixels: Whether an image file is refused if a page or channel would be lost, and
            colour TIFFs are scaled like other images of over 8 bits.
        group: A column or a file name pattern that gives each example's group.
        masks: Whether masks are wanted. None uses them if there are mask files.
        mask_ignore: The value of mask pixels that do not count.
        mask_palette: The mask palette of a run's training data.
        tabular: Whether a table is itself the data, rather than a list of images. None decides by
            its content.
        documents: Whether text files are read as documents, rather than line by line.
        columns: The kinds that the user gave to a table's columns.
        missing_values: The texts that the user says are missing values, by column.
        encoding: How text files were saved. None means UTF-8, or UTF-16 with its mark.
        targets: The fields that the task is to predict.
        training_schema: The `Schema` of a run's training table, which other tables must match.
        stored_schema: The `Schema` that a run recorded of the very data that is being read.
    """

    layout: Layout | None = None
    images: str | None = None
    box_frame: BoxFrame | None = None
    pixel_range: PixelRange | None = None
    is_other_data: bool = False
    infers_splits: bool = True
    takes_first_layout: bool = False
    cross_checks: bool = True
    checks_all_pixels: bool = True
    group: str | None = None
    masks: bool | None = None
    mask_ignore: int | None = None
    mask_palette: MaskPalette | None = None
    tabular: bool | None = None
    documents: bool = False
    columns: Mapping[str, ColumnKind] = dataclasses.field(default_factory=dict)
    missing_values: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    encoding: str | None = None
    targets: Sequence[str] = ()
    training_schema: Any = None
    stored_schema: Any = None

    @property
    def is_settled(self) -> bool:
        """Whether the choice of layout is final, so that reading goes on despite an ambiguity."""
        return self.layout is not None or self.takes_first_layout

    def refuse_unless_settled(self, problem: str, fix: str, layout: Layout) -> None:
        """Refuses suspicious data, unless the user has confirmed it by naming its layout.

        Args:
            problem: What looks wrong, as a sentence without its full stop.
            fix: How to correct the data, in the same form.
            layout: The value of `--layout` that would accept the data as it is.

        Raises:
            UserError: Unless the layout is settled or ambiguity is being accepted. In those cases
                the problem is only printed.
        """
        if self.is_settled:
            say(f"{problem}.")
        elif self.is_other_data:  # `evaluate` has no --layout flag to suggest.
            refuse_ambiguity(problem, fix)
        else:
            refuse_ambiguity(problem, f"{fix}. To read it as it is, pass --layout={layout}")


def refuse_ambiguity(problem: str, fix: str) -> None:
    """Refuses data that could give a wrong result.

    Args:
        problem: What looks wrong, as a sentence without its full stop.
        fix: How to correct the data, in the same form.

    Raises:
        UserError: Always, except within `accepting_ambiguity`, where the problem is only printed.
    """
    if not _ambiguity_is_accepted.get():
        raise UserError(f"{problem}. {fix}.")
    say(f"{problem}.")


def is_accepting_ambiguity() -> bool:
    """Returns whether `refuse_ambiguity` would only print."""
    return _ambiguity_is_accepted.get()


@contextlib.contextmanager
def accepting_ambiguity() -> Iterator[None]:
    """Makes `refuse_ambiguity` print instead of raise, for data whose reading is not in question.

    A run that has checkpoints must go on reading its data as it began, and its record shows any
    change. `predict` uses no labels.
    """
    token = _ambiguity_is_accepted.set(True)
    try:
        yield
    finally:
        _ambiguity_is_accepted.reset(token)
