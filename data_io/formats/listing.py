"""What every format is read into: image files, with a class or with boxes."""

import dataclasses
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from data_io.errors import UserError
from data_io.limits import MAX_CLASSES


class Box(NamedTuple):
    label: str
    edges: tuple[float, float, float, float]  # xmin, ymin, xmax, ymax
    where: str  # The annotation's file and place, for messages.
    crowd: bool = False
    difficult: bool = False


class Item(NamedTuple):
    path: str
    name: str  # Relative to the data's root, so that moving the data changes nothing.
    split: str
    label: str | None = None
    boxes: Sequence[Box] = ()
    declared_size: tuple[float, float] | None = None  # The (width, height) that annotations give.


@dataclasses.dataclass
class Listing:
    items: list[Item]
    classes: list[str]
    has_boxes: bool = False
    in_fractions: bool = False  # Whether box edges are fractions of the image, not pixels.


def sorted_classes(labels: Iterable[str], origin: str) -> list[str]:
    """By value if all are whole numbers, else by spelling."""
    names = sorted(set(labels))
    if len(names) > MAX_CLASSES:
        raise UserError(f"{origin} has {len(names):,} classes, over the limit of {MAX_CLASSES:,}.")
    spellings: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (other := spellings.setdefault(plain, name)) != name:
            raise UserError(
                f"{origin} has the classes '{other}' and '{name}', which look like the same word. "
                "Spell them the same if they are one class, or else rename one."
            )
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else names
