"""Reads YOLO text: a line for each box, in a file beside the image (Darknet) or under labels/."""

import collections
import os
import re
from collections.abc import Mapping, Sequence

from data_io.base.console import say
from data_io.base.errors import Faults, UserError
from data_io.base.limits import MAX_CLASSES
from data_io.base.splits import TEST
from data_io.base.text import parse_number
from data_io.formats import pairing
from data_io.formats.detection import yolo_config, yolo_splits
from data_io.formats.detection.yolo_classes import ClassNames
from data_io.formats.detection.yolo_config import NameByIndex, YoloConfig
from data_io.formats.listing import (
    Box,
    Edges,
    Item,
    Listing,
    box_labels,
    edges_from_centre,
    enclosing_edges,
)
from data_io.formats.tree import Tree, stem_of
from data_io.storage.text_files import read_start, read_text

_BOX_LINE = re.compile(r"^\s*[\d.]+([ \t]+[-+\d.,eE]+){4}", re.M)
_WORDS_BEFORE_KEYPOINTS = 5  # The class and the box.
_MAX_FRACTION = 1.5  # A box may overrun its image, but a larger number is in pixels.


def find_label_files(tree: Tree) -> dict[str, str]:
    """Returns each image's YOLO file, or nothing if the tree's text files are not YOLO's."""
    return pairing.find_label_files(tree, _BOX_LINE)


def read(tree: Tree, faults: Faults, config_path: str | None = None) -> Listing:
    """Lists the images with their boxes.

    Class names and splits come from a YAML or .data file if there is one, and otherwise from the
    lists and folders in the tree.

    Args:
        tree: The folder that holds the data or its config.
        faults: Receives the bad examples.
        config_path: The config to use. By default it is the only one in the tree.

    Raises:
        UserError: If the config, the lists of names and the label files contradict each other.
    """
    config = yolo_config.read(config_path) if config_path else yolo_config.read_only_config(tree)
    listing = Listing(has_boxes=True, in_fractions=True)
    if config:
        listing.described_by += config.files
    if config and config.split_paths and tree.hints.infers_splits:
        tree, split_by_image = yolo_splits.splits_from_config(tree, config, listing, faults)
    else:
        split_by_image = yolo_splits.splits_from_tree(tree, listing, faults)

    label_by_image = find_label_files(tree)
    class_names = ClassNames(tree, config)
    listing.described_by += class_names.paths
    for image, split in split_by_image.items():
        boxes: list[Box] | None = []
        if path := label_by_image.get(image):
            boxes = _read_boxes(path, class_names.for_label_file(path), config, faults)
            listing.described_by.append(path)
        if boxes is not None:
            listing.items.append(Item(image, tree.relative(image), split, boxes=boxes))
    unused = (path for image, path in label_by_image.items() if image not in split_by_image)
    listing.leave_out("are labels of images in no split", unused)

    has_labelled_test = any(split_by_image.get(image) == TEST for image in label_by_image)
    if tree.hints.infers_splits and not has_labelled_test:
        listing.unlabelled = [item for item in listing.items if item.split == TEST]
        listing.items = [item for item in listing.items if item.split != TEST]

    backgrounds = [item.path for item in listing.items if item.path not in label_by_image]
    if backgrounds:
        say(f"{len(backgrounds):,} images have no label file, and count as having no objects.")
    if tree.hints.cross_checks:
        _check_unmatched_labels(tree, listing, label_by_image, backgrounds, faults)
        if not faults.descriptions:  # A fault names the cause more exactly.
            _require_mostly_labelled(tree, listing.items, label_by_image)
    listing.classes = class_names.all_classes(box_labels(listing.items))
    return listing


def _check_unmatched_labels(
    tree: Tree,
    listing: Listing,
    label_by_image: Mapping[str, str],
    backgrounds: Sequence[str],
    faults: Faults,
) -> None:
    """Looks for label files without an image.

    They are harmless by themselves. Together with `backgrounds`, the images without a label file,
    they show that something was renamed.
    """
    matched = set(label_by_image.values())
    label_folders = {os.path.dirname(path) for path in matched}
    labelled_image_folders = {os.path.dirname(image) for image in label_by_image}
    # The images of folders in which nothing has labels, by stem.
    cut_off_images = {
        stem_of(image): image
        for image in backgrounds
        if os.path.dirname(image) not in labelled_image_folders
    }
    unmatched = []
    for path in tree.files_ending(".txt"):
        if path in matched:
            continue
        if os.path.dirname(path) in label_folders:
            if _has_boxes(path):
                unmatched.append(path)
        elif stem_of(path) in cut_off_images and _has_boxes(path):
            image = cut_off_images[stem_of(path)]
            raise UserError(
                f"{path} seems to label {tree.relative(image)}, whose folder has no labels. Give "
                "the two folders the same name, under images/ and labels/."
            )
    listing.leave_out("are labels without an image", unmatched)
    if backgrounds:
        for path in unmatched:
            faults.add(path, f"it has no image, and {tree.relative(backgrounds[0])} has no labels")


def _has_boxes(path: str) -> bool:
    return bool(_BOX_LINE.search(read_start(path)))


def _require_mostly_labelled(
    tree: Tree, items: Sequence[Item], label_by_image: Mapping[str, str]
) -> None:
    """Refuses a split in which most images have no label file.

    YOLO gives a background image no file, but so does labelling that was left unfinished.
    """
    for split, count in collections.Counter(item.split for item in items).items():
        names = [
            item.name for item in items if item.split == split and item.path not in label_by_image
        ]
        if 2 * len(names) > count:
            tree.hints.refuse_unless_settled(
                f"{len(names):,} of the {count:,} {split} images of {tree.root} have no label "
                f"file, such as {names[0]}",
                "Restore their labels, or give each image without objects an empty file",
                "yolo",
            )


def _read_boxes(
    path: str, names: NameByIndex, config: YoloConfig | None, faults: Faults
) -> list[Box] | None:
    """Returns the boxes of one label file, or None after reporting its first bad line."""
    boxes = []
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        words = line.split()
        if not words:
            continue
        if config and config.has_keypoints:
            words = words[:_WORDS_BEFORE_KEYPOINTS]
        where = f"{path}, line {line_number}"
        try:
            class_index, *values = map(parse_number, words)
            edges = _parse_edges(values)
            label = _class_name(class_index, names)
        except ValueError as cause:
            faults.add(where, cause)
            return None
        boxes.append(Box(label, edges, where))
    return boxes


def _class_name(index: float, names: NameByIndex) -> str:
    """Returns the name of a class. Without any names, a class is called by its index."""
    if index.is_integer():
        if int(index) in names:
            return names[int(index)]
        if not names and 0 <= index < MAX_CLASSES:
            return str(int(index))
    first = min(names, default=0)
    last = max(names, default=MAX_CLASSES - 1)
    raise ValueError(f"its class {index:g} is not from {first} to {last}")


def _parse_edges(values: Sequence[float]) -> Edges:
    """Returns the edges for a box's centre and size, or for a polygon's corners."""
    if len(values) == 5:
        raise ValueError("it has a sixth number, as predictions have a score; labels have five")
    if len(values) < 4 or len(values) % 2:
        raise ValueError("it is not five numbers (class, x, y, width, height), nor a polygon")
    if max(values) > _MAX_FRACTION:
        raise ValueError("its numbers are not fractions of the image")
    if len(values) > 4:
        return enclosing_edges(zip(values[::2], values[1::2], strict=True))
    return edges_from_centre(*values)
