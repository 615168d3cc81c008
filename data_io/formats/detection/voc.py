"""Pascal VOC: an XML file for each image, and lists of the splits in ImageSets/Main."""

import os
import re
from xml.etree.ElementTree import Element

from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.splits import TEST, TRAIN, split_named, split_within
from data_io.base.text import clean, number
from data_io.formats import markup
from data_io.formats.listing import Box, Item, Listing, around, sorted_classes
from data_io.formats.markup import text_of
from data_io.formats.tree import Tree
from data_io.storage.text_files import read_names, read_start

_FILES_TO_TRY = 20
_EDGES = ("xmin", "ymin", "xmax", "ymax")


def annotation_files(tree: Tree) -> list[str]:
    """Every XML file but those that are plainly something else, so that damage is reported."""
    paths = tree.ending(".xml")
    if not any(map(_is_voc, paths[:_FILES_TO_TRY])):
        return []
    return [path for path in paths if tree.has_image_called(_stem(path)) or _is_voc(path)]


def _is_voc(path: str) -> bool:
    return bool(re.search(r"<(\w+:)?annotation[\s>]", read_start(path), re.I))


def _stem(path: str) -> str:
    return clean(os.path.splitext(os.path.basename(path))[0])


def read(tree: Tree, faults: Faults) -> Listing:
    paths, lists = annotation_files(tree), _list_files(tree)
    listed, listing = _image_sets(lists), Listing([], [], True, described_by=[*paths, *lists])
    renamed: list[str] = []
    for path in paths:
        if listed and _stem(path) not in listed:
            listing.leave_out("are annotations that no list in ImageSets names", [path])
            continue
        try:
            root = markup.parse(path, "annotation")
            listing.items.append(item := _item(tree, path, root, listed.get(_stem(path))))
            stated = _stem(text_of(root, "filename").replace("\\", "/"))
            renamed += [path] * (stated != _stem(item.path) and tree.has_image_called(stated))
        except (BadExample, ValueError) as cause:
            faults.add(path, cause)
    if renamed:
        tree.hints.refuse_unless_settled(
            f"{len(renamed):,} XML files, such as {tree.relative(renamed[0])}, have another image "
            "as their <filename>, and each would go with the image of its own name",
            "Name each file for the image that it describes",
            "voc",
        )
    has_test = any(item.split == TEST for item in listing.items)
    for stem in sorted(listed.keys() - set(map(_stem, paths))):
        if listed[stem] == TEST and not has_test and tree.has_image_called(stem):
            image = _find_image(tree, stem, "", "")
            listing.unlabelled.append(Item(image, tree.relative(image), TEST))
        else:
            faults.add(f"{tree.root}/ImageSets", f"'{stem}' is listed, but there is no {stem}.xml")
    labels = (box.label for item in listing.items for box in item.boxes)
    listing.classes = sorted_classes(labels, tree.root)
    return listing


def _item(tree: Tree, path: str, root: Element, split: str | None) -> Item:
    image = _find_image(tree, _stem(path), text_of(root, "filename"), tree.folder_of(path))
    boxes = [_box(one, path, nth) for nth, one in enumerate(root.findall("object"), 1)]
    width, height = (number(text_of(root, f"size/{side}") or "0") for side in ("width", "height"))
    split = split or tree.split_of(path) or tree.split_of(image) or TRAIN
    return Item(image, tree.relative(image), split, None, boxes, (width, height))


def _find_image(tree: Tree, stem: str, filename: str, near: str) -> str:
    """Renaming files leaves <filename> stale, so the XML file's own name comes first."""
    try:
        return tree.find_image(stem, f"{near}/JPEGImages")
    except BadExample:
        return tree.find_image(filename or stem, f"{near}/JPEGImages")


def _box(element: Element, path: str, nth: int) -> Box:
    if not (name := text_of(element, "name")):
        raise BadExample(f"object {nth} has no <name>")
    written = [text_of(element, f"bndbox/{edge}") for edge in _EDGES]
    if all(written):
        xmin, ymin, xmax, ymax = map(number, written)
    elif points := element.findall("polygon/pt"):  # As the LabelMe website writes them.
        xmin, ymin, xmax, ymax = around([number(text_of(x, axis)) for axis in "xy"] for x in points)
    else:
        raise BadExample(f"object {nth} has no <bndbox/{_EDGES[written.index('')]}>")
    difficult = text_of(element, "difficult").lower() in ("1", "1.0", "true")
    return Box(name, (xmin, ymin, xmax, ymax), f"{path}, object {nth}", difficult=difficult)


def _list_files(tree: Tree) -> list[str]:
    return [path for path in tree.ending(".txt") if "imagesets/" in tree.relative(path).lower()]


def _image_sets(paths: list[str]) -> dict[str, str]:
    """The split of each listed image. `trainval` counts only for images in no other list.

    A list such as cat_val.txt has all the split's images, with flags. Some tools write no other.
    """
    main = {x: _stem(x).lower() for x in paths if re.search(r"imagesets/(main/)?[^/]+$", x, re.I)}
    plain = {path: name for path, name in main.items() if split_named(name) or name == "trainval"}
    splits: dict[str, str] = {}
    both: list[str] = []
    for path, name in (plain or main).items():
        lines = (x if plain else re.sub(r"\s+-?[01]$", "", x) for x in read_names(path))
        stems = [re.sub(r"\.(jpe?g|png)$", "", line, flags=re.I) for line in lines]
        if name.endswith("trainval"):
            both += stems
        elif split := split_within(name):
            for stem in stems:
                if splits.setdefault(stem, split) != split:
                    raise UserError(
                        f"{path} lists '{stem}', which is also in the {splits[stem]} list. "
                        "Keep it in one."
                    )
    return dict.fromkeys(both, TRAIN) | splits
