"""YOLO text: a line for each box, in a file beside the image (Darknet) or under labels/."""

import collections
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from data_io.base.console import say
from data_io.base.errors import Faults, UserError, abridged
from data_io.base.limits import MAX_CLASSES
from data_io.base.splits import TEST, TRAIN, VALIDATION
from data_io.base.text import number
from data_io.formats import pairing, split_lists
from data_io.formats.detection import yolo_config
from data_io.formats.detection.yolo_config import Config
from data_io.formats.listing import Box, Item, Listing, around, require_name
from data_io.formats.tree import Tree, is_image
from data_io.hints import refuse_doubt
from data_io.storage.text_files import read_names, read_start, read_text

Names = dict[int, str]
_BOX_LINE = re.compile(r"^\s*[\d.]+([ \t]+[-+\d.,eE]+){4}", re.M)
_NAME_FILES = (".names", "/classes.txt", "/_darknet.labels", "/predefined_classes.txt")


def label_files(tree: Tree) -> dict[str, str]:
    return pairing.label_files(tree, _BOX_LINE)


def configs(tree: Tree) -> list[str]:
    return list(filter(yolo_config.is_config, tree.ending(*yolo_config.EXTENSIONS)))


def read(tree: Tree, faults: Faults, config_path: str | None = None) -> Listing:
    """A YAML or .data file is the authority on names and splits, and otherwise the folders are."""
    config = yolo_config.read(config_path) if config_path else _only_config(tree)
    listing = Listing([], [], has_boxes=True, in_fractions=True)
    if config:
        listing.described_by += filter(None, [config.path, config.names_file])
    if config and config.places and tree.hints.infers_splits:
        tree, splits = _as_configured(tree, config, listing, faults)
    else:
        splits = _as_found(tree, listing, faults)
    labels, names = label_files(tree), _ClassNames(tree, config, listing)
    for image, split in splits.items():
        path = labels.get(image)
        boxes = _boxes(path, names.beside(path), config, faults) if path else []
        if boxes is not None:
            listing.items.append(Item(image, tree.relative(image), split, None, boxes))
    listing.described_by += (labels[image] for image in splits if image in labels)
    listing.leave_out(
        "are labels of images in no split", (labels[x] for x in labels.keys() - splits.keys())
    )
    if tree.hints.infers_splits and not any(splits.get(image) == TEST for image in labels):
        listing.unlabelled = [item for item in listing.items if item.split == TEST]
        listing.items = [item for item in listing.items if item.split != TEST]
    if bare := [item.path for item in listing.items if item.path not in labels]:
        say(f"{len(bare):,} images have no label file, and count as having no objects.")
    if tree.hints.cross_checks:
        _explain_strays(tree, listing, labels, bare, faults)
        if not faults.found:  # Those say more.
            _require_mostly_labelled(tree, listing.items, labels)
    listing.classes = names.all(box.label for item in listing.items for box in item.boxes)
    return listing


def _require_mostly_labelled(tree: Tree, items: Sequence[Item], labels: Mapping[str, str]) -> None:
    """YOLO gives backgrounds no label file. So does labelling that was left unfinished."""
    for split, count in collections.Counter(item.split for item in items).items():
        bare = [item.name for item in items if item.split == split and item.path not in labels]
        if 2 * len(bare) > count:
            tree.hints.refuse_unless_settled(
                f"{len(bare):,} of the {count:,} {split} images of {tree.root} have no label "
                f"file, such as {bare[0]}",
                "Restore their labels, or give each image without objects an empty file",
                "yolo",
            )


def _explain_strays(
    tree: Tree, listing: Listing, labels: Mapping[str, str], bare: Sequence[str], faults: Faults
) -> None:
    """Label files without an image. Beside images without labels, they show a renaming."""
    paired, homes = set(labels.values()), set(map(os.path.dirname, labels.values()))
    labelled = set(map(os.path.dirname, labels))
    lost = {_stem(image): image for image in bare if os.path.dirname(image) not in labelled}
    strays = []
    for path in (x for x in tree.ending(".txt") if x not in paired):
        is_among_labels = os.path.dirname(path) in homes
        if not (is_among_labels or _stem(path) in lost) or not _BOX_LINE.search(read_start(path)):
            continue
        if not is_among_labels:
            raise UserError(
                f"{path} seems to label {tree.relative(lost[_stem(path)])}, whose folder has no "
                "labels. Give the two folders the same name, under images/ and labels/."
            )
        strays.append(path)
    listing.leave_out("are labels without an image", strays)
    for path in strays if bare else ():
        faults.add(path, f"it has no image, and {tree.relative(bare[0])} has no labels")


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _only_config(tree: Tree) -> Config | None:
    paths = configs(tree)
    found = [
        yolo_config.read(path) for path in [x for x in paths if not x.endswith(".data")] or paths
    ]
    if any(other != found[0] for other in found) and tree.hints.cross_checks:
        raise UserError(f"{abridged(paths, 3)} each describe the data. Pass one of them as --data.")
    return found[0] if found else None


def _as_found(tree: Tree, listing: Listing, faults: Faults) -> dict[str, str]:
    lists = split_lists.among(tree, (x for x in tree.ending(".txt") if not tree.folder_of(x)))
    listing.described_by += lists
    listed = split_lists.read(tree, lists, faults)
    return listed or {image: tree.split_of(image) or TRAIN for image in tree.images}


def _as_configured(
    tree: Tree, config: Config, listing: Listing, faults: Faults
) -> tuple[Tree, dict[str, str]]:
    """The tree that holds the data, and each image's split."""
    places: dict[str, list[str]] = {}
    for split in (split for split in (TRAIN, VALIDATION, TEST) if split in config.places):
        try:
            places[split] = list(map(config.find, config.places[split]))
        except UserError:
            if split == TRAIN:
                raise
            _note_absent(config, split)
    if not (found := [path for own in places.values() for path in own]):
        raise UserError(
            f"None of the splits that {config.path} names is there. Correct its `path`."
        )
    if os.path.commonpath([tree.root, *found]) != tree.root:
        above = (
            re.sub(r"/images(/.*)?$", "", x if os.path.isdir(x) else os.path.dirname(x))
            for x in found
        )
        tree = Tree(os.path.commonpath(list(above)), tree.hints)
    splits: dict[str, str] = {}
    for split, own in places.items():
        images = [image for path in own for image in _images_at(tree, path, split, listing, faults)]
        if not images:
            _note_absent(config, split)
        elif not (again := [image for image in images if image in splits]):
            splits |= dict.fromkeys(images, split)
        elif set(images) == {image for image in splits if splits[image] == splits[again[0]]}:
            say(f"{config.path} gives {split} the images of {splits[again[0]]}, so it is left out.")
        else:
            raise UserError(
                f"{config.path} puts {len(again):,} images in both {splits[again[0]]} and {split}, "
                f"such as {tree.relative(again[0])}. Keep each in one."
            )
    return tree, splits


def _note_absent(config: Config, split: str) -> None:
    absence = (
        f"{config.path} names {abridged(config.places[split], 3)} as the {split} split, and those "
        "images are not there"
    )
    # Exporters name a test split whether there is one or not, and nothing ever stands in for it.
    if split == TEST:
        say(f"{absence}. So the data has no test split.")
    elif split == VALIDATION:
        refuse_doubt(absence, "Correct that line, or remove it to hold out some training images")
    else:
        refuse_doubt(absence, "Correct that line, or its `path`")


def _images_at(tree: Tree, path: str, split: str, listing: Listing, faults: Faults) -> list[str]:
    if os.path.isdir(path):
        return [image for image in tree.images if image.startswith(os.path.join(path, ""))]
    if is_image(path):
        return [path]
    listing.described_by.append(path)
    return split_lists.images_in(tree, path, split, faults)


class _ClassNames:
    """Those of the config. Without any, each label file goes by the nearest list of names."""

    def __init__(self, tree: Tree, config: Config | None, listing: Listing) -> None:
        paths = tree.ending(*_NAME_FILES)
        listing.described_by += paths
        self._lists = {
            path: dict(enumerate(require_name(x, path) for x in read_names(path))) for path in paths
        }
        self._lists = {path: names for path, names in self._lists.items() if names}
        self._given = config.names if config else {}
        if not tree.hints.cross_checks and self._lists:
            self._given = next(iter(self._lists.values()))
        elif config and self._given:
            for path in (x for x, own in self._lists.items() if own.items() - self._given.items()):
                refuse_doubt(
                    f"{config.path} names the classes {abridged(self._given.values(), 5)}, and "
                    f"{path} names them {abridged(self._lists[path].values(), 5)}",
                    "Correct the first if it is wrong, and otherwise remove the second",
                )

    def beside(self, path: str) -> Names:
        if self._given or not self._lists:
            return self._given
        nearness = {x: len(os.path.commonpath([x, path])) for x in self._lists}
        nearest = [x for x in self._lists if nearness[x] == max(nearness.values())]
        longest = max(nearest, key=lambda x: len(self._lists[x]))
        for other in (x for x in nearest if self._lists[x].items() - self._lists[longest].items()):
            raise UserError(
                f"{longest} names the classes {abridged(self._lists[longest].values(), 5)}, and "
                f"{other} names them {abridged(self._lists[other].values(), 5)}. Remove one."
            )
        return self._lists[longest]

    def all(self, used: Iterable[str]) -> list[str]:
        lists = [self._given] if self._given else list(self._lists.values())
        if len(lists) == 1:
            return list(lists[0].values())
        named = list({name: None for own in lists for name in own.values()})
        return named or [str(index) for index in range(max(map(int, used), default=0) + 1)]


def _boxes(path: str, names: Names, config: Config | None, faults: Faults) -> list[Box] | None:
    boxes = []
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        where = f"{path}, line {line_number}"
        if not (words := line.split()):
            continue
        try:
            index, *values = map(number, words[:5] if config and config.has_keypoints else words)
            edges = _edges(values)
            if index % 1 or not (int(index) in names if names else 0 <= index < MAX_CLASSES):
                first, last = (min(names), max(names)) if names else (0, MAX_CLASSES - 1)
                raise ValueError(f"its class {index:g} is not from {first} to {last}")
        except ValueError as cause:
            faults.add(where, cause)
            return None
        boxes.append(Box(names.get(int(index), str(int(index))), edges, where))
    return boxes


def _edges(values: Sequence[float]) -> tuple[float, float, float, float]:
    """Of a box's centre and size, or of a polygon's corners."""
    if len(values) == 5:
        raise ValueError("it has a sixth number, as predictions have a score; labels have five")
    if len(values) < 4 or len(values) % 2:
        raise ValueError("it is not five numbers (class, x, y, width, height), nor a polygon")
    if max(values) > 1.5:
        raise ValueError("its numbers are not fractions of the image")
    if len(values) > 4:
        return around(zip(values[::2], values[1::2], strict=True))
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
