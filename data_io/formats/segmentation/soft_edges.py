"""Decides whether masks have blended edges, and whether a threshold recovers their classes."""

from collections.abc import Sequence

import numpy as np

from data_io.formats.segmentation.mask_names import NameByValues, covers
from data_io.formats.segmentation.mask_statistics import ValueCounts
from data_io.formats.segmentation.masks import COLOUR_OFFSET, SOFT_THRESHOLD, WHITE, format_value
from data_io.hints import refuse_ambiguity

NOISE_LEVEL = 32  # A level of grey below this is a class index, or the noise of a JPEG.
_MIN_PLATEAU_PIXELS = 12  # A smaller patch of one grey may be part of a blended edge.
_MAX_THIN_CLASSES = 8  # More greys than this that fill no regions are the steps of a blend.


def need_threshold(paths: Sequence[str], counts: ValueCounts, stated: NameByValues) -> bool:
    """Returns whether the masks are JPEGs or have blended edges that `stated` does not explain.

    Raises:
        UserError: If they do, and a threshold would merge or erase classes.
    """
    are_jpegs = any(path.lower().endswith((".jpg", ".jpeg")) for path in paths)
    if covers(stated, range(WHITE + 1) if are_jpegs else set(counts.value.tolist()) - {0}):
        return False
    cause = "are JPEGs" if are_jpegs else _describe_blend(counts)
    if not cause:
        return False
    lost = counts.select(_is_lost_by_threshold(counts, are_jpegs))
    if len(lost.mask):
        worst = lost.plateau_pixels.argmax()
        value = lost.value[worst]
        fix = "Export them again as PNG without smoothing, and resize them by nearest neighbour"
        if counts.value.max() <= WHITE:
            fix += (
                ". Or give every level of grey a class in classes.txt. For one kind of mark, write "
                f"'0-{value // 2} background' and '{value // 2 + 1}-255 crack'"
            )
        refuse_ambiguity(
            f"{paths[lost.mask[worst]]} marks pixels with {format_value(value)}, but the masks "
            f"{cause}, so they can only be white on black",
            fix,
        )
    return True


def _describe_blend(counts: ValueCounts) -> str | None:
    """Says what shows that lossless masks have blended edges, if anything does."""
    values, places = np.unique(counts.value, return_inverse=True)
    is_on_edges = 2 * np.bincount(places, counts.edge_pixels) > np.bincount(places, counts.pixels)
    if blends := [value for value in values[is_on_edges].tolist() if value not in (0, WHITE)]:
        return f"have smoothed edges ({format_value(blends[0])} lies only between other values)"
    greys = counts.select((counts.value >= NOISE_LEVEL) & (counts.value != WHITE))
    fill_regions = 2 * greys.flat_pixels.sum() >= greys.pixels.sum()
    if len(np.unique(greys.value)) > _MAX_THIN_CLASSES and not fill_regions:
        return "have smoothed edges"
    return None


def _is_lost_by_threshold(counts: ValueCounts, are_jpegs: bool) -> np.ndarray:
    """Returns whether each value is a colour, a third plateau, or a mark in a mask that is dark."""
    value = counts.value
    channels = np.array([(value >> shift) & 0xFF for shift in (0, 8, 16)])
    brightness = channels.max(axis=0)
    is_colour = (value >= COLOUR_OFFSET) & (np.ptp(channels, axis=0) > NOISE_LEVEL)
    is_erased = (brightness > 0) & ~np.isin(counts.mask, counts.mask[brightness > SOFT_THRESHOLD])

    # Noise spreads a plateau over several levels, so all the greys of a mask are judged together.
    is_grey = (brightness >= NOISE_LEVEL) & (brightness <= WHITE - NOISE_LEVEL)
    on_plateaus = np.bincount(counts.mask, counts.plateau_pixels * is_grey)
    in_all = np.bincount(counts.mask, counts.pixels * is_grey)
    has_plateau = on_plateaus > np.maximum(in_all / 10, _MIN_PLATEAU_PIXELS)
    is_solid = counts.flat_pixels > np.maximum(0.75 * counts.pixels, _MIN_PLATEAU_PIXELS)
    is_index = (value > 0) & (value < NOISE_LEVEL) & (not are_jpegs)
    is_plateau = (is_grey & has_plateau[counts.mask]) | ((is_grey | is_index) & is_solid)
    return is_colour | is_erased | is_plateau
