"""Reads Pascal VOC: an XML file for each image, and lists of the splits in ImageSets/Main."""

import re
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.numbers import parse_number
from data_io.base.splits import TEST, TRAIN, split_mentioned_in, split_named
from data_io.base.text import clean_name, normalize_header
from data_io.formats.boxes import ANGLE_KEYS, name_unused_classes, refuse_angles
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
from data_io.formats.markup import child_text, parse_xml
from data_io.formats.tree import Tree, stem_of
from data_io.storage.text_files import read_names, read_start

_FILES_TO_TRY = 20
_EDGE_TAGS = ("xmin", "ymin", "xmax", "ymax")
_TRUE = ("1", "1.0", "true")


def find_annotation_files(tree: Tree) -> list[str]:
    """Returns the tree's VOC files.

    Once some are found, every XML file that is named for an image counts, so that damaged ones
    are reported.
    """
    paths = tree.files_ending(".xml")
    if not any(_is_voc(path) for path in paths[:_FILES_TO_TRY]):
        return []
    return [path for path in paths if tree.has_image_called(_clean_stem(path)) or _is_voc(path)]


def _is_voc(path: str) -> bool:
    return bool(re.search(r"<(\w+:)?annotation[\s>]", read_start(path), re.I))


def _clean_stem(path: str) -> str:
    return clean_name(stem_of(path))


def read(tree: Tree, faults: Faults) -> Listing:
    """Lists the images with their boxes.

    Raises:
        UserError: If an image is in two splits, or XML files are named for the wrong images.
    """
    paths = find_annotation_files(tree)
    list_paths = [
        path for path in tree.files_ending(".txt") if "imagesets/" in tree.relative(path).lower()
    ]
    split_by_stem = _read_image_sets(list_paths)
    listing = Listing(has_boxes=True, described_by=[*paths, *list_paths])

    misnamed = []
    angles = []
    for path in paths:
        stem = _clean_stem(path)
        if split_by_stem and stem not in split_by_stem:
            listing.leave_out("are annotations that no list in ImageSets names", [path])
            continue
        try:
            root = parse_xml(path, "annotation")
            item = _read_item(tree, path, root, split_by_stem.get(stem))
        except (BadExample, ValueError) as cause:
            faults.add(path, cause)
            continue
        listing.items.append(item)
        if _names_another_image(tree, root, item):
            misnamed.append(path)
        angles += [(path, tag.text) for tag in root.iterfind("object//*") if tag.tag in ANGLE_KEYS]
    refuse_angles(tree, angles, "voc")
    if misnamed:
        tree.hints.refuse_unless_settled(
            f"{len(misnamed):,} XML files, such as {tree.relative(misnamed[0])}, have another "
            "image as their <filename>, and each would go with the image of its own name",
            "Name each file for the image that it describes",
            "voc",
        )

    _add_unannotated_images(tree, listing, split_by_stem, paths, faults)
    listing.classes = sorted_classes(box_labels(listing.items), tree.root)
    for path in tree.files_ending("/labels.txt", "/classes.txt", "/labelmap.txt", ".pbtxt"):
        pattern = r"""\bname: *["'](.*?)["']""" if path.endswith(".pbtxt") else r"(?m)^\w[^:\n]*"
        name_unused_classes(path, map(clean_name, re.findall(pattern, read_start(path))), listing)
    return listing


def _names_another_image(tree: Tree, root: Element, item: Item) -> bool:
    declared_stem = _clean_stem(child_text(root, "filename").replace("\\", "/"))
    return declared_stem != _clean_stem(item.path) and tree.has_image_called(declared_stem)


def _add_unannotated_images(
    tree: Tree,
    listing: Listing,
    split_by_stem: Mapping[str, str],
    annotation_paths: Sequence[str],
    faults: Faults,
) -> None:
    """Handles listed images without an XML file, which only an unlabelled test split may have."""
    has_labelled_test = any(item.split == TEST for item in listing.items)
    annotated = {_clean_stem(path) for path in annotation_paths}
    for stem in sorted(split_by_stem.keys() - annotated):
        if split_by_stem[stem] == TEST and not has_labelled_test and tree.has_image_called(stem):
            image = _find_image(tree, stem)
            listing.unlabelled.append(Item(image, tree.relative(image), TEST))
        else:
            faults.add(f"{tree.root}/ImageSets", f"'{stem}' is listed, but there is no {stem}.xml")


def _read_item(tree: Tree, path: str, root: Element, listed_split: str | None) -> Item:
    image = _find_image(tree, _clean_stem(path), child_text(root, "filename"), tree.folder_of(path))
    boxes = [
        _read_box(element, path, position)
        for position, element in enumerate(root.findall("object"), 1)
    ]
    width = parse_number(child_text(root, "size/width") or "0")
    height = parse_number(child_text(root, "size/height") or "0")
    split = listed_split or tree.split_of(path) or tree.split_of(image) or ""
    return Item(image, tree.relative(image), split, boxes=boxes, declared_size=(width, height))


def _find_image(tree: Tree, stem: str, filename: str = "", folder: str = "") -> str:
    # Renaming files leaves <filename> stale, so the XML file's own name comes first.
    near = f"{folder}/JPEGImages"
    try:
        return tree.find_image(stem, near)
    except BadExample:
        return tree.find_image(filename or stem, near)


def _read_box(element: Element, path: str, position: int) -> Box:
    label = child_text(element, "name")
    if not label:
        raise BadExample(f"object {position} has no <name>")
    edge_texts = [child_text(element, f"bndbox/{tag}") for tag in _EDGE_TAGS]
    if all(edge_texts):
        xmin, ymin, xmax, ymax = map(parse_number, edge_texts)
    elif points := element.findall("polygon/pt"):  # The LabelMe website writes these.
        xmin, ymin, xmax, ymax = enclosing_edges(
            (parse_number(child_text(point, "x")), parse_number(child_text(point, "y")))
            for point in points
        )
    else:
        missing_tag = _EDGE_TAGS[edge_texts.index("")]
        raise BadExample(f"object {position} has no <bndbox/{missing_tag}>")
    attributes = {  # CVAT writes these.
        normalize_header(child_text(attribute, "name")): child_text(attribute, "value")
        for attribute in element.findall("attributes/attribute")
    }
    edges = rotated_edges((xmin, ymin, xmax, ymax), parse_number(attributes.get("rotation") or "0"))
    is_crowd = any(attributes.get(name, "").lower() in _TRUE for name in CROWD_HEADERS)
    is_difficult = child_text(element, "difficult").lower() in _TRUE
    return Box(label, edges, f"{path}, object {position}", is_crowd, is_difficult)


def _read_image_sets(paths: Sequence[str]) -> dict[str, str]:
    """Returns the split of each listed image. `trainval` counts only for images in no other list.

    A class's list, such as cat_val.txt, has all of the split's images, each with a flag. Those
    lists are used if there are no plain ones, since some tools write nothing else.
    """
    all_lists = {
        path: _clean_stem(path).lower()
        for path in paths
        if re.search(r"imagesets/(main/)?[^/]+$", path, re.I)
    }
    plain_lists = {
        path: name for path, name in all_lists.items() if split_named(name) or name == "trainval"
    }
    split_by_stem: dict[str, str] = {}
    trainval_stems = []
    for path, name in (plain_lists or all_lists).items():
        lines = read_names(path, skip_comments=True)
        if not plain_lists:
            lines = [re.sub(r"\s+-?[01]$", "", line) for line in lines]
        stems = [re.sub(r"\.(jpe?g|png)$", "", line, flags=re.I) for line in lines]
        if name.endswith("trainval"):
            trainval_stems += stems
        elif split := split_mentioned_in(name):
            for stem in stems:
                first_split = split_by_stem.setdefault(stem, split)
                if first_split != split:
                    raise UserError(
                        f"{path} lists '{stem}', which is also in the {first_split} list. "
                        "Keep it in one."
                    )
    return dict.fromkeys(trainval_stems, TRAIN) | split_by_stem
