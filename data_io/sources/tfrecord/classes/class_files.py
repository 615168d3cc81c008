"""The files that writers leave beside their records: class names, and TFDS's account of them."""

import os
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from data_io.base.errors import UserError, abridged
from data_io.sources.tfrecord.classes import label_map
from data_io.storage import files
from data_io.storage.text_files import read_json, read_names

Declared: TypeAlias = dict[int | str, str] | list[str]  # By label, or only in order.
DATASET_INFO = "dataset_info.json"
_NAME_FILES = ("labels.txt", "classes.txt", "label.labels.txt", "features.json")


def beside(root: str, records: Sequence[str]) -> list[str]:
    """In `root`, and in each folder on the way down to the records."""
    folders = {root}
    for folder in set(map(os.path.dirname, records)):
        while len(folder) > len(root):
            folders.add(folder)
            folder = os.path.dirname(folder)
    return [
        os.path.join(folder, name)
        for folder in sorted(folders)
        for name in files.list_names(folder)
        if name.lower() in (*_NAME_FILES, DATASET_INFO) or name.endswith((".pbtxt", ".names"))
    ]


def declared(paths: Sequence[str], compares: bool = True) -> tuple[str, Declared]:
    """The class names and their file, if any has some. All that do must agree."""
    found = [(path, names) for path in paths if (names := _read(path))]
    for path, names in found[1:] if compares else ():
        if _in_order(names) != _in_order(found[0][1]):
            raise UserError(
                f"{found[0][0]} names the classes {abridged(_in_order(found[0][1]), 5)}, and "
                f"{path} names them {abridged(_in_order(names), 5)}. Remove one, or set "
                "RecordFields.classes."
            )
    return found[0] if found else ("", [])


def _in_order(names: Declared) -> list[str]:
    return names if isinstance(names, list) else [names[label] for label in sorted(names)]


def _read(path: str) -> Declared:
    if path.endswith(".pbtxt"):
        return label_map.read(path)
    if path.endswith(".json"):
        return [] if path.endswith(DATASET_INFO) else _tfds_names(path)
    lines = read_names(path)
    pairs = [re.fullmatch(r"(\d+):(.+)", line) for line in lines]  # TF-slim's form.
    return {int(pair[1]): pair[2] for pair in pairs if pair} if all(pairs) else lines


def _tfds_names(path: str) -> list[str]:
    """Those of `label`, or else the first list, at whatever depth this version of TFDS keeps it."""

    def lists(entry: Any) -> list[list[str]]:
        if not isinstance(entry, dict):
            return []
        own = [[*map(str, entry["names"])]] if isinstance(entry.get("names"), list) else []
        keys = sorted(entry, key=lambda key: key != "label")
        return own + [names for key in keys for names in lists(entry[key])]

    return next(filter(None, lists(read_json(path))), [])


def shard_lengths(paths: Sequence[str]) -> dict[str, tuple[str, list[int]]]:
    """By the name of each split of TFDS: the file that says so, and its shards' record counts."""
    infos = [path for path in paths if path.endswith(DATASET_INFO)]
    if len(infos) > 1:
        raise UserError(
            "There are several data sets or versions here: "
            f"{abridged(map(os.path.dirname, infos), 4)}. Pass one of those folders."
        )
    with files.interpreting(infos[0] if infos else ""):
        splits = read_json(infos[0]).get("splits", ()) if infos else ()
        return {
            split["name"]: (infos[0], list(map(int, split["shardLengths"])))
            for split in splits
            if isinstance(split, dict) and "shardLengths" in split
        }
