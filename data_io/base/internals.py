"""Every use that `data_io` makes of TensorFlow's private API. tests/test_internals.py checks each.

The private names of Keras, Orbit and gin are in `trainer.internals`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.lib.io import _pywrap_file_io

F = TypeVar("F", bound=Callable[..., Any])


def skip_autograph(*packages: str) -> None:
    """Stops AutoGraph from rewriting these packages, which would slow every start.

    Their code must never branch on a tensor in Python. A function that is passed directly to
    `tf.function` is still rewritten.

    The public `do_not_convert` would also turn AutoGraph off for the user's code below it.
    """
    autograph_config.CONVERSION_RULES += tuple(map(autograph_config.DoNotConvert, packages))


def with_autograph(function: F) -> F:
    """Turns AutoGraph back on for a user's function that a skipped package calls."""
    if tf.config.functions_run_eagerly() and tf.executing_eagerly():
        return function  # So that a debugger shows the user's own code.
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx())


def reroute(old: tf.Tensor, new: tf.Tensor) -> None:
    """Makes each op that reads `old` read `new`, in a graph that is still being traced."""
    for op in old.consumers():
        for index, tensor in enumerate(op.inputs):
            if tensor is old:
                op._update_input(index, new)


def open_stream(path: str, request_bytes: int) -> Any:
    """Opens a file with `read`, `seek` and `tell`, which fetches `request_bytes` at a time.

    A GFile would send a request for each 512 KiB.
    """
    return _pywrap_file_io.BufferedInputStream(path, request_bytes)


def list_children(folder: str) -> list[str]:
    """Lists a folder. `tf.io.gfile.listdir` would report an outage as a missing folder."""
    return _pywrap_file_io.GetChildren(folder)


def inputs_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Returns the datasets that `dataset` is made from, which is none for a source."""
    if inputs := list(dataset._inputs()):
        return inputs
    # Not every file reader counts its dataset of file names among its inputs.
    filenames = getattr(dataset, "_filenames", None)
    return [filenames] if isinstance(filenames, tf.data.Dataset) else []


def transformation_of(dataset: tf.data.Dataset) -> str:
    """Returns the name of the dataset's last transformation, such as 'ParallelMap' or 'Shuffle'."""
    return type(dataset).__name__.strip("_").partition("Dataset")[0]


def sliced_tensors_of(dataset: tf.data.Dataset) -> list[tf.Tensor]:
    """Returns the tensors of a dataset made by `from_tensor_slices`, and none for any other."""
    return list(dataset._tensors) if transformation_of(dataset) == "TensorSlice" else []


def is_file_cache(dataset: tf.data.Dataset) -> bool:
    """Returns whether the dataset's last transformation is a `cache` with a file name."""
    return transformation_of(dataset) == "Cache" and bool(dataset._filename.numpy())


def functions_of(dataset: tf.data.Dataset) -> list[tf.types.experimental.ConcreteFunction]:
    """Returns the functions that the dataset's last transformation calls."""
    return [wrapper.function for wrapper in dataset._functions()]


def serialize_iterator(iterator: tf.data.Iterator) -> bytes:
    """Returns an iterator's state, without that of the functions which it calls.

    Raises:
        tf.errors.OpError: If the iterator cannot be saved.
    """
    ignore = tf.data.experimental.ExternalStatePolicy.IGNORE.value
    state = tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource, external_state_policy=ignore
    )
    return tf.io.serialize_tensor(state).numpy()


def restore_iterator(iterator: tf.data.Iterator, state: bytes) -> None:
    """Puts an iterator in the state that `serialize_iterator` returned."""
    tf.raw_ops.DeserializeIterator(
        resource_handle=iterator._iterator_resource,
        serialized=tf.io.parse_tensor(state, tf.variant),
    )


def graph_of(dataset: tf.data.Dataset) -> tf.compat.v1.GraphDef:
    """Returns the graph that defines a dataset."""
    ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
    serialized = dataset._as_serialized_graph(external_state_policy=ignore)
    return tf.compat.v1.GraphDef.FromString(serialized.numpy())


def dataset_from_graph(graph: tf.compat.v1.GraphDef, like: tf.data.Dataset) -> tf.data.Dataset:
    """Builds a dataset from an edited copy of `graph_of(like)`."""
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    dataset = tf.data.experimental.from_variant(variant, like.element_spec)
    dataset._original = like  # Its Python functions and its tables must stay alive.
    return dataset
