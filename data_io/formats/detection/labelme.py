"""Reads LabelMe: a JSON file for each image, with its shapes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.numbers import parse_number
from data_io.formats.listing import (
    Box,
    Item,
    Listing,
    box_labels,
    enclosing_edges,
    require_class_name,
    sorted_classes,
)
from data_io.formats.tree import Tree, stem_of
from data_io.storage.text_files import read_json, read_start


def is_labelme(path: str) -> bool:
    """Returns whether a JSON file starts as LabelMe's do."""
    start = read_start(path)
    return '"shapes"' in start and ('"points"' in start or '"imagePath"' in start)


def read(tree: Tree, paths: Sequence[str], faults: Faults) -> Listing:
    """Lists the images, with a box around each shape. A damaged file is a bad example."""
    items = []
    for path in paths:
        try:
            items.append(_read_item(tree, path, read_json(path)))
        except (BadExample, ValueError, UserError) as cause:
            faults.add(path, str(cause).removeprefix(f"{path}, ").rstrip("."))
        except (LookupError, TypeError) as error:
            faults.add(path, f"it is not as LabelMe writes it ({type(error).__name__}: {error})")
    classes = sorted_classes(box_labels(items), tree.root)
    return Listing(items, classes, has_boxes=True, described_by=list(paths))


def _read_item(tree: Tree, path: str, document: Mapping[str, Any]) -> Item:
    # Renaming files leaves `imagePath` stale, so the JSON file's own name comes first.
    stem = stem_of(path)
    reference = stem if tree.has_image_called(stem) else document["imagePath"]
    image = tree.find_image(reference, near=tree.folder_of(path), beside=path)
    boxes = [
        _read_box(shape, f"{path}, shape {position}")
        for position, shape in enumerate(document["shapes"], 1)
    ]
    width = parse_number(str(document.get("imageWidth") or 0))
    height = parse_number(str(document.get("imageHeight") or 0))
    split = tree.split_of(path) or tree.split_of(image) or ""
    return Item(image, tree.relative(image), split, boxes=boxes, declared_size=(width, height))


def _read_box(shape: Mapping[str, Any], where: str) -> Box:
    points = [[parse_number(str(value)) for value in point] for point in shape["points"]]
    shape_type = shape.get("shape_type") or "polygon"
    if shape_type == "circle":  # Its points are the centre and one on the rim.
        centre = points[0]
        radius = math.dist(*points)
        x, y = centre
        points = [[x - radius, y - radius], [x + radius, y + radius]]
    elif shape_type not in ("rectangle", "polygon", "mask"):
        raise BadExample(f"it has a {shape_type}, which has no area to put a box around")
    return Box(require_class_name(shape["label"], where), enclosing_edges(points), where)
