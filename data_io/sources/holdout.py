"""A validation split cut from data that has none."""

import collections
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.splits import TRAIN, VALIDATION
from data_io.order import RUN_BYTES, Order
from data_io.permutation import mix, permute
from data_io.sources.digests import among, of_bytes
from data_io.sources.source import Source
from data_io.sources.views import View
from data_io.storage import files, spill

DEFAULT_FRACTION = 0.1
_MOST_HELD_OUT = 50_000
# Not the run's seed: runs with different seeds must be scored on the same examples.
_SEED = 0


def shuffled(size: int, count: int) -> np.ndarray:
    """The first `count` numbers of a fixed permutation of range(size)."""
    if not count:
        return np.zeros(0, np.int64)
    return permute(tf.range(count, dtype=tf.int64), size, mix(_SEED, size)).numpy()


def by_content(
    digests: np.ndarray,
    fraction: float,
    labels: np.ndarray | None,
    ranks: np.ndarray | None = None,
) -> np.ndarray:
    """The sorted indexes to hold out: of each class, the share that ranks lowest.

    So an example that is added displaces at most one, and equal examples stay together. Each class
    with two different examples is on both sides. By default the digests are the ranks.
    """
    ranks, chosen = digests if ranks is None else ranks, []
    for members in _classes(labels):
        own = digests[members]
        chosen += _lowest(own, ranks[members], _share(len(own), fraction, len(digests)))
    held = np.flatnonzero(among(digests, np.sort(np.array(chosen, np.uint64))))
    return held if len(held) < len(digests) else held[:0]


def by_group(
    digests: np.ndarray, groups: np.ndarray, fraction: float, labels: np.ndarray | None
) -> np.ndarray:
    """As `by_content`, in whole groups. Each counts for the rarest class that it has."""
    from scipy.sparse import coo_array, csgraph

    # Groups that hold the same example are one.
    names, group = np.unique(groups, return_inverse=True)
    content = np.unique(digests, return_inverse=True)[1] + len(names)
    links = coo_array((np.ones(len(group), bool), (group, content)), (content.max() + 1,) * 2)
    joined = csgraph.connected_components(links, directed=False)[1][: len(names)]
    units = np.unique(joined, return_index=True)[1][joined][group]
    if labels is not None:
        rarity = np.argsort(np.argsort(np.bincount(labels), kind="stable"))[labels]
        np.minimum.at(rarest := np.full(len(names), rarity.max()), units, rarity)
        labels = rarest[units]
    if not len(held := by_content(names[units], fraction, labels)):
        raise UserError(
            f"With --group there are {len(np.unique(units)):,} groups, and no class has two, so "
            "none can be held out. Check that it tells the parts apart, or pass --holdout=0."
        )
    return held


def _lowest(digests: np.ndarray, ranks: np.ndarray, wanted: int) -> list[int]:
    """As many digests as make `wanted` examples with their copies, and never all."""
    size, chosen, taken, common = len(digests), [], 0, {}
    while taken < wanted and len(digests):
        candidates = digests[_places_of_the_lowest(ranks, wanted)]
        is_candidate = among(digests, np.sort(candidates))
        copies: collections.Counter[int] = collections.Counter()
        for part in spill.blocks(len(digests)):
            copies.update(digests[part][is_candidate[part]].tolist())
        for digest in dict.fromkeys(candidates.tolist()):
            if copies[digest] > 2 * wanted:  # Such as blank rows, which would swamp the rest.
                common[digest] = copies[digest]
            elif taken < wanted and taken + copies[digest] < size:
                chosen.append(digest)
                taken += copies[digest]
        if taken < wanted:
            digests, ranks = (spill.without(x, is_candidate) for x in (digests, ranks))
    return chosen or sorted(common, key=lambda digest: (common[digest], digest))[: len(common) > 1]


def _places_of_the_lowest(ranks: np.ndarray, count: int) -> np.ndarray:
    """In rising order of rank."""
    places = np.zeros(0, np.int64)
    for part in spill.blocks(len(ranks)):
        places = np.concatenate([places, part.start + np.arange(len(ranks[part]))])
        places = places[np.argpartition(ranks[places], min(count, len(places)) - 1)[:count]]
    return places[np.argsort(ranks[places])]


def _classes(labels: np.ndarray | None) -> Sequence[np.ndarray | slice]:
    if labels is None:
        return [slice(None)]
    by_class = np.argsort(labels, kind="stable")
    return np.split(by_class, np.flatnonzero(np.diff(labels[by_class])) + 1)


def _share(count: int, fraction: float, of_all: int) -> int:
    fraction = min(fraction, _MOST_HELD_OUT / max(of_all, 1))
    return min(max(1, round(count * fraction)), count - 1) if fraction and count else 0


def choose(size: int, fraction: float, labels: np.ndarray | None) -> np.ndarray:
    """The same shares by position, as the runs of format version 1 have them."""
    if labels is None:
        return np.sort(shuffled(size, _share(size, fraction, size)))
    order = shuffled(size, size)
    groups = (order[members] for members in _classes(labels[order]))
    return np.sort(np.concatenate([one[: _share(len(one), fraction, size)] for one in groups]))


def divide(
    size: int,
    fraction: float,
    labels: np.ndarray | None,
    digests: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """The sorted indexes of each split. There is none to validate on if the data is too small."""
    if digests is None:
        held = choose(size, fraction, labels)
    elif groups is None:
        held = by_content(digests, fraction, labels)
    else:
        held = by_group(digests, groups, fraction, labels)
    kept = np.delete(np.arange(size), held)
    return {TRAIN: kept, VALIDATION: held} if len(held) else {TRAIN: kept}


def split(
    source: Source, fraction: float, held: np.ndarray | None = None
) -> tuple[Source, Source | None]:
    """Views that store only the numbers of the `held` examples, which by default `choose` gives."""
    if held is None:
        which = len(held := choose(len(source), fraction, source.labels()))
    else:
        which = of_bytes(held.astype("<i8").tobytes())
    if not len(held):
        return source, None
    return _Part(source, held, which, inside=False), _Part(source, held, which, inside=True)


def sample(source: Source, count: int) -> Source:
    """Always the same ones."""
    return picked(source, shuffled(len(source), min(count, len(source))))


def picked(source: Source, indexes: np.ndarray) -> Source:
    chosen = np.sort(indexes).astype("<i8")
    return _Part(source, chosen, of_bytes(chosen.tobytes()), inside=True)


class _Part(View):
    """The held-out examples of a source, or all the others."""

    def __init__(self, whole: Source, held: np.ndarray, which: int, *, inside: bool) -> None:
        super().__init__(whole)
        self._held, self._which, self._inside = held, which, inside

    def __len__(self) -> int:
        return len(self._held) if self._inside else len(self.below) - len(self._held)

    def indexes_below(self, indexes: tf.Tensor) -> tf.Tensor:
        if self._inside:
            return tf.gather(self._held, indexes)
        kept_before = self._held - np.arange(len(self._held))
        return indexes + tf.searchsorted(kept_before, indexes, side="right", out_type=tf.int64)

    def fingerprint(self) -> str:
        return files.digest([self.below.fingerprint(), self._which, self._inside])

    def labels(self) -> np.ndarray | None:
        labels = self.below.labels()
        return None if labels is None else self._own(labels)

    def digests(self) -> np.ndarray:
        return self._own(self.below.digests())

    def _own(self, values: np.ndarray) -> np.ndarray:
        if self._inside:
            return values[self._held]
        (is_held := spill.zeros(len(values), bool))[self._held] = True
        return spill.without(values, is_held)

    def order(self, seed: int, run_bytes: int = RUN_BYTES) -> Order:
        if self.below.order(seed, run_bytes).run_length == 1:
            return Order(len(self), seed)
        return Order.for_records(len(self), seed, self.example_bytes, run_bytes)
