"""The layouts of loose images: which of them fit a folder's files, and which reader reads each."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence

from data_io.base.errors import Faults, UserError, abridged
from data_io.base.splits import TRAIN
from data_io.formats import boxes, folders, unread_files
from data_io.formats.detection import coco, cvat, kitti, labelme, voc, yolo, yolo_config
from data_io.formats.image_lists import columns, json_rows, lists
from data_io.formats.image_lists.image_column import with_image_column
from data_io.formats.image_lists.table import read_table
from data_io.formats.listing import Listing
from data_io.formats.segmentation import run_lengths
from data_io.formats.tree import IS_NOT_BELOW, Tree
from data_io.hints import Layout

# How messages name each layout.
TITLES: dict[Layout, str] = {
    "tfrecords": "TFRecords",
    "arrays": "NumPy arrays",
    "coco": "COCO annotations",
    "voc": "Pascal VOC annotations",
    "cvat": "CVAT annotations",
    "labelme": "LabelMe annotations",
    "yolo": "YOLO labels",
    "kitti": "KITTI labels",
    "table": "a table of images",
    "folders": "a folder for each class",
    "masks": "images and their masks",
    "text": "lines of text",
    "columns": "a table",
}
FilesByLayout = dict[Layout, list[str]]  # The files that match each layout.

_MAX_TABLES = 50  # Of each file type, only this many are tried as lists of images.
_MIN_OVERRUNNING_BOXES = 3  # Fewer show no pattern.
_MAX_FRACTION = 1.5  # No real box lies within the first pixel, so edges below this are fractions.


def find_image_layouts(tree: Tree) -> FilesByLayout:
    """Returns the layouts that match files in the tree, in order of precedence.

    Class folders are not among them, since that layout needs no files but the images.
    """
    candidates: FilesByLayout = {
        "coco": coco.find_annotation_files(tree),
        "voc": voc.find_annotation_files(tree),
        "yolo": _find_yolo_files(tree),
        "kitti": list(kitti.find_label_files(tree).values()),
        "cvat": tree.files_of_kind(".xml", cvat.is_cvat),
        "labelme": tree.files_of_kind(".json", labelme.is_labelme),
    }
    annotation_files = {path for paths in candidates.values() for path in paths}
    candidates["table"] = _find_image_tables(tree, annotation_files)
    return {layout: paths for layout, paths in candidates.items() if paths}


def _find_yolo_files(tree: Tree) -> list[str]:
    """Returns the label files or, in a folder without images, configs that point elsewhere."""
    if label_files := yolo.find_label_files(tree):
        return list(label_files.values())
    return [] if tree.images else yolo_config.find_configs(tree)


def _find_image_tables(tree: Tree, annotation_files: set[str]) -> list[str]:
    """Returns the tables that name the images. Beside annotations, they must also have labels."""
    text_files = [
        path
        for path in tree.files_ending(".txt")
        if path not in annotation_files and "imagesets/" not in path.lower()
    ]
    json_files = tree.files_ending(*json_rows.EXTENSIONS)[:_MAX_TABLES]
    paths = [
        *tree.files_ending(*lists.EXTENSIONS)[:_MAX_TABLES],
        *text_files[:_MAX_TABLES],
        *(path for path in json_files if path not in annotation_files),
    ]
    tables = []
    for path in paths:
        describes_one_image = tree.has_image_called(os.path.splitext(path)[0])
        if describes_one_image and not path.endswith(".csv"):
            continue
        if not unread_files.names_images(tree, path):
            continue
        with contextlib.suppress(UserError):  # The file is then reported as unread.
            table = read_table(path)
            if not annotation_files or columns.may_have_labels(table):
                tables.append(path)
    return tables


def several_layouts_error(tree: Tree, candidates: FilesByLayout) -> UserError:
    """Returns the error that asks the user to choose among `candidates`."""
    lines = [f"{tree.root} can be read in more than one way. Pass one of:"]
    for layout, paths in candidates.items():
        examples = abridged(map(tree.relative, paths), 3)
        lines.append(f"--layout={layout}, for {TITLES[layout]}: {examples}")
    return UserError("\n  ".join(lines))


def read_layout(tree: Tree, layout: Layout, paths: Sequence[str], faults: Faults) -> Listing:
    """Reads loose images in a known layout.

    Some readers find their own `paths`. `faults` gets the bad examples all at once, so that its
    advice works.

    Raises:
        UserError: If the data is damaged or ambiguous, or has more bad examples than allowed.
    """
    reader_faults = Faults(skip=True)
    listing = _run_reader(tree, layout, paths, reader_faults)
    bad_examples = reader_faults.descriptions

    only_lacks_images = bad_examples and all(IS_NOT_BELOW in fault for fault in bad_examples)
    if only_lacks_images and not listing.items:
        raise UserError(f"{bad_examples[0]}, nor is any other. Give their folder with --images.")
    good_count = len(listing.items)
    if listing.has_boxes and not any(item.boxes for item in listing.items):
        good_count = 0  # Images without objects do not show that the format was understood.
    faults.add_all(bad_examples, good_count, TITLES[layout])

    train_on_items_without_split(tree, layout, listing)
    if listing.has_boxes:
        _check_box_units(tree, layout, listing)
        if not tree.hints.is_settled:
            _refuse_overrunning_boxes(tree, layout, listing)
    return dataclasses.replace(listing, hints=tree.hints)


def _run_reader(tree: Tree, layout: Layout, paths: Sequence[str], faults: Faults) -> Listing:
    match layout:
        case "folders":
            return folders.read(tree)
        case "table":
            if tables := run_lengths.find_tables(tree, paths):
                return run_lengths.read(tree, tables, faults)
            tables = [with_image_column(tree, read_table(path)) for path in paths]
            return lists.read(tree, tables, faults)
        case "yolo":
            config_path = next((path for path in paths if not path.endswith(".txt")), None)
            return yolo.read(tree, faults, config_path)
        case "voc":
            return voc.read(tree, faults)
        case "kitti":
            return kitti.read(tree, faults)
        case "coco":
            return coco.read(tree, paths, faults)
        case "cvat":
            return cvat.read(tree, paths, faults)
        case "labelme":
            return labelme.read(tree, paths, faults)
    raise ValueError(f"{layout} is not a layout of loose images.")


def train_on_items_without_split(tree: Tree, layout: Layout, listing: Listing) -> None:
    """Gives training the items whose split is empty. Beside a named training split, it asks."""
    unnamed = [item for item in listing.items if not item.split]
    if unnamed and any(item.split == TRAIN for item in listing.items):
        where = next((box.where for item in unnamed for box in item.boxes), unnamed[0].path)
        tree.hints.refuse_unless_settled(
            f"{where}: no name gives the split of this image ({len(unnamed):,} are like it), and "
            "it would join those that are named for training",
            "Put train, val or test into the name of its list, its annotation file or its folder",
            layout,
        )
    listing.items = [item if item.split else item._replace(split=TRAIN) for item in listing.items]


def _check_box_units(tree: Tree, layout: Layout, listing: Listing) -> None:
    """Notes on the listing whether its boxes are in fractions. Refuses data that has no boxes."""
    hints = tree.hints
    largest_edge = max(
        (max(box.edges) for item in listing.items for box in item.boxes), default=None
    )
    if largest_edge is None:
        if hints.is_settled or hints.is_other_data:
            return
        raise UserError(
            f"{tree.root} was read as {TITLES[layout]}, and has no box at all. Check that the "
            "annotations were exported with their objects."
        )
    # A table states no unit. The other formats do, and only a cross-check overrules them.
    values_decide_unit = layout == "table" or hints.cross_checks
    if values_decide_unit and largest_edge < _MAX_FRACTION:
        listing.in_fractions = True


def _refuse_overrunning_boxes(tree: Tree, layout: Layout, listing: Listing) -> None:
    """Refuses data in which over a third of the sampled boxes reach outside their images."""
    overrunning, sample_size = boxes.sample_overrunning_boxes(listing)
    if len(overrunning) >= _MIN_OVERRUNNING_BOXES and 3 * len(overrunning) > sample_size:
        tree.hints.refuse_unless_settled(
            f"{overrunning[0].where}: the box overruns its image, as {len(overrunning):,} of "
            f"{sample_size:,} sampled boxes do, and would be clipped",
            "Check that corners are not given as sizes, and that the images were not resized",
            layout,
        )
