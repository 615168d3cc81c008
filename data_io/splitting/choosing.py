"""Choosing the indexes to hold out: at random, in whole groups, or the latest."""

import collections
from collections.abc import Sequence

import numpy as np
import pandas as pd

from data_io.base.errors import UserError
from data_io.sources.digests import isin_sorted
from data_io.sources.subsets import shuffled_indexes
from data_io.storage import spill

DEFAULT_FRACTION = 0.1
_MAX_HELD_OUT = 50_000
_MIN_SHARE_ON_BOTH_SIDES = 0.8


def choose_by_content(
    digests: np.ndarray,
    fraction: float,
    labels: np.ndarray | None,
    ranks: np.ndarray | None = None,
) -> np.ndarray:
    """Chooses the examples to hold out: in each class, the fraction that ranks lowest.

    An example that is added to the data therefore displaces at most one other. Equal examples stay
    together, and every class with two different examples is on both sides.

    Args:
        digests: Each example's digest.
        fraction: The part of each class to hold out.
        labels: Each example's class, or None to treat all as one class.
        ranks: A number for each example to rank it by. The default is its digest.

    Returns:
        The sorted indexes to hold out. There are none if nothing would be left to train on.
    """
    if ranks is None:
        ranks = digests
    chosen: list[int] = []
    for members in _members_by_class(labels):
        class_digests = digests[members]
        wanted = _holdout_size(len(class_digests), fraction, len(digests))
        chosen += _lowest_ranked_digests(class_digests, ranks[members], wanted)
    held_out = np.flatnonzero(isin_sorted(digests, np.sort(np.array(chosen, np.uint64))))
    return held_out if len(held_out) < len(digests) else held_out[:0]


def choose_by_group(groups: np.ndarray, fraction: float, labels: np.ndarray | None) -> np.ndarray:
    """Does as `choose_by_content`, but holds out whole groups, which are given as uint64.

    A group counts for the rarest class that it has.

    Raises:
        UserError: If no group can be held out.
    """
    if labels is not None:
        labels = _rarity_ranks(pd.factorize(groups)[0], labels)[1]
    held_out = choose_by_content(groups, fraction, labels)
    if not len(held_out):
        raise UserError(
            f"With --group there are {len(np.unique(groups)):,} groups, which are too few, so "
            "none can be held out. Check that it tells the parts apart, or pass --holdout=0."
        )
    return held_out


def choose_found_groups(
    groups: np.ndarray, fraction: float, labels: np.ndarray | None
) -> np.ndarray:
    """Does as `choose_by_group` for groups that were found, which may be of any size and mixture.

    Only the examples of a group's rarest class count towards that class's share. A group that would
    be half of the holdout by itself, as all customers called "unknown" may be, is taken last.
    """
    places = pd.factorize(groups)[0]
    is_large = 2 * np.bincount(places)[places] > _holdout_size(len(groups), fraction, len(groups))
    ranks = (groups >> np.uint64(1)) | (is_large.astype(np.uint64) << np.uint64(63))
    if labels is None:
        return choose_by_content(groups, fraction, None, ranks)
    rarest = np.flatnonzero(np.equal(*_rarity_ranks(places, labels)))
    chosen = rarest[choose_by_content(groups[rarest], fraction, labels[rarest], ranks[rarest])]
    return np.flatnonzero(np.isin(places, places[chosen]))


def _rarity_ranks(places: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rank of each example's class, from the rarest, and the least in its group."""
    ranks = np.argsort(np.argsort(np.bincount(labels), kind="stable"))[labels]
    least = np.full(places.max() + 1, ranks.max())
    np.minimum.at(least, places, ranks)
    return ranks, least[places]


def choose_latest(times: np.ndarray, fraction: float, labels: np.ndarray | None) -> np.ndarray:
    """Returns the sorted indexes of the latest examples, in each class if there are `labels`.

    Examples of one time stay together. None are held out where that would take over half.
    """
    is_held = np.zeros(len(times), bool)
    for members in _members_by_class(labels):
        class_times = times[members]
        count = max(1, _holdout_size(len(class_times), fraction, len(times)))
        cutoff = np.partition(class_times, -count)[-count]
        most = max(count, len(class_times) // 2) if len(class_times) > 1 else 0
        is_late = class_times >= cutoff
        is_held[members] = is_late if is_late.sum() <= most else class_times > cutoff
    return np.flatnonzero(is_held)


def leaves_out_a_class(held_out: np.ndarray, labels: np.ndarray) -> bool:
    """Returns whether much of either side is of classes that the other side lacks."""
    sides = (labels[held_out], np.delete(labels, held_out))
    shares = (np.isin(side, other).mean() for side, other in (sides, sides[::-1]))
    return len(held_out) > 0 and min(shares) < _MIN_SHARE_ON_BOTH_SIDES


def choose_by_position(size: int, fraction: float, labels: np.ndarray | None) -> np.ndarray:
    """Does as `choose_by_content`, but goes by a fixed shuffle of the examples' numbers.

    Runs of format version 1 hold out this way.
    """
    if labels is None:
        return np.sort(shuffled_indexes(size, _holdout_size(size, fraction, size)))
    permutation = shuffled_indexes(size, size)
    held_out = []
    for members in _members_by_class(labels[permutation]):
        class_indexes = permutation[members]
        held_out.append(class_indexes[: _holdout_size(len(class_indexes), fraction, size)])
    return np.sort(np.concatenate(held_out))


def _lowest_ranked_digests(digests: np.ndarray, ranks: np.ndarray, wanted: int) -> list[int]:
    """Returns enough digests to make `wanted` examples with their copies, but never all."""
    example_count = len(digests)
    chosen = []
    taken = 0
    too_common: dict[int, int] = {}  # Such as blank rows, which would swamp the rest.
    while taken < wanted and len(digests):
        candidates = digests[places_of_lowest(ranks, wanted)]
        is_candidate = isin_sorted(digests, np.sort(candidates))
        copies: collections.Counter[int] = collections.Counter()
        for block in spill.blocks(len(digests)):
            copies.update(digests[block][is_candidate[block]].tolist())
        for digest in dict.fromkeys(candidates.tolist()):
            if copies[digest] > 2 * wanted:
                too_common[digest] = copies[digest]
            elif taken < wanted and taken + copies[digest] < example_count:
                chosen.append(digest)
                taken += copies[digest]
        if taken < wanted:
            digests = spill.without(digests, is_candidate)
            ranks = spill.without(ranks, is_candidate)
    if not chosen and len(too_common) > 1:
        return [min(too_common, key=lambda digest: (too_common[digest], digest))]
    return chosen


def places_of_lowest(ranks: np.ndarray, count: int) -> np.ndarray:
    """Returns the places of the `count` lowest ranks, lowest first, using bounded memory."""
    places = np.zeros(0, np.int64)
    for block in spill.blocks(len(ranks)):
        places = np.concatenate([places, block.start + np.arange(len(ranks[block]))])
        lowest = np.argpartition(ranks[places], min(count, len(places)) - 1)[:count]
        places = places[lowest]
    return places[np.argsort(ranks[places])]


def _members_by_class(labels: np.ndarray | None) -> Sequence[np.ndarray | slice]:
    if labels is None:
        return [slice(None)]
    sorted_by_class = np.argsort(labels, kind="stable")
    class_starts = np.flatnonzero(np.diff(labels[sorted_by_class])) + 1
    return np.split(sorted_by_class, class_starts)


def _holdout_size(class_size: int, fraction: float, total_size: int) -> int:
    """Returns how many of a class to hold out: at least one, but never all."""
    fraction = min(fraction, _MAX_HELD_OUT / max(total_size, 1))
    if not fraction or not class_size:
        return 0
    return min(max(1, round(class_size * fraction)), class_size - 1)
