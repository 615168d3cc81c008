"""LabelMe: a JSON file for each image, with its shapes."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.splits import TRAIN
from data_io.base.text import number
from data_io.formats.listing import Box, Item, Listing, around, require_name, sorted_classes
from data_io.formats.tree import Tree
from data_io.storage.text_files import read_json, read_start

_FILES_TO_TRY = 20


def annotation_files(tree: Tree) -> list[str]:
    paths = tree.ending(".json")
    return list(filter(is_labelme, paths)) if any(map(is_labelme, paths[:_FILES_TO_TRY])) else []


def is_labelme(path: str) -> bool:
    return '"shapes"' in (start := read_start(path)) and (
        '"points"' in start or '"imagePath"' in start
    )


def read(tree: Tree, paths: Sequence[str], faults: Faults) -> Listing:
    items = []
    for path in paths:
        try:
            items.append(_item(tree, path, read_json(path)))
        except (BadExample, ValueError, UserError) as cause:
            faults.add(path, str(cause).removeprefix(f"{path}, ").rstrip("."))
        except (LookupError, TypeError) as error:
            faults.add(path, f"it is not as LabelMe writes it ({type(error).__name__}: {error})")
    classes = sorted_classes((box.label for item in items for box in item.boxes), tree.root)
    return Listing(items, classes, has_boxes=True, described_by=list(paths))


def _item(tree: Tree, path: str, document: Mapping[str, Any]) -> Item:
    """Renaming files leaves `imagePath` stale, so the JSON file's own name comes first."""
    stem = os.path.splitext(os.path.basename(path))[0]
    name = stem if tree.has_image_called(stem) else document["imagePath"]
    image = tree.find_image(name, tree.folder_of(path), beside=path)
    boxes = [_box(shape, f"{path}, shape {n}") for n, shape in enumerate(document["shapes"], 1)]
    width, height = (number(str(document.get(x) or 0)) for x in ("imageWidth", "imageHeight"))
    split = tree.split_of(path) or tree.split_of(image) or TRAIN
    return Item(image, tree.relative(image), split, None, boxes, (width, height))


def _box(shape: Mapping[str, Any], where: str) -> Box:
    points = [[number(str(value)) for value in point] for point in shape["points"]]
    if (kind := shape.get("shape_type") or "polygon") == "circle":
        (x, y), radius = points[0], math.dist(*points)
        points = [[x - radius, y - radius], [x + radius, y + radius]]
    elif kind not in ("rectangle", "polygon", "mask"):
        raise BadExample(f"it has a {kind}, which has no area to put a box around")
    return Box(require_name(shape["label"], where), around(points), where)
