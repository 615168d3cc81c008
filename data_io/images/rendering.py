"""What a task calls to turn an image into its model's pixels."""

import tensorflow as tf

from data_io.images import graph_rendering
from data_io.images.graph_rendering import Look
from data_io.images.native import loading
from data_io.images.native.availability import Permit, permitted_kernel

__all__ = ["Look", "render"]

GRAPH, _SCOPE = "TensorFlow's own ops", "lockstep_render"


def render(image: tf.Tensor, look: Look) -> tuple[tf.Tensor, tf.Tensor]:
    """From encoded bytes or a uint8 array: uint8 [side, side, 3], and the image's own size.

    The bytes are the same whether the native kernel or the graph makes them.
    """
    with tf.name_scope(_SCOPE):
        return (permitted_kernel() or graph_rendering).paint(image, look)


def is_used_in(graph: tf.Graph) -> bool:
    return any(_SCOPE in op.name for op in graph.get_operations())


def way(permit: Permit | None) -> str:
    """What `render` uses under that permit, and why."""
    if permit is None:
        return f"{GRAPH}, since the input runs in other processes, which lack the native kernel"
    if isinstance(reason := loading.load(), str):
        return f"{GRAPH}, since {reason}"
    kept = f", which keeps up to {permit.memo_bytes / 1e6:,.0f} MB of them decoded"
    return "the native kernel" + kept * bool(permit.memo_bytes)
