"""A folder for each class, with or without folders for the splits."""

import collections
import re

from data_io.base.errors import UserError, abridged
from data_io.base.splits import (
    TEST,
    TRAIN,
    is_generic,
    split_named,
    split_within,
    splits_of_siblings,
    telling_words,
    words_of,
)
from data_io.base.text import clean
from data_io.formats.listing import Item, Listing, sorted_classes
from data_io.formats.tree import Tree

Folder = tuple[str, ...]
Places = dict[Folder, tuple[str, str | None]]  # The split and the class of each that holds images.


def read(tree: Tree) -> Listing:
    names = list(map(tree.relative, tree.images))
    folders = {
        name: tuple(filter(None, name.split("/"))) for name in {x.rpartition("/")[0] for x in names}
    }
    places = _places(tree, set(folders.values()))
    listing, loose = Listing([], []), list[Item]()
    for path, name in zip(tree.images, names, strict=True):
        split, label = places[folders[name.rpartition("/")[0]]]
        (loose if label is None else listing.items).append(Item(path, name, split, label))
    if not listing.items:
        raise UserError(
            f"{tree.root} has images but no class folders. Put each class in a folder of its own, "
            "or pass a CSV file of paths and labels."
        )
    listing.unlabelled = [item for item in loose if item.split == TEST]
    listing.leave_out("are images in no class folder", (x.path for x in loose if x.split != TEST))
    listing.classes = sorted_classes((label for _, label in places.values() if label), tree.root)
    return listing


def doubt(listing: Listing) -> str | None:
    """Why its folders may well not be classes."""
    classes = listing.classes
    # Such as images_part_1 and images_part_2.
    are_parts = len({re.sub(r"\d", "", x) for x in classes}) == 1 and telling_words(
        classes[0]
    ) != words_of(classes[0])
    if are_parts or all(map(is_generic, classes)):
        return f"the folders {abridged(classes, 4)} are not named like classes"
    trained = {item.label for item in listing.items if item.split == TRAIN}
    untrained = (name for name in classes if trained and name not in trained)
    for name in (name for name in untrained if is_generic(name) or split_within(name)):
        example = next(item for item in listing.items if item.label == name)
        return f"{example.name} is in a folder '{name}', which is no class of training"
    return None


def _places(tree: Tree, folders: set[Folder]) -> Places:
    def names_at(level: int) -> set[str]:
        return {folder[level] for folder in folders if len(folder) > level}

    def splits_at(level: int) -> dict[str, str]:
        names = names_at(level)
        if not tree.hints.infers_splits:
            return {name: split for name in names if (split := split_named(name))}
        return splits_of_siblings(names)

    def are_splits(level: int) -> bool:
        return bool(names_at(level)) and splits_at(level).keys() == names_at(level)

    top = 0  # An unpacked archive often adds a folder around everything.
    while len(names_at(top)) == 1 and not are_splits(top) and len(names_at(top + 1)) > 0:
        top += 1
    splits = splits_at(top)
    if are_splits(top):
        below = collections.defaultdict(set)
        for folder in folders:
            below[folder[: top + 1]].add(folder)
        found: Places = {}
        for start, own in below.items():
            split = splits[start[top]] if len(start) > top else TRAIN
            found |= _within_a_split(tree, own, start, split)
        return found
    nested = any(len(f) > top + 1 and f[top] in splits for f in folders)
    if len(splits) > 1 or nested:  # A lone `train` of images is the vehicle.
        raise UserError(
            f"{tree.root} has split folders ({abridged(sorted(splits))}) beside others "
            f"({abridged(sorted(names_at(top) - splits.keys()))}). Move the others out of the "
            "data, or their class folders into a split."
        )
    inner = splits_at(top + 1) if are_splits(top + 1) else {}
    return {f: (inner.get("".join(f[top + 1 : top + 2]), TRAIN), _name(f, top)) for f in folders}


def _within_a_split(tree: Tree, folders: set[Folder], start: Folder, split: str) -> Places:
    """Passes over a folder that only wraps the split, as in train/train and test/images."""
    level = len(start)
    while tree.hints.infers_splits and len(names := {_name(f, level) for f in folders}) == 1:
        (name,) = names
        wraps = name and (is_generic(name) or name in (start[-1], "unknown"))
        if not wraps or not (split == TEST or all(len(f) > level + 1 for f in folders)):
            break
        level += 1
    return {folder: (split, _name(folder, level)) for folder in folders}


def _name(folder: Folder, level: int) -> str | None:
    return clean(folder[level]) or None if len(folder) > level else None
