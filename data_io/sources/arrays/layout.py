"""Finding the splits, names and parts of the arrays in a folder."""

import collections
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from data_io.base.errors import UserError
from data_io.base.splits import TRAIN, split_named
from data_io.sources.arrays import npy
from data_io.sources.arrays.column import Column, Part
from data_io.sources.arrays.source import ArraySource
from data_io.storage import cache, files
from data_io.storage.text_files import read_names

EXTENSIONS = (".npy", ".npz")
CLASSES_FILE = "classes.txt"
# `x_1` and `x_2` are two arrays. A part has a padded number, or says that it is a part.
_PART_NAME = re.compile(r"(.+?)[-_.](?:(?:part|shard)[-_]?(\d+)|(\d{3,}|0\d))(?:-of-(\d+))?")
_PART_NUMBER = re.compile(r"(?P<number>\d+)(?:-of-(?P<total>\d+))?$")
_NAMES_WITH_SPLIT = (
    re.compile(r"(?P<name>.+)[-_](?P<split>[a-zA-Z]+)"),
    re.compile(r"(?P<split>[a-zA-Z]+)[-_](?P<name>.+)"),
)
_WORD_BOUNDARY = re.compile(r"[-_ .]|(?<=[a-z])(?=[A-Z])")

_PartsBySplit = dict[str, dict[str, list[Part]]]  # By split, then by the array's name.


class _ArrayName(NamedTuple):
    split: str | None
    name: str


def open_arrays(
    root: str, paths: Sequence[str], infers_splits: bool = True
) -> dict[str, ArraySource]:
    """Returns a source for each split that the .npy and .npz files below `root` hold.

    Plain names such as `x_train` give a split. With `infers_splits`, so do those such as `trainX`.

    Raises:
        UserError: If a file is damaged, or the parts of an array do not fit together.
    """
    parts_by_split: _PartsBySplit = collections.defaultdict(dict)
    for path in sorted(paths, key=_natural_sort_key):
        for (split, name), part in _arrays_in_file(root, path):
            parts_by_split[split or TRAIN].setdefault(name, []).append(part)
    if infers_splits:
        _move_loosely_named_arrays(parts_by_split)
    classes_path = os.path.join(root, CLASSES_FILE)
    classes = read_names(classes_path) if files.exists(classes_path) else []
    sources = {}
    for split, parts_by_name in parts_by_split.items():
        columns = {name: _join_parts(parts) for name, parts in parts_by_name.items()}
        sources[split] = ArraySource(columns, classes)
    return sources


def _arrays_in_file(root: str, path: str) -> Iterator[tuple[_ArrayName, Part]]:
    *folders, stem = os.path.splitext(os.path.relpath(path, root))[0].split(os.sep)
    split = next((split_named(folder) for folder in folders if split_named(folder)), None)
    other_folders = [folder for folder in folders if not split_named(folder)]
    if path.lower().endswith(".npz"):
        split = split or _parse_plain_name(stem).split or split_named(stem)
        arrays = npy.map_npz(_on_this_machine(path))
        parts = {key: Part(f"{path}:{key}", values, path) for key, values in arrays.items()}
    else:
        parts = {
            _name_of_npy(stem, other_folders): Part(path, npy.map_npy(_on_this_machine(path)), path)
        }
    for name, part in parts.items():
        yield _ArrayName(split, name) if split else _parse_plain_name(name), part


def _on_this_machine(path: str) -> str:
    """Arrays are mapped into memory, so a file in a bucket is copied to the cache, once."""
    if files.is_local(path):
        return path
    name = os.path.basename(path)

    def download(folder: str) -> None:
        with files.staged(os.path.join(folder, name)) as scratch:
            files.fetch(path, scratch)
        cache.note_origin(folder, path)

    with cache.folder_entry("arrays", ["copy", files.stamp(path)], download) as (folder, _):
        return os.path.join(folder, name)


def _name_of_npy(stem: str, folders: Sequence[str]) -> str:
    """Returns the array's name: its folder's, or else its file's without a part number."""
    if folders:
        return folders[-1]
    numbered = _PART_NAME.fullmatch(stem)
    return numbered[1] if numbered else stem


def _parse_plain_name(name: str) -> _ArrayName:
    """Reads `x_train` and `train_x` as the array `x` of the training split."""
    for pattern in _NAMES_WITH_SPLIT:
        match = pattern.fullmatch(name)
        split = match and split_named(match["split"])
        if match and split:
            return _ArrayName(split, match["name"])
    return _ArrayName(None, name)


def _parse_loose_name(name: str) -> _ArrayName:
    """Finds the split in names such as `trainX`, `y_val_binary` and `Xtrain`."""
    words = _WORD_BOUNDARY.split(name)
    split_words = [word for word in words if word.isalpha() and split_named(word)]
    if len(split_words) == 1 and len(words) > 1:
        rest = "_".join(word for word in words if word != split_words[0])
        return _ArrayName(split_named(split_words[0]), rest)
    if name[:1] in "xXyY" and split_named(name[1:]):
        return _ArrayName(split_named(name[1:]), name[0])
    return _ArrayName(None, name)


def _move_loosely_named_arrays(parts_by_split: _PartsBySplit) -> None:
    """Moves arrays from the training split to the splits that their loose names give.

    One such name may be chance, so nothing moves unless the names give several splits.
    """
    if TRAIN not in parts_by_split:
        return
    train = parts_by_split[TRAIN]
    parsed = {name: _parse_loose_name(name) for name in train}
    if len({split for split, _ in parsed.values() if split}) > 1:
        for old_name, (split, new_name) in parsed.items():
            if split:
                parts_by_split[split].setdefault(new_name, []).extend(train.pop(old_name))
    if not train:
        del parts_by_split[TRAIN]


def _natural_sort_key(path: str) -> list[int | str]:
    return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", path)]


def _join_parts(parts: list[Part]) -> Column:
    """Refuses parts that are unnumbered or incomplete, since rows would then pair up wrongly."""
    stems = [os.path.splitext(os.path.basename(part.path or ""))[0] for part in parts]
    matches = [_PART_NUMBER.search(stem) for stem in stems]
    stated_total = matches[0]["total"] if matches[0] else None
    if len(parts) == 1 and not stated_total:
        return Column(parts)
    numbers = [int(match["number"]) for match in matches if match]
    total = int(stated_total) if stated_total else len(parts)
    first = 0 if numbers[:1] == [0] else 1
    if not numbers or numbers != list(range(first, first + total)):
        raise UserError(
            f"{parts[0].label} to {parts[-1].label} look like parts of one array, but are not "
            "numbered from 0 or 1 without a gap. Restore the missing part, or rename the files."
        )
    return Column(parts)
