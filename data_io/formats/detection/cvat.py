"""CVAT for images: one XML file, with the shapes or the tag of each image."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.splits import TRAIN, split_named
from data_io.base.text import clean, number
from data_io.formats import markup
from data_io.formats.listing import Box, Item, Listing, around, rotated, sorted_classes
from data_io.formats.merging import merged, split_of_file
from data_io.formats.tree import Tree
from data_io.storage.text_files import read_start

_FILES_TO_TRY = 20


def annotation_files(tree: Tree) -> list[str]:
    return list(filter(is_cvat, tree.ending(".xml")[:_FILES_TO_TRY]))


def is_cvat(path: str) -> bool:
    return "<annotations>" in read_start(path)


def read(tree: Tree, paths: Sequence[str], faults: Faults) -> Listing:
    parts: dict[str, list[Item]] = {}
    for path in paths:
        try:
            root = markup.parse(path, "annotations")
        except BadExample as cause:
            raise UserError(f"{path}: {cause}. Export it again.") from None
        if root.find("track") is not None:
            raise UserError(f"{path} is CVAT for video. Export it as CVAT for images, or as COCO.")
        for image in root.findall("image"):
            try:
                parts.setdefault(path, []).append(_item(tree, path, image))
            except (BadExample, ValueError) as cause:
                faults.add(f"{path}, image {image.get('name')}", cause)
    items = merged(tree, parts)
    listing = Listing([], [], any(item.boxes for item in items), described_by=list(paths))
    if listing.has_boxes:
        listing.items = [item._replace(label=None) for item in items]
    else:
        listing.items = [item for item in items if item.label]
        listing.leave_out("are images without just one tag", (x.path for x in items if not x.label))
    labels = (
        x.label or ""
        for item in listing.items
        for x in (item.boxes if listing.has_boxes else [item])
    )
    listing.classes = sorted_classes(labels, paths[0])
    return listing


def _item(tree: Tree, path: str, image: Element) -> Item:
    name, subset = image.get("name", ""), image.get("subset", "")
    found = tree.find_image(name, subset, beside=path)
    tags = [clean(tag.get("label", "")) for tag in image.findall("tag")]
    boxes = [_box(shape, f"{path}, image {name}") for shape in image if shape.tag != "tag"]
    width, height = (number(image.get(side, "0")) for side in ("width", "height"))
    split = split_named(subset) or split_of_file(tree, path) or tree.split_of(found) or TRAIN
    label = tags[0] if len(tags) == 1 else None
    return Item(found, tree.relative(found), split, label, boxes, (width, height))


def _box(shape: Element, where: str) -> Box:
    if shape.tag == "box":
        corners = [number(shape.get(edge, "")) for edge in ("xtl", "ytl", "xbr", "ybr")]
        edges = rotated(corners, number(shape.get("rotation", "0")))
    elif shape.tag == "polygon":
        edges = around(
            [*map(float, pair.split(","))] for pair in shape.get("points", "").split(";")
        )
    else:
        raise BadExample(f"it has a <{shape.tag}>, and only boxes and polygons are read")
    return Box(clean(shape.get("label", "")), edges, where)
