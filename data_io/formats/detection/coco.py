"""Reads COCO JSON: a file for each split, with images, categories and annotations."""

import collections
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.numbers import parse_number
from data_io.base.splits import TEST
from data_io.formats.boxes import ANGLE_KEYS, refuse_angles
from data_io.formats.listing import (
    Box,
    Edges,
    Item,
    Listing,
    Outline,
    enclosing_edges,
    require_class_name,
    rotated_edges,
)
from data_io.formats.merging import merge_items, split_of_file
from data_io.formats.segmentation.mask_palettes import palette_of_outlines
from data_io.formats.tree import Tree
from data_io.formats.unread_files import names_images
from data_io.sources.tfrecord.classes.class_names import refuse_shifted_ids
from data_io.storage.text_files import read_json, read_start

JsonObject = dict[str, Any]

_ID_WIDTH = 24  # Ids are padded to this width, so that numbers sort by value.


def find_annotation_files(tree: Tree) -> list[str]:
    """Returns the tree's COCO files."""
    paths = tree.files_ending(".json")
    # COCO's own download has captions and keypoints beside the instances.
    if instances := [path for path in paths if os.path.basename(path).startswith("instances")]:
        return instances + _files_of_other_splits(tree, paths, instances)
    return tree.files_of_kind(".json", _is_coco)


def _files_of_other_splits(tree: Tree, paths: Sequence[str], chosen: Sequence[str]) -> list[str]:
    """Returns the COCO files for splits that `chosen` lack. `--layout` leaves them unused."""
    if tree.hints.is_settled:
        return []
    taken = {None, *(split_of_file(tree, path) for path in chosen)}
    others = (path for path in paths if split_of_file(tree, path) not in taken)
    return [path for path in others if names_images(tree, path) and _is_coco(path)]


def _is_coco(path: str) -> bool:
    text = read_start(path, size=-1)
    return '"categories"' in text and ('"images"' in text or '"annotations"' in text)


def read(tree: Tree, paths: Sequence[str], faults: Faults) -> Listing:
    """Lists the images of the COCO files with their boxes, or with masks if those are wanted.

    Raises:
        UserError: If a file is not COCO detection JSON, or the files contradict each other.
    """
    listing = Listing(has_boxes=True, described_by=list(paths))
    items_by_file = {}
    class_names = []
    for path in paths:
        document = read_json(path)
        try:
            name_by_category = _read_categories(path, document)
            class_names += list(name_by_category.values())
            is_unlabelled = split_of_file(tree, path) == TEST and not document.get("annotations")
            if is_unlabelled:
                document["annotations"] = []
            _check_annotations(tree, path, document)
            items = _read_items(tree, path, document, name_by_category, faults)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{path} is not COCO detection JSON ({type(error).__name__}: {error}). It needs "
                "'images' with 'id' and 'file_name', 'categories' with 'id' and 'name', and "
                "'annotations' with 'image_id', 'category_id' and 'bbox'."
            ) from error
        if is_unlabelled and tree.hints.infers_splits:
            listing.unlabelled += items
        else:
            items_by_file[path] = items
    listing.items = merge_items(tree, items_by_file)
    listing.classes = list(dict.fromkeys(class_names))
    return _with_masks_for_boxes(tree, listing) if tree.hints.masks else listing


def _read_categories(path: str, document: JsonObject) -> dict[str, str]:
    """Returns the class names by category id, in the order of the ids."""
    categories = sorted(
        (_normalize_id(category["id"]), require_class_name(category["name"], path))
        for category in document["categories"]
    )
    name_by_category = dict(categories)
    if len(name_by_category) < len(set(categories)):
        raise UserError(f"{path} gives two categories the same id. Give each its own.")
    return name_by_category


def _check_annotations(tree: Tree, path: str, document: JsonObject) -> None:
    """Refuses category ids that are off by one, and facts about boxes that would be lost."""

    def numbers(entries: str, key: str) -> set[int]:
        ids = {_normalize_id(entry[key]).strip() for entry in document[entries]}
        return set(map(int, filter(str.isdecimal, ids)))

    used = numbers("annotations", "category_id")
    refuse_shifted_ids(used, numbers("categories", "id"), path, "Correct its categories' ids")
    if any(box.get("ignore") == 1 and not box.get("iscrowd") for box in document["annotations"]):
        problem = f"{path} marks annotations with `ignore`, which would be read as objects"
        tree.hints.refuse_unless_settled(problem, "Give them `iscrowd: 1` too", "coco")
    for key in ANGLE_KEYS:
        angles = ((path, box[key]) for box in document["annotations"] if key in box)
        refuse_angles(tree, angles, "coco")


def _read_items(
    tree: Tree, path: str, document: JsonObject, name_by_category: dict[str, str], faults: Faults
) -> list[Item]:
    """Returns the images of one file, except those with a bad annotation."""
    boxes: dict[str, list[Box]] = {_normalize_id(image["id"]): [] for image in document["images"]}
    if len(boxes) < len(document["images"]):
        raise UserError(f"{path} gives two images the same id. Give each its own.")
    outlines = collections.defaultdict(list)
    bad_image_ids = set()
    for position, annotation in enumerate(document["annotations"], 1):
        where = f"{path}, annotation {position}"
        image_id = _normalize_id(annotation["image_id"])
        try:
            if image_id not in boxes:
                raise ValueError(f"no image has the id {annotation['image_id']}")
            box = _read_box(annotation, name_by_category, where)
            boxes[image_id].append(box)
            if tree.hints.masks:
                outlines[image_id].append(_read_outline(annotation, box.label))
        except ValueError as cause:
            faults.add(where, cause)
            bad_image_ids.add(image_id)

    split = split_of_file(tree, path) or ""
    # The images of instances_val2017.json are in a folder val2017.
    near = os.path.splitext(tree.relative(path))[0].replace("_", "/")
    items = []
    for image in document["images"]:
        image_id = _normalize_id(image["id"])
        if image_id in bad_image_ids:
            continue
        try:
            image_path = tree.find_image(str(image["file_name"]), near, beside=path)
            width = parse_number(str(image.get("width") or 0))
            height = parse_number(str(image.get("height") or 0))
        except (BadExample, ValueError) as cause:
            faults.add(f"{path}, image {image['id']}", cause)
            continue
        item = Item(
            image_path,
            tree.relative(image_path),
            split,
            boxes=boxes[image_id],
            declared_size=(width, height),
            mask=outlines.get(image_id, ()),
        )
        items.append(item)
    return items


def _read_box(annotation: JsonObject, name_by_category: dict[str, str], where: str) -> Box:
    """Returns an annotation's `bbox` or, if it has none, the box around its polygons."""
    label = name_by_category.get(_normalize_id(annotation["category_id"]))
    if label is None:
        raise ValueError(f"no category has the id {annotation['category_id']}")
    bbox = annotation.get("bbox") or ()
    polygons = annotation.get("segmentation")
    if len(bbox) == 4:
        corners = _corners(bbox, str(annotation.get("bbox_mode", 1)))
        edges = rotated_edges(corners, _rotation_in_degrees(annotation))
    elif not bbox and polygons and isinstance(polygons, list):
        values = [parse_number(str(value)) for polygon in polygons for value in polygon]
        edges = enclosing_edges(zip(values[::2], values[1::2], strict=True))
    else:
        raise ValueError("its bbox is not [x, y, width, height]")
    is_crowd = str(annotation.get("iscrowd")).lower() in ("1", "1.0", "true")
    return Box(label, edges, where, crowd=is_crowd)


def _corners(bbox: Sequence[object], mode: str) -> Edges:
    """Returns the edges of a `bbox`. `mode` is the number or the name of Detectron2's BoxMode."""
    x, y, third, fourth = (parse_number(str(value)) for value in bbox)
    if mode == "1" or mode.endswith("XYWH_ABS"):
        return x, y, x + third, y + fourth
    if mode == "0" or mode.endswith("XYXY_ABS"):
        return x, y, third, fourth
    raise ValueError(f"its bbox_mode is {mode}, and not 0 (XYXY_ABS) or 1 (XYWH_ABS)")


def _rotation_in_degrees(annotation: JsonObject) -> float:
    attributes = annotation.get("attributes")
    if not isinstance(attributes, dict):
        return 0.0
    return parse_number(str(attributes.get("rotation") or 0))


def _read_outline(annotation: JsonObject, label: str) -> Outline:
    segmentation = annotation.get("segmentation")
    if isinstance(segmentation, dict) and segmentation.keys() >= {"size", "counts"}:
        return Outline(label, segmentation)  # Run lengths.
    polygons = [[parse_number(str(value)) for value in polygon] for polygon in segmentation or ()]
    if not polygons or any(len(polygon) < 6 or len(polygon) % 2 for polygon in polygons):
        raise ValueError("it has no polygon of three or more points, to make a mask of")
    return Outline(label, polygons)


def _with_masks_for_boxes(tree: Tree, listing: Listing) -> Listing:
    """Returns the listing with a mask palette, and without its boxes."""
    # Some tools add a parent category that no annotation has, so only used classes count.
    used = {
        outline.label
        for item in listing.items
        for outline in item.mask
        if isinstance(outline, Outline)
    }
    items = [item._replace(boxes=()) for item in listing.items]
    return dataclasses.replace(
        listing,
        items=items,
        classes=[],
        has_boxes=False,
        has_masks=True,
        mask_palette=palette_of_outlines(tree, (name for name in listing.classes if name in used)),
    )


def _normalize_id(value: object) -> str:
    """Returns the same sortable key for 7, 7.0 and "7"."""
    return str(value).strip().removesuffix(".0").rjust(_ID_WIDTH)
