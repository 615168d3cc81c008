"""The lookup tables and other resources that a traced function reads, wherever they are kept."""

import gc
import hashlib
from typing import Any

import tensorflow as tf

from trainer.internals import tf_tracing
from trainer.model.graphs import Traced


def read_by(traced: Traced) -> list[Any]:
    """The resources, other than variables, that `traced` reads, in the order of their use."""
    variable_handles = {
        id(handle) for variable in traced.variables for handle in tf_tracing.handles(variable)
    }
    handles = [
        handle
        for handle in traced.captured_inputs
        if handle.dtype == tf.resource and id(handle) not in variable_handles
    ]
    if not handles:
        return []
    # Keras 3 does not tell TensorFlow which resources its layers hold, so all objects are searched.
    owner_of_handle = {
        id(tf_tracing.handle_of(candidate)): candidate
        for candidate in gc.get_objects()
        if issubclass(type(candidate), tf.saved_model.experimental.TrackableResource)
    }
    return [owner_of_handle[id(handle)] for handle in handles if id(handle) in owner_of_handle]


def digests(traced: Traced) -> list[str]:
    """A digest of the entries of each table that `traced` reads."""
    return [_digest(table) for table in read_by(traced) if hasattr(table, "export")]


def _digest(table: Any) -> str:
    keys, values = table.export()
    entries = sorted(zip(keys.numpy().tolist(), values.numpy().tolist(), strict=True))
    return hashlib.sha256(repr(entries).encode()).hexdigest()[:20]
