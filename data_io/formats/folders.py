"""Reads a folder for each class, with or without folders for the splits."""

import collections
import re
from typing import NamedTuple

from data_io.base.errors import UserError, abridged
from data_io.base.splits import (
    TEST,
    TRAIN,
    distinctive_words,
    is_generic,
    split_mentioned_in,
    split_named,
    splits_of_siblings,
    words_of,
)
from data_io.base.text import clean_name
from data_io.formats.listing import Item, Listing, sorted_classes
from data_io.formats.tree import Tree

Folder = tuple[str, ...]  # The names on the way from the root to a folder that holds images.


class _Role(NamedTuple):
    """The split and the class of the images in one folder."""

    split: str
    label: str | None


def read(tree: Tree) -> Listing:
    """Lists the tree's images, each with the class that its folder is named for.

    Raises:
        UserError: If there are no class folders, or split folders lie beside other folders.
    """
    names = [tree.relative(path) for path in tree.images]
    folder_paths = {name.rpartition("/")[0] for name in names}
    folders = {path: tuple(name for name in path.split("/") if name) for path in folder_paths}
    roles = _assign_roles(tree, set(folders.values()))

    listing = Listing()
    outside_classes = []
    for path, name in zip(tree.images, names, strict=True):
        split, label = roles[folders[name.rpartition("/")[0]]]
        if label is not None:
            listing.items.append(Item(path, name, split, label))
        elif split == TEST:
            listing.unlabelled.append(Item(path, name, split))
        else:
            outside_classes.append(path)
    if not listing.items:
        raise UserError(
            f"{tree.root} has images but no class folders. Put each class in a folder of its own, "
            "or pass a CSV file of paths and labels."
        )
    listing.leave_out("are images in no class folder", outside_classes)
    labels = (role.label for role in roles.values() if role.label)
    listing.classes = sorted_classes(labels, tree.root)
    return listing


def read_if_plainly_classes(tree: Tree) -> Listing | None:
    """Returns what `read` does, or None unless the folders are clearly two or more classes."""
    try:
        listing = read(tree)
    except UserError:
        return None
    if len(listing.classes) < 2 or why_not_classes(listing):
        return None
    return listing


def why_not_classes(listing: Listing) -> str | None:
    """Returns a reason to suspect that the listing's folders are not classes, if there is one."""
    classes = listing.classes
    differ_only_in_digits = len({re.sub(r"\d", "", name) for name in classes}) == 1
    # For example, images_part_1 and images_part_2.
    are_numbered_parts = differ_only_in_digits and distinctive_words(classes[0]) != words_of(
        classes[0]
    )
    if are_numbered_parts or all(is_generic(name) for name in classes):
        return f"the folders {abridged(classes, 4)} are not named like classes"

    training_classes = {item.label for item in listing.items if item.split == TRAIN}
    if not training_classes:
        return None
    for name in classes:
        if name not in training_classes and (is_generic(name) or split_mentioned_in(name)):
            example = next(item for item in listing.items if item.label == name)
            return f"{example.name} is in a folder '{name}', which is no class of training"
    return None


def _assign_roles(tree: Tree, folders: set[Folder]) -> dict[Folder, _Role]:
    """Works out whether the folders are SPLIT/CLASS, CLASS/SPLIT or just CLASS."""

    def names_at(level: int) -> set[str]:
        return {folder[level] for folder in folders if len(folder) > level}

    def splits_at(level: int) -> dict[str, str]:
        if tree.hints.infers_splits:
            return splits_of_siblings(names_at(level))
        splits = {name: split_named(name) for name in names_at(level)}
        return {name: split for name, split in splits.items() if split}

    def are_all_splits(level: int) -> bool:
        return bool(names_at(level)) and splits_at(level).keys() == names_at(level)

    top = 0  # An unpacked archive often adds a folder around everything, which is skipped.
    while len(names_at(top)) == 1 and not are_all_splits(top) and names_at(top + 1):
        top += 1

    top_splits = splits_at(top)
    if are_all_splits(top):
        return _roles_below_splits(tree, folders, top, top_splits)

    # A lone folder `train` that holds images directly is a class: the vehicle.
    split_has_subfolders = any(
        len(folder) > top + 1 and folder[top] in top_splits for folder in folders
    )
    if len(top_splits) > 1 or split_has_subfolders:
        raise UserError(
            f"{tree.root} has split folders ({abridged(sorted(top_splits))}) beside others "
            f"({abridged(sorted(names_at(top) - top_splits.keys()))}). Move the others out of the "
            "data, or their class folders into a split."
        )

    inner_splits = splits_at(top + 1) if are_all_splits(top + 1) else {}
    roles = {}
    for folder in folders:
        split = inner_splits.get(folder[top + 1], TRAIN) if len(folder) > top + 1 else TRAIN
        roles[folder] = _Role(split, _name_at(folder, top))
    return roles


def _roles_below_splits(
    tree: Tree, folders: set[Folder], split_level: int, split_by_name: dict[str, str]
) -> dict[Folder, _Role]:
    by_split_folder = collections.defaultdict(set)
    for folder in folders:
        by_split_folder[folder[: split_level + 1]].add(folder)

    roles = {}
    for split_folder, members in by_split_folder.items():
        is_above_splits = len(split_folder) <= split_level
        split = TRAIN if is_above_splits else split_by_name[split_folder[split_level]]
        class_level = len(split_folder)
        if tree.hints.infers_splits:
            class_level = _level_below_wrappers(members, split_folder, split)
        for folder in members:
            roles[folder] = _Role(split, _name_at(folder, class_level))
    return roles


def _level_below_wrappers(folders: set[Folder], split_folder: Folder, split: str) -> int:
    """Returns the level of the classes, past wrappers such as train/train and test/images."""
    level = len(split_folder)
    while True:
        names = {_name_at(folder, level) for folder in folders}
        if len(names) != 1:
            return level
        (name,) = names
        is_wrapper = name and (is_generic(name) or name in (split_folder[-1], "unknown"))
        has_classes_below = all(len(folder) > level + 1 for folder in folders)
        if not is_wrapper or not (has_classes_below or split == TEST):
            return level
        level += 1


def _name_at(folder: Folder, level: int) -> str | None:
    if len(folder) <= level:
        return None
    return clean_name(folder[level]) or None
