"""Giving a user's own decode, crop and resize to the native kernel, which then decodes less.

After `preprocess` has been traced, each such chain of ops is replaced by one that gives the same
floats. A chain is left alone if anything else needs its pixels.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from data_io.base import internals
from data_io.images import decode
from data_io.images.native.ops import Decoder, Kernel

_DECODERS = {
    "DecodeJpeg": tf.io.decode_jpeg,
    "DecodePng": tf.io.decode_png,
    "DecodeImage": functools.partial(tf.io.decode_image, expand_animations=False),
}
_DEFAULT_JPEG_OPTIONS = {"ratio": 1, "fancy_upscaling": True, "try_recover_truncated": False}
_INVALID_LENGTH = -2  # tf.slice refuses it.


class Chain(NamedTuple):
    """A decoded image whose pixels are only cropped, measured and resized."""

    content: tf.Tensor
    decoder: Decoder
    pixels: tf.Tensor
    consumers: list[tf.Operation]  # Each comes after the op whose output it reads.


def fuse(chains: Sequence[Chain], kernel: Kernel, results: Any) -> Any:
    """Rewrites the graph that is being traced, and returns what stands for its `results`."""
    replacements: dict[Any, tf.Tensor] = {}
    for chain in chains:
        replacements |= _replacements_for(chain, kernel)
    for old, new in replacements.items():
        internals.reroute(old.deref(), new)

    def replaced(value: Any) -> Any:
        return replacements.get(value.ref(), value) if tf.is_symbolic_tensor(value) else value

    return tf.nest.map_structure(replaced, results)


# Finding chains.


def find_chains(graph: tf.Graph, results: Any) -> list[Chain]:
    """Returns the chains that can be replaced in a graph with these results."""
    result_refs = {
        value.ref() for value in tf.nest.flatten(results) if tf.is_symbolic_tensor(value)
    }
    chains = []
    for op in graph.get_operations():
        if decoder := _decoder_of(op):
            consumers = _consumers_of(op.outputs[0], result_refs)
            if consumers and any(map(_is_bilinear_resize, consumers)):
                chains.append(Chain(op.inputs[-1], decoder, op.outputs[0], consumers))
    return chains


def _decoder_of(op: tf.Operation) -> Decoder | None:
    """Returns a function that does what `op` does, if that is to decode to RGB in the usual way."""
    if op.type == "IdentityN" and decode.DECODED_OP_NAME in op.name:
        return decode.decode
    if op.type not in _DECODERS or op.get_attr("channels") != 3:
        return None
    if op.type == "DecodeJpeg":
        is_usual = op.get_attr("dct_method") in (b"", b"INTEGER_FAST") and all(
            op.get_attr(name) == value for name, value in _DEFAULT_JPEG_OPTIONS.items()
        )
    else:
        is_usual = op.get_attr("dtype") == tf.uint8 and op.outputs[0].shape.rank == 3
    return functools.partial(_DECODERS[op.type], channels=3) if is_usual else None


def _consumers_of(pixels: tf.Tensor, result_refs: set[Any]) -> list[tf.Operation] | None:
    """Returns all ops that read the pixels or a crop of them, or None if one does other work."""
    if pixels.ref() in result_refs:
        return None
    consumers = []
    for op in pixels.consumers():
        later_consumers: list[tf.Operation] | None = []
        if not (op.type == "Shape" or _is_bilinear_resize(op)):
            later_consumers = _consumers_of(op.outputs[0], result_refs) if _only_crops(op) else None
        if later_consumers is None:
            return None
        consumers += [op, *later_consumers]
    return consumers


def _is_bilinear_resize(op: tf.Operation) -> bool:
    return op.type == "ResizeBilinear" and op.get_attr("half_pixel_centers")


def _only_crops(op: tf.Operation) -> bool:
    """Whether the op gives a window of its input, with the same values and all three channels."""
    shape = op.outputs[0].shape if op.outputs else tf.TensorShape(None)
    if shape.rank not in (3, 4) or (shape.rank == 4 and shape[0] != 1):
        return False
    if op.type == "ExpandDims":
        return tf.get_static_value(op.inputs[1]) == 0
    if op.type == "Squeeze":
        return op.get_attr("squeeze_dims") == [0]
    if op.type == "Cast":
        return op.outputs[0].dtype == tf.float32
    if op.type == "StridedSlice":
        changes_axes = any(map(op.get_attr, ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask")))
        has_no_gaps = bool(np.all(tf.get_static_value(op.inputs[3]) == 1))
        return shape[2:] == [3] and has_no_gaps and not changes_axes
    if op.type == "Slice":  # Inception's crop keeps the channels, though no static shape says so.
        return shape[-1] == 3 or "SampleDistorted" in op.inputs[2].op.type
    if op.type == "EnsureShape":  # A check of the height or the width must stay in the graph.
        return shape[-3:-1].as_list() == [None, None]
    return op.type == "Identity"


# Replacing them.


def _replacements_for(chain: Chain, kernel: Kernel) -> dict[Any, tf.Tensor]:
    """Returns a new tensor for the result of each op that measures or resizes."""
    image = kernel.open_for(chain.decoder, chain.content)
    # For the pixels and each crop of them: its (top, left) in the image, and its (height, width).
    windows = {chain.pixels.ref(): (tf.zeros([2], tf.int32), image.size)}
    replacements = {}
    for op in chain.consumers:
        corner, size = windows[op.inputs[0].ref()]
        result = op.outputs[0]
        if op.type == "Shape":
            batch_axis = [[1]] if op.inputs[0].shape.rank == 4 else []
            replacements[result.ref()] = tf.cast(
                tf.concat([*batch_axis, size, [3]], 0), result.dtype
            )
        elif op.type == "ResizeBilinear":
            window = tf.concat([corner, size], 0)
            resized = kernel.slice_and_resize(chain.decoder, image, window, op.inputs[1])
            replacements[result.ref()] = tf.ensure_shape(resized[None], result.shape)
        elif op.type in ("Slice", "StridedSlice"):
            offset, size = (_slice if op.type == "Slice" else _strided_slice)(op, size)
            windows[result.ref()] = (corner + offset, size)
        else:
            windows[result.ref()] = (corner, size)
    return replacements


def _slice(op: tf.Operation, size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the (top, left) and the (height, width) that the op cuts from an image of `size`."""
    begin, lengths = (tf.cast(values[-3:-1], tf.int32) for values in op.inputs[1:])
    lengths = tf.where(lengths == -1, size - begin, lengths)
    return begin, tf.where((begin >= 0) & (begin + lengths <= size), lengths, _INVALID_LENGTH)


def _strided_slice(op: tf.Operation, size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Like `_slice`. As in Python, bounds may be left out, negative or beyond the end."""

    def bounds(given: tf.Tensor, mask_name: str, default: tf.Tensor) -> tf.Tensor:
        is_given = [
            axis < given.shape[0] and not op.get_attr(mask_name) >> axis & 1 for axis in (0, 1)
        ]
        values = tf.cast(tf.pad(given, [[0, 1]])[:2], tf.int32)
        values = tf.clip_by_value(tf.where(values < 0, values + size, values), 0, size)
        return tf.where(is_given, values, default)

    begin = bounds(op.inputs[1], "begin_mask", tf.zeros_like(size))
    return begin, tf.maximum(bounds(op.inputs[2], "end_mask", size) - begin, 0)
