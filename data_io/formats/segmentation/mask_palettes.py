"""Works out which class each pixel value stands for. One palette serves a data set's masks.

The values that the masks hold are matched with the classes that the data declares. Where that fails
or leaves doubt, the data is refused, and a list of classes with their values settles it.
"""

import collections
import dataclasses
import os
import re
from collections.abc import Iterable, Sequence

import numpy as np

from data_io.base.console import say
from data_io.base.errors import UserError, abridged
from data_io.base.splits import TEST
from data_io.formats.listing import Listing
from data_io.formats.segmentation import cityscapes, mask_names, soft_edges
from data_io.formats.segmentation.mask_names import (
    BACKGROUND,
    IGNORED_NAMES,
    NameByValues,
    covers,
    numbered,
)
from data_io.formats.segmentation.mask_statistics import ValueCounts, count_values
from data_io.formats.segmentation.masks import (
    SOFT_THRESHOLD,
    WHITE,
    class_of,
    format_value,
)
from data_io.formats.tree import Tree, has_image_name
from data_io.hints import MaskPalette
from data_io.schema import IGNORED_PIXEL
from data_io.sources.tfrecord.classes.class_files import LIKE_NO_MARK
from data_io.storage.text_files import read_start

FOREGROUND = "foreground"
_NAMES_FILE = re.compile(r"_?(class(es|_?names|_?dict)|labels|label_?(map|colou?rs))\.(txt|csv)")
_SMALL_INDEXES = range(1, 10)
_MIN_OBJECTS = 5  # Fewer values may well be nested classes, such as an organ and its tumour.


@dataclasses.dataclass(frozen=True)
class _Masks:
    """A data set's mask files, the counts of their values, and its list of classes."""

    tree: Tree
    paths: Sequence[str]
    counts: ValueCounts
    names_file: str | None

    @property
    def values(self) -> list[int]:
        """The values that occur, in rising order, except the one that the user ignores."""
        return sorted(set(self.counts.value.tolist()) - {self.tree.hints.mask_ignore})

    def first_with(self, value: int) -> str:
        """Returns the path of the first mask that has `value`."""
        return self.paths[self.counts.masks_with(value)[0]]

    def error(self, problem: str) -> UserError:
        """Returns an error that adds to `problem` what the masks hold, and how to explain that."""
        path = self.names_file or os.path.join(self.tree.root, "classes.txt")
        return UserError(
            f"{problem}. The masks hold {abridged(map(format_value, self.values), 12)}. Say what "
            f"each value is in {path}, with lines such as '0 background', '1 crack', '2-99 rust' "
            "and '255 ignore'. Values may share a name, and a colour is written 'crack #800000'."
        )


def add_palette(tree: Tree, listing: Listing) -> None:
    """Sets the palette of a listing whose masks are files, and prints it.

    Raises:
        UserError: If the masks are blank, or their values do not clearly stand for classes.
    """
    paths = sorted({item.mask for item in listing.items if isinstance(item.mask, str)})
    masks = _Masks(tree, paths, count_values(paths), _find_names_file(tree, listing))
    listing.described_by += filter(None, [*paths, masks.names_file])
    palette = listing.mask_palette = _choose_palette(masks)
    _unlabel_withheld_test_split(listing, masks, palette)
    say(f"In the masks, {_describe(palette, np.unique(masks.counts.value).tolist())}.")


def palette_of_outlines(tree: Tree, labels: Iterable[str]) -> MaskPalette:
    """Returns the palette of masks that are drawn from polygons or run lengths with `labels`."""
    names = tuple(dict.fromkeys([BACKGROUND, *labels]))
    if len(names) > IGNORED_PIXEL:
        raise UserError(f"{tree.root} has over {IGNORED_PIXEL} classes, too many for masks.")
    return MaskPalette(tree.hints.mask_palette.names if tree.hints.mask_palette else names)


def _find_names_file(tree: Tree, listing: Listing) -> str | None:
    """Returns the shallowest list of classes that lies above the images or beside their folders."""
    folders = [os.path.dirname(item.path) for item in listing.items]
    for path in sorted(tree.non_images, key=lambda path: path.count("/")):
        is_named_so = _NAMES_FILE.fullmatch(os.path.basename(path).lower())
        if not is_named_so or path in listing.described_by:
            continue
        parent = os.path.dirname(os.path.dirname(path))
        is_near = any(folder.startswith(parent) for folder in folders)
        if is_near and not any(map(has_image_name, re.findall(r"[\w.]+", read_start(path)))):
            return path
    return None


def _choose_palette(masks: _Masks) -> MaskPalette:
    """Returns the palette of a stored run if that applies, or else the one that the data shows."""
    hints = masks.tree.hints
    training = hints.mask_palette
    if not training:
        return getattr(hints.stored_schema, "legend", None) or _infer_palette(masks)
    indexes = {class_of(value, training._replace(is_soft=False)) for value in masks.values}
    fits = None not in indexes and indexes != {0, IGNORED_PIXEL}
    # A palette from polygons has no pixel values to go by.
    if training.values and (fits or len(training.names) > 2):
        return training
    palette = _infer_palette(masks)
    if len(training.names) == 2 and palette.names == (BACKGROUND, FOREGROUND):
        # The classes are the same, though these masks mark them with other values.
        return palette._replace(names=training.names)
    return palette


def _unlabel_withheld_test_split(listing: Listing, masks: _Masks, palette: MaskPalette) -> None:
    """Takes the test images for unlabelled if every pixel of their masks is ignored."""
    test_items = [item for item in listing.items if item.split == TEST]
    is_test = np.isin(masks.paths, [item.mask for item in test_items if item.mask])
    test_values = np.unique(masks.counts.value[is_test[masks.counts.mask]])
    if {class_of(value, palette) for value in test_values.tolist()} == {IGNORED_PIXEL}:
        listing.unlabelled += test_items
        listing.items = [item for item in listing.items if item.split != TEST]


def _describe(palette: MaskPalette, values: Sequence[int]) -> str:
    """Says which of `values` stand for each class, and which classes have none."""
    if palette.is_soft and palette.values == (0, WHITE):
        return f"values above {SOFT_THRESHOLD} are {palette.names[1]}"
    values_by_index = collections.defaultdict(list)
    for value in values:
        values_by_index[class_of(value, palette)].append(format_value(value))
    ignored = values_by_index.pop(IGNORED_PIXEL, None)
    names = dict(enumerate(palette.names))
    used = [index for index in names if index in values_by_index]
    clauses = ["; ".join(f"{abridged(values_by_index[i], 4)} is {names[i]}" for i in used)]
    if ignored:
        clauses.append(f"Ignored: {abridged(ignored)}")
    if empty := [names[index] for index in names if index not in used]:
        clauses.append(f"Classes without a pixel: {', '.join(empty)}")
    return ". ".join(clauses)


def _infer_palette(masks: _Masks) -> MaskPalette:
    """Returns the one palette that fits the masks' values and any list of classes."""
    _require_same_file_palette(masks.paths, masks.counts.select(masks.counts.colour >= 0))
    ignored = masks.tree.hints.mask_ignore
    values = masks.values
    marks = [value for value in values if value not in (0, WHITE)]
    are_indexes = bool(marks) and marks[-1] < max(soft_edges.NOISE_LEVEL, 4 * len(marks))
    names, stated = cityscapes.classes_of(masks.paths)
    if masks.names_file:
        names, stated = mask_names.read_classes(masks.names_file, masks.counts, are_indexes)

    counts = masks.counts.select(np.isin(masks.counts.value, values))
    is_soft = soft_edges.need_threshold(masks.paths, counts, stated)
    if is_soft:
        values = [0, WHITE]
    elif not covers(stated, filter(None, values)):
        _require_one_convention(masks, marks if are_indexes else _SMALL_INDEXES)
    if are_indexes and not is_soft and ignored is None and not covers(stated, [WHITE]):
        ignored = WHITE
        values = [value for value in values if value != WHITE]
    if set(values) <= {0} and masks.values and not masks.tree.hints.is_other_data:
        raise UserError(f"Every mask of {masks.tree.root} is blank. Check how they were exported.")

    if names:
        name_by_values = _match_names(masks, values, names, stated)
    else:
        name_by_values = _name_by_number(masks, values, are_indexes)
    return _make_palette(masks, name_by_values, ignored)._replace(is_soft=is_soft)


def _match_names(
    masks: _Masks, values: Sequence[int], names: Sequence[str], stated: NameByValues
) -> NameByValues:
    """Returns the values of the classes that the data declares, which must explain every value."""
    zero = range(1)
    if stated and BACKGROUND not in map(str.lower, names) and not covers(stated, [0]):
        stated = {zero: BACKGROUND} | stated
    if stated and covers(stated, values):
        return stated
    background = stated.get(zero) or next(filter(mask_names.is_background, names), BACKGROUND)
    others = [name for name in names if name != background and name.lower() not in IGNORED_NAMES]
    marks = [value for value in values if value]
    if len(marks) == len(others) == 1 and 0 in values:  # Binary masks may mark with any value.
        return numbered([background, *others], [0, *marks])
    if stated:
        value = next(value for value in values if not covers(stated, [value]))
        raise masks.error(f"{masks.first_with(value)} has {format_value(value)}, of no class")
    numbering = mask_names.number_in_order(names, values)
    if not numbering:
        raise masks.error(f"It is not clear which values stand for {abridged(names, 6)}")
    may_omit_background = background not in names and not LIKE_NO_MARK.search(names[0])
    if may_omit_background and numbering.get(zero) == names[0] and _is_mostly_zero(masks.counts):
        raise masks.error(
            f"Most pixels are 0, which could be '{names[0]}' or an unlisted background"
        )
    return numbering


def _is_mostly_zero(counts: ValueCounts) -> bool:
    """Returns whether most masks have 0 in most of their pixels."""
    zeros = np.bincount(counts.mask, counts.pixels * (counts.value == 0))
    return bool(np.mean(2 * zeros > np.bincount(counts.mask, counts.pixels)) > 0.5)


def _name_by_number(masks: _Masks, values: Sequence[int], are_indexes: bool) -> NameByValues:
    """Returns a class for each value, where the data declares none."""
    marks = [value for value in values if value]
    if marks and marks[0] < 0:
        raise UserError(
            f"{masks.first_with(marks[0])} has the value {marks[0]}. If it means 'no data', pass "
            f"--gin_bindings=DataOptions.mask_ignore={marks[0]}. Or name it in a classes.txt."
        )
    if marks and 0 not in masks.counts.value:
        raise masks.error("No mask has 0 or black, so it is not clear what the background is")
    if len(marks) <= 1:
        return numbered([BACKGROUND, FOREGROUND], [0, *marks, WHITE])
    if _numbers_objects(masks.counts.select(np.isin(masks.counts.value, marks))):
        raise masks.error("Each object seems to have a value of its own, in place of its class's")
    if are_indexes and marks[-1] < WHITE:  # An index that no mask has is still a class.
        marks = list(range(1, marks[-1] + 1))
    names = [f"class {format_value(value)}" for value in marks]
    return numbered([BACKGROUND, *names], [0, *marks])


def _make_palette(masks: _Masks, name_by_values: NameByValues, ignored: int | None) -> MaskPalette:
    """Returns a palette whose first class is the one called background, or else that of 0."""
    first_values: dict[str, int] = {}
    for values, name in name_by_values.items():
        if name.lower() not in IGNORED_NAMES and list(values[:2]) != [ignored]:
            first_values.setdefault(name, values[0])
    called_so = [name for name in first_values if name.lower() == BACKGROUND]
    of_zero = [name for name in first_values if first_values[name] == 0]
    background = [*called_so, *of_zero, BACKGROUND][0]
    first_values = {background: 0} | first_values
    names = tuple(first_values)
    if not 2 <= len(names) <= IGNORED_PIXEL:
        raise masks.error(f"There are {len(names):,} classes, and not from 2 to {IGNORED_PIXEL}")
    ranges = tuple(
        (values[0], values[-1], names.index(name) if name in names else IGNORED_PIXEL)
        for values, name in name_by_values.items()
        if len(values) > 1 or first_values.get(name) != values[0]
    )
    return MaskPalette(names, tuple(first_values.values()), ignored, ranges=ranges)


def _require_one_convention(masks: _Masks, indexes: Sequence[int]) -> None:
    """Refuses masks of which some mark with indexes, and the others only with greys or colours."""
    marks = masks.counts.select(np.isin(masks.counts.value, list(filter(None, masks.values))))
    is_index = np.isin(marks.value, indexes)
    first, second = marks.select(is_index), marks.select(~is_index)
    if len(first.mask) and len(second.mask) and set(first.mask).isdisjoint(second.mask):
        raise masks.error(
            f"{masks.paths[first.mask[0]]} marks pixels with {first.value[0]}, and "
            f"{masks.paths[second.mask[0]]} with {format_value(second.value[0])}"
        )


def _numbers_objects(marks: ValueCounts) -> bool:
    """Returns whether values count up to a different number in each mask, or seldom recur."""
    _, masks_per_value = np.unique(marks.value, return_counts=True)
    _, starts, values_per_mask = np.unique(marks.mask, return_index=True, return_counts=True)
    if len(masks_per_value) < _MIN_OBJECTS or len(starts) < 3:
        return False
    highest = np.maximum.reduceat(marks.value, starts)
    has_no_gap = (highest == values_per_mask)[highest > 2]
    counts_up = len(set(values_per_mask)) > 2 and has_no_gap.mean() > 0.9
    return counts_up or (masks_per_value == 1).mean() > 0.9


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
