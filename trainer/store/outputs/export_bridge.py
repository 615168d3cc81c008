"""Replacing a SavedModel where only one file at a time can change, as in a bucket.

TensorFlow reads the graph and the variables' index under fixed names, so no single write can change
both. The way across is a twin of the new model whose variables have other names:

    graph    variables      loads as
    old      old            old
    old      old + twin     old
    twin     old + twin     new
    twin     new + twin     new
    new      new + twin     new
    new      new            new

Each checkpoint's data files have names of their own, so the write of its index switches to it.
Meanwhile the metadata has a key "replacing", which lists the assets that are Lockstep's. While the
graph changes from old to twin, that also holds both models' metadata and the twin's digest.
"""

import itertools
import json
import os
import shutil
import uuid
from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from data_io.storage import files
from data_io.storage.failures import naming_failed_files, reaching
from trainer.store.outputs import export_files, renamed_variables
from trainer.store.outputs.export_files import GRAPH, INDEX, METADATA, REPLACING, VARIABLES
from trainer.store.outputs.renamed_variables import Tensors
from trainer.store.outputs.staged_uploads import Change


def plan(folder: str, new: str) -> list[Change]:
    """The changes that turn `folder` into the local export `new`, beside which it writes more."""
    old_names, new_names = export_files.own_files(folder), export_files.own_files(new)
    work = os.path.dirname(new)
    if GRAPH in old_names:
        with tf.device("CPU:0"), reaching(work), naming_failed_files():
            changes = _switch_to_twin(folder, new, old_names, new_names)
    else:  # Nothing loads until the graph is there.
        unfinished = {"assets": _assets([*old_names, *new_names])}
        changes = [_metadata(work, {**export_files.metadata_of(new), REPLACING: unfinished})]
    last = [GRAPH, INDEX] if GRAPH in old_names else [INDEX, GRAPH]
    first = [name for name in new_names if name not in (METADATA, *last)]
    changes += [Change(name, os.path.join(new, name)) for name in [*first, *last]]
    unused = {*old_names, *(change.name for change in changes)} - set(new_names)
    changes += [Change(name, None) for name in sorted(unused)]
    return [*changes, Change(METADATA, os.path.join(new, METADATA))]


def _switch_to_twin(
    folder: str, new: str, old_names: Collection[str], new_names: Collection[str]
) -> list[Change]:
    """Up to the twin's graph with the variables of both the twin and the new model."""
    work, tag = os.path.dirname(new), f"twin_{uuid.uuid4().hex[:8]}"
    old = os.path.join(work, "old")
    export_files.copy(folder, old)
    tensors = renamed_variables.read_checkpoint(os.path.join(new, VARIABLES))
    graph = renamed_variables.twin_graph(files.read_bytes(os.path.join(new, GRAPH)), tensors, tag)
    twin_assets = []
    for asset in _assets(new_names):
        name = renamed_variables.renamed(asset, tag)
        source = shutil.copy(os.path.join(new, "assets", asset), os.path.join(work, name))
        twin_assets.append(Change(os.path.join("assets", name), source))

    taken = [name for name in (*old_names, *new_names) if name.startswith(f"{VARIABLES}.data")]
    taken_counts = {int(name.rpartition("-")[2]) for name in taken}
    shard_counts = (count for count in itertools.count(1) if count not in taken_counts)

    def checkpoint_with_twin(base: Tensors) -> list[Change]:
        both = renamed_variables.with_twin(base, tensors, tag)
        return _checkpoint(work, both, next(shard_counts))

    before, after = export_files.metadata_of(old), export_files.metadata_of(new)
    unfinished = {"assets": _assets([*old_names, *new_names, *(x.name for x in twin_assets)])}
    switching = {"old": before, "new": after, "new_graph": export_files.graph_digest(graph)}
    return [
        _metadata(work, {**before, REPLACING: unfinished}),
        *twin_assets,
        *checkpoint_with_twin(_tensors_unless_damaged(old)),
        # With no classes at its top, so that no other program reads the wrong model's.
        _metadata(work, {REPLACING: unfinished | switching}),
        _written(work, GRAPH, graph),
        _metadata(work, {**after, REPLACING: unfinished}),
        *checkpoint_with_twin(tensors),
    ]


def _tensors_unless_damaged(export: str) -> Tensors:
    try:
        with naming_failed_files():
            return renamed_variables.read_checkpoint(os.path.join(export, VARIABLES))
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError):
        return {}  # It does not load now, so there is nothing to keep loadable.


def _checkpoint(work: str, tensors: Tensors, shard_count: int) -> list[Change]:
    folder = os.path.join(work, f"checkpoint_of_{shard_count}")
    renamed_variables.write_checkpoint(os.path.join(folder, VARIABLES), tensors, shard_count)
    names = [*export_files.data_files(folder), INDEX]
    return [Change(name, os.path.join(folder, name)) for name in names]


def _assets(names: Collection[str]) -> list[str]:
    return sorted({os.path.basename(name) for name in names if os.path.dirname(name) == "assets"})


def _metadata(work: str, content: Mapping[str, Any]) -> Change:
    return _written(work, METADATA, json.dumps(content, indent=1).encode())


def _written(work: str, name: str, content: bytes) -> Change:
    path = os.path.join(work, uuid.uuid4().hex)
    with files.open_binary(path, "wb") as file:
        file.write(content)
    return Change(name, path)
