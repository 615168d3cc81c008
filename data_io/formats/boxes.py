"""Converts annotated boxes to fractions of the upright image, and checks that they fit it."""

import collections
import re
from collections.abc import Iterable, Sequence

from data_io.base.console import say
from data_io.base.errors import BadExample, UserError, abridged
from data_io.formats.listing import Box, Item, Listing
from data_io.formats.tree import Tree
from data_io.hints import Hints, Layout
from data_io.images import exif_orientation, image_files
from data_io.images.exif_orientation import swaps_sides, upright_box
from data_io.images.image_files import StoredImage

Size = tuple[float, float]  # Width and height.

ANGLE_KEYS = ("angle", "rotation", "theta")  # Tools differ in their unit and their pivot.

_OTHER_SIZE = "images differ in size from their annotation, whose boxes were taken as written"
_SCALED = "images were resized after they were annotated, and their boxes were scaled with them"
_NO_AREA = "boxes have no area inside their image, and were dropped"
_OVERRUN = "boxes overrun their image, and were clipped"
# What the user is told after packing, each with a count. The cache stores counts in this order.
NOTES = (_OTHER_SIZE, _SCALED, _NO_AREA, _OVERRUN)

# A box may overrun by this fraction of a side, plus one pixel. Tools round, and some count from 1.
_TOLERANCE = 0.02
_IMAGES_TO_SAMPLE = 100
_MIN_LOST_IMAGES = 3  # Public data sets have a stray label file or two.


class BadBox(BadExample):
    """A bad example whose fault is in the annotation. `where` names the box's file and place."""

    def __init__(self, box: Box, cause: str) -> None:
        super().__init__(cause)
        self.where = box.where


def in_upright_fractions(
    item: Item,
    image: StoredImage,
    in_fractions: bool,
    hints: Hints = Hints(),  # noqa: B008
) -> tuple[list[Box], collections.Counter[str]]:
    """Converts an item's boxes to fractions of the upright image, and clips them to it.

    Returns:
        The boxes that have any area, and how often each of `NOTES` applied.

    Raises:
        BadBox: If a box is reversed, or seems to be in fractions while others are in pixels.
        UserError: If the image and its annotation differ in size, and the boxes could go by either.
    """
    _refuse_reversed(item.boxes)
    notes: collections.Counter[str] = collections.Counter()

    # Annotation tools show the image upright, unless the size that they recorded says otherwise.
    upright_size = (image.width, image.height)
    sideways_size = (image.height, image.width)
    declared = item.declared_size
    was_annotated_sideways = (
        swaps_sides(image.orientation) and declared == sideways_size and declared != upright_size
    )
    frame: Size = sideways_size if was_annotated_sideways else upright_size
    if declared and all(declared) and declared != frame:
        if not in_fractions and _boxes_use_declared_size(item.boxes, declared, frame, hints):
            notes[_SCALED] += 1
            frame = declared
        else:
            notes[_OTHER_SIZE] += 1
    if hints.cross_checks and not in_fractions:
        _refuse_fractions(item.boxes)

    width, height = (1, 1) if in_fractions else frame
    boxes = []
    for box in item.boxes:
        xmin, ymin, xmax, ymax = box.edges
        fractions = (xmin / width, ymin / height, xmax / width, ymax / height)
        clipped = [min(1.0, max(0.0, edge)) for edge in fractions]
        xmin, ymin, xmax, ymax = clipped
        if xmin == xmax or ymin == ymax:
            notes[_NO_AREA] += 1
            continue
        overrun = max(abs(before - after) for before, after in zip(fractions, clipped, strict=True))
        if overrun > _TOLERANCE + 1 / min(frame):
            notes[_OVERRUN] += 1
        edges = (xmin, ymin, xmax, ymax)
        if was_annotated_sideways:
            edges = upright_box(clipped, image.orientation)
        boxes.append(box._replace(edges=edges))
    return boxes, notes


def _refuse_reversed(boxes: Sequence[Box]) -> None:
    for box in boxes:
        xmin, ymin, xmax, ymax = box.edges
        if xmin > xmax or ymin > ymax:
            raise BadBox(box, f"the box {box.edges} is reversed (xmin, ymin, xmax, ymax)")


def _refuse_fractions(boxes: Sequence[Box]) -> None:
    if boxes and all(0 < max(box.edges) <= 1 for box in boxes):
        raise BadBox(boxes[0], "its boxes lie within one pixel. Other images' are not in fractions")


def _boxes_use_declared_size(
    boxes: Sequence[Box], declared: Size, actual: Size, hints: Hints
) -> bool:
    """Returns True if the image was resized after annotation, and False if `declared` is wrong."""
    if hints.box_frame or not boxes:
        return hints.box_frame == "annotation"
    declared_width, declared_height = declared
    width, height = actual
    if abs(declared_width - width) <= 1 and abs(declared_height - height) <= 1:
        return False

    fit_actual = all(_fits(box, actual) for box in boxes)
    fit_declared = all(_fits(box, declared) for box in boxes)
    has_same_aspect = abs(declared_width * height / (declared_height * width) - 1) <= _TOLERANCE
    has_swapped_sides = declared == (height, width)
    if fit_actual and not fit_declared:
        return False
    if fit_declared and not has_swapped_sides and (has_same_aspect or not fit_actual):
        return True
    raise UserError(
        f"{boxes[0].where}: the annotation is of a {declared_width:g}x{declared_height:g} image, "
        f"and the image is {width:g}x{height:g}. Say which size the boxes go by: "
        "DataOptions.box_frame = 'annotation', or 'image'."
    )


def leave_out_lost_labels(tree: Tree, listing: Listing, paths: list[str], layout: Layout) -> None:
    """Notes the label files that have no image, and refuses so many as a broken copy leaves."""
    listing.leave_out("are labels without an image", paths)
    if len(paths) >= max(_MIN_LOST_IMAGES, len(listing.items) / 10):
        problem = f"{len(paths):,} label files have no image, such as {paths[0]}"
        tree.hints.refuse_unless_settled(problem, "Restore or rename the images", layout)


def refuse_angles(tree: Tree, angles: Iterable[tuple[str, object]], layout: Layout) -> None:
    """Refuses boxes that have an angle which is not read. Each comes after its box's place."""
    for where, angle in angles:
        if re.search("[1-9]", str(angle)):
            problem = f"{where} has an angle or rotation of {angle}, and its box would not turn"
            tree.hints.refuse_unless_settled(problem, "Export upright boxes or polygons", layout)
            return


def name_unused_classes(path: str, declared: Iterable[str], listing: Listing) -> None:
    """Prints the classes that a file declares, and that the listing lacks."""
    if unused := [name for name in declared if name not in {*listing.classes, "background"}]:
        say(f"{path} names classes that no annotation has, which are left out: {abridged(unused)}.")


def sample_overrunning_boxes(listing: Listing) -> tuple[list[Box], int]:
    """Samples the boxes, and returns those that overrun their image and the size of the sample."""
    with_boxes = [item for item in listing.items if item.boxes]
    stride = max(1, len(with_boxes) // _IMAGES_TO_SAMPLE)
    overrunning = []
    sample_size = 0
    for item in with_boxes[::stride]:
        sample_size += len(item.boxes)
        if listing.in_fractions:
            overrunning += [box for box in item.boxes if max(box.edges) > 1 + 2 * _TOLERANCE]
        else:
            overrunning += _overrunning_in_pixels(item)
    return overrunning, sample_size


def _overrunning_in_pixels(item: Item) -> list[Box]:
    """Returns the boxes that fit neither the size in the annotation nor that of the image."""
    suspects = [box for box in item.boxes if not _fits(box, item.declared_size or (0, 0))]
    if not suspects:
        return []
    try:
        image = image_files.open_header(image_files.read_image_file(item.path))
    except BadExample:  # Packing the image reports the fault.
        return []
    size = exif_orientation.upright_size(image)
    return [box for box in suspects if not _fits(box, size)]


def _fits(box: Box, size: Size) -> bool:
    _, _, xmax, ymax = box.edges
    width, height = size
    return xmax <= width * (1 + _TOLERANCE) + 1 and ymax <= height * (1 + _TOLERANCE) + 1
