"""High-bit-depth images, which are scaled to 8 bits by one pixel range for the whole dataset.

A camera with 10 or 12 bits writes them into 16-bit files, whose high byte is then nearly black.
A pixel range is (low, high): `low` becomes 0, and `high` is the first value beyond 255.
"""

import io
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import tensorflow as tf
from PIL import ExifTags, Image

from data_io.base.errors import BadExample
from data_io.hints import SIXTEEN_BITS, Hints, PixelRange

Pixels = TypeVar("Pixels", np.ndarray, tf.Tensor)
HEADER_BYTES = 32  # As much of a file as `may_have_high_depth` needs.
_PNG_SIGNATURE = b"\x89PNG"
_PNG_DEPTH_OFFSET = 24
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # The last two are BigTIFF's.
_SIXTEEN_BIT_PNG = rf"\CPNG\C{{{_PNG_DEPTH_OFFSET - len(_PNG_SIGNATURE)}}}\x10\C*"  # For RE2.
_TOO_FEW_SHADES = 16


def may_have_high_depth(header: bytes) -> bool:
    """Returns whether a file's first bytes are those of a TIFF or of a 16-bit PNG."""
    if header[:4] == _PNG_SIGNATURE:
        return header[_PNG_DEPTH_OFFSET : _PNG_DEPTH_OFFSET + 1] == b"\x10"
    return header[:4] in TIFF_SIGNATURES


def high_depth_values(content: bytes) -> np.ndarray | None:
    """Returns an image's values as stored, without alpha, or None if it is 8-bit or damaged."""
    if not may_have_high_depth(content[:HEADER_BYTES]):
        return None
    try:
        image = Image.open(io.BytesIO(content), formats=["PNG", "TIFF"])
        if image.mode.startswith("I"):
            return np.asarray(image)
        if image.format == "PNG":  # Pillow keeps only the high byte of colours.
            return tf.io.decode_png(content, channels=3, dtype=tf.uint16).numpy()
        if is_colour_tiff_of_16_bits(image, planar=False):
            import cv2  # It is slow to import, and little data needs it.

            blue_first = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
            return None if blue_first is None else blue_first[..., 2::-1]
        return None
    except Exception:  # `image_files.load_image` names the fault.
        return None


def is_colour_tiff_of_16_bits(image: Image.Image, planar: bool) -> bool:
    """Returns whether an image is such a TIFF, with its channels in planes or interleaved."""
    tags = getattr(image, "tag_v2", {})
    is_deep = image.mode.startswith("RGB") and 16 in tags.get(ExifTags.Base.BitsPerSample, ())
    return is_deep and planar == (tags.get(ExifTags.Base.PlanarConfiguration) == 2)


def extremes(content: bytes) -> list[int]:
    """Returns [minimum, maximum] for a high-bit-depth image, and an empty list for any other."""
    values = high_depth_values(content)
    return [] if values is None else [int(values.min()), int(values.max())]


def smallest_range(lowest: float, highest: float) -> PixelRange:
    """Returns the range with the fewest bits that holds these whole numbers.

    Unsigned values get 8, 10, 12 or another even number of bits. Signed ones may get any number.
    """
    bits = math.ceil(math.log2(max(highest + 1, -lowest, 128)))
    if lowest < 0:
        return -(2**bits), 2**bits
    even_bits = bits + bits % 2
    return 0, 2**even_bits


def range_of_array(lowest: float, highest: float, is_float: bool) -> PixelRange | None:
    """Returns the pixel range of an array of images, given its extremes.

    Floats must run from 0 to 1, from -1 to 1, or as whole-number pixels do. Others give None.
    """
    looks_like_whole_numbers = lowest >= 0 and highest > 16
    if not is_float or looks_like_whole_numbers:
        return smallest_range(lowest, math.floor(highest))
    if max(-lowest, highest) <= 1.001:
        return (-1, 1) if lowest < 0 else (0, 1)
    return None


def choose_range(file_extremes: Sequence[int], hints: Hints) -> PixelRange | None:
    """Returns the pixel range for the `extremes` of all files, or None if they need no scaling."""
    stored = None if hints.checks_all_pixels else hints.stored_schema
    if not len(file_extremes) or (stored and not stored.pixel_range):
        return None
    low, high = hints.pixel_range or smallest_range(
        int(min(file_extremes)), int(max(file_extremes))
    )
    if (low, high) == SIXTEEN_BITS:  # Decoding keeps the high byte, which is right for these.
        return None
    return low, high


def typical_range(file_extremes: np.ndarray) -> PixelRange | None:
    """Returns the median image's range, if that of the brightest would leave it nearly black."""
    maximums = file_extremes[1::2]
    typical_low, typical_high = smallest_range(file_extremes.min(), np.median(maximums))
    low, high = smallest_range(file_extremes.min(), file_extremes.max())
    shades = 256 * (typical_high - typical_low) / (high - low)
    return (typical_low, typical_high) if shades <= _TOO_FEW_SHADES else None


def require_within(content: bytes, pixel_range: PixelRange) -> None:
    """Checks an image that was not among those from which the range was chosen.

    Raises:
        BadExample: If most of the image is above the range. A few such values are only clipped.
    """
    values = high_depth_values(content)
    if values is not None and np.median(values) >= pixel_range[1]:
        raise BadExample(
            "most of it is beyond white, since training's images have "
            f"{describe_range(pixel_range)}"
        )


def describe_range(pixel_range: PixelRange) -> str:
    """Puts a range in words, as in "values from 0 to 4,095"."""
    low, high = pixel_range
    return f"values from {low:,} to {high - 1:,}"


def to_8_bits(values: Pixels, pixel_range: PixelRange) -> Pixels:
    """Scales an array or a tensor from `pixel_range` to uint8, and clips what lies outside."""
    low, high = pixel_range
    if isinstance(values, np.ndarray):
        scaled = (values.astype(np.float64) - low) * 256 / (high - low)
        return np.clip(scaled, 0, 255).astype(np.uint8)
    scaled = (tf.cast(values, tf.float64) - low) * 256 / (high - low)
    return tf.cast(tf.clip_by_value(scaled, 0, 255), tf.uint8)


def to_8_bit_png(content: tf.Tensor, pixel_range: PixelRange) -> tf.Tensor:
    """In an export's graph, turns a 16-bit PNG into the 8-bit one that training would have read.

    Any other file passes through unchanged.
    """
    is_16_bit = tf.strings.regex_full_match(content, _SIXTEEN_BIT_PNG)

    def convert() -> tf.Tensor:
        values = tf.io.decode_png(content, channels=3, dtype=tf.uint16)
        return tf.io.encode_png(to_8_bits(values, pixel_range), compression=1)

    return tf.cond(is_16_bit, convert, lambda: content)
