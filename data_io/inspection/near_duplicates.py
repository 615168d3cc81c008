"""Listing the near-duplicate images that could lie on both sides of a split."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from data_io.base.splits import TRAIN, VALIDATION
from data_io.images.perceptual_hash import close_pairs
from data_io.sources import protocols
from data_io.sources.source import Source
from data_io.splitting import near_duplicates


def find_near_duplicates(splits: Mapping[str, Source]) -> list[dict[str, Any]]:
    """Finds the images that look like a training image, and could be evaluated on.

    Those are the images of the other splits, and of train itself if validation will be held out of
    it. Exact copies do not count, and nor do training images of one group.

    Returns:
        For each such image, its "split", its "id", and the id of the training image it is "like".
    """
    if TRAIN not in splits:
        return []
    train = splits[TRAIN]
    pairs = []
    for name, source in splits.items():
        if name == TRAIN and VALIDATION in splits:
            continue
        indexes, train_indexes = _pairs(source, train)
        if len(indexes):
            names = zip(source.names(indexes), train.names(train_indexes), strict=True)
            pairs += [{"split": name, "id": image, "like": like} for image, like in names]
    return pairs


def _pairs(source: Source, train: Source) -> np.ndarray:
    """Returns two rows: the indexes of such images in `source`, and of their likes in `train`."""
    sources = [train] if source is train else [train, source]
    hashes = [near_duplicates.image_hashes(each) for each in sources]
    if any(each is None for each in hashes):
        return np.zeros((2, 0), np.int64)
    pairs = close_pairs(np.concatenate(hashes), near_duplicates.SAME_SCENE_DISTANCE)  # type: ignore[arg-type]
    pairs = pairs[np.argsort(pairs[:, 2], kind="stable"), :2]
    # Each pair in both directions, the closest first. Indexes count through all the `sources`.
    images = pairs.ravel()
    matches = pairs[:, ::-1].ravel()

    group_or_digest = protocols.group_numbers(train) if source is train else None
    if group_or_digest is None:
        group_or_digest = np.concatenate([each.digests() for each in sources])
    source_start = len(group_or_digest) - len(source)
    is_listed = (images >= source_start) & (matches < len(train))
    is_listed &= group_or_digest[images] != group_or_digest[matches]
    # This finds each image's first pair, which is its closest.
    indexes, closest = np.unique(images[is_listed], return_index=True)
    return np.stack([indexes - source_start, matches[is_listed][closest]])
