"""Reading and writing weights as `tf.train.Checkpoint` stores them, which Model Garden uses."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from data_io.base.errors import UserError, abridged
from data_io.storage import files, ownership, s3
from data_io.storage.failures import tf_storage_errors
from trainer.model import variables
from trainer.store.outputs import output_folders, staged_uploads
from trainer.store.outputs.renamed_variables import OBJECT_GRAPH_KEY
from trainer.store.outputs.staged_uploads import FileChange
from trainer.store.record import RECORD

# This file names the newest checkpoint. Until it is there, the folder has none.
_STATE_FILE = "checkpoint"
_CHECKPOINT_FILE = re.compile(r"ckpt-\d+\.(index|data-\d{5}-of-\d{5})")


def find(origin: str) -> str | None:
    """Returns the prefix of the checkpoint at `origin`, or of the newest in that folder, if any."""
    prefix = files.absolute(origin).removesuffix(".index")
    if files.exists(f"{prefix}.index"):
        return prefix
    if files.is_folder(prefix) and not files.exists(os.path.join(prefix, RECORD)):
        return _newest_in(prefix)
    return None


def _newest_in(folder: str) -> str | None:
    if not s3.is_s3(folder):
        return tf.train.latest_checkpoint(folder)
    if _STATE_FILE not in files.list_names(folder):
        return None
    with files.scratch_folder() as scratch:
        files.fetch(os.path.join(folder, _STATE_FILE), os.path.join(scratch, _STATE_FILE))
        state = tf.train.get_checkpoint_state(scratch)
    if state is None:
        return None
    return os.path.join(folder, os.path.basename(state.model_checkpoint_path))


@contextlib.contextmanager
def _where_tensorflow_can_read(prefix: str) -> Iterator[str]:
    if not s3.is_s3(prefix):
        yield prefix
        return
    folder, name = os.path.split(prefix)
    with files.scratch_folder() as scratch:
        for file_name in files.list_names(folder):
            if file_name.startswith(f"{name}."):
                files.fetch(os.path.join(folder, file_name), os.path.join(scratch, file_name))
        yield os.path.join(scratch, name)


def read(prefix: str, model: Any) -> dict[int, np.ndarray]:
    """Matches a checkpoint's objects with the model's, and reads the value of each variable.

    Args:
        prefix: What `find` returned.
        model: A Keras model. It is not changed.

    Returns:
        The stored values by `variables.identity`. Their shapes may differ from the variables'.

    Raises:
        UserError: If the checkpoint is damaged, or does not hold a model.
    """
    try:
        with _where_tensorflow_can_read(prefix) as path:
            reader = tf.train.load_checkpoint(path)
            nodes = TrackableObjectGraph.FromString(reader.get_tensor(OBJECT_GRAPH_KEY)).nodes
            root = _make_root(model)
            top_level_names = [child.local_name for child in nodes[0].children]
            values = {}
            for node_id, matched in tf.train.CheckpointView(path).match(root).items():
                if isinstance(matched, tf.Variable) and nodes[node_id].attributes:
                    key = nodes[node_id].attributes[0].checkpoint_key
                    values[variables.identity(matched)] = reader.get_tensor(key)
    except (tf.errors.NotFoundError, tf.errors.DataLossError, IndexError) as error:
        raise UserError(
            f"{prefix} is damaged, or was not written by tf.train.Checkpoint "
            f"({str(error).splitlines()[0]}). Copy it again, with all of its files."
        ) from error
    if not values and "model" not in top_level_names:
        raise UserError(
            f"{prefix} holds {abridged(top_level_names)}, and no `model`. Save it as "
            "tf.train.Checkpoint(model=...)."
        )
    return values


def require_free(folder: files.AnyPath) -> None:
    """Raises UserError unless the folder is new, empty, or holds only an interrupted export."""
    folder = ownership.resolved(folder)
    was_interrupted = any(map(staged_uploads.HIDDEN_NAME.fullmatch, files.list_names(folder)))
    for path in output_folders.list_files(folder):
        if not (was_interrupted and _CHECKPOINT_FILE.fullmatch(path.removeprefix(f"{folder}/"))):
            raise UserError(f"{folder} exists. Choose a new folder for the checkpoint.")
    ownership.require_writable(folder)


def write(folder: files.AnyPath, model: Any, step: int) -> None:
    """Writes the model without an optimizer, for Model Garden to evaluate or to start from."""
    target = ownership.resolved(folder)
    name = f"ckpt-{step}"
    root = _make_root(model, global_step=tf.Variable(step, dtype=tf.int64))
    with output_folders.staged(target, lambda scratch: _move_in(target, scratch)) as scratch:
        with tf_storage_errors(target):
            root.write(os.path.join(scratch, name))
        state = f'model_checkpoint_path: "{name}"\n'
        files.write_atomically(os.path.join(scratch, _STATE_FILE), state)


def _move_in(folder: str, scratch: str) -> None:
    require_free(folder)
    with staged_uploads.taking_over(folder) as uploader:
        require_free(folder)  # A rival may have finished just before.
        new_names = _checkpoint_files(scratch)
        obsolete = set(_checkpoint_files(folder)) - set(new_names)
        changes = [FileChange(name, None) for name in sorted(obsolete)]
        for name in [*new_names, _STATE_FILE]:
            changes.append(FileChange(name, os.path.join(scratch, name)))
        uploader.apply(changes)


def _checkpoint_files(folder: str) -> list[str]:
    return [name for name in files.list_names(folder) if _CHECKPOINT_FILE.fullmatch(name)]


def _make_root(model: Any, **other_items: Any) -> tf.train.Checkpoint:
    """Makes the root object of a checkpoint, laid out as Model Garden's trainer lays it out."""
    items = {"model": model, **getattr(model, "checkpoint_items", {}), **other_items}
    return tf.train.Checkpoint(**items)
