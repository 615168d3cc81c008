"""From a table's files, or a DataFrame, to a source for each split. Files are converted once."""

import collections
import os
from collections.abc import Mapping, Sequence
from typing import Any

from data_io.base.console import say
from data_io.base.errors import Faults, UserError, abridged
from data_io.base.splits import TRAIN, split_of_path
from data_io.formats.image_lists.sheets import folded
from data_io.formats.tree import Tree
from data_io.hints import Hints
from data_io.sources.source import Source
from data_io.sources.table import TableSource
from data_io.storage import cache, files
from data_io.tabular import parts as table_parts
from data_io.tabular.converting import Conversion
from data_io.tabular.parts import Part


def open_files(
    root: str, paths: Sequence[str], faults: Faults, hints: Hints
) -> tuple[dict[str, Source], list[str]]:
    """Splits go by the names of files and folders. Also returns the files that were used."""
    trained = hints.trained and hints.trained.to_json()
    wishes = [hints.columns, trained, hints.images, faults.skip]
    key = [cache.READERS, root, list(map(files.stamp, paths)), wishes]

    def convert(folder: str) -> dict[str, Any]:
        cache.note_origin(folder, paths[0] if len(paths) == 1 else root)
        splits, is_split = _splits(root, paths, hints)
        conversion = Conversion(splits, Tree(root, hints), Faults(faults.skip), is_split)
        used = [part.label for parts in splits.values() for part in parts]
        return conversion.write(folder) | {"used": used}

    with cache.folder_entry("tables", key, convert, _has_same_images) as (folder, manifest):
        return _sources(folder, manifest, faults, paths[0]), manifest["used"]


def open_frame(frame: Any, faults: Faults, hints: Hints) -> dict[str, Source]:
    """Its images are named from the current folder."""
    part = table_parts.Frame(frame)
    _spell_alike([part], hints)
    conversion = Conversion({TRAIN: [part]}, Tree(os.getcwd(), hints), Faults(faults.skip), False)
    with files.scratch_folder(files.room_on_disk()) as folder:  # The maps outlive the files.
        return _sources(folder, conversion.write(folder), faults, part.label)


def _has_same_images(manifest: Mapping[str, Any]) -> bool:
    """False if an image has changed, or was bad and may have been mended."""
    stamps = manifest["images"]
    try:
        return stamps is not None and all(list(files.stamp(x)) == stamps[x] for x in stamps)
    except OSError:
        return False


def _sources(
    folder: str, manifest: Mapping[str, Any], faults: Faults, label: str
) -> dict[str, Source]:
    entries = manifest["splits"].items()
    sources: dict[str, Source] = {x: TableSource(os.path.join(folder, x), e) for x, e in entries}
    faults.add_all(manifest["skipped"], sum(map(len, sources.values())), "a table")
    if not sources:
        raise UserError(f"{label} has no rows below its header.")
    for notice in manifest["notices"]:
        say(notice)
    return sources


def _splits(root: str, paths: Sequence[str], hints: Hints) -> tuple[dict[str, list[Part]], bool]:
    """And whether any file is named for one."""
    parts = [table_parts.of_file(path, root) for path in paths]
    _spell_alike(parts, hints)
    named = {x: split_of_path(os.path.relpath(x.label, root)) for x in parts if len(parts) > 1}
    is_split, splits = any(named.values()), collections.defaultdict(list)
    for part in parts:
        if split := named[part] if is_split else TRAIN:
            splits[split].append(part)
    for first, *others in splits.values():
        for part in others:
            _require_alike(first, part)
    used = [set(own[0].names) for own in splits.values()]
    # One with other columns, such as a sample submission, is plainly not of the data.
    for part in (x for x in parts if is_split and not named[x] and set(x.names) in used):
        raise UserError(
            f"{part.label} is named for no split, and other files are. Move it away, or put "
            "train, validation or test in its name."
        )
    return splits, is_split


def _spell_alike(parts: Sequence[Part], hints: Hints) -> None:
    """Names that differ only in case or punctuation are spelt as training or the first has them."""
    known = [*hints.trained.fields, *hints.trained.ids] if hints.trained else []
    for part in parts:
        absent = {folded(name): name for name in known if name not in part.names and folded(name)}
        part.names = [x if x in known else absent.pop(folded(x), x) for x in part.names]
        known += [name for name in part.names if name not in known]


def _require_alike(first: Part, other: Part) -> None:
    if odd := sorted(set(first.names) ^ set(other.names)):
        raise UserError(
            f"{first.label} and {other.label} would be one table, but only one of them has the "
            f"columns {abridged(odd, 6)}. Give both the same columns, or name the files that you "
            "mean, as in --data='sales_*.csv'."
        )
