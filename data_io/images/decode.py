"""Decoding in the graph: upright RGB pixels, and no more of them than the caller needs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from data_io.base.errors import BadExample
from data_io.base.graphs import traced_once
from data_io.images.exif_orientation import EXIF_SEARCH_BYTES
from data_io.images.image_files import LIGHT_INK
from data_io.images.pixel_arrays import has_channels_first

# From an image's int32 (height, width) to the int32 (top, left, height, width) to keep.
ChooseCrop = Callable[[tf.Tensor], tf.Tensor]

# `decode` ends in an op of this name, by which `native.fusing` finds the pixels and their file.
DECODED_OP_NAME = "upright_pixels"

# Captures an orientation from 2 to 8, in either byte order. It is tag 0x0112 among the 12-byte
# entries of EXIF's first table. RE2's \C is any byte.
_EXIF_ORIENTATION = (
    r"^\C*?Exif\x00\x00(?:"
    r"MM\x00\*\C{6}(?:[\x00\x01]\C{11})*?\x01\x12\x00\x03\x00\x00\x00\x01\x00([\x02-\x08])|"
    r"II\*\x00\C{6}(?:\C[\x00\x01]\C{10})*?\x12\x01\x03\x00\x01\x00\x00\x00([\x02-\x08]))\C*"
)
# For orientations 1 to 8: whether to transpose, then flip top to bottom, then left to right.
_TURNS = [(0, 0, 0), (0, 0, 1), (0, 1, 1), (0, 1, 0), (1, 0, 0), (1, 0, 1), (1, 1, 1), (1, 1, 0)]
_JPEG_RATIOS = (1, 2, 4, 8)  # The factors by which libjpeg can shrink as it decodes.
_CONTENT_SPEC = tf.TensorSpec([], tf.string)
_PIXELS_SPEC = tf.TensorSpec([None, None, 3], tf.uint8)
_WINDOW_SPEC = tf.TensorSpec([4], tf.int32)


class OpenedImage(NamedTuple):
    """An image of known size, which is decoded unless a crop of it can be decoded alone."""

    content: tf.Tensor  # The encoded bytes. Empty if the image came as an array.
    pixels: tf.Tensor  # Upright RGB. Empty for an upright JPEG.
    size: tf.Tensor  # The upright (height, width).


def decode(image: tf.Tensor) -> tf.Tensor:
    """Decodes an image to upright RGB pixels.

    Args:
        image: The bytes of an image file, or a uint8 [H, W], [H, W, C] or [C, H, W] array.

    Returns:
        A uint8 [H, W, 3] tensor, turned as the file's EXIF orientation says.
    """
    if image.dtype != tf.string:
        if has_channels_first(tuple(image.shape)):
            image = tf.transpose(image, [1, 2, 0])
        return _as_rgb(image if image.shape.rank == 3 else image[..., None])
    pixels = tf.io.decode_image(image, expand_animations=False)
    pixels = _as_rgb(tf.ensure_shape(pixels, [None, None, None]))
    pixels = tf.cond(_needs_turning(image), lambda: _turn_upright(pixels, image), lambda: pixels)
    return tf.identity_n([pixels, image], DECODED_OP_NAME)[0]


def decode_crop(
    image: tf.Tensor, choose: ChooseCrop, at_least: int | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Decodes a crop of an image. Of a JPEG, only that crop is decoded, and at the smaller scale.

    Args:
        image: As for `decode`.
        choose: Chooses the crop, given the size of the upright image.
        at_least: If given, the crop is shrunk by 2, 4 or 8, as far as its sides stay this long.

    Returns:
        The crop as uint8 [H, W, 3], and the (height, width) of the whole upright image.
    """
    content, pixels, size = open_image(image)
    window = tf.convert_to_tensor(choose(size))
    return crop_opened(content, pixels, window, at_least), size


def decode_bytes(content: bytes) -> tf.Tensor:
    """Runs `decode` on the host, and raises BadExample where training would fail."""
    with _decoding_errors_as_bad_example():
        return _traced_decode(content)


def size_of(image: bytes | np.ndarray) -> tuple[int, int]:
    """Returns the upright (height, width), on the host. An upright JPEG is not decoded.

    Raises:
        BadExample: If TensorFlow cannot decode the image.
    """
    with _decoding_errors_as_bad_example():
        height, width = open_image(tf.constant(image)).size.numpy().tolist()
    return height, width


def open_image(image: tf.Tensor) -> OpenedImage:
    """Does the first half of `decode_crop`, which finds the image's size."""
    image = tf.convert_to_tensor(image)
    if image.dtype == tf.string:
        pixels, size = _open_encoded(image)
        return OpenedImage(image, pixels, size)
    pixels = decode(image)
    return OpenedImage(tf.constant(b""), pixels, tf.shape(pixels)[:2])


def no_pixels() -> tf.Tensor:
    """Returns the empty tensor that stands for an image which is not decoded yet."""
    return tf.zeros([0, 0, 3], tf.uint8)


@traced_once(_CONTENT_SPEC)
def _open_encoded(content: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    def read_header() -> tuple[tf.Tensor, tf.Tensor]:
        return no_pixels(), tf.image.extract_jpeg_shape(content)[:2]

    def decode_in_full() -> tuple[tf.Tensor, tf.Tensor]:
        pixels = decode(content)
        return pixels, tf.shape(pixels)[:2]

    is_upright_jpeg = tf.logical_and(_is_jpeg(content), tf.logical_not(_needs_turning(content)))
    return tf.cond(is_upright_jpeg, read_header, decode_in_full)


@traced_once(_CONTENT_SPEC, _PIXELS_SPEC, _WINDOW_SPEC)
def crop_opened(
    content: tf.Tensor, pixels: tf.Tensor, window: tf.Tensor, at_least: int | None
) -> tf.Tensor:
    """Does the second half of `decode_crop`, given what `open_image` returned."""
    crop = tf.cond(
        tf.size(pixels) > 0,
        lambda: _crop_pixels(pixels, window, at_least),
        lambda: _crop_jpeg(content, window, at_least),
    )
    return tf.ensure_shape(crop, [None, None, 3])


def slice_window(values: tf.Tensor, window: tf.Tensor) -> tf.Tensor:
    """Cuts (top, left, height, width) out of [height, width, channels]."""
    begin = tf.pad(window[:2], [[0, 1]])
    return tf.slice(values, begin, tf.concat([window[2:], [values.shape[2]]], 0))


def _crop_pixels(pixels: tf.Tensor, window: tf.Tensor, at_least: int | None) -> tf.Tensor:
    crop = slice_window(pixels, window)
    if at_least is None:
        return crop
    ratio = tf.gather(_JPEG_RATIOS, _count_halvings(window, at_least))

    def shrink() -> tf.Tensor:
        shrunk = tf.image.resize(crop, window[2:] // ratio, method="area")
        return tf.cast(shrunk + 0.5, tf.uint8)

    return tf.cond(ratio > 1, shrink, lambda: crop)


def _crop_jpeg(content: tf.Tensor, window: tf.Tensor, at_least: int | None) -> tf.Tensor:
    if at_least is None:
        return tf.image.decode_and_crop_jpeg(
            content, window, channels=3, dct_method="INTEGER_ACCURATE"
        )

    def decoder_at(ratio: int) -> Callable[[], tf.Tensor]:
        return lambda: tf.image.decode_and_crop_jpeg(
            content, window // ratio, channels=3, ratio=ratio, fancy_upscaling=False
        )

    decoders = [decoder_at(ratio) for ratio in _JPEG_RATIOS]
    return tf.switch_case(_count_halvings(window, at_least), decoders)


def _count_halvings(window: tf.Tensor, at_least: int) -> tf.Tensor:
    """Returns how often, up to 3 times, a window can be halved with its sides `at_least` long."""
    thresholds = [at_least * ratio for ratio in _JPEG_RATIOS[1:]]
    shorter_side = tf.reduce_min(window[2:])
    return tf.reduce_sum(tf.cast(shorter_side >= thresholds, tf.int32))


def _is_jpeg(content: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(content, 0, 2) == b"\xff\xd8"


def _needs_turning(content: tf.Tensor) -> tf.Tensor:
    start = tf.strings.substr(content, 0, EXIF_SEARCH_BYTES)
    return tf.strings.regex_full_match(start, _EXIF_ORIENTATION)


def _turn_upright(pixels: tf.Tensor, content: tf.Tensor) -> tf.Tensor:
    """Applies the EXIF orientation, which TensorFlow's decoders ignore."""
    start = tf.strings.substr(content, 0, EXIF_SEARCH_BYTES)
    orientation_byte = tf.strings.regex_replace(start, _EXIF_ORIENTATION, r"\1\2")
    orientation = tf.io.decode_raw(orientation_byte, "uint8")
    turn = tf.gather(tf.constant(_TURNS), tf.cast(orientation[0], tf.int32) - 1) > 0
    transposed = tf.cond(turn[0], lambda: tf.transpose(pixels, [1, 0, 2]), lambda: pixels)
    flipped_axes = tf.where(turn[1:])[:, 0]
    return tf.ensure_shape(tf.reverse(transposed, flipped_axes), [None, None, 3])


def _as_rgb(pixels: tf.Tensor) -> tf.Tensor:
    """Repeats grey and drops alpha. A picture that is wholly in its alpha gets a background."""
    channels = tf.shape(pixels)[2]
    if pixels.shape[2] == 3:
        return pixels
    if pixels.shape[2] == 1:
        return tf.tile(pixels, [1, 1, 3])

    def convert() -> tf.Tensor:
        rgb = tf.gather(pixels, tf.where(channels >= 3, [0, 1, 2], [0, 0, 0]), axis=2)
        alpha = pixels[..., -1:]
        has_one_colour = tf.reduce_all(rgb == rgb[:1, :1])
        alpha_varies = tf.reduce_any(alpha != alpha[:1, :1])
        return tf.cond(
            has_one_colour & alpha_varies, lambda: _ink_on_background(rgb, alpha), lambda: rgb
        )

    return tf.ensure_shape(tf.cond(channels == 3, lambda: pixels, convert), [None, None, 3])


def _ink_on_background(ink: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    colour = tf.cast(ink, tf.float32)
    opacity = tf.cast(alpha, tf.float32) / 255
    background = tf.where(tf.reduce_sum(colour[0, 0]) < LIGHT_INK, 255.0, 0.0)
    return tf.cast(background + (colour - background) * opacity + 0.5, tf.uint8)


@contextlib.contextmanager
def _decoding_errors_as_bad_example() -> Iterator[None]:
    try:
        yield
    except tf.errors.InvalidArgumentError:
        raise BadExample("TensorFlow cannot decode the image; save it as JPEG or PNG") from None


_traced_decode = tf.function(decode, [_CONTENT_SPEC], autograph=False)
