"""Pixels of more than 8 bits, which one rule for the whole set brings down to 8.

A camera with 10 or 12 bits writes them into 16-bit files, whose high byte is then nearly black.
"""

import io
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import tensorflow as tf
from PIL import Image

from data_io.base.errors import BadExample
from data_io.hints import SIXTEEN_BITS, Hints, PixelRange

Pixels = TypeVar("Pixels", np.ndarray, tf.Tensor)
HEAD_BYTES = 32
_PNG, _DEPTH_AT = b"\x89PNG", 24


def may_be_deep(head: bytes) -> bool:
    return head[:4] in (b"II*\0", b"MM\0*") or (head[:4], head[_DEPTH_AT:][:1]) == (_PNG, b"\x10")


def values_of(content: bytes) -> np.ndarray | None:
    """As stored, without alpha. None for an 8-bit image, or a damaged one."""
    if not may_be_deep(content[:HEAD_BYTES]):
        return None
    try:
        image = Image.open(io.BytesIO(content), formats=["PNG", "TIFF"])
        if image.mode.startswith("I"):
            return np.asarray(image)
        # Pillow keeps only the high byte of colours.
        return tf.io.decode_png(content, 3, tf.uint16).numpy() if image.format == "PNG" else None
    except Exception:  # Loading it names the fault.
        return None


def extremes(content: bytes) -> list[int]:
    values = values_of(content)
    return [] if values is None else [int(values.min()), int(values.max())]


def range_of(lowest: float, highest: float) -> PixelRange:
    """The fewest bits of 8, 10, 12 and so on that hold these whole numbers, or any if signed."""
    bits = math.ceil(math.log2(max(highest + 1, -lowest, 128)))
    return (-1 << bits, 1 << bits) if lowest < 0 else (0, 1 << bits + bits % 2)


def range_of_array(lowest: float, highest: float, is_float: bool) -> PixelRange | None:
    """None for floats that are not from 0 to 1, from -1 to 1, or whole-number pixels."""
    if not is_float or (lowest >= 0 and highest > 16):
        return range_of(lowest, math.floor(highest))
    return (-1 if lowest < 0 else 0, 1) if max(-lowest, highest) <= 1.001 else None


def rule(found: Sequence[int], hints: Hints) -> PixelRange | None:
    """For files with those extremes. None if their high byte serves."""
    if not len(found):
        return None
    chosen = tuple(hints.pixel_range or range_of(int(min(found)), int(max(found))))
    return None if chosen == SIXTEEN_BITS else (chosen[0], chosen[1])


def usual_range(found: np.ndarray) -> PixelRange | None:
    """That of the middle image, if the brightest would leave it 16 shades or fewer."""
    usual = range_of(found.min(), np.median(found[1::2]))
    whole = range_of(found.min(), found.max())
    return usual if 16 * (usual[1] - usual[0]) <= whole[1] - whole[0] else None


def require_within(content: bytes, pixel_range: PixelRange) -> None:
    """For an image that had no say in the rule. A few values beyond it are only clipped."""
    if (values := values_of(content)) is not None and np.median(values) >= pixel_range[1]:
        raise BadExample(
            f"most of it is beyond white, since training's images have {in_words(pixel_range)}"
        )


def in_words(pixel_range: PixelRange) -> str:
    return f"values from {pixel_range[0]:,} to {pixel_range[1] - 1:,}"


def to_8_bits(values: Pixels, pixel_range: PixelRange) -> Pixels:
    low, top = pixel_range
    if isinstance(values, np.ndarray):
        return np.clip((values.astype(np.float64) - low) * 256 / (top - low), 0, 255).astype(
            np.uint8
        )
    scaled = (tf.cast(values, tf.float64) - low) * 256 / (top - low)
    return tf.cast(tf.clip_by_value(scaled, 0, 255), tf.uint8)


def rescaled(content: tf.Tensor, pixel_range: PixelRange) -> tf.Tensor:
    """In the graph, for an export: a 16-bit PNG as the 8-bit one that training would have read."""
    is_deep = tf.strings.regex_full_match(content, rf"\CPNG\C{{{_DEPTH_AT - len(_PNG)}}}\x10\C*")

    def scale() -> tf.Tensor:
        return tf.io.encode_png(to_8_bits(tf.io.decode_png(content, 3, tf.uint16), pixel_range), 1)

    return tf.cond(is_deep, scale, lambda: content)
