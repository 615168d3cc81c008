"""From an image to the model's square of pixels, in graph ops. `native` gives the same bytes."""

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from data_io.images import decode

GREY = 114  # Around an image that does not fill the square.


@dataclasses.dataclass(frozen=True)
class Look:
    """What is done to an image, in this order."""

    side: int
    window: decode.ChooseCrop
    # From the image's (height, width) to the int32 (top, left, height, width) that the window is
    # stretched to, which may reach beyond the square. None fills the square.
    frame: Callable[[tf.Tensor], tf.Tensor] | None = None
    lighting: float = 0.0  # As `relight` takes these two.
    light_draws: tf.Tensor | None = None
    rounds: bool = False  # To the nearest whole number, and not down.
    flips: tf.Tensor | Sequence[bool] = (False, False)


def paint(image: tf.Tensor, look: Look) -> tuple[tf.Tensor, tf.Tensor]:
    """uint8 [side, side, 3], and the image's own (height, width)."""
    crop, size = decode.decode_crop(image, look.window, look.side)
    if look.frame is None:
        return finish(resize(crop, [look.side] * 2), look), size
    return finish(framed(crop, look.frame(size), look.side), look), size


def finish(pixels: tf.Tensor, look: Look) -> tf.Tensor:
    """The steps after resizing."""
    pixels = relight(pixels, look.light_draws, look.lighting)
    return flip(tf.cast(pixels + 0.5 if look.rounds else pixels, tf.uint8), look.flips)


def resize(pixels: tf.Tensor, size: Sequence[int] | tf.Tensor) -> tf.Tensor:
    """Bilinear, as floats. Only the kernel for floats is vectorised, so casting first is faster."""
    return tf.image.resize(tf.cast(pixels, tf.float32), size)


def framed(pixels: tf.Tensor, frame: tf.Tensor, side: int) -> tf.Tensor:
    """As floats, stretched to the frame within a grey square."""
    cut, before = tf.maximum(-frame[:2], 0), tf.maximum(frame[:2], 0)
    visible = resize(pixels, frame[2:])[cut[0] : cut[0] + side, cut[1] : cut[1] + side]
    margins = tf.stack([before, side - before - tf.shape(visible)[:2]], axis=1)
    square = tf.pad(visible, tf.pad(margins, [[0, 1], [0, 0]]), constant_values=GREY)
    return tf.ensure_shape(square, [side, side, 3])


def relight(pixels: tf.Tensor, draws: tf.Tensor, strength: float) -> tf.Tensor:
    """Scales the brightness and the contrast of float pixels, each by up to `strength`."""
    if not strength:
        return pixels
    gain, offset = gain_and_offset(pixels, draws, strength)
    return tf.clip_by_value(pixels * gain + offset, 0, 255)


def gain_and_offset(
    pixels: tf.Tensor, draws: tf.Tensor, strength: float
) -> tuple[tf.Tensor, tf.Tensor]:
    brightness, contrast = tf.unstack(1 + strength * (2 * draws - 1), 2)
    return contrast * brightness, tf.reduce_mean(pixels) * (1 - contrast) * brightness


def flip(pixels: tf.Tensor, flips: tf.Tensor | Sequence[bool]) -> tf.Tensor:
    """By whether to flip (top to bottom, left to right)."""
    if not (tf.is_tensor(flips) or any(flips)):
        return pixels
    # Reversing over no axis would still copy every pixel, slowly.
    flipped = tf.cond(
        tf.reduce_any(flips), lambda: tf.reverse(pixels, tf.where(flips)[:, 0]), lambda: pixels
    )
    return tf.ensure_shape(flipped, pixels.shape)
