"""The EXIF orientation, by which a camera says how to turn its stored pixels upright.

Orientation 1 is upright, 2 to 4 are flips, and 5 to 8 also swap the width and the height.
"""

from collections.abc import Sequence
from typing import Any

from PIL import ExifTags, Image

UPRIGHT = 1
EXIF_SEARCH_BYTES = 4096  # How far into a JPEG the graph looks for its orientation.


def orientation_of(image: Image.Image) -> int:
    """Returns an image's EXIF orientation, or UPRIGHT if it has no valid one."""
    if "exif" not in image.info and image.format != "TIFF":
        return UPRIGHT
    orientation = image.getexif().get(ExifTags.Base.Orientation, UPRIGHT)
    return orientation if orientation in range(1, 9) else UPRIGHT


def swaps_sides(orientation: int) -> bool:
    """Returns whether an image with this orientation is stored on its side."""
    return orientation > 4


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Returns the width and the height of an image as it is shown."""
    return (image.height, image.width) if swaps_sides(orientation_of(image)) else image.size


def upright_box(edges: Sequence[Any], orientation: int) -> tuple[Any, Any, Any, Any]:
    """Moves (xmin, ymin, xmax, ymax), in fractions, from an image on its side to the upright."""
    ymin, xmin, ymax, xmax = edges  # Unpacking in this order transposes the box.
    if orientation in (6, 7):
        xmin, xmax = _mirrored(xmin, xmax)
    if orientation in (7, 8):
        ymin, ymax = _mirrored(ymin, ymax)
    return xmin, ymin, xmax, ymax


def _mirrored(low: Any, high: Any) -> tuple[Any, Any]:
    return 1 - high, 1 - low
