"""What every format is read into: image files, with a class, boxes or a mask."""

import dataclasses
import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from data_io.base.errors import UserError
from data_io.base.limits import MAX_CLASSES
from data_io.base.text import as_meant, clean
from data_io.hints import Hints, Legend


class Box(NamedTuple):
    label: str
    edges: tuple[float, float, float, float]  # xmin, ymin, xmax, ymax
    where: str  # The annotation's file and place, for messages.
    crowd: bool = False
    difficult: bool = False


class Outline(NamedTuple):
    label: str
    shape: Any  # As COCO has it: polygons, or run lengths.


class Item(NamedTuple):
    path: str
    name: str  # Relative to the data's root, so that moving the data changes nothing.
    split: str
    label: str | None = None
    boxes: Sequence[Box] = ()
    declared_size: tuple[float, float] | None = None  # The (width, height) that annotations give.
    mask: str | Sequence[Outline] = ()  # A file, or what to draw. With neither, it is blank.
    group: str | None = None


@dataclasses.dataclass
class Listing:
    items: list[Item]
    classes: list[str]
    has_boxes: bool = False
    in_fractions: bool = False  # Whether box edges are fractions of the image, not pixels.
    described_by: list[str] = dataclasses.field(default_factory=list)  # The other files it read.
    unlabelled: list[Item] = dataclasses.field(default_factory=list)  # Of test. For `predict`.
    left_out: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # Paths, by why.
    hints: Hints = dataclasses.field(default_factory=Hints)
    has_masks: bool = False
    legend: Legend | None = None  # Theirs, once it is known.

    @property
    def has_groups(self) -> bool:
        return any(item.group is not None for item in self.items[:1])

    def leave_out(self, why: str, paths: Iterable[str]) -> None:
        if found := sorted(paths):
            self.left_out.setdefault(why, []).extend(found)


def require_name(name: object, origin: str) -> str:
    """A class's name, cleaned."""
    text = "" if name is None else clean(str(name))
    if not text or any(unicodedata.category(letter) == "Cc" for letter in text.replace("\t", "")):
        raise UserError(
            f"{origin} has a class whose name is {name!r}. Give it a name in plain text."
        )
    return text


def around(points: Iterable[Sequence[float]]) -> tuple[float, float, float, float]:
    """The edges of the box that encloses (x, y) points."""
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def rotated(edges: Sequence[float], degrees: float) -> tuple[float, float, float, float]:
    """Of a box that is turned about its centre: the edges that enclose it."""
    xmin, ymin, xmax, ymax = edges
    if not degrees % 180:
        return xmin, ymin, xmax, ymax
    sine, cosine = (round(abs(f(math.radians(degrees))), 12) for f in (math.sin, math.cos))
    x, y, across, down = (xmin + xmax) / 2, (ymin + ymax) / 2, (xmax - xmin) / 2, (ymax - ymin) / 2
    across, down = across * cosine + down * sine, across * sine + down * cosine
    return x - across, y - down, x + across, y + down


def sorted_classes(labels: Iterable[str], origin: str) -> list[str]:
    """By value if all are whole numbers, else by spelling."""
    names = sorted(set(labels))
    if len(names) > MAX_CLASSES:
        raise UserError(f"{origin} has {len(names):,} classes, over the limit of {MAX_CLASSES:,}.")
    spellings: dict[str, str] = {}
    for name in names:
        require_name(name, origin)
        plain = as_meant(name)
        if (other := spellings.setdefault(plain, name)) != name:
            raise UserError(
                f"{origin} has the classes '{other}' and '{name}', which look like the same word. "
                "Spell them the same if they are one class, or else rename one."
            )
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else names
