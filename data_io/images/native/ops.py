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
from data_io.images.graph_rendering import PADDING_GREY, Look, gain_and_offset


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
        side = look.side
        flips = tf.convert_to_tensor(look.flips)
        content, decoded, size = self._open_image(image)
        window = look.window(size)
        frame = look.frame(size) if look.frame else tf.constant([0, 0, side, side])
        render_op = functools.partial(
            self.ops.lockstep_render,
            frame=frame,
            flips=flips,
            side=side,
            fill=PADDING_GREY,
            rounds=int(look.rounds),
            # Lighting needs TensorFlow's own mean, whose rounding depends on the order of its sum.
            dtype=tf.float32 if look.lighting else tf.uint8,
        )

        def decode_in_graph() -> tf.Tensor:
            crop = decode.crop_opened(content, decoded, window, side)
            whole_crop = tf.pad(tf.shape(crop)[:2], [[2, 0]])  # (0, 0, height, width)
            pixels, is_done = render_op(b"", crop, whole_crop)
            with tf.control_dependencies([tf.Assert(is_done, ["The crop or frame is empty."])]):
                return tf.identity(pixels)

        rendered, is_done = render_op(
            content, decoded, window, at_least=side, cache_bytes=self.decoded_cache_bytes
        )
        pixels = _cond(is_done, lambda: rendered, decode_in_graph)
        pixels = tf.ensure_shape(pixels, [side, side, 3])
        if look.lighting:
            gain, offset = gain_and_offset(pixels, look.light_draws, look.lighting)
            pixels = self.ops.lockstep_relight(
                pixels, gain, offset, flips, side=side, rounds=int(look.rounds)
            )
        return tf.ensure_shape(pixels, [side, side, 3]), size

    def _open_image(self, image: tf.Tensor) -> decode.OpenedImage:
        """Like `decode.open_image`, but skips decoding if the kernel can get the pixels."""
        if image.dtype != tf.string:
            return decode.open_image(image)
        measured_size, is_known = self.ops.lockstep_measure(
            image, cache_bytes=self.decoded_cache_bytes
        )

        def open_in_graph() -> tuple[tf.Tensor, tf.Tensor]:
            opened = decode.open_image(image)
            return opened.pixels, opened.size

        pixels, size = _cond(is_known, lambda: (decode.no_pixels(), measured_size), open_in_graph)
        return decode.OpenedImage(
            image, tf.ensure_shape(pixels, [None, None, 3]), tf.ensure_shape(size, [2])
        )


def _cond(condition: tf.Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Like `tf.cond`, for a condition from one of the kernel's ops, which have no static shapes."""
    return tf.cond(tf.ensure_shape(condition, []), if_true, if_false)
