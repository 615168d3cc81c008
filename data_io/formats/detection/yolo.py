"""Reads YOLO text: a line for each box, in a file beside the image (Darknet) or under labels/."""

import collections
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from data_io.base.console import say
from data_io.base.errors import Faults
from data_io.base.limits import MAX_CLASSES
from data_io.base.numbers import parse_number
from data_io.base.splits import TEST, TRAIN
from data_io.formats import pairing
from data_io.formats.boxes import leave_out_lost_labels
from data_io.formats.detection import yolo_config, yolo_splits
from data_io.formats.detection.yolo_classes import ClassNames
from data_io.formats.detection.yolo_config import NameByIndex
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
from data_io.hints import refuse_ambiguity
from data_io.sources.tfrecord.classes.class_names import refuse_shifted_ids
from data_io.storage.text_files import read_start, read_text

_BOX_LINE = re.compile(r"^\s*[\d.]+([ \t]+[-+\d.,eE]+){4}", re.M)
_WORDS_BEFORE_KEYPOINTS = 5  # The class and the box.
_MAX_FRACTION = 1.5  # A box may overrun its image, but a larger number is in pixels.
_FILES_TO_SAMPLE = 200


def find_label_files(tree: Tree) -> dict[str, str]:
    """Returns each image's YOLO file, or nothing if the tree's text files are not YOLO's."""
    return pairing.find_label_files(tree, _BOX_LINE)


def read(tree: Tree, faults: Faults, config_path: str | None = None) -> Listing:
    """Lists the images with their boxes.

    Class names and splits come from `config_path` or the tree's only YAML or .data file, and
    otherwise from its lists and folders.

    Raises:
        UserError: If the config, the lists of names and the label files contradict each other.
    """
    config = yolo_config.read(config_path) if config_path else yolo_config.read_sole_config(tree)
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
    max_words = None
    if (config and config.has_keypoints) or _has_keypoints(tree, label_by_image.values()):
        max_words = _WORDS_BEFORE_KEYPOINTS
    used_indexes: set[int] = set()
    for image, split in split_by_image.items():
        boxes: list[Box] | None = []
        if path := label_by_image.get(image):
            lines = [words[:max_words] for words in _read_words(path)]
            used_indexes.update(int(words[0]) for words in lines if words and words[0].isdecimal())
            boxes = _read_boxes(path, lines, class_names.for_label_file(path), faults)
            listing.described_by.append(path)
        if boxes is not None:
            listing.items.append(Item(image, tree.relative(image), split, boxes=boxes))
    if faults.descriptions and label_by_image:
        fix = "Give the names their numbers in data.yaml alone, as in `names: {1: cat, 2: dog}`"
        names = class_names.for_label_file(min(label_by_image.values()))
        refuse_shifted_ids(used_indexes, names, tree.root, fix)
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

    A few are harmless. Many show that images were lost. Together with `backgrounds`, the images
    without a label file, they show that something was renamed.
    """
    matched = set(label_by_image.values())
    label_folders = {os.path.dirname(path) for path in matched}
    background_by_stem = {stem_of(image): image for image in backgrounds}
    unmatched = []
    for path in tree.files_ending(".txt"):
        if path in matched or not _BOX_LINE.search(read_start(path)):
            continue
        if os.path.dirname(path) in label_folders:
            unmatched.append(path)
            for bare in backgrounds[:1]:
                faults.add(path, f"it has no image, and {tree.relative(bare)} has no labels")
        elif image := background_by_stem.get(stem_of(path)):
            refuse_ambiguity(
                f"{path} seems to label {tree.relative(image)}, which has no label file",
                "Give the two folders the same name, under images/ and labels/",
            )
        elif "labels" in tree.relative(path).split("/"):
            unmatched.append(path)
    leave_out_lost_labels(tree, listing, unmatched, "yolo")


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
                f"{len(names):,} of the {count:,} {split or TRAIN} images of {tree.root} have no "
                f"label file, such as {names[0]}",
                "Restore their labels, or give each image without objects an empty file",
                "yolo",
            )


def _read_words(path: str) -> list[list[str]]:
    return [line.split() for line in read_text(path).split("\n")]


def _has_keypoints(tree: Tree, paths: Iterable[str]) -> bool:
    """Returns whether the lines are boxes followed by keypoints (x, y, visibility).

    Raises:
        UserError: If they could be boxes followed by keypoints (x, y), as well as polygons.
    """
    paths = list(itertools.islice(paths, _FILES_TO_SAMPLE))
    try:
        rows = np.array(
            [words[1:] for path in paths for words in _read_words(path) if words], float
        )
    except ValueError:  # The lines differ in length, as those of polygons do.
        return False
    count = rows.shape[-1] - 4
    if count > 0 and count % 3 == 0 and np.isin(rows[:, 6::3], (0, 1, 2)).all():
        return _boxes_hold(rows[:, :4], rows[:, 4:].reshape(len(rows), -1, 3)[..., :2])
    if count > 0 and count % 2 == 0:
        points = rows.reshape(len(rows), -1, 2)
        if _boxes_hold(rows[:, :4], points[:, 2:]) and not _are_convex(points):
            tree.hints.refuse_unless_settled(
                f"The lines of {paths[0]} and the other label files look like a box and "
                f"{count // 2} keypoints, and would be read as polygons",
                f"For keypoints, put `kpt_shape: [{count // 2}, 2]` into data.yaml",
                "yolo",
            )
    return False


def _boxes_hold(boxes: np.ndarray, points: np.ndarray) -> bool:
    """Returns whether most [n, 4] boxes lie in the image, and around their [n, k, 2] points."""
    centres = boxes[:, None, :2]
    reach = boxes[:, None, 2:] / 2
    in_image = np.abs(centres - 0.5) + reach < 0.55
    in_box = (np.abs(points - centres) <= 1.2 * reach) | (points <= 0)  # Unseen points are at 0.
    return bool((in_image & in_box).all(axis=(1, 2)).mean() > 0.6)


def _are_convex(polygons: np.ndarray) -> bool:
    """Returns whether each polygon has over three corners, which add up to just one full turn."""
    sides = np.diff(polygons @ [1, 1j], append=polygons[:, :1] @ [1, 1j])
    turns = np.abs(np.angle(np.roll(sides, 1, axis=1) * sides.conj())).sum(axis=1)
    return polygons.shape[1] > 3 and bool(turns.max() < 2.1 * np.pi)


def _read_boxes(
    path: str, lines: Sequence[list[str]], names: NameByIndex, faults: Faults
) -> list[Box] | None:
    """Returns the boxes of one label file, or None after reporting its first bad line."""
    boxes = []
    for line_number, words in enumerate(lines, 1):
        if not words:
            continue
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
        raise ValueError("it has a sixth number, such as a score or a track id; labels have five")
    if len(values) < 4 or len(values) % 2:
        raise ValueError("it is not a class with x, y, width and height, nor a polygon, nor a pose")
    if max(values) > _MAX_FRACTION:
        raise ValueError("its numbers are not fractions of the image")
    if len(values) > 4:
        return enclosing_edges(zip(values[::2], values[1::2], strict=True))
    return edges_from_centre(*values)
