"""Rendering an image to the model's square of pixels, with TensorFlow's own ops.

The native kernel in `native` gives exactly the same bytes, so a change here needs one there.
"""

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from data_io.images import decode

PADDING_GREY = 114  # The value around an image that does not fill the square.


@dataclasses.dataclass(frozen=True)
class Look:
    """How to render an image: crop it, resize it, vary its lighting, round it and flip it.

    Attributes:
        side: The side of the square result, in pixels.
        window: Maps the image's int32 (height, width) to the (top, left, height, width) to keep.
        frame: Maps the image's (height, width) to the int32 (top, left, height, width) within the
            square that the window is stretched to. It may reach beyond the square, and what it
            does not cover is grey. None fills the square.
        lighting: The largest fraction by which brightness and contrast change.
        light_draws: Two uniform random numbers from 0 to 1, which choose those two changes.
        rounds: Whether to round to the nearest whole number, and not down.
        flips: Whether to flip (top to bottom, left to right).
    """

    side: int
    window: decode.ChooseCrop
    frame: Callable[[tf.Tensor], tf.Tensor] | None = None
    lighting: float = 0.0
    light_draws: tf.Tensor | None = None
    rounds: bool = False
    flips: tf.Tensor | Sequence[bool] = (False, False)


def render(image: tf.Tensor, look: Look) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the uint8 [side, side, 3] pixels, and the whole image's (height, width)."""
    crop, size = decode.decode_crop(image, look.window, look.side)
    if look.frame is None:
        square = resize(crop, [look.side, look.side])
    else:
        square = resize_to_frame(crop, look.frame(size), look.side)
    return relight_and_flip(square, look), size


def resize(pixels: tf.Tensor, size: Sequence[int] | tf.Tensor) -> tf.Tensor:
    """Resizes bilinearly, to floats. It casts first, since only the float kernel is vectorised."""
    return tf.image.resize(tf.cast(pixels, tf.float32), size)


def resize_to_frame(pixels: tf.Tensor, frame: tf.Tensor, side: int) -> tf.Tensor:
    """Stretches pixels to `frame` within a grey square, and returns the square as floats."""
    overhang = tf.maximum(-frame[:2], 0)
    margin_before = tf.maximum(frame[:2], 0)
    resized = resize(pixels, frame[2:])
    visible = resized[overhang[0] : overhang[0] + side, overhang[1] : overhang[1] + side]
    margin_after = side - margin_before - tf.shape(visible)[:2]
    margins = tf.stack([margin_before, margin_after], axis=1)
    paddings = tf.pad(margins, [[0, 1], [0, 0]])  # The channels get none.
    square = tf.pad(visible, paddings, constant_values=PADDING_GREY)
    return tf.ensure_shape(square, [side, side, 3])


def relight_and_flip(pixels: tf.Tensor, look: Look) -> tf.Tensor:
    """Applies the steps of `look` that follow resizing, and turns float pixels into uint8."""
    pixels = relight(pixels, look.light_draws, look.lighting)
    if look.rounds:
        pixels = pixels + 0.5
    return flip(tf.cast(pixels, tf.uint8), look.flips)


def relight(pixels: tf.Tensor, uniforms: tf.Tensor, strength: float) -> tf.Tensor:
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
    """Returns what `relight` multiplies each pixel by, and what it then adds."""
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
