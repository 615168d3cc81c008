"""Reads KITTI: a text file for each image, with a class and 14 or 15 numbers on each line."""

import os
import re
from collections.abc import Sequence

from data_io.base.errors import Faults
from data_io.base.numbers import parse_number
from data_io.base.splits import TEST
from data_io.base.text import clean_name
from data_io.formats import pairing
from data_io.formats.boxes import leave_out_lost_labels
from data_io.formats.listing import Box, Item, Listing, sorted_classes
from data_io.formats.tree import Tree
from data_io.storage.text_files import read_start, read_text

_BOX_LINE = re.compile(r"^[ \t]*([^\d\s]\S*)((?:[ \t]+[-+\d.,eE]+){14,15})[ \t]*$", re.M)
_EDGE_VALUES = slice(3, 7)  # Truncation, occlusion and angle come before the box.
_DONT_CARE = "dontcare"  # A region that counts neither for nor against any class.


def find_label_files(tree: Tree) -> dict[str, str]:
    """Returns each image's KITTI file, or nothing if the tree's text files are not KITTI's."""
    label_by_image = pairing.find_label_files(tree, _BOX_LINE)
    # The boxes in label_2 do not fit the other camera's images.
    return {
        image: path
        for image, path in label_by_image.items()
        if not ("/image_3/" in image and "/label_2/" in path)
    }


def read(tree: Tree, faults: Faults) -> Listing:
    """Lists the images with their boxes. Test images without a file are unlabelled."""
    label_by_image = find_label_files(tree)
    items = []
    for image, path in label_by_image.items():
        lines = read_text(path).split("\n")
        try:
            boxes = _parse_boxes(path, lines)
        except ValueError as cause:
            faults.add(path, cause)
            continue
        items.append(Item(image, tree.relative(image), tree.split_of(image) or "", boxes=boxes))

    labels = (box.label for item in items for box in item.boxes if not box.crowd)
    classes = sorted_classes(labels, tree.root)
    unlabelled = [
        Item(image, tree.relative(image), TEST)
        for image in tree.images
        if image not in label_by_image and tree.split_of(image) == TEST
    ]
    listing = Listing(
        [_expand_dont_care(item, classes) for item in items],
        classes,
        has_boxes=True,
        described_by=list(label_by_image.values()),
        unlabelled=unlabelled,
    )
    matched = set(label_by_image.values())
    folders = set(map(os.path.dirname, matched))
    beside = {path for path in tree.files_ending(".txt") if os.path.dirname(path) in folders}
    lost = [path for path in sorted(beside - matched) if _BOX_LINE.search(read_start(path))]
    leave_out_lost_labels(tree, listing, lost, "kitti")
    return listing


def _parse_boxes(path: str, lines: Sequence[str]) -> list[Box]:
    boxes = []
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        match = _BOX_LINE.match(line)
        if not match:
            raise ValueError(f"its line {line_number} is not a class and 14 numbers")
        label, values = match.groups()
        xmin, ymin, xmax, ymax = map(parse_number, values.split()[_EDGE_VALUES])
        where = f"{path}, line {line_number}"
        is_crowd = label.lower() == _DONT_CARE
        boxes.append(Box(clean_name(label), (xmin, ymin, xmax, ymax), where, crowd=is_crowd))
    return boxes


def _expand_dont_care(item: Item, classes: Sequence[str]) -> Item:
    """Replaces each DontCare region with a crowd box of every class, which scoring ignores."""
    boxes = []
    for box in item.boxes:
        if box.crowd:
            boxes += [box._replace(label=name) for name in classes]
        else:
            boxes.append(box)
    return item._replace(boxes=boxes)
