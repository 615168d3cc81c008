"""Files such as train.txt, which name the images of a split, a line each."""

import os
from collections.abc import Iterable, Mapping

from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.splits import TEST, TRAIN, split_within, words_of
from data_io.base.text import clean
from data_io.formats.listing import Listing
from data_io.formats.tree import Tree, has_image_name
from data_io.storage.text_files import read_names, read_start

_LINES_TO_TRY = 20


def among(tree: Tree, paths: Iterable[str]) -> dict[str, str]:
    """The split of each of those files that is such a list."""
    named = {x: split_within(" ".join(words_of(os.path.basename(x)))) for x in paths}
    return {path: split for path, split in named.items() if split and _is_a_list(tree, path)}


def _is_a_list(tree: Tree, path: str) -> bool:
    if not path.lower().endswith((".txt", ".csv", ".lst", ".list")):
        return False
    lines = list(filter(None, map(clean, read_start(path).split("\n"))))[:_LINES_TO_TRY]
    is_rows = any(
        has_image_name(line.replace(",", " ").split()[0]) and not has_image_name(line)
        for line in lines
        if line.strip(", ")
    )
    return not is_rows and any(map(tree.has_image_called, lines))


def images_in(tree: Tree, path: str, split: str, faults: Faults) -> list[str]:
    found = []
    for nth, line in enumerate(read_names(path)):
        try:
            found.append(tree.find_image(line, split, beside=path))
        except BadExample as cause:
            if nth or not path.lower().endswith(".csv"):  # Or it is a header.
                faults.add(path, cause)
    return found


def read(tree: Tree, lists: Mapping[str, str], faults: Faults) -> dict[str, str]:
    """The split of each image that is listed."""
    splits: dict[str, tuple[str, str]] = {}
    for path, split in lists.items():
        for image in images_in(tree, path, split, faults):
            if (first := splits.setdefault(image, (split, path)))[0] != split:
                faults.add(
                    path, f"'{tree.relative(image)}' is in another split's list too, {first[1]}"
                )
    return {image: split for image, (split, _) in splits.items()}


def apply(tree: Tree, listing: Listing, lists: Mapping[str, str], faults: Faults) -> None:
    """To a listing of any layout. If that has splits of its own, the two must agree."""
    listed = read(tree, lists, faults)
    listing.described_by += lists
    if any(item.split != TRAIN for item in listing.items):
        for item in (x for x in listing.items if listed.get(x.path, x.split) != x.split):
            path = next(path for path, split in lists.items() if split == listed[item.path])
            raise UserError(
                f"{path} lists {item.name}, which otherwise is in the {item.split} split. Make "
                "the two agree, or move the lists away."
            )
        return
    _place(listing, listed, None if TRAIN in lists.values() else TRAIN)


def apply_flags(tree: Tree, listing: Listing, paths: Iterable[str]) -> None:
    """As in CUB and NABirds: one file gives each image an id, and one flags those to train on."""
    for flags in (path for path in paths if os.path.basename(path) == "train_test_split.txt"):
        if not os.path.isfile(names := os.path.join(os.path.dirname(flags), "images.txt")):
            continue
        written, flagged = (
            dict(line.partition(" ")[::2] for line in read_names(x)) for x in (names, flags)
        )
        try:
            splits = {
                tree.find_image(written[key]): (TEST, TRAIN)[int(x)] for key, x in flagged.items()
            }
        except (BadExample, LookupError, ValueError) as cause:
            raise UserError(
                f"{flags} does not fit {names} ({cause}). Restore what is missing."
            ) from None
        _place(listing, splits, None)
        listing.described_by += [names, flags]


def _place(listing: Listing, splits: Mapping[str, str], rest: str | None) -> None:
    placed = [(item, splits.get(item.path, rest)) for item in listing.items]
    listing.leave_out(
        "are images that no split's list names", (x.path for x, to in placed if not to)
    )
    listing.items = [item._replace(split=split) for item, split in placed if split]
