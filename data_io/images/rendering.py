"""What a task calls to turn an image into its model's input: `render`, with a `Look`."""

import dataclasses
from typing import Any

import tensorflow as tf

from data_io.base.errors import UserError
from data_io.images import graph_masks, graph_rendering
from data_io.images.graph_rendering import Look
from data_io.images.native import fusing, loading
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
        The uint8 [height, width, 3] pixels, and the whole image's (height, width).
    """
    with tf.name_scope(_NAME_SCOPE):
        if kernel := active_kernel():
            return kernel.render(image, look)
        return graph_rendering.render(image, look)


def render_with_mask(image: tf.Tensor, mask: tf.Tensor, look: Look) -> tuple[tf.Tensor, tf.Tensor]:
    """Renders an image, and gives its mask the same crop and flips, by nearest neighbours.

    Args:
        image: As for `render`.
        mask: uint8 [height, width, 1] class indexes, as large as the image.
        look: What to do. It must have no `frame`.

    Returns:
        The pixels and the mask.
    """
    if look.frame:
        raise UserError("render_with_mask cannot place a mask in a frame. Leave Look.frame out.")
    window = look.window(tf.shape(mask)[:2])  # It may be random, so it is chosen once.
    look = dataclasses.replace(look, window=lambda _: window)
    pixels, _ = render(image, look)
    return pixels, (active_kernel() or graph_masks).render_mask(mask, look)


def pick_marked_pixel(mask: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
    """Picks one of a mask's classes other than the background, and then one of its pixels.

    Args:
        mask: uint8 [height, width, 1] class indexes.
        draws: Two uniform random numbers from 0 to 1.

    Returns:
        The pixel's int32 offset, counted row by row, or -1 if no pixel is marked.
    """
    return (active_kernel() or graph_masks).pick_marked_pixel(mask, draws)


def can_use_kernel(graph: Any) -> bool:
    """Returns whether a traced `preprocess` calls `render`, or has ops that `fusing` replaces."""
    calls_render = any(_NAME_SCOPE in op.name for op in graph.get_operations())
    return calls_render or bool(fusing.find_chains(graph, graph.outputs))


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
