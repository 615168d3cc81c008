"""The lookup tables and other resources that a traced function reads, wherever they are kept."""

import gc
import hashlib
from typing import Any

import tensorflow as tf

from trainer import internals
from trainer.model.graphs import Traced


def read_by(traced: Traced) -> list[Any]:
    """In order of use. Keras 3 does not tell TensorFlow which of them its layers hold."""
    of_variables = {id(handle) for x in traced.variables for handle in internals.handles(x)}
    handles = [
        handle
        for handle in traced.captured_inputs
        if handle.dtype == tf.resource and id(handle) not in of_variables
    ]
    if not handles:
        return []
    kind = tf.saved_model.experimental.TrackableResource
    resources = (one for one in gc.get_objects() if issubclass(type(one), kind))
    owners = {id(internals.handle_of(resource)): resource for resource in resources}
    return [owners[id(handle)] for handle in handles if id(handle) in owners]


def digests(traced: Traced) -> list[str]:
    """Of the contents of each table."""
    return [_digest(table) for table in read_by(traced) if hasattr(table, "export")]


def _digest(table: Any) -> str:
    keys, values = (column.numpy().tolist() for column in table.export())
    entries = sorted(zip(keys, values, strict=True))
    return hashlib.sha256(repr(entries).encode()).hexdigest()[:20]
