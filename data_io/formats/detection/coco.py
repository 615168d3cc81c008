"""COCO JSON: one file a split, with images, categories and annotations."""

import collections
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.splits import TEST, TRAIN
from data_io.base.text import number
from data_io.formats.listing import Box, Item, Listing, Outline, around, require_name, rotated
from data_io.formats.merging import merged, split_of_file
from data_io.formats.segmentation.mask_palettes import BACKGROUND
from data_io.formats.tree import Tree
from data_io.hints import Legend
from data_io.schema import IGNORED
from data_io.storage.text_files import read_json, read_text

_FILES_TO_TRY = 20


def annotation_files(tree: Tree) -> list[str]:
    paths = tree.ending(".json")
    # COCO's own download has captions and keypoints beside the instances.
    if instances := [path for path in paths if os.path.basename(path).startswith("instances")]:
        return instances
    return list(filter(_is_coco, paths)) if any(map(_is_coco, paths[:_FILES_TO_TRY])) else []


def _is_coco(path: str) -> bool:
    text = read_text(path)
    return '"categories"' in text and ('"images"' in text or '"annotations"' in text)


def read(tree: Tree, paths: Sequence[str], faults: Faults) -> Listing:
    parts, listing = {}, Listing([], [], has_boxes=True, described_by=list(paths))
    classes: dict[str, None] = {}
    for path in paths:
        document = read_json(path)
        try:
            categories = sorted(
                (_id(c["id"]), require_name(c["name"], path)) for c in document["categories"]
            )
            if len(dict(categories)) < len(set(categories)):
                raise UserError(f"{path} gives two categories the same id. Give each its own.")
            classes |= dict.fromkeys(name for _, name in categories)
            if split_of_file(tree, path) == TEST and not document.get("annotations"):
                document["annotations"] = []
                if tree.hints.infers_splits:
                    listing.unlabelled += _items(tree, path, document, {}, faults)
                    continue
            parts[path] = _items(tree, path, document, dict(categories), faults)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{path} is not COCO detection JSON ({type(error).__name__}: {error}). It needs "
                "'images' with 'id' and 'file_name', 'categories' with 'id' and 'name', and "
                "'annotations' with 'image_id', 'category_id' and 'bbox'."
            ) from error
    listing.items, listing.classes = merged(tree, parts), list(classes)
    return _with_masks(tree, listing) if tree.hints.masks else listing


def _with_masks(tree: Tree, listing: Listing) -> Listing:
    """In place of the boxes. Some tools add a category above all others, which nothing has."""
    drawn = {x.label for item in listing.items for x in item.mask if isinstance(x, Outline)}
    names = dict.fromkeys([BACKGROUND, *(name for name in listing.classes if name in drawn)])
    if len(names) > IGNORED:
        raise UserError(f"{tree.root} has over {IGNORED} classes, which is too many for masks.")
    legend = Legend(tree.hints.legend.names if tree.hints.legend else tuple(names))
    items = [item._replace(boxes=()) for item in listing.items]
    return dataclasses.replace(
        listing, items=items, classes=[], has_boxes=False, has_masks=True, legend=legend
    )


def _outline(annotation: dict[str, Any], label: str) -> Outline:
    shape = annotation.get("segmentation")
    if isinstance(shape, dict) and shape.keys() >= {"size", "counts"}:
        return Outline(label, shape)
    polygons = [[number(str(value)) for value in polygon] for polygon in shape or ()]
    if not polygons or any(len(polygon) < 6 or len(polygon) % 2 for polygon in polygons):
        raise ValueError("it has no polygon of three or more points, to make a mask of")
    return Outline(label, polygons)


def _items(
    tree: Tree, path: str, document: dict[str, Any], categories: dict[str, str], faults: Faults
) -> list[Item]:
    boxes: dict[str, list[Box]] = {_id(image["id"]): [] for image in document["images"]}
    if len(boxes) < len(document["images"]):
        raise UserError(f"{path} gives two images the same id. Give each its own.")
    spoilt, outlines = set(), collections.defaultdict(list)
    for nth, annotation in enumerate(document["annotations"], 1):
        where, image_id = f"{path}, annotation {nth}", _id(annotation["image_id"])
        try:
            if image_id not in boxes:
                raise ValueError(f"no image has the id {annotation['image_id']}")
            boxes[image_id].append(_box(annotation, categories, where))
            if tree.hints.masks:
                outlines[image_id].append(_outline(annotation, boxes[image_id][-1].label))
        except ValueError as cause:
            faults.add(where, cause)
            spoilt.add(image_id)
    split, near = (
        split_of_file(tree, path),
        os.path.splitext(tree.relative(path))[0].replace("_", "/"),
    )
    items = []
    for image in (image for image in document["images"] if _id(image["id"]) not in spoilt):
        try:
            found = tree.find_image(str(image["file_name"]), near, beside=path)
            width, height = (number(str(image.get(side) or 0)) for side in ("width", "height"))
        except (BadExample, ValueError) as cause:
            faults.add(f"{path}, image {image['id']}", cause)
        else:
            own, mask = boxes[_id(image["id"])], outlines.get(_id(image["id"]), ())
            items.append(
                Item(found, tree.relative(found), split or TRAIN, None, own, (width, height), mask)
            )
    return items


def _box(annotation: dict[str, Any], categories: dict[str, str], where: str) -> Box:
    if (label := categories.get(_id(annotation["category_id"]))) is None:
        raise ValueError(f"no category has the id {annotation['category_id']}")
    outline = annotation.get("segmentation")
    if len(annotation.get("bbox") or ()) == 4:
        x, y, width, height = (number(str(value)) for value in annotation["bbox"])
        turn = isinstance(more := annotation.get("attributes"), dict) and more.get("rotation")
        edges = rotated((x, y, x + width, y + height), number(str(turn or 0)))
    elif not annotation.get("bbox") and outline and isinstance(outline, list):
        values = [number(str(value)) for polygon in outline for value in polygon]
        edges = around(zip(values[::2], values[1::2], strict=True))
    else:
        raise ValueError("its bbox is not [x, y, width, height]")
    crowd = str(annotation.get("iscrowd")).lower() in ("1", "1.0", "true")
    return Box(label, edges, where, crowd=crowd)


def _id(value: object) -> str:
    """One sortable key for 7, 7.0 and "7"."""
    return str(value).strip().removesuffix(".0").rjust(24)
