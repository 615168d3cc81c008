"""Finding the examples that are to be scored, and are copies of training examples."""

import math
from collections.abc import Collection

import numpy as np

from data_io.images.perceptual_hash import close_pairs
from data_io.sources import holdout, protocols
from data_io.sources.groups import connected_components
from data_io.sources.source import Source
from data_io.splitting import near_duplicates

_SAMPLE_ROWS = 1000
_POSSIBLE_ROWS_PER_ROW = 100
_LARGEST_CATEGORY_BYTES = 64
_SAME_PHOTO = 16  # A Hamming distance between perceptual hashes.
_MOST_COPIES = 4


def repeats_by_chance(train: Source, targets: Collection[str]) -> bool:
    """Returns whether so few inputs are possible that new examples, too, would equal old ones.

    That is so with a few categories or small counts. Equal examples are then not copies.
    """
    inputs = [name for name in train.schema.fields if name not in targets]
    if not inputs or train.select(inputs).example_bytes > _LARGEST_CATEGORY_BYTES * len(inputs):
        return False
    chunks = [chunk for _, chunk in holdout.sample(train.select(inputs), _SAMPLE_ROWS).scan()]
    distinct_counts = []
    for name in inputs:
        if None in train.schema.fields[name].shape:
            return False
        values = np.concatenate([chunk[name] for chunk in chunks])
        distinct_counts += [len(np.unique(cells)) for cells in values.reshape(len(values), -1).T]
    every_value_repeats = 2 * max(distinct_counts, default=0) <= len(values)
    return every_value_repeats and math.prod(distinct_counts) <= _POSSIBLE_ROWS_PER_ROW * len(train)


def digests_of_resaved_images(train: Source, scored: Source) -> np.ndarray:
    """Returns the digests of the images in `scored` that are training's, resized or saved again.

    Only loose images are compared, since others would have to be decoded for it.
    """
    sources = (train, scored)
    if not all(protocols.IMAGE_HASHES in protocols.metadata(source) for source in sources):
        return np.zeros(0, np.uint64)
    hashes = np.concatenate([protocols.metadata(each)[protocols.IMAGE_HASHES] for each in sources])
    classes = np.concatenate([_class_names(source) for source in sources])
    first, second, distances = close_pairs(hashes, near_duplicates.SAME_SCENE).T
    # Where many images look alike, as under a fixed camera, a close one need not be a copy.
    scenes = connected_components(len(hashes), first, second)
    is_distinctive = np.bincount(scenes)[scenes[first]] <= _MOST_COPIES
    is_copy = is_distinctive & (distances <= _SAME_PHOTO) & (classes[first] == classes[second])
    photos = connected_components(len(hashes), first[is_copy], second[is_copy])
    return scored.digests()[np.isin(photos[len(train) :], photos[: len(train)])]


def _class_names(source: Source) -> np.ndarray:
    labels = source.labels()
    return np.full(len(source), "") if labels is None else np.array(source.schema.classes)[labels]
