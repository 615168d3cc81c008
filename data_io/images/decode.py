"""Decoding in the graph: upright RGB pixels, and no more of them than the caller needs."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from data_io.base.errors import BadExample
from data_io.base.graphs import traced_once
from data_io.images.host import EXIF_SEARCH_BYTES, LIGHT_INK, has_channels_first

# From an image's int32 (height, width) to the int32 (top, left, height, width) to keep.
ChooseCrop = Callable[[tf.Tensor], tf.Tensor]

# RE2's \C is any byte. The orientation is tag 0x0112 among the 12-byte entries of the first table.
_EXIF_ORIENTATION = (
    r"^\C*?Exif\x00\x00(?:"
    r"MM\x00\*\C{6}(?:[\x00\x01]\C{11})*?\x01\x12\x00\x03\x00\x00\x00\x01\x00([\x02-\x08])|"
    r"II\*\x00\C{6}(?:\C[\x00\x01]\C{10})*?\x12\x01\x03\x00\x01\x00\x00\x00([\x02-\x08]))\C*"
)
# For orientations 1 to 8: whether to transpose, then flip top to bottom, then left to right.
_TURNS = [(0, 0, 0), (0, 0, 1), (0, 1, 1), (0, 1, 0), (1, 0, 0), (1, 0, 1), (1, 1, 1), (1, 1, 0)]
_JPEG_RATIOS = (1, 2, 4, 8)
_EXACT_DCT = "INTEGER_ACCURATE"
_CONTENT = tf.TensorSpec([], tf.string)


def decode(image: tf.Tensor) -> tf.Tensor:
    """Encoded bytes, or a uint8 [H, W] or [H, W, C] array, as upright uint8 [H, W, 3]."""
    if image.dtype != tf.string:
        if has_channels_first(tuple(image.shape)):
            image = tf.transpose(image, [1, 2, 0])
        return _as_rgb(image if image.shape.rank == 3 else image[..., None])
    pixels = tf.io.decode_image(image, expand_animations=False)
    pixels = _as_rgb(tf.ensure_shape(pixels, [None, None, None]))
    return tf.cond(_is_turned(image), lambda: _upright(pixels, image), lambda: pixels)


def decode_crop(
    image: tf.Tensor, choose: ChooseCrop, at_least: int | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """A crop of the upright image, and the whole image's (height, width).

    The crop is shrunk by 2, 4 or 8 if its sides stay `at_least` this long. Of a JPEG only the
    crop is decoded, and directly at the smaller scale.
    """
    content, pixels, size = opened(image)
    return cut(content, pixels, tf.convert_to_tensor(choose(size)), at_least), size


def opened(image: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Its bytes, its pixels and its size. An array has no bytes, and a plain JPEG no pixels yet."""
    if (image := tf.convert_to_tensor(image)).dtype == tf.string:
        return image, *_open(image)
    pixels = decode(image)
    return tf.constant(b""), pixels, tf.shape(pixels)[:2]


def no_pixels() -> tf.Tensor:
    return tf.zeros([0, 0, 3], tf.uint8)


@traced_once(_CONTENT)
def _open(content: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    def in_full() -> tuple[tf.Tensor, tf.Tensor]:
        pixels = decode(content)
        return pixels, tf.shape(pixels)[:2]

    is_plain = tf.logical_and(_is_jpeg(content), tf.logical_not(_is_turned(content)))
    return tf.cond(
        is_plain, lambda: (no_pixels(), tf.image.extract_jpeg_shape(content)[:2]), in_full
    )


@traced_once(_CONTENT, tf.TensorSpec([None, None, 3], tf.uint8), tf.TensorSpec([4], tf.int32))
def cut(
    content: tf.Tensor, pixels: tf.Tensor, window: tf.Tensor, at_least: int | None
) -> tf.Tensor:
    """The second half of `decode_crop`, from what `opened` gave."""

    def from_pixels() -> tf.Tensor:
        crop = tf.slice(pixels, tf.pad(window[:2], [[0, 1]]), tf.concat([window[2:], [3]], 0))
        if at_least is None:
            return crop
        ratio = tf.gather(_JPEG_RATIOS, _halvings(window, at_least))

        def shrink() -> tf.Tensor:
            small = tf.image.resize(crop, window[2:] // ratio, method="area")
            return tf.cast(small + 0.5, tf.uint8)

        return tf.cond(ratio > 1, shrink, lambda: crop)

    crop = tf.cond(tf.size(pixels) > 0, from_pixels, lambda: _cut_jpeg(content, window, at_least))
    return tf.ensure_shape(crop, [None, None, 3])


def _cut_jpeg(content: tf.Tensor, window: tf.Tensor, at_least: int | None) -> tf.Tensor:
    if at_least is None:
        return tf.image.decode_and_crop_jpeg(content, window, 3, dct_method=_EXACT_DCT)

    def at_ratio(ratio: int) -> Callable[[], tf.Tensor]:
        return lambda: tf.image.decode_and_crop_jpeg(
            content, window // ratio, 3, ratio, fancy_upscaling=False
        )

    return tf.switch_case(_halvings(window, at_least), list(map(at_ratio, _JPEG_RATIOS)))


def _halvings(window: tf.Tensor, at_least: int) -> tf.Tensor:
    thresholds = [at_least * ratio for ratio in _JPEG_RATIOS[1:]]
    return tf.reduce_sum(tf.cast(tf.reduce_min(window[2:]) >= thresholds, tf.int32))


def _is_jpeg(content: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(content, 0, 2) == b"\xff\xd8"


def _is_turned(content: tf.Tensor) -> tf.Tensor:
    head = tf.strings.substr(content, 0, EXIF_SEARCH_BYTES)
    return tf.strings.regex_full_match(head, _EXIF_ORIENTATION)


def _upright(pixels: tf.Tensor, content: tf.Tensor) -> tf.Tensor:
    """TensorFlow's decoders ignore EXIF, so photos from a turned camera would lie on their side."""
    head = tf.strings.substr(content, 0, EXIF_SEARCH_BYTES)
    orientation = tf.io.decode_raw(
        tf.strings.regex_replace(head, _EXIF_ORIENTATION, r"\1\2"), "uint8"
    )
    turn = tf.gather(tf.constant(_TURNS), tf.cast(orientation[0], tf.int32) - 1) > 0
    turned = tf.cond(turn[0], lambda: tf.transpose(pixels, [1, 0, 2]), lambda: pixels)
    return tf.ensure_shape(tf.reverse(turned, tf.where(turn[1:])[:, 0]), [None, None, 3])


def _as_rgb(pixels: tf.Tensor) -> tf.Tensor:
    """Repeats grey and drops alpha, unless all of the picture is in that."""
    channels = tf.shape(pixels)[2]

    def from_others() -> tf.Tensor:
        rgb, last = (
            tf.gather(pixels, tf.where(channels >= 3, [0, 1, 2], [0, 0, 0]), axis=2),
            pixels[..., -1:],
        )
        is_ink = tf.reduce_all(rgb == rgb[:1, :1]) & tf.reduce_any(last != last[:1, :1])
        return tf.cond(is_ink, lambda: _on_a_ground(rgb, last), lambda: rgb)

    if pixels.shape[2] in (1, 3):
        return pixels if pixels.shape[2] == 3 else tf.tile(pixels, [1, 1, 3])
    return tf.ensure_shape(tf.cond(channels == 3, lambda: pixels, from_others), [None, None, 3])


def _on_a_ground(ink: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    colour, share = tf.cast(ink, tf.float32), tf.cast(alpha, tf.float32) / 255
    ground = tf.where(tf.reduce_sum(colour[0, 0]) < LIGHT_INK, 255.0, 0.0)
    return tf.cast(ground + (colour - ground) * share + 0.5, tf.uint8)


def decode_bytes(content: bytes) -> tf.Tensor:
    """`decode` on the host, raising BadExample where training would fail."""
    with _as_a_bad_example():
        return _decode_traced(content)


def size_of(image: bytes | np.ndarray) -> tuple[int, int]:
    """The upright (height, width), on the host. Of a plain JPEG, only the header is read."""
    with _as_a_bad_example():
        height, width = opened(tf.constant(image))[2].numpy().tolist()
    return height, width


@contextlib.contextmanager
def _as_a_bad_example() -> Iterator[None]:
    try:
        yield
    except tf.errors.InvalidArgumentError:
        raise BadExample("TensorFlow cannot decode the image; save it as JPEG or PNG") from None


_decode_traced = tf.function(decode, [_CONTENT], autograph=False)
