"""Finding the splits, names and parts of the arrays in a folder."""

import collections
import os
import re
from collections.abc import Iterator, Sequence

from data_io.base.errors import UserError
from data_io.base.splits import TRAIN, split_named
from data_io.sources.arrays import npy
from data_io.sources.arrays.column import Column, Part
from data_io.sources.arrays.source import ArraySource
from data_io.storage import files
from data_io.storage.text_files import read_names

EXTENSIONS, CLASSES = (".npy", ".npz"), "classes.txt"
# `x_1` and `x_2` are two arrays. A part has a padded number, or says that it is one.
_PART = re.compile(r"(.+?)[-_.](?:(?:part|shard)[-_]?(\d+)|(\d{3,}|0\d))(?:-of-(\d+))?")


def open_arrays(
    root: str, paths: Sequence[str], infers_splits: bool = True
) -> dict[str, ArraySource]:
    """A source for each split. `paths` are the array files below `root`."""
    found: dict[str, dict[str, list[Part]]] = collections.defaultdict(dict)
    for path in sorted(paths, key=_natural):
        for split, name, part in _parts(root, path):
            found[split].setdefault(name, []).append(part)
    if infers_splits and TRAIN in found:
        _sort_out(found)
    names = os.path.join(root, CLASSES)
    classes = read_names(names) if files.exists(names) else []
    return {
        split: ArraySource({n: Column(_in_sequence(p)) for n, p in arrays.items()}, classes)
        for split, arrays in found.items()
    }


def _sort_out(found: dict[str, dict[str, list[Part]]]) -> None:
    """`trainX` and `y_val_binary` are of a split too, if another split has an array like them."""
    worded = {}
    for name in found[TRAIN]:
        words = re.split(r"[-_ .]|(?<=[a-z])(?=[A-Z])", name)
        if len(named := [x for x in words if x.isalpha() and split_named(x)]) == 1 < len(words):
            worded[name] = str(split_named(named[0])), "_".join(x for x in words if x != named[0])
        elif name[:1] in "xXyY" and (split := split_named(name[1:])):  # As in Xtrain.
            worded[name] = split, name[0]
    if len({split for split, _ in worded.values()}) > 1:
        for name, (split, own) in worded.items():
            found[split].setdefault(own, []).extend(found[TRAIN].pop(name))
    if not found[TRAIN]:
        del found[TRAIN]


def _parts(root: str, path: str) -> Iterator[tuple[str, str, Part]]:
    *folders, stem = os.path.splitext(os.path.relpath(path, root))[0].split(os.sep)
    split = next(filter(None, map(split_named, folders)), None)
    folders = [folder for folder in folders if not split_named(folder)]
    if path.lower().endswith(".npz"):
        split = split or _without_split(stem)[0] or split_named(stem)
        named = [(key, f"{path}:{key}", values) for key, values in npy.map_npz(path).items()]
    else:
        numbered = _PART.fullmatch(stem)
        name = folders[-1] if folders else numbered[1] if numbered else stem
        named = [(name, path, npy.map_npy(path))]
    for name, label, values in named:
        own_split, own_name = (split, name) if split else _without_split(name)
        yield own_split or TRAIN, own_name, Part(label, values, path)


def _without_split(name: str) -> tuple[str | None, str]:
    """`x_train` and `train_x` are the array `x` of the training split."""
    for pattern in (
        r"(?P<name>.+)[-_](?P<split>[a-zA-Z]+)",
        r"(?P<split>[a-zA-Z]+)[-_](?P<name>.+)",
    ):
        match = re.fullmatch(pattern, name)
        if match and (split := split_named(match["split"])):
            return split, match["name"]
    return None, name


def _natural(path: str) -> list[int | str]:
    return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", path)]


def _in_sequence(parts: list[Part]) -> list[Part]:
    """Refuses parts that are unnumbered or have gaps, since rows would pair up wrongly."""
    stems = [os.path.splitext(os.path.basename(part.path or ""))[0] for part in parts]
    matches = [re.search(r"(\d+)(?:-of-(\d+))?$", stem) for stem in stems]
    if len(parts) == 1 and not (matches[0] and matches[0][2]):
        return parts
    numbers = [int(match[1]) for match in matches if match]
    expected = int(matches[0][2]) if matches[0] and matches[0][2] else len(parts)
    if not numbers or numbers != list(range(min(numbers[0], 1), min(numbers[0], 1) + expected)):
        raise UserError(
            f"{parts[0].label} to {parts[-1].label} look like parts of one array, but are not "
            "numbered from 0 or 1 without a gap. Restore the missing part, or rename the files."
        )
    return parts
