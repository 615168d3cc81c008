"""Finding what two sets of examples have in common: copies, near-duplicates and groups."""

import functools
from collections.abc import Collection, Sequence

import numpy as np

from data_io.base import job_workers
from data_io.base.console import progress
from data_io.base.parallel import ordered_map
from data_io.images.perceptual_hash import close_pairs
from data_io.sources import digests, protocols, subsets
from data_io.sources.groups import connected_components
from data_io.sources.source import Source
from data_io.splitting import near_duplicates
from data_io.splitting.columns import is_named_for_groups
from data_io.splitting.inputs import HoldoutInputs
from data_io.storage import cache

_SAMPLE_ROWS = 1000
_LARGEST_ROW_BYTES = 1024
_MIN_EXPECTED_EQUALS = 0.01
_SAME_PHOTO = 16  # A Hamming distance between perceptual hashes.
_MOST_COPIES = 4


def are_duplicates_expected(train: Source, targets: Collection[str]) -> bool:
    """Returns whether new examples, too, would often equal old ones, and so those are no copies.

    That is so if the inputs are a few categories, flags or small counts.
    """
    names = [name for name in train.schema.fields if name not in targets]
    inputs = train.select(names or train.schema.fields)
    fields = inputs.schema.fields.values()
    if any(None in field.shape for field in fields) or inputs.example_bytes > _LARGEST_ROW_BYTES:
        return False
    chunks = [chunk for _, chunk in subsets.sample(inputs, _SAMPLE_ROWS).scan()]
    expected_equals = float(len(train))  # For one new example, if the columns are independent.
    for name in inputs.schema.fields:
        values = np.concatenate([chunk[name] for chunk in chunks])
        for cells in values.reshape(len(values), -1).T:
            shares = np.unique(cells, return_counts=True)[1] / len(cells)
            if 2 * len(shares) > len(cells):  # It is a measurement or a text.
                return False
            expected_equals *= np.sum(shares**2)
    return bool(expected_equals >= _MIN_EXPECTED_EQUALS)


def digests_of_resaved_images(train: Source, scored: Source) -> np.ndarray:
    """Returns the digests of the images in `scored` that are training's, resized or saved again.

    Only loose images are compared, since others would have to be decoded for it.
    """
    hashes = _known_hashes(train, scored)
    if hashes is None:
        return np.zeros(0, np.uint64)
    classes = np.concatenate([_class_names(train), _class_names(scored)])
    first, second, distances = close_pairs(hashes, near_duplicates.SAME_SCENE_DISTANCE).T
    # Where many images look alike, as under a fixed camera, a close one need not be a copy.
    scenes = connected_components(len(hashes), first, second)
    is_distinctive = np.bincount(scenes)[scenes[first]] <= _MOST_COPIES
    is_copy = is_distinctive & (distances <= _SAME_PHOTO) & (classes[first] == classes[second])
    photos = connected_components(len(hashes), first[is_copy], second[is_copy])
    return scored.digests()[np.isin(photos[len(train) :], photos[: len(train)])]


def occurs_in(source: Source, unlisted: Source) -> np.ndarray:
    """Says which examples of `source` are also among those of a source that is too large to list.

    That one is gone through a part at a time. A job's workers share the parts, and each part's
    result is cached.
    """
    parts = protocols.unlisted_parts(unlisted)
    own_digests = source.digests()
    sorted_digests = np.sort(own_digests)
    key = ["shared", source.fingerprint(), len(source), sorted(unlisted.schema.fields)]

    def shared_with(part: str) -> np.ndarray:
        def compare() -> np.ndarray:
            others = parts[part]().digests()
            return np.unique(others[digests.isin_sorted(others, sorted_digests)])

        with job_workers.alone():  # The workers are at different parts.
            return cache.cached_array("digests", [*key, part], compare)

    def shared_with_all(chosen: Sequence[str]) -> np.ndarray:
        found = progress(ordered_map(shared_with, chosen), "Comparing", len(chosen), "files")
        return functools.reduce(np.union1d, found, np.zeros(0, np.uint64))

    job_workers.do_own_share(list(parts), shared_with_all)
    return digests.isin_sorted(own_digests, shared_with_all(list(parts)))


def in_named_groups_of(source: Source, other: Source) -> dict[str, np.ndarray]:
    """For each column of both that is named for groups, says which examples' group `other` has."""
    inputs, other_inputs = (
        HoldoutInputs(np.zeros(0), None, protocols.metadata(each), each) for each in (source, other)
    )
    masks = {}
    for name in filter(is_named_for_groups, inputs.columns):
        if name in other_inputs.columns and not inputs.columns[name].shape:
            keys, is_missing = inputs.group_keys(name)
            masks[name] = np.isin(keys, other_inputs.group_keys(name)[0]) & ~is_missing
    return masks


def is_tied_to(source: Source, other: Source) -> np.ndarray:
    """Says which examples share a named group with one of `other`, or are its near-duplicates."""
    masks = [np.zeros(len(source), bool), *in_named_groups_of(source, other).values()]
    hashes = _known_hashes(source, other)
    if hashes is not None:
        clusters = near_duplicates.find_clusters(hashes, None)
        masks.append(np.isin(clusters[: len(source)], clusters[len(source) :]))
    return np.any(masks, axis=0)


def _known_hashes(*sources: Source) -> np.ndarray | None:
    hashes = [protocols.metadata(source).get(protocols.IMAGE_HASHES) for source in sources]
    known = [each for each in hashes if each is not None]
    return np.concatenate(known) if len(known) == len(sources) else None


def _class_names(source: Source) -> np.ndarray:
    labels = source.labels()
    return np.full(len(source), "") if labels is None else np.array(source.schema.classes)[labels]
