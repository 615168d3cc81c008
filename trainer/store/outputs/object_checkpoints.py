"""A model's weights as `tf.train.Checkpoint` stores them, and so as Model Garden does."""

import os
import re
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import trackable_object_graph_pb2

from data_io.base.errors import UserError, abridged
from data_io.storage import files, ownership
from data_io.storage.failures import reaching_through_tensorflow
from trainer.model import variables
from trainer.store.outputs import output_folders, staged_uploads
from trainer.store.outputs.staged_uploads import Change
from trainer.store.record import RECORD

_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_STATE = "checkpoint"  # It names the newest checkpoint. Until it is there, the folder has none.
_PART = re.compile(r"ckpt-\d+\.(index|data-\d{5}-of-\d{5})")


def find(origin: str) -> str | None:
    """The prefix of the checkpoint that `origin` names, or of the newest in that folder."""
    prefix = files.absolute(origin).removesuffix(".index")
    if files.exists(f"{prefix}.index"):
        return prefix
    if files.is_folder(prefix) and not files.exists(os.path.join(prefix, RECORD)):
        return tf.train.latest_checkpoint(prefix)
    return None


def read(prefix: str, model: Any) -> dict[int, np.ndarray]:
    """By `variables.identity`: the value at each variable's place in the model, of any shape."""
    try:
        reader = tf.train.load_checkpoint(prefix)
        graph = trackable_object_graph_pb2.TrackableObjectGraph.FromString(
            reader.get_tensor(_GRAPH)
        )
        root, names = _around(model), [child.local_name for child in graph.nodes[0].children]
        values = {
            variables.identity(found): reader.get_tensor(stored.checkpoint_key)
            for node, found in tf.train.CheckpointView(prefix).match(root).items()
            if isinstance(found, tf.Variable)
            for stored in graph.nodes[node].attributes[:1]
        }
    except (tf.errors.NotFoundError, tf.errors.DataLossError, IndexError) as error:
        raise UserError(
            f"{prefix} is damaged, or was not written by tf.train.Checkpoint "
            f"({str(error).splitlines()[0]}). Copy it again, with all of its files."
        ) from error
    if not values and "model" not in names:
        raise UserError(
            f"{prefix} holds {abridged(names)}, and no `model`. Save it as "
            "tf.train.Checkpoint(model=...)."
        )
    return values


def require_free(folder: files.AnyPath) -> None:
    """It may hold only what an export that was cut short left there."""
    folder = ownership.resolved(folder)
    is_unfinished = any(map(staged_uploads.NAME.fullmatch, files.list_names(folder)))
    for path in output_folders.contents(folder):
        if not (is_unfinished and _PART.fullmatch(path.removeprefix(f"{folder}/"))):
            raise UserError(f"{folder} exists. Choose a new folder for the checkpoint.")
    ownership.require_writable(folder)


def write(folder: files.AnyPath, model: Any, step: int) -> None:
    """With no state of the optimizer, so Model Garden can evaluate it or start from it."""
    target, name = ownership.resolved(folder), f"ckpt-{step}"
    root = _around(model, global_step=tf.Variable(step, dtype=tf.int64))
    with output_folders.staged(target, lambda scratch: _move_in(target, scratch)) as scratch:
        with reaching_through_tensorflow(target):
            root.write(os.path.join(scratch, name))
        files.write_atomically(os.path.join(scratch, _STATE), f'model_checkpoint_path: "{name}"\n')


def _move_in(folder: str, scratch: str) -> None:
    require_free(folder)
    with staged_uploads.taking_over(folder) as writer:
        require_free(folder)  # A rival may have finished just before.
        parts = list(filter(_PART.fullmatch, files.list_names(scratch)))
        unused = set(filter(_PART.fullmatch, files.list_names(folder))) - set(parts)
        removals = [Change(name, None) for name in sorted(unused)]
        writer.apply([*removals, *(Change(x, os.path.join(scratch, x)) for x in [*parts, _STATE])])


def _around(model: Any, **more: Any) -> tf.train.Checkpoint:
    return tf.train.Checkpoint(**{"model": model, **getattr(model, "checkpoint_items", {}), **more})
