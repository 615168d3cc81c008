"""Opens a table's files, or a DataFrame, as a source for each split. Files are converted once."""

import collections
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from data_io.base.console import say
from data_io.base.errors import Faults, UserError, abridged
from data_io.base.splits import TRAIN, split_of_path
from data_io.base.text import normalize_header
from data_io.formats.tree import Tree
from data_io.hints import Hints, is_accepting_ambiguity
from data_io.schema import Schema
from data_io.sources.source import Source
from data_io.sources.table import TableSource
from data_io.storage import cache, cache_folder, files
from data_io.tabular.converting import convert_table
from data_io.tabular.parts import DataFramePart, TablePart, open_part


def open_files(
    root: str, paths: Sequence[str], faults: Faults, hints: Hints
) -> tuple[dict[str, Source], list[str]]:
    """Opens CSV or Parquet files as one table, converting them into the cache if need be.

    Returns:
        A source for each split, and the files that were used. Names below `root` may give splits.

    Raises:
        UserError: If a file is damaged or empty, or the files do not form one table.
    """
    stamps = [files.stamp(path) for path in paths]

    def convert(hints: Hints, folder: str) -> dict[str, Any]:
        cache.note_origin(folder, paths[0] if len(paths) == 1 else root)
        parts = [open_part(path, root) for path in paths]
        _unify_column_names(parts, hints)
        split_by_part = _splits_from_file_names(root, parts)
        parts_by_split = _group_by_split(parts, split_by_part)
        used = [part.label for split_parts in parts_by_split.values() for part in split_parts]
        tree = Tree(root, hints)
        manifest = convert_table(parts_by_split, tree, folder, faults.skip, not split_by_part)
        return manifest | {"used": used, "accepted_ambiguity": is_accepting_ambiguity()}

    def cache_entry(hints: Hints) -> AbstractContextManager[tuple[str, Any]]:
        schemas = [each and each.to_json() for each in (hints.training_schema, hints.stored_schema)]
        options = [hints.columns, hints.missing_values, hints.group, hints.encoding, hints.images]
        checks = [faults.skip, hints.checks_all_pixels, hints.is_other_data]
        key = [cache.READERS_VERSION, root, stamps, options, schemas, checks]
        make = functools.partial(convert, hints)
        return cache.folder_entry("tables", key, make, _is_current)

    # A stored run shares the conversion of its first start, if that still reads the table alike.
    with cache_entry(dataclasses.replace(hints, stored_schema=None)) as (folder, manifest):
        if not hints.stored_schema or _has_fields_of(hints.stored_schema, manifest):
            return _open_sources(folder, manifest, faults, hints, paths[0]), manifest["used"]
    with cache_entry(hints) as (folder, manifest):
        return _open_sources(folder, manifest, faults, hints, paths[0]), manifest["used"]


def open_frame(frame: Any, faults: Faults, hints: Hints) -> dict[str, Source]:
    """Opens a DataFrame as a source for each split. Image paths start at the current folder."""
    part = DataFramePart(frame)
    _unify_column_names([part], hints)
    tree = Tree(os.getcwd(), hints)
    # The sources map the files into memory, and the maps outlive the folder.
    with files.scratch_folder(cache_folder.spill_folder()) as folder:
        manifest = convert_table({TRAIN: [part]}, tree, folder, faults.skip, use_split_column=True)
        return _open_sources(folder, manifest, faults, hints, part.label)


def _has_fields_of(stored: Schema, manifest: Mapping[str, Any]) -> bool:
    """Returns whether a conversion reads every column that a run uses as the run recorded."""
    schemas = [Schema.from_json(entry["schema"]) for entry in manifest["splits"].values()]
    return all(
        schema.fields.get(name, field) == field and name not in manifest["faults"]
        for schema in schemas
        for name, field in stored.fields.items()
    )


def _is_current(manifest: Mapping[str, Any]) -> bool:
    """Returns False if a refusal may have been passed over, or an image was bad or has changed."""
    stamps = manifest["images"]
    if stamps is None or (manifest["accepted_ambiguity"] and not is_accepting_ambiguity()):
        return False
    try:
        return all(list(files.stamp(path)) == stamp for path, stamp in stamps.items())
    except OSError:
        return False


def _open_sources(
    folder: str, manifest: Mapping[str, Any], faults: Faults, hints: Hints, label: str
) -> dict[str, Source]:
    column_faults = dict(manifest["faults"])
    notices = list(manifest["notices"])
    if not (hints.stored_schema or hints.training_schema):  # Training has settled every doubt.
        for name, (message, blocks_inputs) in manifest["doubts"].items():
            if blocks_inputs or name in hints.targets:
                column_faults.setdefault(name, message)
            else:
                notices.append(message)
    sources: dict[str, Source] = {}
    for split, entry in manifest["splits"].items():
        source = TableSource(os.path.join(folder, split), entry | {"faults": column_faults})
        if hints.stored_schema:
            source.schema = dataclasses.replace(source.schema, ids=hints.stored_schema.ids)
        sources[split] = source
    row_count = sum(len(source) for source in sources.values())
    faults.add_all(manifest["skipped"], row_count, "a table")
    if not sources:
        raise UserError(f"{label} has no rows below its header.")
    for notice in notices:
        say(notice)
    return sources


def _splits_from_file_names(root: str, parts: Sequence[TablePart]) -> dict[TablePart, str]:
    """Returns the split of each file that is named for one. A lone file's name means nothing."""
    if len(parts) == 1:
        return {}
    splits = {part: split_of_path(os.path.relpath(part.label, root)) for part in parts}
    return {part: split for part, split in splits.items() if split}


def _group_by_split(
    parts: Sequence[TablePart], split_by_part: Mapping[TablePart, str]
) -> dict[str, list[TablePart]]:
    """Returns the files of each split. If no file is named for a split, all are for training."""
    split_by_part = split_by_part or dict.fromkeys(parts, TRAIN)
    parts_by_split = collections.defaultdict(list)
    for part, split in split_by_part.items():
        parts_by_split[split].append(part)
    for first, *others in parts_by_split.values():
        for part in others:
            _require_same_columns(first, part)

    # A file with other columns, such as a sample submission, is plainly not part of the data.
    column_sets = [set(split_parts[0].names) for split_parts in parts_by_split.values()]
    for part in parts:
        if part not in split_by_part and set(part.names) in column_sets:
            raise UserError(
                f"{part.label} is named for no split, and other files are. Move it away, or put "
                "train, validation or test in its name."
            )
    return parts_by_split


def _unify_column_names(parts: Sequence[TablePart], hints: Hints) -> None:
    """Renames columns that differ only in case or punctuation from training's, or the first's."""
    known = (
        [*hints.training_schema.fields, *hints.training_schema.ids] if hints.training_schema else []
    )
    for part in parts:
        absent = {normalize_header(name): name for name in known if name not in part.names}
        absent.pop("", None)  # Names that are all punctuation have nothing in common.
        part.names = [
            name if name in known else absent.pop(normalize_header(name), name)
            for name in part.names
        ]
        known += [name for name in part.names if name not in known]


def _require_same_columns(first: TablePart, other: TablePart) -> None:
    if differing := sorted(set(first.names) ^ set(other.names)):
        raise UserError(
            f"{first.label} and {other.label} would be one table, but only one of them has the "
            f"columns {abridged(differing, 6)}. Give both the same columns, or name the files that "
            "you mean, as in --data='sales_*.csv'."
        )
