"""`painting.paint` in the kernel's ops. The graph decodes whatever the kernel declines."""

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from data_io.images import decode
from data_io.images.graph_rendering import GREY, Look, gain_and_offset


@dataclasses.dataclass(frozen=True)
class Kernel:
    ops: Any
    memo_bytes: int = 0  # For decoded images, while a dataset that uses the kernel is being read.

    def paint(self, image: tf.Tensor, look: Look) -> tuple[tf.Tensor, tf.Tensor]:
        side, flips = look.side, tf.convert_to_tensor(look.flips)
        content, decoded, size = self._opened(image)
        window = look.window(size)
        frame = look.frame(size) if look.frame else tf.constant([0, 0, side, side])
        options = {"side": side, "rounds": int(look.rounds)}
        # Lighting needs TensorFlow's own mean, whose rounding depends on the order of its sum.
        dtype = tf.float32 if look.lighting else tf.uint8
        render = functools.partial(
            self.ops.lockstep_render, frame=frame, flips=flips, fill=GREY, dtype=dtype, **options
        )

        def from_the_graph() -> tf.Tensor:
            crop = decode.cut(content, decoded, window, side)
            pixels, is_done = render(b"", crop, tf.pad(tf.shape(crop)[:2], [[2, 0]]))
            with tf.control_dependencies([tf.Assert(is_done, ["The crop or frame is empty."])]):
                return tf.identity(pixels)

        done, is_done = render(content, decoded, window, at_least=side, memo_bytes=self.memo_bytes)
        pixels = tf.ensure_shape(_either(is_done, lambda: done, from_the_graph), [side, side, 3])
        if look.lighting:
            light = gain_and_offset(pixels, look.light_draws, look.lighting)
            pixels = self.ops.lockstep_relight(pixels, *light, flips, **options)
        return tf.ensure_shape(pixels, [side, side, 3]), size

    def _opened(self, image: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """As `decode.opened`, but with no pixels wherever the kernel has them itself."""
        if image.dtype != tf.string:
            return decode.opened(image)
        size, is_known = self.ops.lockstep_measure(image, memo_bytes=self.memo_bytes)
        decoded, size = _either(
            is_known, lambda: (decode.no_pixels(), size), lambda: decode.opened(image)[1:]
        )
        return image, tf.ensure_shape(decoded, [None, None, 3]), tf.ensure_shape(size, [2])


def _either(condition: tf.Tensor, usual: Any, rare: Any) -> Any:
    return tf.cond(tf.ensure_shape(condition, []), usual, rare)
