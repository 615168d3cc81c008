"""Bringing annotated boxes into the frame of the upright image."""

import collections
from collections.abc import Sequence

from data_io import images
from data_io.base.errors import BadExample, UserError
from data_io.formats.listing import Box, Item, Listing
from data_io.hints import Hints
from data_io.images import StoredImage, turned_box

NOTES = _OTHER_SIZE, _SCALED, _NO_AREA, _OVERRUN = (
    "images differ in size from their annotation, whose boxes were taken as written",
    "images were resized after they were annotated, and their boxes were scaled with them",
    "boxes have no area inside their image, and were dropped",
    "boxes overrun their image, and were clipped",
)
_SLACK = 0.02  # Of a side, beside one pixel. Tools round, and some count from 1.
_IMAGES_SAMPLED = 100
Size = tuple[float, float]


class BadBox(BadExample):
    def __init__(self, box: Box, cause: str) -> None:
        super().__init__(cause)
        self.where = box.where


def in_upright_fractions(
    item: Item,
    image: StoredImage,
    in_fractions: bool,
    hints: Hints = Hints(),  # noqa: B008
) -> tuple[list[Box], collections.Counter[str]]:
    """The boxes clipped to the image, and a count of each thing that the user should hear of."""
    notes: collections.Counter[str] = collections.Counter()
    for box in (x for x in item.boxes if x.edges[0] > x.edges[2] or x.edges[1] > x.edges[3]):
        raise BadBox(box, f"the box {box.edges} is reversed (xmin, ymin, xmax, ymax)")
    size: Size = (image.width, image.height)
    # Annotation tools show the image upright, unless the size that they recorded says otherwise.
    as_stored = image.orientation > 4 and size != item.declared_size == size[::-1]
    frame = size[::-1] if as_stored else size
    if (declared := item.declared_size) and all(declared) and declared != frame:
        is_scaled = not in_fractions and _goes_by_annotation(item.boxes, declared, frame, hints)
        notes[_SCALED if is_scaled else _OTHER_SIZE] += 1
        frame = declared if is_scaled else frame
    if (
        hints.cross_checks
        and not in_fractions
        and item.boxes
        and all(0 < max(x.edges) <= 1 for x in item.boxes)
    ):
        raise BadBox(
            item.boxes[0], "its boxes lie within one pixel. Other images' are not in fractions"
        )
    boxes, (width, height) = [], (1, 1) if in_fractions else frame
    for box in item.boxes:
        xmin, ymin, xmax, ymax = box.edges
        edges = xmin / width, ymin / height, xmax / width, ymax / height
        xmin, ymin, xmax, ymax = clipped = [min(1.0, max(0.0, edge)) for edge in edges]
        if xmin == xmax or ymin == ymax:
            notes[_NO_AREA] += 1
            continue
        notes[_OVERRUN] += max(
            abs(a - b) for a, b in zip(edges, clipped, strict=True)
        ) > _SLACK + 1 / min(frame)
        edges = turned_box(clipped, image.orientation) if as_stored else (xmin, ymin, xmax, ymax)
        boxes.append(box._replace(edges=edges))
    return boxes, notes


def outside_their_images(listing: Listing) -> tuple[list[Box], int]:
    """Of a sample of the boxes: those that overrun their image, and the size of the sample."""
    boxed = [item for item in listing.items if item.boxes]
    sample = boxed[:: max(1, len(boxed) // _IMAGES_SAMPLED)]
    astray = [box for item in sample for box in _overrunning(item, listing.in_fractions)]
    return astray, sum(len(item.boxes) for item in sample)


def _overrunning(item: Item, in_fractions: bool) -> list[Box]:
    """Those that fit neither the size in the annotation nor that of the image."""
    if in_fractions:
        return [box for box in item.boxes if max(box.edges) > 1 + 2 * _SLACK]
    if not (suspects := [x for x in item.boxes if not _fits(x, item.declared_size or (0, 0))]):
        return []
    try:
        image = images.open_header(images.read_file(item.path))
    except BadExample:  # Converting it reports the fault.
        return []
    is_on_its_side = images.orientation_of(image) > 4
    size = (image.height, image.width) if is_on_its_side else image.size
    return [box for box in suspects if not _fits(box, size)]


def _fits(box: Box, size: Size) -> bool:
    far_edges = zip(box.edges[2:], size, strict=True)
    return all(edge <= side * (1 + _SLACK) + 1 for edge, side in far_edges)


def _goes_by_annotation(boxes: Sequence[Box], declared: Size, actual: Size, hints: Hints) -> bool:
    """Either the image was resized since, or the size was written wrongly."""
    if hints.box_frame or not boxes:
        return hints.box_frame == "annotation"
    if all(abs(a - b) <= 1 for a, b in zip(declared, actual, strict=True)):
        return False

    def fit(size: Size) -> bool:
        return all(_fits(box, size) for box in boxes)

    is_similar = abs(declared[0] * actual[1] / (declared[1] * actual[0]) - 1) <= _SLACK
    if fit(actual) and not fit(declared):
        return False
    if fit(declared) and declared != actual[::-1] and (is_similar or not fit(actual)):
        return True
    stated, found = ("{:g}x{:g}".format(*size) for size in (declared, actual))
    raise UserError(
        f"{boxes[0].where}: the annotation is of a {stated} image, and the image is {found}. Say "
        "which size the boxes go by: DataOptions.box_frame = 'annotation', or 'image'."
    )
