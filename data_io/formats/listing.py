"""The records that every reader of loose images returns: files with a class, boxes or a mask."""

import dataclasses
import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from data_io.base.errors import UserError
from data_io.base.limits import MAX_CLASSES
from data_io.base.text import clean_name, loose_spelling
from data_io.hints import Hints, MaskPalette

Edges = tuple[float, float, float, float]  # xmin, ymin, xmax, ymax


# The image cache hashes Box, Outline and Item as JSON lists, so keep the order of their fields.
class Box(NamedTuple):
    """One annotated object. `where` is its file and place in that file, for messages."""

    label: str
    edges: Edges
    where: str
    crowd: bool = False
    difficult: bool = False


class Outline(NamedTuple):
    """One region of a mask. `shape` is in COCO's form: polygons, or run lengths."""

    label: str
    shape: Any


class Item(NamedTuple):
    """One image file and its annotations.

    Attributes:
        path: Where the image is.
        name: Its path relative to the data's root, so that moving the data changes nothing.
        split: The split that it belongs to.
        label: Its class.
        boxes: Its objects.
        declared_size: The (width, height) that its annotation states.
        mask: A mask file, or outlines to draw. With neither, the mask is blank.
        group: Images of one group stay in one split.
    """

    path: str
    name: str
    split: str
    label: str | None = None
    boxes: Sequence[Box] = ()
    declared_size: tuple[float, float] | None = None
    mask: str | Sequence[Outline] = ()
    group: str | None = None


@dataclasses.dataclass
class Listing:
    """A data set of loose images, ready for packing.

    Attributes:
        items: The labelled images of all splits.
        classes: The class names, in the order of their indexes.
        has_boxes: Whether the images are annotated with boxes.
        in_fractions: Whether box edges are fractions of the image, rather than pixels.
        described_by: The files, other than images, that the reader used.
        unlabelled: Test images without labels, which only `predict` uses.
        left_out: Paths that are not used, by the reason, such as "are masks of no image".
        hints: The hints with which the data was read.
        has_masks: Whether the images are annotated with masks.
        mask_palette: The palette of the masks, once it is known.
        unused_columns: The cells of a list's other columns, by column and then by `Item.name`.
    """

    items: list[Item] = dataclasses.field(default_factory=list)
    classes: list[str] = dataclasses.field(default_factory=list)
    has_boxes: bool = False
    in_fractions: bool = False
    described_by: list[str] = dataclasses.field(default_factory=list)
    unlabelled: list[Item] = dataclasses.field(default_factory=list)
    left_out: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    hints: Hints = dataclasses.field(default_factory=Hints)
    has_masks: bool = False
    mask_palette: MaskPalette | None = None
    unused_columns: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)

    @property
    def has_groups(self) -> bool:
        """Whether the items have groups. Either all of them do or none does."""
        return bool(self.items) and self.items[0].group is not None

    def leave_out(self, reason: str, paths: Iterable[str]) -> None:
        """Records why `paths` are not used. `reason` follows a count, as in "3 are masks"."""
        if sorted_paths := sorted(paths):
            self.left_out.setdefault(reason, []).extend(sorted_paths)

    def left_out_paths(self) -> set[str]:
        """Returns the paths that are left out for any reason."""
        return {path for paths in self.left_out.values() for path in paths}


def box_labels(items: Iterable[Item]) -> Iterable[str]:
    """Returns the label of every box, with repeats."""
    return (box.label for item in items for box in item.boxes)


def enclosing_edges(points: Iterable[Sequence[float]]) -> Edges:
    """Returns the edges of the smallest box that holds all the (x, y) points."""
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def edges_from_centre(x: float, y: float, width: float, height: float) -> Edges:
    """Returns the edges of the box of that size whose centre is (x, y)."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def rotated_edges(edges: Sequence[float], degrees: float) -> Edges:
    """Returns the edges that enclose a box after it is rotated about its centre."""
    xmin, ymin, xmax, ymax = edges
    if degrees % 180 == 0:
        return xmin, ymin, xmax, ymax
    # Rounding makes a quarter turn exact.
    sine = round(abs(math.sin(math.radians(degrees))), 12)
    cosine = round(abs(math.cos(math.radians(degrees))), 12)
    x = (xmin + xmax) / 2
    y = (ymin + ymax) / 2
    half_width = (xmax - xmin) / 2
    half_height = (ymax - ymin) / 2
    reach_x = half_width * cosine + half_height * sine
    reach_y = half_width * sine + half_height * cosine
    return x - reach_x, y - reach_y, x + reach_x, y + reach_y


def require_class_name(name: object, origin: str) -> str:
    """Returns the cleaned name, and refuses one that is empty or has control characters."""
    text = "" if name is None else clean_name(str(name))
    if not text or any(unicodedata.category(letter) == "Cc" for letter in text.replace("\t", "")):
        raise UserError(
            f"{origin} has a class whose name is {name!r}. Give it a name in plain text."
        )
    return text


def sorted_classes(labels: Iterable[str], origin: str) -> list[str]:
    """Returns the distinct labels, sorted by value if all are whole numbers, or else as text.

    Raises:
        UserError: If there are too many, or one is invalid, or two differ only by a typing slip.
    """
    names = sorted(set(labels))
    if len(names) > MAX_CLASSES:
        raise UserError(f"{origin} has {len(names):,} classes, over the limit of {MAX_CLASSES:,}.")
    first_spellings: dict[str, str] = {}
    for name in names:
        require_class_name(name, origin)
        first = first_spellings.setdefault(loose_spelling(name), name)
        if first != name:
            raise UserError(
                f"{origin} has the classes '{first}' and '{name}', which look like the same word. "
                "Spell them the same if they are one class, or else rename one."
            )
    if all(name.isdecimal() for name in names):
        return sorted(names, key=int)
    return names
