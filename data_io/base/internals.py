"""Every private name of TensorFlow's that the data layer uses. tests/test_internals.py holds each.

`trainer.internals` has those of Keras, Orbit and gin, which this package does not know.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.lib.io import _pywrap_file_io

F = TypeVar("F", bound=Callable[..., Any])


def skip_autograph(*packages: str) -> None:
    """For those that never branch on a tensor in Python. Rewriting them would slow each start.

    The function that `tf.function` is given is rewritten all the same.
    The public `do_not_convert` would also turn AutoGraph off for the user's code below it.
    """
    autograph_config.CONVERSION_RULES += tuple(map(autograph_config.DoNotConvert, packages))


def with_autograph(function: F) -> F:
    """For a user's function that a skipped package calls."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx())


def open_stream(path: str, request_bytes: int) -> Any:
    """With `read`, `seek` and `tell`. A GFile would send a request for each 512 KiB."""
    return _pywrap_file_io.BufferedInputStream(path, request_bytes)


def list_children(folder: str) -> list[str]:
    """`tf.io.gfile.listdir` would report an outage as a missing folder."""
    return _pywrap_file_io.GetChildren(folder)


def inputs_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """The datasets that it is made from. A source has none."""
    filenames = getattr(dataset, "_filenames", None)  # Not every reader of files lists these.
    return list(dataset._inputs()) or (
        [filenames] if isinstance(filenames, tf.data.Dataset) else []
    )


def transformation_of(dataset: tf.data.Dataset) -> str:
    """The name of its last step, such as 'ParallelMap' or 'Shuffle'."""
    return type(dataset).__name__.strip("_").partition("Dataset")[0]


def sliced_tensors_of(dataset: tf.data.Dataset) -> list[tf.Tensor]:
    """What `from_tensor_slices` was given, if that made it."""
    return list(dataset._tensors) if transformation_of(dataset) == "TensorSlice" else []


def is_file_cache(dataset: tf.data.Dataset) -> bool:
    return transformation_of(dataset) == "Cache" and bool(dataset._filename.numpy())


def functions_of(dataset: tf.data.Dataset) -> list[tf.types.experimental.ConcreteFunction]:
    """Those that its last step calls."""
    return [wrapper.function for wrapper in dataset._functions()]


def serialize_iterator(iterator: tf.data.Iterator) -> bytes:
    """Without any state of the functions that it calls. Raises an OpError if it cannot be saved."""
    ignore = tf.data.experimental.ExternalStatePolicy.IGNORE.value
    state = tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource, external_state_policy=ignore
    )
    return tf.io.serialize_tensor(state).numpy()


def restore_iterator(iterator: tf.data.Iterator, state: bytes) -> None:
    tf.raw_ops.DeserializeIterator(
        resource_handle=iterator._iterator_resource,
        serialized=tf.io.parse_tensor(state, tf.variant),
    )


def graph_of(dataset: tf.data.Dataset) -> tf.compat.v1.GraphDef:
    ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
    serialized = dataset._as_serialized_graph(external_state_policy=ignore)
    return tf.compat.v1.GraphDef.FromString(serialized.numpy())


def dataset_from_graph(graph: tf.compat.v1.GraphDef, like: tf.data.Dataset) -> tf.data.Dataset:
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    dataset = tf.data.experimental.from_variant(variant, like.element_spec)
    dataset._original = like  # Its Python functions and its tables must stay alive.
    return dataset
