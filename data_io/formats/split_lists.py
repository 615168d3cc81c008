"""Reads files such as train.txt, which name the images of one split, a line each."""

import os
from collections.abc import Iterable, Mapping

from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.splits import TEST, TRAIN, split_mentioned_in, words_of
from data_io.base.text import clean_name
from data_io.formats.listing import Listing
from data_io.formats.tree import Tree, has_image_name
from data_io.storage.text_files import read_names, read_start

_EXTENSIONS = (".txt", ".csv", ".lst", ".list")
_LINES_TO_TRY = 20
_SPLIT_BY_FLAG = (TEST, TRAIN)


def find_split_lists(tree: Tree, paths: Iterable[str]) -> dict[str, str]:
    """Returns those of `paths` that list a split's images, each with its split."""
    split_by_list = {}
    for path in paths:
        split = split_mentioned_in(" ".join(words_of(os.path.basename(path))))
        if split and _lists_only_images(tree, path):
            split_by_list[path] = split
    return split_by_list


def _lists_only_images(tree: Tree, path: str) -> bool:
    if not path.lower().endswith(_EXTENSIONS):
        return False
    cleaned = (clean_name(line) for line in read_start(path).split("\n"))
    lines = [line for line in cleaned if line and not line.startswith("#")][:_LINES_TO_TRY]
    if any(_has_more_than_an_image(line) for line in lines):
        return False
    return any(tree.has_image_called(line) for line in lines)


def _has_more_than_an_image(line: str) -> bool:
    """Returns whether a line is a table's row, such as `1.jpg,cat`."""
    if not line.strip(", "):
        return False
    first_cell = line.replace(",", " ").split()[0]
    return has_image_name(first_cell) and not has_image_name(line)


def read_split_list(tree: Tree, path: str, split: str, faults: Faults) -> list[str]:
    """Returns the paths of the images that one list names."""
    images = []
    for index, line in enumerate(read_names(path, skip_comments=True)):
        try:
            images.append(tree.find_image(line, near=split, beside=path))
        except BadExample as cause:
            is_header = index == 0 and path.lower().endswith(".csv")
            if not is_header:
                faults.add(path, cause)
    return images


def read_split_lists(
    tree: Tree, split_by_list: Mapping[str, str], faults: Faults
) -> dict[str, str]:
    """Returns the split of each listed image. An image in two splits is a fault."""
    list_by_image: dict[str, str] = {}
    for path, split in split_by_list.items():
        for image in read_split_list(tree, path, split, faults):
            first_list = list_by_image.setdefault(image, path)
            if split_by_list[first_list] != split:
                name = tree.relative(image)
                faults.add(path, f"'{name}' is in another split's list too, {first_list}")
    return {image: split_by_list[path] for image, path in list_by_image.items()}


def apply_split_lists(
    tree: Tree, listing: Listing, split_by_list: Mapping[str, str], faults: Faults
) -> None:
    """Moves the items of a listing, of any layout, to the splits that list them.

    Raises:
        UserError: If the listing already has splits, and the lists contradict them.
    """
    split_by_image = read_split_lists(tree, split_by_list, faults)
    listing.described_by.extend(split_by_list)
    if all(item.split == TRAIN for item in listing.items):
        has_training_list = TRAIN in split_by_list.values()
        _assign_splits(listing, split_by_image, default=None if has_training_list else TRAIN)
        return
    for item in listing.items:
        listed_split = split_by_image.get(item.path, item.split)
        if listed_split != item.split:
            path = next(path for path, split in split_by_list.items() if split == listed_split)
            raise UserError(
                f"{path} lists {item.name}, which otherwise is in the {item.split} split. Make "
                "the two agree, or move the lists away."
            )


def apply_train_flags(tree: Tree, listing: Listing, paths: Iterable[str]) -> None:
    """Applies the splits of CUB and NABirds, if `paths` has their files.

    There, images.txt gives each image an id, and train_test_split.txt flags the ids to train on.
    """
    for flags_path in paths:
        if os.path.basename(flags_path) != "train_test_split.txt":
            continue
        names_path = os.path.join(os.path.dirname(flags_path), "images.txt")
        if not os.path.isfile(names_path):
            continue
        name_by_id = _read_values_by_id(names_path)
        flag_by_id = _read_values_by_id(flags_path)
        try:
            split_by_image = {
                tree.find_image(name_by_id[image_id]): _SPLIT_BY_FLAG[int(flag)]
                for image_id, flag in flag_by_id.items()
            }
        except (BadExample, LookupError, ValueError) as cause:
            raise UserError(
                f"{flags_path} does not fit {names_path} ({cause}). Restore what is missing."
            ) from None
        _assign_splits(listing, split_by_image, default=None)
        listing.described_by += [names_path, flags_path]


def _read_values_by_id(path: str) -> dict[str, str]:
    lines = (line.partition(" ") for line in read_names(path))
    return {image_id: value for image_id, _, value in lines}


def _assign_splits(
    listing: Listing, split_by_image: Mapping[str, str], default: str | None
) -> None:
    """Sets each item's split. An unlisted item goes to `default`, or is left out without one."""
    items = []
    unlisted = []
    for item in listing.items:
        if split := split_by_image.get(item.path, default):
            items.append(item._replace(split=split))
        else:
            unlisted.append(item.path)
    listing.items = items
    listing.leave_out("are images that no split's list names", unlisted)
