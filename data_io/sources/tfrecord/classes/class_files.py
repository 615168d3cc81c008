"""The metadata files that writers leave beside their records: class names, and TFDS's counts."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from data_io.base.errors import UserError, abridged
from data_io.hints import refuse_ambiguity
from data_io.schema import IGNORED_PIXEL
from data_io.sources.tfrecord.classes import label_map
from data_io.storage import files, versioned
from data_io.storage.text_files import read_json, read_names

# A file gives class names either by label, or only in order.
DeclaredNames: TypeAlias = dict[int | str, str] | list[str]

# A first class of such a name may well be the background of masks.
LIKE_NO_MARK = re.compile(
    r"^(void|ignored?|none|other|unknown|good|ok|normal|sound|non?[-_ ].*)$", re.I
)
LIKE_BACKGROUND = re.compile("background|^bg$|unlabell?ed", re.I)

_DATASET_INFO = "dataset_info.json"
_METADATA_NAMES = ("labels.txt", "classes.txt", "label.labels.txt", "features.json", _DATASET_INFO)
_METADATA_EXTENSIONS = (".pbtxt", ".names")
_TF_SLIM_LINE = re.compile(r"(\d+):(.+)")


class ClassFile(NamedTuple):
    """A file that names classes."""

    path: str
    names: DeclaredNames


class TfdsSplit(NamedTuple):
    """What TFDS states about one split."""

    info_path: str  # The file that states it.
    shard_lengths: list[int]  # The number of records in each shard.


def find_metadata_files(root: str, record_paths: Sequence[str]) -> list[str]:
    """Returns the metadata files in `root`, and in each folder on the way down to the records."""
    folders = {root}
    for folder in set(map(os.path.dirname, record_paths)):
        while len(folder) > len(root):
            folders.add(folder)
            folder = os.path.dirname(folder)
    return [
        os.path.join(folder, name)
        for folder in sorted(folders)
        for name in files.list_names(folder)
        if name.lower() in _METADATA_NAMES or name.endswith(_METADATA_EXTENSIONS)
    ]


def read_class_file(metadata_files: Sequence[str]) -> ClassFile | None:
    """Returns the first of the files that name classes, if there is one.

    Raises:
        UserError: If another names other classes, or has them in another order.
    """
    class_files = [
        ClassFile(path, names) for path in metadata_files if (names := _read_names(path))
    ]
    for first, other in itertools.pairwise(class_files):
        if _in_order(other.names) != _in_order(first.names):
            refuse_ambiguity(
                f"{first.path} names the classes {abridged(_in_order(first.names), 5)}, and "
                f"{other.path} names them {abridged(_in_order(other.names), 5)}",
                "Remove one, or set RecordFields.classes",
            )
    return next(iter(class_files), None)


def read_names_by_index(
    metadata_files: Sequence[str], sample_masks: Iterable[np.ndarray]
) -> list[str]:
    """Returns a name for each class index of masks. There are none if no file gives any.

    Raises:
        UserError: If bare names may or may not begin with the background.
    """
    path, names = read_class_file(metadata_files) or ("", [])
    if isinstance(names, list):
        masks = list(sample_masks) if names and not any(map(LIKE_BACKGROUND.search, names)) else []
        if len(names) < IGNORED_PIXEL and any(len(names) in mask for mask in masks):
            return ["background", *names]
        are_mostly_zero = 2 * sum(np.mean(mask == 0) > 0.5 for mask in masks) > len(masks)
        if are_mostly_zero and not LIKE_NO_MARK.search(names[0]):
            refuse_ambiguity(
                f"Most pixels of the masks are 0, which could be '{names[0]}' or a background "
                f"that {path} does not list",
                f"Add a first line 'background', or number the lines, as in '0:{names[0]}'",
            )
        return names
    names = {0: "background"} | names
    return [
        names.get(index, f"class {index}")
        for index in range(min(int(max(names)) + 1, IGNORED_PIXEL))
    ]


def read_tfds_splits(metadata_files: Sequence[str]) -> dict[str, TfdsSplit]:
    """Returns what TFDS states about each split, by its own name for the split, if it wrote them.

    Raises:
        UserError: If the files are those of several data sets.
    """
    info_paths = [path for path in metadata_files if path.endswith(_DATASET_INFO)]
    if not info_paths:
        return {}
    if len(info_paths) > 1:
        raise UserError(
            "There are several data sets or versions here: "
            f"{abridged(map(os.path.dirname, info_paths), 4)}. Pass one of those folders."
        )
    (info_path,) = info_paths
    with versioned.reporting_damage(info_path):
        return {
            split["name"]: TfdsSplit(info_path, list(map(int, split["shardLengths"])))
            for split in read_json(info_path).get("splits", ())
            if isinstance(split, dict) and "shardLengths" in split
        }


def _in_order(names: DeclaredNames) -> list[str]:
    return names if isinstance(names, list) else [names[label] for label in sorted(names)]


def _read_names(path: str) -> DeclaredNames:
    if path.endswith(".pbtxt"):
        return label_map.read(path)
    if path.endswith(_DATASET_INFO):
        return []
    if path.endswith(".json"):
        return next(_find_tfds_name_lists(read_json(path)), [])
    lines = read_names(path)
    matches = [_TF_SLIM_LINE.fullmatch(line) for line in lines]
    if all(matches):
        return {int(match[1]): match[2] for match in matches if match}
    return lines


def _find_tfds_name_lists(entry: Any) -> Iterator[list[str]]:
    """Yields each list of names in features.json, or only those of `label` if it has one.

    How deep they lie depends on the version of TFDS.
    """
    if not isinstance(entry, dict):
        return
    names = entry.get("names")
    if isinstance(names, list) and names:
        yield list(map(str, names))
    for key in ["label"] if "label" in entry else entry:
        yield from _find_tfds_name_lists(entry[key])
