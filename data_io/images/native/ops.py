"""Rendering with the native kernel's ops, which ops.c defines.

The kernel declines any file that is irregular. The graph then decodes that file, and the kernel
does the rest.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from data_io.images import decode
from data_io.images.graph_rendering import (
    PADDING_GREY,
    Look,
    gain_and_offset,
    least_side_to_decode,
    shape_of,
    with_static_shape,
)
from data_io.schema import IGNORED_PIXEL

Decoder = Callable[[tf.Tensor], tf.Tensor]  # From a file's bytes to uint8 [height, width, 3].
_FAST, _ACCURATE, _FROM_WHOLE = range(3)  # The `Method` of kernel.h.


@dataclasses.dataclass(frozen=True)
class Kernel:
    """The loaded native library.

    Attributes:
        ops: The module that `tf.load_op_library` returned.
        decoded_cache_bytes: The memory for keeping images decoded while a dataset is being read.
    """

    ops: Any
    decoded_cache_bytes: int = 0

    def render(self, image: tf.Tensor, look: Look) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns exactly what `graph_rendering.render` does."""
        flips = tf.convert_to_tensor(look.flips)
        shape = tf.convert_to_tensor(shape_of(look))
        at_least = least_side_to_decode(look)
        content, decoded, size = self._open_image(image)
        window = look.window(size)
        render_op = functools.partial(
            self.ops.lockstep_render,
            frame=look.frame(size) if look.frame else _whole(shape),
            shape=shape,
            flips=flips,
            fill=PADDING_GREY,
            rounds=int(look.rounds),
            # Lighting needs TensorFlow's own mean, whose rounding depends on the order of its sum.
            dtype=tf.float32 if look.lighting else tf.uint8,
        )

        def decode_in_graph() -> tf.Tensor:
            crop = decode.crop_opened(content, decoded, window, at_least)
            pixels, is_done = render_op(b"", crop, _whole(tf.shape(crop)[:2]))
            with tf.control_dependencies([tf.Assert(is_done, ["The crop or frame is empty."])]):
                return tf.identity(pixels)

        rendered, is_done = render_op(
            content,
            decoded,
            window,
            method=_FAST if at_least else _ACCURATE,
            at_least=at_least or 0,
            cache_bytes=self.decoded_cache_bytes,
        )
        pixels = with_static_shape(_cond(is_done, lambda: rendered, decode_in_graph), look, 3)
        if look.lighting:
            gain, offset = gain_and_offset(pixels, look.light_draws, look.lighting)
            pixels = self.ops.lockstep_relight(
                pixels, gain, offset, shape, flips, rounds=int(look.rounds)
            )
        return with_static_shape(pixels, look, 3), size

    def render_mask(self, mask: tf.Tensor, look: Look) -> tf.Tensor:
        """Returns exactly what `graph_masks.render_mask` does."""
        window = look.window(tf.shape(mask)[:2])
        rendered = self.ops.lockstep_render_mask(mask, window, shape_of(look), look.flips)
        return with_static_shape(rendered, look, 1)

    def pick_marked_pixel(self, mask: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        """Returns exactly what `graph_masks.pick_marked_pixel` does."""
        return tf.ensure_shape(self.ops.lockstep_pick_mark(mask, draws, fill=IGNORED_PIXEL), [])

    def open_for(self, decoder: Decoder, content: tf.Tensor) -> decode.OpenedImage:
        """Finds the size that `decoder` would give, and calls it only if the kernel cannot."""

        def decode_in_graph() -> tuple[tf.Tensor, tf.Tensor]:
            pixels = decoder(content)
            return pixels, tf.shape(pixels)[:2]

        return self._open(content, decode_in_graph, cache_bytes=0)

    def slice_and_resize(
        self, decoder: Decoder, image: decode.OpenedImage, window: tf.Tensor, shape: tf.Tensor
    ) -> tf.Tensor:
        """Returns exactly the floats of `decoder`, `tf.slice` and `tf.image.resize`."""

        def in_graph() -> tf.Tensor:
            crop = decode.slice_window(decoder(image.content), window)
            return tf.image.resize(crop, shape)

        resized, is_done = self.ops.lockstep_render(
            *(image.content, image.pixels, window, _whole(shape), shape, [False, False]),
            method=_FROM_WHOLE,
            cache_bytes=self.decoded_cache_bytes,
            dtype=tf.float32,
        )
        return _cond(is_done, lambda: resized, in_graph)

    def _open_image(self, image: tf.Tensor) -> decode.OpenedImage:
        """Like `decode.open_image`, but skips decoding if the kernel can get the pixels."""
        if image.dtype != tf.string:
            return decode.open_image(image)
        return self._open(image, lambda: decode.open_image(image)[1:], self.decoded_cache_bytes)

    def _open(
        self, content: tf.Tensor, open_in_graph: Callable[[], Any], cache_bytes: int
    ) -> decode.OpenedImage:
        measured_size, is_known = self.ops.lockstep_measure(content, cache_bytes=cache_bytes)
        pixels, size = _cond(is_known, lambda: (decode.no_pixels(), measured_size), open_in_graph)
        return decode.OpenedImage(
            content, tf.ensure_shape(pixels, [None, None, 3]), tf.ensure_shape(size, [2])
        )


def _whole(shape: tf.Tensor) -> tf.Tensor:
    """Returns the window (0, 0, height, width)."""
    return tf.pad(shape, [[2, 0]])


def _cond(condition: tf.Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Like `tf.cond`, for a condition from one of the kernel's ops, which have no static shapes."""
    return tf.cond(tf.ensure_shape(condition, []), if_true, if_false)
