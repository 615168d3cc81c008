"""Replacing a SavedModel where only one file at a time can change, as in a bucket.

TensorFlow reads the graph and the variables' index under fixed names, so no single write can change
both. The way across is a bridge: a copy of the new model whose variables have other names.

    graph     variables       loads as
    old       old             old
    old       old + bridge    old
    bridge    old + bridge    new
    bridge    new + bridge    new
    new       new + bridge    new
    new       new             new

Each checkpoint's data files have names of their own, so writing its index is what switches to it.
Meanwhile the metadata has the key "replacing", which lists the assets that are Lockstep's. While
the graph changes from old to bridge, that key also holds both models' metadata and the digest of
the bridge's graph.
"""

import itertools
import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import tensorflow as tf

from data_io.storage import files
from data_io.storage.failures import naming_failed_files, os_storage_errors
from trainer.store.outputs import export_files, renamed_variables
from trainer.store.outputs.export_files import GRAPH, INDEX, METADATA, REPLACING, VARIABLES
from trainer.store.outputs.renamed_variables import Tensors
from trainer.store.outputs.staged_uploads import FileChange


def plan_changes(folder: str, new_export: str) -> list[FileChange]:
    """Lists the changes that turn `folder` into `new_export`, in the order to make them.

    Args:
        folder: The export to replace. It may be empty, or hold an unfinished replacement.
        new_export: A local folder. The files of the intermediate states are written beside it.
    """
    old_names = export_files.own_files(folder)
    new_names = export_files.own_files(new_export)
    scratch = os.path.dirname(new_export)
    if GRAPH in old_names:
        with tf.device("CPU:0"), os_storage_errors(scratch), naming_failed_files():
            changes = _changes_up_to_bridge(folder, new_export, old_names, new_names)
        last_names = [GRAPH, INDEX]
    else:
        replacing = {"assets": _asset_names([*old_names, *new_names])}
        metadata = {**export_files.read_metadata(new_export), REPLACING: replacing}
        changes = [_write_metadata(scratch, metadata)]
        last_names = [INDEX, GRAPH]  # Nothing loads until the graph is there.

    first_names = [name for name in new_names if name not in (METADATA, *last_names)]
    for name in [*first_names, *last_names]:
        changes.append(FileChange(name, os.path.join(new_export, name)))
    obsolete = {*old_names, *(change.name for change in changes)} - set(new_names)
    changes += [FileChange(name, None) for name in sorted(obsolete)]
    changes.append(FileChange(METADATA, os.path.join(new_export, METADATA)))
    return changes


def _changes_up_to_bridge(
    folder: str, new_export: str, old_names: Collection[str], new_names: Collection[str]
) -> list[FileChange]:
    """Lists the changes up to the fourth row of the table above."""
    scratch = os.path.dirname(new_export)
    prefix = f"twin_{uuid.uuid4().hex[:8]}"
    old_export = os.path.join(scratch, "old")
    export_files.copy(folder, old_export)
    new_tensors = renamed_variables.read_checkpoint(os.path.join(new_export, VARIABLES))
    new_graph = files.read_bytes(os.path.join(new_export, GRAPH))
    bridge_graph = renamed_variables.rename_in_graph(new_graph, new_tensors, prefix)
    bridge_assets = []
    for asset in _asset_names(new_names):
        name = renamed_variables.with_prefix(asset, prefix)
        copy = shutil.copy(os.path.join(new_export, "assets", asset), os.path.join(scratch, name))
        bridge_assets.append(FileChange(os.path.join("assets", name), copy))

    shard_counts = _unused_shard_counts([*old_names, *new_names])

    def checkpoint_with_bridge(base: Tensors) -> list[FileChange]:
        tensors = renamed_variables.add_renamed(base, new_tensors, prefix)
        return _write_checkpoint(scratch, tensors, next(shard_counts))

    old_metadata = export_files.read_metadata(old_export)
    new_metadata = export_files.read_metadata(new_export)
    all_names = [*old_names, *new_names, *(asset.name for asset in bridge_assets)]
    replacing = {"assets": _asset_names(all_names)}
    switching = {
        "old": old_metadata,
        "new": new_metadata,
        "new_graph": export_files.graph_digest(bridge_graph),
    }
    return [
        _write_metadata(scratch, {**old_metadata, REPLACING: replacing}),
        *bridge_assets,
        *checkpoint_with_bridge(_read_tensors_unless_damaged(old_export)),
        # This has no classes at its top level, so that no other program reads the wrong model's.
        _write_metadata(scratch, {REPLACING: replacing | switching}),
        _write_file(scratch, GRAPH, bridge_graph),
        _write_metadata(scratch, {**new_metadata, REPLACING: replacing}),
        *checkpoint_with_bridge(new_tensors),
    ]


def _unused_shard_counts(names: Collection[str]) -> Iterator[int]:
    """Yields numbers of shards that give a checkpoint's data files none of these names."""
    data_files = [name for name in names if name.startswith(f"{VARIABLES}.data")]
    used = {int(name.rpartition("-")[2]) for name in data_files}
    return (count for count in itertools.count(1) if count not in used)


def _read_tensors_unless_damaged(export: str) -> Tensors:
    try:
        with naming_failed_files():
            return renamed_variables.read_checkpoint(os.path.join(export, VARIABLES))
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError):
        return {}  # It does not load now, so there is nothing to keep loadable.


def _asset_names(names: Collection[str]) -> list[str]:
    return sorted({os.path.basename(name) for name in names if os.path.dirname(name) == "assets"})


# Each of these writes to the scratch folder, and returns the changes that put the result in place.


def _write_checkpoint(scratch: str, tensors: Tensors, shard_count: int) -> list[FileChange]:
    folder = os.path.join(scratch, f"checkpoint_of_{shard_count}")
    renamed_variables.write_checkpoint(os.path.join(folder, VARIABLES), tensors, shard_count)
    names = [*export_files.data_files(folder), INDEX]
    return [FileChange(name, os.path.join(folder, name)) for name in names]


def _write_metadata(scratch: str, metadata: Mapping[str, Any]) -> FileChange:
    return _write_file(scratch, METADATA, json.dumps(metadata, indent=1).encode())


def _write_file(scratch: str, name: str, content: bytes) -> FileChange:
    path = os.path.join(scratch, uuid.uuid4().hex)
    with files.open_binary(path, "wb") as file:
        file.write(content)
    return FileChange(name, path)
