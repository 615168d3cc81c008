"""Reads "CVAT for images": one XML file with the shapes or the tag of each image."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.numbers import parse_number
from data_io.base.splits import split_named
from data_io.base.text import clean_name, normalize_header
from data_io.formats.boxes import name_unused_classes
from data_io.formats.image_lists.columns import CROWD_HEADERS
from data_io.formats.listing import (
    Box,
    Item,
    Listing,
    box_labels,
    enclosing_edges,
    rotated_edges,
    sorted_classes,
)
from data_io.formats.markup import parse_xml
from data_io.formats.merging import merge_items, split_of_file
from data_io.formats.tree import Tree
from data_io.storage.text_files import read_start


def is_cvat(path: str) -> bool:
    """Returns whether an XML file starts as CVAT's do."""
    return "<annotations>" in read_start(path)


def read(tree: Tree, paths: Sequence[str], faults: Faults) -> Listing:
    """Lists the images with their boxes or, if none has a box, with their tags as classes.

    Raises:
        UserError: If a file is damaged or is CVAT for video, or the files contradict each other.
    """
    items_by_file: dict[str, list[Item]] = {}
    declared: list[str] = []
    for path in paths:
        root = _parse(path)
        declared += [clean_name(name.text or "") for name in root.findall("meta//label/name")]
        for image in root.findall("image"):
            file_items = items_by_file.setdefault(path, [])
            try:
                file_items.append(_read_item(tree, path, image))
            except (BadExample, ValueError) as cause:
                faults.add(f"{path}, image {image.get('name')}", cause)
    items = merge_items(tree, items_by_file)

    listing = Listing(has_boxes=any(item.boxes for item in items), described_by=list(paths))
    if listing.has_boxes:
        listing.items = [item._replace(label=None) for item in items]
        labels = box_labels(items)
    else:
        listing.items = [item for item in items if item.label]
        untagged = (item.path for item in items if not item.label)
        listing.leave_out("are images without just one tag", untagged)
        labels = (item.label for item in items if item.label)
    listing.classes = sorted_classes(labels, paths[0])
    name_unused_classes(paths[0], dict.fromkeys(declared), listing)
    return listing


def _parse(path: str) -> Element:
    try:
        root = parse_xml(path, "annotations")
    except BadExample as cause:
        raise UserError(f"{path}: {cause}. Export it again.") from None
    if root.find("track") is not None:
        raise UserError(f"{path} is CVAT for video. Export it as CVAT for images, or as COCO.")
    return root


def _read_item(tree: Tree, path: str, image: Element) -> Item:
    name = image.get("name", "")
    subset = image.get("subset", "")
    image_path = tree.find_image(name, near=subset, beside=path)
    tags = [clean_name(tag.get("label", "")) for tag in image.findall("tag")]
    boxes = [_read_box(shape, f"{path}, image {name}") for shape in image if shape.tag != "tag"]
    size = parse_number(image.get("width", "0")), parse_number(image.get("height", "0"))
    split = split_named(subset) or split_of_file(tree, path) or tree.split_of(image_path) or ""
    label = tags[0] if len(tags) == 1 else None
    return Item(image_path, tree.relative(image_path), split, label, boxes, declared_size=size)


def _read_box(shape: Element, where: str) -> Box:
    if shape.tag == "box":
        corners = [parse_number(shape.get(edge, "")) for edge in ("xtl", "ytl", "xbr", "ybr")]
        edges = rotated_edges(corners, parse_number(shape.get("rotation", "0")))
    elif shape.tag == "polygon":
        points = shape.get("points", "").split(";")
        edges = enclosing_edges([float(value) for value in point.split(",")] for point in points)
    else:
        raise BadExample(f"it has a <{shape.tag}>, and only boxes and polygons are read")
    flags = {
        normalize_header(attribute.get("name", ""))
        for attribute in shape.findall("attribute")
        if clean_name(attribute.text or "").lower() in ("1", "true", "yes")
    }
    is_crowd = not flags.isdisjoint(CROWD_HEADERS)
    return Box(clean_name(shape.get("label", "")), edges, where, is_crowd, "difficult" in flags)
