"""What a task calls to turn an image into its model's input: `render`, with a `Look`."""

import tensorflow as tf

from data_io.images import graph_rendering
from data_io.images.graph_rendering import Look
from data_io.images.native import loading
from data_io.images.native.availability import KernelOptions, active_kernel

GRAPH_RENDERER = "TensorFlow's own ops"
_NAME_SCOPE = "lockstep_render"


def render(image: tf.Tensor, look: Look) -> tuple[tf.Tensor, tf.Tensor]:
    """Decodes, crops, resizes and augments an image.

    It uses the native kernel where it can, and else TensorFlow's ops. Both give the same bytes.

    Args:
        image: The bytes of an image file, or a uint8 array.
        look: What to do to the image.

    Returns:
        The uint8 [side, side, 3] pixels, and the whole image's (height, width).
    """
    with tf.name_scope(_NAME_SCOPE):
        if kernel := active_kernel():
            return kernel.render(image, look)
        return graph_rendering.render(image, look)


def is_used_in(graph: tf.Graph) -> bool:
    """Returns whether `render` was called while a graph was traced."""
    return any(_NAME_SCOPE in op.name for op in graph.get_operations())


def describe_renderer(options: KernelOptions | None) -> str:
    """Says what `render` uses within `use_native_kernel(options)`, and why."""
    if options is None:
        reason = "the input runs in other processes, which lack the native kernel"
        return f"{GRAPH_RENDERER}, since {reason}"
    kernel_or_reason = loading.load()
    if isinstance(kernel_or_reason, str):
        return f"{GRAPH_RENDERER}, since {kernel_or_reason}"
    if not options.decoded_cache_bytes:
        return "the native kernel"
    megabytes = options.decoded_cache_bytes / 1e6
    return f"the native kernel, which keeps up to {megabytes:,.0f} MB of them decoded"
