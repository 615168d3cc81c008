"""Counts the pixel values in a data set's mask files. The counts are cached."""

import itertools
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
_COLUMN_COUNT = 7  # The fields of ValueCounts.
_JPEG_NOISE = 8  # Neighbours in a region of one grey differ by no more than this.


class ValueCounts(NamedTuple):
    """Parallel arrays with an element for each mask and each value in it.

    The cache stores them as the columns of one matrix, in this order.

    Attributes:
        mask: The index of the mask's path.
        value: The pixel value, as `masks.pixel_values` gives it.
        pixels: How many of the mask's pixels have the value.
        flat_pixels: How many of those equal their neighbours above and to the left.
        edge_pixels: How many of its pixels lie on a slope, from a lower neighbour to a higher one.
        plateau_pixels: How many lie on no slope, and are about as bright as all four neighbours.
        colour: The 0xRRGGBB that the file's own palette gives the value, or -1 without one.
    """

    mask: np.ndarray
    value: np.ndarray
    pixels: np.ndarray
    flat_pixels: np.ndarray
    edge_pixels: np.ndarray
    plateau_pixels: np.ndarray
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
        ["mask values", _COLUMN_COUNT, cache.READERS_VERSION, json_values.json_digest(stamps)],
        count_all,
    )
    return ValueCounts(*matrix.T)


def _count_mask(index: int, path: str) -> np.ndarray:
    try:
        image = masks.load_mask(path)
        values = masks.pixel_values(image)
    except BadExample:  # Packing the mask reports the fault.
        return _no_counts()
    distinct = np.unique(masks.runs_of(values)[0])
    is_edge, is_plateau = _find_edges_and_plateaus(values)

    def count(chosen: np.ndarray) -> np.ndarray:
        run_values, run_lengths = masks.runs_of(chosen)
        places = np.searchsorted(distinct, run_values)
        return np.bincount(places, run_lengths, len(distinct)).astype(np.int64)

    counts = ValueCounts(
        mask=np.full(len(distinct), index),
        value=distinct,
        pixels=count(values),
        flat_pixels=count(values[1:, 1:][masks.is_flat(values)]),
        edge_pixels=count(values[is_edge]),
        plateau_pixels=count(values[is_plateau]),
        colour=masks.palette_colours(image, distinct),
    )
    half = _MAX_VALUES_PER_MASK // 2
    return np.delete(np.column_stack(counts), slice(half, -half), axis=0)


def _find_edges_and_plateaus(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns whether each pixel counts among `edge_pixels`, and among `plateau_pixels`."""
    levels = values
    if (is_colour := values >= masks.COLOUR_OFFSET).any():
        greys = sum((values >> shift) & 0xFF for shift in (0, 8, 16)) // 3
        levels = np.where(is_colour, greys, values)
    if levels.min() >= 0:  # The narrowest type is the quickest.
        levels = levels.astype(np.min_scalar_type(levels.max()))
    padded = np.pad(levels, 2, "edge")
    is_edge = np.zeros(padded.shape, bool)
    is_plateau = np.ones(padded.shape, bool)
    # A blend of small indexes is rounded, so that one step of it may be two pixels wide.
    for axis, distance in itertools.product((0, 1), (1, 2)):
        before, after = np.roll(padded, distance, axis), np.roll(padded, -distance, axis)
        low, high = np.minimum(before, after), np.maximum(before, after)
        is_on_slope = (low < padded) & (padded < high)
        is_edge |= is_on_slope
        if distance == 1:
            rise = np.maximum(high, padded) - padded
            fall = padded - np.minimum(low, padded)
            is_plateau &= ~is_on_slope & (np.maximum(rise, fall) <= _JPEG_NOISE)
    return is_edge[2:-2, 2:-2], is_plateau[2:-2, 2:-2]


def _no_counts() -> np.ndarray:
    return np.zeros((0, _COLUMN_COUNT), np.int64)
