"""Rendering an image to the model's pixels, with TensorFlow's own ops.

The native kernel in `native` gives exactly the same bytes, so a change here needs one there.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from data_io.images import decode

PADDING_GREY = 114  # The value around an image that does not fill the result.


@dataclasses.dataclass(frozen=True)
class Look:
    """How to render an image: crop it, resize it, vary its lighting, round it and flip it.

    Attributes:
        side: The side of a square result, or its (height, width). With `accurate`, that pair may
            be an int32 tensor.
        window: Maps the image's int32 (height, width) to the (top, left, height, width) to keep.
        frame: Maps the image's (height, width) to the int32 (top, left, height, width) within the
            result that the window is stretched to. It may reach beyond the result, and what it
            does not cover is grey. None fills the result.
        lighting: The largest fraction by which brightness and contrast change.
        light_draws: Two uniform random numbers from 0 to 1, which choose those two changes.
        rounds: Whether to round to the nearest whole number, and not down.
        flips: Whether to flip (top to bottom, left to right).
        accurate: Whether to decode a JPEG at full scale and by the accurate methods, and not by the
            fastest, at the smallest scale that has enough pixels.
    """

    side: int | tuple[int, int] | tf.Tensor
    window: decode.ChooseCrop
    frame: Callable[[tf.Tensor], tf.Tensor] | None = None
    lighting: float = 0.0
    light_draws: tf.Tensor | None = None
    rounds: bool = False
    flips: tf.Tensor | Sequence[bool] = (False, False)
    accurate: bool = False


def shape_of(look: Look) -> tuple[int, int] | tf.Tensor:
    """Returns the (height, width) of the result."""
    is_square = not tf.is_tensor(look.side) and np.ndim(look.side) == 0
    return (look.side, look.side) if is_square else look.side


def least_side_to_decode(look: Look) -> int | None:
    """Returns the `at_least` of `decode.decode_crop`."""
    return None if look.accurate else max(shape_of(look))


def with_static_shape(values: tf.Tensor, look: Look, channels: int) -> tf.Tensor:
    height, width = (None, None) if tf.is_tensor(look.side) else shape_of(look)
    return tf.ensure_shape(values, [height, width, channels])


def render(image: tf.Tensor, look: Look) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the uint8 [height, width, 3] pixels, and the whole image's (height, width)."""
    crop, size = decode.decode_crop(image, look.window, least_side_to_decode(look))
    if look.frame is None:
        resized = resize(crop, shape_of(look))
    else:
        resized = _resize_to_frame(crop, look.frame(size), tf.convert_to_tensor(shape_of(look)))
    return relight_and_flip(with_static_shape(resized, look, 3), look), size


def resize(pixels: tf.Tensor, size: Sequence[int] | tf.Tensor) -> tf.Tensor:
    """Resizes bilinearly, to floats. It casts first, since only the float kernel is vectorised."""
    return tf.image.resize(tf.cast(pixels, tf.float32), size)


def _resize_to_frame(pixels: tf.Tensor, frame: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Stretches pixels to `frame` within a grey picture of this shape, and returns floats."""
    start = tf.maximum(-frame[:2], 0)
    margin_before = tf.maximum(frame[:2], 0)
    end = start + shape - margin_before
    visible = resize(pixels, frame[2:])[start[0] : end[0], start[1] : end[1]]
    margin_after = shape - margin_before - tf.shape(visible)[:2]
    margins = tf.stack([margin_before, margin_after], axis=1)
    paddings = tf.pad(margins, [[0, 1], [0, 0]])  # The channels get none.
    return tf.pad(visible, paddings, constant_values=PADDING_GREY)


def relight_and_flip(pixels: tf.Tensor, look: Look) -> tf.Tensor:
    """Applies the steps of `look` that follow resizing, and turns float pixels into uint8."""
    pixels = _relight(pixels, look.light_draws, look.lighting)
    if look.rounds:
        pixels = pixels + 0.5
    return flip(tf.cast(pixels, tf.uint8), look.flips)


def _relight(pixels: tf.Tensor, uniforms: tf.Tensor, strength: float) -> tf.Tensor:
    """Scales the brightness and the contrast of float pixels.

    Args:
        pixels: Floats from 0 to 255.
        uniforms: Two uniform random numbers from 0 to 1, for the brightness and the contrast.
        strength: The largest fraction by which each changes.
    """
    if not strength:
        return pixels
    gain, offset = gain_and_offset(pixels, uniforms, strength)
    return tf.clip_by_value(pixels * gain + offset, 0, 255)


def gain_and_offset(
    pixels: tf.Tensor, uniforms: tf.Tensor, strength: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns what `_relight` multiplies each pixel by, and what it then adds."""
    brightness, contrast = tf.unstack(1 + strength * (2 * uniforms - 1), 2)
    gain = contrast * brightness
    offset = tf.reduce_mean(pixels) * (1 - contrast) * brightness
    return gain, offset


def flip(pixels: tf.Tensor, flips: tf.Tensor | Sequence[bool]) -> tf.Tensor:
    """Flips an image as the two booleans say: (top to bottom, left to right)."""
    if not (tf.is_tensor(flips) or any(flips)):
        return pixels
    # Reversing over no axis would still copy every pixel, slowly.
    flipped = tf.cond(
        tf.reduce_any(flips), lambda: tf.reverse(pixels, tf.where(flips)[:, 0]), lambda: pixels
    )
    return tf.ensure_shape(flipped, pixels.shape)
