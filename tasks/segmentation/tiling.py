"""Cutting an image of any size into overlapping square tiles, and joining them up again.

The tiles are spread evenly along each axis, and listed row by row. Each pixel is owned by the tile
whose centre is nearest, so that it counts once.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from data_io.schema import IGNORED_PIXEL

_OVERLAP_DIVISOR = 8  # Neighbouring tiles overlap by at least an eighth of a side.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The tiling of images with squares of this `side`."""

    side: int

    def counts(self, lengths: Any) -> Any:
        """Returns how many tiles lie along each of the lengths, which are a tensor or an array."""
        excess = lengths - self.side
        step = self.side - self.side // _OVERLAP_DIVISOR
        excess = (excess + abs(excess)) // 2  # max(excess, 0), for TensorFlow and NumPy alike.
        return 1 + (excess + step - 1) // step

    def pad_image(self, pixels: tf.Tensor) -> tf.Tensor:
        """Pads an image that is smaller than a tile with its mean."""
        return self._pad_to_a_tile(pixels, lambda: tf.reduce_mean(tf.cast(pixels, tf.float32)))

    def pad_mask(self, mask: tf.Tensor) -> tf.Tensor:
        """Pads a mask that is smaller than a tile with pixels that are ignored."""
        return self._pad_to_a_tile(mask, lambda: IGNORED_PIXEL)

    def cut_image(self, pixels: tf.Tensor) -> tf.Tensor:
        """Returns [tiles, side, side, 3]."""
        return self._cut(self.pad_image(pixels), tf.shape(pixels))

    def cut_mask(self, mask: tf.Tensor) -> tf.Tensor:
        """Returns [tiles, side, side], in which each pixel is `IGNORED` except in its owner."""
        size = tf.shape(mask)
        height = size[0]
        width = size[1]
        owns_row = self._is_owned(height)
        owns_column = self._is_owned(width)
        is_owned = owns_row[:, None, :, None] & owns_column[:, None]
        is_owned = tf.reshape(is_owned, [-1, self.side, self.side])
        tiles = self._cut(self.pad_mask(mask), size)[..., 0]
        return tf.where(is_owned, tiles, tf.cast(IGNORED_PIXEL, tiles.dtype))

    def join(
        self, tiles: tf.Tensor, sizes: tf.Tensor, thumbnail_side: int | None = None
    ) -> tf.Tensor:
        """Joins tiles into images, taking each pixel from its owner.

        Args:
            tiles: [batch, tiles, side, side] values.
            sizes: [batch, (height, width)] of the images.
            thumbnail_side: If given, each image is sampled to a square with this side. Otherwise
                the images are whole, and must all have one size.
        """
        tile_row, row_in_tile = self._locate(sizes[:, 0:1], thumbnail_side)
        tile_column, column_in_tile = self._locate(sizes[:, 1:2], thumbnail_side)
        tile = (tile_row * self.counts(sizes[:, 1:]))[:, :, None] + tile_column[:, None]
        index = (tile * self.side + row_in_tile[:, :, None]) * self.side + column_in_tile[:, None]
        return tf.gather(tf.reshape(tiles, [tf.shape(sizes)[0], -1]), index, batch_dims=1)

    def _pad_to_a_tile(self, values: tf.Tensor, fill: Callable[[], Any]) -> tf.Tensor:
        """Pads [height, width, channels] below and to the right, if it is smaller than a tile."""
        missing = tf.maximum(self.side - tf.shape(values)[:2], 0)
        channels = values.shape[-1]

        def pad() -> tf.Tensor:
            rows = tf.reshape(values, [tf.shape(values)[0], -1])  # Two axes pad far faster.
            margins = [[0, missing[0]], [0, missing[1] * channels]]
            padded = tf.pad(rows, margins, constant_values=tf.cast(fill(), values.dtype))
            return tf.reshape(padded, [tf.shape(padded)[0], -1, channels])

        padded = tf.cond(tf.reduce_any(missing > 0), pad, lambda: values)
        return tf.ensure_shape(padded, [None, None, channels])

    def _cut(self, padded: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        rows = tf.gather(padded, self._covered(size[0]))
        tiles = tf.transpose(tf.gather(rows, self._covered(size[1]), axis=2), [0, 2, 1, 3, 4])
        return tf.reshape(tiles, [-1, self.side, self.side, padded.shape[-1]])

    # The rest work along one axis of an image, which has `length` pixels.

    def _starts(self, length: tf.Tensor, tiles: tf.Tensor) -> tf.Tensor:
        """Returns the coordinate at which each of the tiles with these indexes starts."""
        return tiles * tf.maximum(length - self.side, 0) // tf.maximum(self.counts(length) - 1, 1)

    def _covered(self, length: tf.Tensor) -> tf.Tensor:
        """Returns [tiles, side]: the coordinates that each tile covers."""
        return self._starts(length, tf.range(self.counts(length)))[:, None] + tf.range(self.side)

    def _owners(self, length: tf.Tensor, coordinates: tf.Tensor) -> tf.Tensor:
        """Returns the index of the tile that owns each coordinate."""
        last = self.counts(length) - 1
        span = tf.maximum(length - self.side, 1)
        nearest = ((2 * coordinates + 1 - self.side) * last + span) // (2 * span)
        return tf.clip_by_value(nearest, 0, last)

    def _is_owned(self, length: tf.Tensor) -> tf.Tensor:
        """Returns [tiles, side]: whether each tile owns each coordinate that it covers."""
        owners = self._owners(length, self._covered(length))
        return owners == tf.range(self.counts(length))[:, None]

    def _locate(self, length: tf.Tensor, samples: int | None) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the owner of each coordinate, or of evenly spaced `samples`, and its offset."""
        coordinates = tf.range(samples or length[0, 0])[None]
        if samples:
            coordinates = (2 * coordinates + 1) * length // (2 * samples)
        owners = self._owners(length, coordinates)
        return owners, coordinates - self._starts(length, owners)
