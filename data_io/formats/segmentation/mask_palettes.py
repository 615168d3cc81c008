"""Works out which class each pixel value stands for. One palette serves a data set's masks."""

import os
import re
from collections.abc import Sequence

import numpy as np

from data_io.base.console import say
from data_io.base.errors import UserError, abridged
from data_io.formats.listing import Listing
from data_io.formats.segmentation.mask_names import NameByValue, read_class_names
from data_io.formats.segmentation.mask_statistics import ValueCounts, count_values
from data_io.formats.segmentation.masks import COLOUR_OFFSET, WHITE, format_value
from data_io.formats.tree import Tree
from data_io.hints import MaskPalette
from data_io.schema import IGNORED_PIXEL

BACKGROUND = "background"
_DEFAULT_BINARY_NAMES = (BACKGROUND, "foreground")
_NAMES_FILE = re.compile(r"_?(class(es|_?names|_?dict)|labels|label_?(map|colou?rs))\.(txt|csv)")
_IGNORED_NAMES = ("void", "ignore", "__ignore__")
_NOISE_LEVEL = 32  # A level of grey below this is a class index, or the noise of a JPEG.
_MIN_SOLID_PIXELS = 100  # A smaller patch of one grey may be part of a blended edge.


def add_palette(tree: Tree, listing: Listing) -> None:
    """Sets the palette of a listing whose masks are files, and prints it.

    Raises:
        UserError: If the masks are blank, or their values do not clearly stand for classes.
    """
    mask_paths = sorted({item.mask for item in listing.items if isinstance(item.mask, str)})
    names_file = _find_names_file(tree, listing)
    listing.described_by += mask_paths
    names = {}
    if names_file:
        listing.described_by.append(names_file)
        names = read_class_names(names_file)
    palette = _infer_palette(tree, mask_paths, names)
    if tree.hints.mask_palette:
        palette = _match_training(palette, tree.hints.mask_palette)
    listing.mask_palette = palette
    say(f"In the masks, {_describe(palette)}.")


def _find_names_file(tree: Tree, listing: Listing) -> str | None:
    for path in tree.non_images:
        is_named_so = _NAMES_FILE.fullmatch(os.path.basename(path).lower())
        if is_named_so and path not in listing.described_by:
            return path
    return None


def _match_training(palette: MaskPalette, training: MaskPalette) -> MaskPalette:
    """Returns the palette for masks that a trained model is to be scored on."""
    if len(training.names) == 2 and palette.names == _DEFAULT_BINARY_NAMES:
        # The classes are the same, though these masks may mark them with other values.
        return palette._replace(names=training.names)
    # A palette from polygons has no pixel values to go by.
    return training if training.values else palette


def _describe(palette: MaskPalette) -> str:
    if palette.is_soft:
        description = f"values above 127 are {palette.names[1]}"
    else:
        pairs = zip(palette.values, palette.names, strict=True)
        description = abridged((f"{format_value(value)} is {name}" for value, name in pairs), 8)
    if palette.ignored is not None:
        description += f", and {format_value(palette.ignored)} counts for nothing"
    return description


def _infer_palette(tree: Tree, paths: Sequence[str], names: NameByValue) -> MaskPalette:
    """Returns the palette that fits the masks' values and any `names` from a list of classes."""
    counts = count_values(paths)
    _require_same_file_palette(paths, counts.select(counts.colour >= 0))
    ignored = tree.hints.mask_ignore
    if _has_blended_edges(paths, counts, ignored):
        _require_black_and_white(paths, counts)
        return MaskPalette(_binary_names(names), (0, WHITE), is_soft=True)

    if ignored is None:
        ignored = _value_named(names, _IGNORED_NAMES)
    background = _value_named(names, [BACKGROUND]) or 0
    if background != 0:
        _require_all_named(paths, counts, names, exempt={background, ignored})
        return _make_palette(tree, background, list(names), names, ignored)

    if ignored is None:
        _refuse_mixed_foregrounds(paths, counts)
    foreground = sorted(set(counts.value.tolist()) - {0, ignored})
    if not foreground and not tree.hints.is_other_data:
        raise UserError(f"Every mask of {tree.root} is blank. Check that they were exported whole.")
    if len(foreground) <= 1 and len(names) <= 2:
        return MaskPalette(_binary_names(names), (0, *(foreground or [WHITE])), ignored)

    if _are_class_indexes(foreground, names):
        if ignored is None and WHITE not in names:  # Among indexes, 255 means "ignore".
            ignored = WHITE
            foreground = [value for value in foreground if value != WHITE]
        if foreground and foreground[-1] < WHITE:  # An index that no mask has is still a class.
            foreground = list(range(1, foreground[-1] + 1))
    if not foreground or names.keys() & set(foreground):
        _require_all_named(paths, counts, names, exempt={background, ignored})
        foreground = list(names)
    return _make_palette(tree, background, foreground, names, ignored)


def _value_named(names: NameByValue, wanted: Sequence[str]) -> int | None:
    return next((value for value, name in names.items() if name.lower() in wanted), None)


def _are_class_indexes(foreground: Sequence[int], names: NameByValue) -> bool:
    """Returns whether sorted values are small indexes, rather than colours or spread-out greys."""
    values = [value for value in foreground if value != WHITE]
    return not values or values[-1] < max(_NOISE_LEVEL, 4 * len(values), len(names))


def _make_palette(
    tree: Tree, background: int, foreground: Sequence[int], names: NameByValue, ignored: int | None
) -> MaskPalette:
    values = (background, *(value for value in foreground if value not in (background, ignored)))
    if len(values) > IGNORED_PIXEL:
        raise UserError(f"The masks of {tree.root} have over {IGNORED_PIXEL} classes. Merge some.")
    names = {background: BACKGROUND} | names
    class_names = tuple(names.get(value, f"class {format_value(value)}") for value in values)
    return MaskPalette(class_names, values, ignored)


def _binary_names(names: NameByValue) -> tuple[str, ...]:
    """Returns the names of the background and the foreground."""
    foreground = [
        name for value, name in names.items() if value != 0 and name.lower() not in _IGNORED_NAMES
    ]
    if len(foreground) != 1:
        return _DEFAULT_BINARY_NAMES
    return names.get(0, BACKGROUND), foreground[0]


def _has_blended_edges(paths: Sequence[str], counts: ValueCounts, ignored: int | None) -> bool:
    """Returns whether the masks are JPEGs, or their greys mostly lie on edges and not in areas."""
    if any(path.lower().endswith((".jpg", ".jpeg")) for path in paths):
        return True
    value = counts.value
    greys = counts.select((value >= _NOISE_LEVEL) & (value != WHITE) & (value != ignored))
    return 2 * greys.flat_pixels.sum() < greys.pixels.sum()


def _require_black_and_white(paths: Sequence[str], counts: ValueCounts) -> None:
    """Refuses blended masks that have a third class: a colour, or a solid area of grey."""
    value = counts.value
    channels = np.array([(value >> shift) & 0xFF for shift in (0, 8, 16)])
    is_colour = (value >= COLOUR_OFFSET) & (np.ptp(channels, axis=0) > _NOISE_LEVEL)
    is_grey = (value >= _NOISE_LEVEL) & (value <= WHITE - _NOISE_LEVEL)
    is_solid = counts.flat_pixels > np.maximum(counts.pixels / 2, _MIN_SOLID_PIXELS)
    offenders = [*np.flatnonzero(is_colour), *np.flatnonzero(is_grey & is_solid)]
    if offenders:
        first = offenders[0]
        raise UserError(
            f"{paths[counts.mask[first]]} has the value {format_value(value[first])}, and the "
            "masks blend their values at the edges, so the classes cannot be told apart. Save "
            "them as PNG, without smoothing."
        )


def _require_all_named(
    paths: Sequence[str], counts: ValueCounts, names: NameByValue, exempt: set[int | None]
) -> None:
    unnamed = set(counts.value.tolist()) - exempt - names.keys()
    if unnamed:
        value = min(unnamed)
        raise UserError(
            f"{paths[counts.masks_with(value)[0]]} has the value {format_value(value)}, which the "
            "list of classes lacks. Add it, or set DataOptions.mask_ignore to it."
        )


def _refuse_mixed_foregrounds(paths: Sequence[str], counts: ValueCounts) -> None:
    """Refuses binary masks of which some mark the foreground with 1, and the others with 255."""
    if set(counts.value.tolist()) != {0, 1, WHITE}:
        return
    with_one = counts.masks_with(1)
    with_white = counts.masks_with(WHITE)
    if set(with_one).isdisjoint(with_white):
        raise UserError(
            f"{paths[with_one[0]]} marks pixels with 1, and {paths[with_white[0]]} with 255. Use "
            "one for both, or set DataOptions.mask_ignore = 255 to leave those out."
        )


def _require_same_file_palette(paths: Sequence[str], counts: ValueCounts) -> None:
    """Refuses indexed images whose indexes are not classes.

    An image editor makes up a palette for each file that it saves.
    """
    fix = "so its indexes are not classes. Save the masks as RGB, or all with one palette."
    for index in np.unique(counts.value):
        uses = counts.select(counts.value == index)
        conflicts = uses.select(uses.colour != uses.colour[0])
        if len(conflicts.mask):
            raise UserError(
                f"Index {index} is #{uses.colour[0]:06x} in {paths[uses.mask[0]]} and "
                f"#{conflicts.colour[0]:06x} in {paths[conflicts.mask[0]]}, {fix}"
            )
    other_black = counts.select(
        (counts.colour == 0) & (counts.value != 0) & (counts.value != IGNORED_PIXEL)
    )
    index_zero_is_not_black = counts.colour[counts.value == 0].any()
    if 2 * other_black.pixels.sum() > counts.pixels.sum() and index_zero_is_not_black:
        raise UserError(f"The black of {paths[other_black.mask[0]]} is not its index 0, {fix}")
