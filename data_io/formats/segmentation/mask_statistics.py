"""Counts the pixel values in a data set's mask files. The counts are cached."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_io.base import json_values
from data_io.base.console import progress
from data_io.base.errors import BadExample
from data_io.base.parallel import ordered_map
from data_io.formats.segmentation import masks
from data_io.storage import cache, files

_MAX_VALUES_PER_MASK = 300  # Only the lowest and the highest half of so many are counted.
_COLUMN_COUNT = 5  # The fields of ValueCounts.


class ValueCounts(NamedTuple):
    """Parallel arrays with an element for each mask and each value in it.

    The cache stores them as the columns of one matrix, in this order.

    Attributes:
        mask: The index of the mask's path.
        value: The pixel value, as `masks.pixel_values` gives it.
        pixels: How many of the mask's pixels have the value.
        flat_pixels: How many of those equal their neighbours above and to the left.
        colour: The 0xRRGGBB that the file's own palette gives the value, or -1 without one.
    """

    mask: np.ndarray
    value: np.ndarray
    pixels: np.ndarray
    flat_pixels: np.ndarray
    colour: np.ndarray

    def select(self, condition: np.ndarray) -> "ValueCounts":
        """Returns the elements for which `condition` is true."""
        return ValueCounts(*(column[condition] for column in self))

    def masks_with(self, value: int) -> np.ndarray:
        """Returns the indexes of the masks that have `value`."""
        return self.mask[self.value == value]


def count_values(paths: Sequence[str]) -> ValueCounts:
    """Counts the values of all masks. The files are read again only when one has changed."""

    def count_all() -> np.ndarray:
        matrices = ordered_map(lambda index: _count_mask(index, paths[index]), range(len(paths)))
        return np.vstack([_no_counts(), *progress(matrices, "Reading masks", len(paths), "masks")])

    stamps = [files.exists(path) and files.stamp(path) for path in paths]
    matrix = cache.cached_array(
        "digests",
        ["mask values", cache.READERS_VERSION, json_values.json_digest(stamps)],
        count_all,
    )
    return ValueCounts(*matrix.T)


def _count_mask(index: int, path: str) -> np.ndarray:
    try:
        image = masks.load_mask(path)
        values = masks.pixel_values(image)
    except BadExample:  # Packing the mask reports the fault.
        return _no_counts()
    distinct, pixels = np.unique(values, return_counts=True)
    flat_values = values[1:, 1:][masks.is_flat(values)]
    counts = ValueCounts(
        mask=np.full(len(distinct), index),
        value=distinct,
        pixels=pixels,
        flat_pixels=np.bincount(np.searchsorted(distinct, flat_values), minlength=len(distinct)),
        colour=masks.palette_colours(image, distinct),
    )
    half = _MAX_VALUES_PER_MASK // 2
    return np.delete(np.column_stack(counts), slice(half, -half), axis=0)


def _no_counts() -> np.ndarray:
    return np.zeros((0, _COLUMN_COUNT), np.int64)
