"""Reads a whole folder of loose images.

Exactly one layout must fit, and it must leave no file of labels unread. Anything else is refused,
unless the user has settled the question by naming the layout.
"""

import os
import re
from collections.abc import Sequence

from data_io.base.errors import Faults, UserError, abridged
from data_io.base.splits import TEST
from data_io.formats import folders, folders_with_tables, layouts, split_lists, unread_files
from data_io.formats.image_lists import lists
from data_io.formats.layouts import TITLES, FilesByLayout
from data_io.formats.listing import Item, Listing
from data_io.formats.segmentation import cityscapes, mask_files
from data_io.formats.tree import Tree
from data_io.hints import Layout

# What the downloads of COCO and KITTI have beside their boxes, for other tasks.
_FOR_OTHER_TASKS = {
    "coco": r"/(captions|person_keypoints|stuff|panoptic)_[^/]+\.json$",
    "kitti": r"/(calib|planes|oxts)/[^/]+$",
}


def read_image_folder(
    tree: Tree, candidates: FilesByLayout, faults: Faults
) -> tuple[Layout, Listing]:
    """Chooses a layout among `candidates`, and returns it with the listing that it gives.

    Raises:
        UserError: If several layouts fit, or the chosen one leaves labels unread.
    """
    if tree.hints.takes_first_layout:
        layout = tree.hints.layout or _first_layout(tree, candidates)
        return layout, _read_or_explain(tree, layout, candidates, faults)

    layout, listing = _read_sole_layout(tree, candidates, faults)
    _use_remaining_files(tree, layout, listing, faults)
    if layout == "folders":
        folders_with_tables.add_columns(tree, listing, candidates.get("table", []))
    if not tree.hints.is_settled:
        _refuse_unread_labels(tree, layout, listing)
        _refuse_misleading_folders(tree, layout, listing, candidates)
    return layout, listing


def read_with_mask_files(tree: Tree, mask_by_image: dict[str, str], faults: Faults) -> Listing:
    """Reads images and their masks. Unless only masks are wanted, class folders add labels."""
    reader_faults = Faults(skip=True)
    listing = mask_files.read(tree, mask_by_image, reader_faults)
    faults.add_all(reader_faults.descriptions, len(listing.items), TITLES["masks"])
    if tree.hints.masks or any(map(cityscapes.ANNOTATION.search, mask_by_image.values())):
        return listing
    if class_folders := folders.read_if_plainly_classes(tree):
        labels = {item.path: item.label for item in class_folders.items}
        if all(item.path in labels for item in listing.items):
            listing.items = [item._replace(label=labels[item.path]) for item in listing.items]
            listing.classes = class_folders.classes
    return listing


def _first_layout(tree: Tree, candidates: FilesByLayout) -> Layout:
    """Returns the first layout that fits. A table wins only if all images share one folder."""
    layout: Layout = next(iter(candidates), "folders")
    if layout == "table" and len({os.path.dirname(image) for image in tree.images}) != 1:
        return "folders"
    return layout


def _read_sole_layout(
    tree: Tree, candidates: FilesByLayout, faults: Faults
) -> tuple[Layout, Listing]:
    """Reads the layout that the user named, or else the only one that fits."""
    layout = tree.hints.layout
    if layout is None:
        if len(candidates) > 1:
            raise layouts.several_layouts_error(tree, candidates)
        layout = next(iter(candidates), "folders")
        listing = folders.read_if_plainly_classes(tree) if layout == "table" else None
        if listing:
            folders_with_tables.reconcile(tree, listing, candidates["table"])
            return "folders", listing
    return layout, _read_or_explain(tree, layout, candidates, faults)


def _read_or_explain(
    tree: Tree, layout: Layout, candidates: FilesByLayout, faults: Faults
) -> Listing:
    """Reads `layout`. If class folders fail, annotations in an unknown format get the blame."""
    try:
        return layouts.read_layout(tree, layout, candidates.get(layout, []), faults)
    except UserError:
        if layout != "folders":
            raise
        if unread := unread_files.find_annotations(tree, tree.non_images):
            raise _unknown_format_error(tree, unread) from None
        if pair := mask_files.find_mask_and_image(tree):
            raise UserError(". ".join(mask_files.explain_pair(tree, *pair)) + ".") from None
        raise


def _use_remaining_files(tree: Tree, layout: Layout, listing: Listing, faults: Faults) -> None:
    """Applies what any layout may have beside it: lists of each split, and unlabelled images."""
    if split_by_list := split_lists.find_split_lists(tree, _unread_paths(tree, listing)):
        list_faults = Faults(skip=True)
        split_lists.apply_split_lists(tree, listing, split_by_list, list_faults)
        faults.add_all(list_faults.descriptions, len(listing.items), "lists of each split's images")
    split_lists.apply_train_flags(tree, listing, _unread_paths(tree, listing))
    listing.described_by += unread_files.find_redundant(tree, listing, _unread_paths(tree, listing))
    if layout == "table" and not listing.unlabelled:
        listing.unlabelled = _unlisted_test_images(tree, listing)


def _unread_paths(tree: Tree, listing: Listing) -> list[str]:
    explained = listing.left_out_paths().union(listing.described_by)
    return [path for path in tree.non_images if path not in explained]


def _unlisted_test_images(tree: Tree, listing: Listing) -> list[Item]:
    """Returns the images in a test folder that no table names, as Kaggle's data sets have."""
    if any(item.split == TEST for item in listing.items):
        return []
    explained = listing.left_out_paths().union(item.path for item in listing.items)
    return [
        Item(path, tree.relative(path), TEST)
        for path in tree.images
        if path not in explained and tree.split_of(path) == TEST
    ]


def _refuse_unread_labels(tree: Tree, layout: Layout, listing: Listing) -> None:
    unread = _unread_paths(tree, listing)
    if pattern := _FOR_OTHER_TASKS.get(layout):
        unread = [path for path in unread if not re.search(pattern, path)]
    if empty := unread_files.find_empty_annotation(tree, unread):
        raise UserError(f"{empty} is empty, as a failed export leaves it. Restore or remove it.")
    if annotations := unread_files.find_annotations(tree, unread):
        raise _unknown_format_error(tree, annotations, _how_to_force(layout))


def _refuse_misleading_folders(
    tree: Tree, layout: Layout, listing: Listing, candidates: FilesByLayout
) -> None:
    """Refuses class folders that do not look like classes, and boxes that contradict folders."""
    if layout == "folders" and (pair := mask_files.find_mask_and_image(tree)):
        tree.hints.refuse_unless_settled(*mask_files.explain_pair(tree, *pair), layout)
    reason = folders.why_not_classes(listing) if layout == "folders" else None
    if reason and mask_files.find_unpaired_masks(tree):
        raise mask_files.no_masks_error(tree)
    if reason:
        raise UserError(
            f"{tree.root} has no annotations or table of labels, and {reason}. Put the class "
            f"folders at its top, or directly in train/ and test/.{_how_to_force(layout)}"
        )
    if not listing.has_boxes:
        return
    if item := _find_misfiled_image(listing):
        raise layouts.several_layouts_error(
            tree, {layout: candidates[layout], "folders": [item.path]}
        )


def _find_misfiled_image(listing: Listing) -> Item | None:
    """Returns an image that has no box of its folder's class, if over a tenth are like that."""
    classes = set(listing.classes)
    in_class_folders = 0
    misfiled = []
    for item in listing.items:
        folder_classes = classes.intersection(item.name.split("/")[:-1])
        if folder_classes and item.boxes:
            in_class_folders += 1
            if folder_classes.isdisjoint(box.label for box in item.boxes):
                misfiled.append(item)
    return misfiled[0] if 10 * len(misfiled) > in_class_folders else None


def _how_to_force(layout: Layout) -> str:
    return f" To read it as {TITLES[layout]} all the same, pass --layout={layout}."


def _unknown_format_error(tree: Tree, paths: Sequence[str], last_advice: str = "") -> UserError:
    message = (
        f"{tree.root} has annotations or lists of its images that Lockstep does not understand: "
        f"{abridged(map(tree.relative, paths), 3)}. Export them as COCO, Pascal VOC or YOLO, or as "
        "a table with the columns path and label."
    )
    if any(os.path.splitext(path)[1].lower() in lists.EXTENSIONS for path in paths):
        message += " Pass a table as --data, to hear what it lacks."
    return UserError(message + last_advice)
