"""KITTI: a text file for each image, with a class and at least 14 numbers on each line."""

import re

from data_io.base.errors import Faults
from data_io.base.splits import TEST, TRAIN
from data_io.base.text import clean, number
from data_io.formats import pairing
from data_io.formats.listing import Box, Item, Listing, sorted_classes
from data_io.formats.tree import Tree
from data_io.storage.text_files import read_text

_BOX_LINE = re.compile(r"^[ \t]*([^\d\s]\S*)((?:[ \t]+[-+\d.,eE]+){14,15})[ \t]*$", re.M)
_IGNORED = "dontcare"  # A region that counts for no class, and against none.


def label_files(tree: Tree) -> dict[str, str]:
    return pairing.label_files(tree, _BOX_LINE)


def read(tree: Tree, faults: Faults) -> Listing:
    labels, items = label_files(tree), []
    for image, path in labels.items():
        lines = enumerate(read_text(path).split("\n"), 1)
        try:
            boxes = [_box(line, f"{path}, line {nth}") for nth, line in lines if line.strip()]
            items.append(
                Item(image, tree.relative(image), tree.split_of(image) or TRAIN, None, boxes)
            )
        except ValueError as cause:
            faults.add(path, cause)
    classes = sorted_classes(
        (x.label for item in items for x in item.boxes if not x.crowd), tree.root
    )

    def for_each_class(box: Box) -> list[Box]:
        return [box._replace(label=name) for name in classes] if box.crowd else [box]

    items = [
        x._replace(boxes=[one for box in x.boxes for one in for_each_class(box)]) for x in items
    ]
    tested = (x for x in tree.images if x not in labels and tree.split_of(x) == TEST)
    unlabelled = [Item(image, tree.relative(image), TEST) for image in tested]
    return Listing(items, classes, True, described_by=list(labels.values()), unlabelled=unlabelled)


def _box(line: str, where: str) -> Box:
    if not (match := _BOX_LINE.match(line)):
        raise ValueError(f"its {where.rpartition(', ')[2]} is not a class and 14 numbers")
    xmin, ymin, xmax, ymax = map(number, match[2].split()[3:7])
    return Box(clean(match[1]), (xmin, ymin, xmax, ymax), where, crowd=match[1].lower() == _IGNORED)
