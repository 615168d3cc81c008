"""What the values in masks stand for. One rule is worked out for the whole set."""

import contextlib
import os
import re
from collections.abc import Sequence

import numpy as np

from data_io.base.console import progress, say
from data_io.base.errors import BadExample, UserError, abridged
from data_io.base.parallel import ordered_map
from data_io.formats.listing import Listing
from data_io.formats.segmentation import mask_names, masks
from data_io.formats.segmentation.masks import COLOUR, in_words
from data_io.formats.tree import Tree
from data_io.hints import Legend
from data_io.schema import IGNORED
from data_io.storage import cache, files

BACKGROUND = "background"
_TWO = (BACKGROUND, "foreground")
_NAMES_FILE = re.compile(r"_?(class(es|_?names|_?dict)|labels|label_?(map|colou?rs))\.(txt|csv)")
_UNLABELLED = ("void", "ignore", "__ignore__")
_MOST_VALUES = 300  # That are noted of one mask.
_DARK = 32  # Below it, a level of grey is an index or the noise of a JPEG.


def complete(tree: Tree, listing: Listing) -> None:
    """Gives a listing whose masks are files its legend."""
    paths = sorted({item.mask for item in listing.items if isinstance(item.mask, str)})
    named = [x for x in tree.others if _NAMES_FILE.fullmatch(os.path.basename(x).lower())]
    named = [x for x in named if x not in listing.described_by][:1]
    listing.described_by += [*paths, *named]
    own, trained = (
        _of_values(tree, paths, mask_names.read(named[0]) if named else {}),
        tree.hints.legend,
    )
    is_alike = trained and len(trained.names) == 2 and own.names == _TWO  # But spelt its own way.
    if trained and (is_alike or not trained.values):
        own = own._replace(names=trained.names) if is_alike else own
    elif trained:
        own = trained
    listing.legend = own
    pairs = (f"{in_words(x)} is {name}" for x, name in zip(own.values, own.names, strict=True))
    rule = f"values above 127 are {own.names[1]}" if own.is_soft else abridged(pairs, 8)
    ignored = "" if own.ignored is None else f", and {in_words(own.ignored)} counts for nothing"
    say(f"In the masks, {rule}{ignored}.")


def _of_values(tree: Tree, paths: Sequence[str], names: dict[int, str]) -> Legend:
    mask, value, count, flat, _ = (survey := _survey(paths)).T
    _require_one_palette(paths, survey[survey[:, -1] >= 0])
    ignored, found = tree.hints.mask_ignore, set(value.tolist())
    is_grey = (value >= _DARK) & (value != 255) & (value != ignored)
    is_lossy = any(path.lower().endswith((".jpg", ".jpeg")) for path in paths)
    if is_lossy or 2 * flat[is_grey].sum() < count[is_grey].sum():
        colours = np.flatnonzero((value >= COLOUR) & (np.ptp(_channels(value), axis=0) > _DARK))
        solid = (value >= _DARK) & (value < 256 - _DARK) & (flat > np.maximum(count / 2, 100))
        for nth in [*colours, *np.flatnonzero(solid)][:1]:
            raise UserError(
                f"{paths[mask[nth]]} has the value {in_words(value[nth])}, and the masks blend "
                "their values at the edges, so the classes cannot be told apart. Save them as "
                "PNG, without smoothing."
            )
        return Legend(_two(names), (0, 255), is_soft=True)
    if ignored is None:
        ignored = next((x for x, name in names.items() if name.lower() in _UNLABELLED), None)

    def named(background: int) -> Legend:
        for unnamed in sorted(found - {background, ignored} - names.keys())[:1]:
            raise UserError(
                f"{paths[mask[value == unnamed][0]]} has the value {in_words(unnamed)}, which the "
                "list of classes lacks. Add it, or set DataOptions.mask_ignore to it."
            )
        return _legend(tree, background, list(names), names, ignored)

    if background := next((x for x, name in names.items() if name.lower() == BACKGROUND), 0):
        return named(background)
    if ignored is None and found == {0, 1, 255} and not {*mask[value == 1]} & {*mask[value == 255]}:
        raise UserError(
            f"{paths[mask[value == 1][0]]} marks pixels with 1, and {paths[mask[value == 255][0]]} "
            "with 255. Use one for both, or set DataOptions.mask_ignore = 255 to leave those out."
        )
    marks = sorted(found - {0, ignored})
    if not marks and not tree.hints.is_other_data:
        raise UserError(f"Every mask of {tree.root} is blank. Check that they were exported whole.")
    if len(marks) < 2 and len(names) < 3:
        return Legend(_two(names), (0, *(marks or [255])), ignored)
    below = [x for x in marks if x != 255]
    are_indexes = not below or below[-1] < max(_DARK, 4 * len(below), len(names))
    if are_indexes and ignored is None and 255 not in names:
        ignored, marks = 255, below
    if are_indexes and marks and marks[-1] < 255:
        marks = list(range(1, marks[-1] + 1))
    if names.keys() & set(marks) or marks == []:
        return named(0)
    return _legend(tree, 0, marks, names, ignored)


def _legend(
    tree: Tree, background: int, marks: Sequence[int], names: dict[int, str], ignored: int | None
) -> Legend:
    values = (background, *(x for x in marks if x not in (background, ignored)))
    if len(values) > IGNORED:
        raise UserError(f"The masks of {tree.root} have over {IGNORED} classes. Merge some.")
    usual = {background: BACKGROUND} | names
    return Legend(tuple(usual.get(x, f"class {in_words(x)}") for x in values), values, ignored)


def _require_one_palette(paths: Sequence[str], survey: np.ndarray) -> None:
    """An image editor makes up a palette for each file, and its indexes are then no classes."""
    mask, index, count, _, colour = survey.T
    fix = "so its indexes are not classes. Save the masks as RGB, or all with one palette."
    for rows in (np.flatnonzero(index == x) for x in np.unique(index)):
        for odd in rows[colour[rows] != colour[rows[0]]][:1]:
            raise UserError(
                f"Index {index[odd]} is #{colour[rows[0]]:06x} in {paths[mask[rows[0]]]} and "
                f"#{colour[odd]:06x} in {paths[mask[odd]]}, {fix}"
            )
    is_misplaced = (colour == 0) & (index != 0) & (index != IGNORED)
    if 2 * count[is_misplaced].sum() > count.sum() and colour[index == 0].any():
        raise UserError(f"The black of {paths[mask[is_misplaced][0]]} is not its index 0, {fix}")


def _two(names: dict[int, str]) -> tuple[str, ...]:
    marked = [name for value, name in names.items() if value and name.lower() not in _UNLABELLED]
    return (names.get(0, BACKGROUND), *marked) if len(marked) == 1 else _TWO


def _channels(values: np.ndarray) -> np.ndarray:
    return np.array([values >> shift & 255 for shift in (0, 8, 16)])


def _survey(paths: Sequence[str]) -> np.ndarray:
    """A row for each mask and value in it: those, its pixels, those amid the same value, and its
    colour in any palette.
    """

    def rows(nth: int) -> np.ndarray:
        with contextlib.suppress(BadExample):  # Converting it reports the fault.
            values = masks.values_in(image := masks.load(paths[nth]))
            found, counts = np.unique(values, return_counts=True)
            inner = np.searchsorted(found, values[1:, 1:][is_flat(values)])
            flat = np.bincount(inner, minlength=len(found))
            facts = found, counts, flat, masks.colours_of(image, found)
            return np.column_stack([np.full(len(found), nth), *facts])[-_MOST_VALUES:]
        return np.zeros((0, 5), np.int64)

    def of_all() -> np.ndarray:
        each = progress(ordered_map(rows, range(len(paths))), "Reading masks", len(paths), "masks")
        return np.vstack([np.zeros((0, 5), np.int64), *each])

    stamps = [files.exists(path) and files.stamp(path) for path in paths]
    return cache.numbers("digests", ["mask values", files.digest(stamps)], of_all)


def is_flat(values: np.ndarray) -> np.ndarray:
    """Where a pixel equals those above it and to its left."""
    return (values[1:, 1:] == values[:-1, 1:]) & (values[1:, 1:] == values[1:, :-1])
