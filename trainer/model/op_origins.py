"""Where a traced op comes from, in the user's terms: a layer, and a line of code."""

import re
import sysconfig
from collections.abc import Collection
from pathlib import Path

import tensorflow as tf

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
_OWN_FOLDER = str(Path(__file__).parents[1])


def describe(op: tf.Operation, layer_names: Collection[str]) -> str:
    """Returns words such as "the layer 'dense' (my_task.py, line 12)"."""
    layer = _layer_of(op, layer_names)
    place = f"the layer '{layer}'" if layer else "the step"
    line = users_line(op)
    return f"{place} ({line})" if line else place


def _layer_of(op: tf.Operation, layer_names: Collection[str]) -> str | None:
    """The innermost layer in the op's name. TensorFlow numbers a scope that is entered again."""
    for scope in reversed(op.name.split("/")[:-1]):
        for name in (scope, re.sub(r"_\d+$", "", scope)):
            if name in layer_names:
                return name
    return None


def users_line(op: tf.Operation) -> str | None:
    """The innermost line that made the op, outside the libraries and the trainer."""
    for frame in reversed(list(op.traceback or ())):
        if not frame.filename.startswith((*_LIBRARY_FOLDERS, _OWN_FOLDER)):
            return f"{Path(frame.filename).name}, line {frame.lineno}"
        if frame.filename.startswith(_OWN_FOLDER) and "/internals/" not in frame.filename:
            return None
    return None
