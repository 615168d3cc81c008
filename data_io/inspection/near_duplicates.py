"""Finding images that show the same thing without being equal, as two photos of one part do."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from data_io.base.console import progress
from data_io.base.errors import BadExample
from data_io.base.parallel import ordered_map
from data_io.base.splits import TRAIN, VALIDATION
from data_io.images import image_files
from data_io.schema import IMAGE
from data_io.sources import digests, holdout, protocols
from data_io.sources.source import Source

_MAX_IMAGES_PER_SPLIT = 10_000  # Every pair is compared.
_THUMBNAIL_SIDE = 32
_SHADING_SIDE = 6
_MIN_SIMILARITY = 0.9
_ROWS_PER_BLOCK = 1024


class _Images(NamedTuple):
    """A sample of a split, with a descriptor and a digest for each image."""

    source: Source
    descriptors: np.ndarray
    digests: np.ndarray


def find_near_duplicates(splits: Mapping[str, Source]) -> list[dict[str, Any]]:
    """Finds the images that look like a training image, and could be evaluated on.

    Those are the images of the other splits, and of train itself if validation will be held out of
    it. Exact copies do not count, and nor do training images of one group.

    Returns:
        For each such image, its "split", its "id", and the id of the training image it is "like".
    """
    if TRAIN not in splits or not digests.has_image(splits[TRAIN].schema.fields):
        return []
    samples = {name: holdout.sample(split, _MAX_IMAGES_PER_SPLIT) for name, split in splits.items()}
    train = _describe_images(samples[TRAIN])
    near_duplicates = []
    for name, source in samples.items():
        if name == TRAIN and VALIDATION not in splits:
            pairs = _similar_pairs(train, train, protocols.group_numbers(source))
        elif name != TRAIN and IMAGE in source.schema.fields:
            pairs = _similar_pairs(_describe_images(source), train, groups=None)
        else:
            continue
        near_duplicates += [{"split": name, "id": image, "like": like} for image, like in pairs]
    return near_duplicates


def _similar_pairs(
    images: _Images, train: _Images, groups: np.ndarray | None
) -> Iterator[tuple[str, str]]:
    """Yields the name of each image that is like one in `train`, with that of the most alike."""
    for start in range(0, len(images.source), _ROWS_PER_BLOCK):
        block = slice(start, start + _ROWS_PER_BLOCK)
        similarity = images.descriptors[block] @ train.descriptors.T
        similarity[images.digests[block, None] == train.digests] = 0
        if groups is not None:
            similarity[groups[block, None] == groups] = 0
        rows = np.flatnonzero(similarity.max(axis=1) > _MIN_SIMILARITY)
        if len(rows):
            names = images.source.names(rows + start)
            nearest_names = train.source.names(similarity[rows].argmax(axis=1))
            yield from zip(names, nearest_names, strict=True)


def _describe_images(source: Source) -> _Images:
    contents = (example[IMAGE] for example in source.select([IMAGE]).examples())
    descriptors = ordered_map(_descriptor, contents)
    rows = list(progress(descriptors, "Comparing images", len(source), "images"))
    return _Images(source, np.array(rows, np.float32), source.digests())


def _descriptor(content: bytes) -> np.ndarray:
    """Returns a thumbnail's detail as a unit vector, without its exposure and its shading."""
    with contextlib.suppress(BadExample, OSError):  # `describe.verify` reports a bad image.
        image = image_files.open_header(content)
        image.draft("L", (2 * _THUMBNAIL_SIDE, 2 * _THUMBNAIL_SIDE))
        grey = ImageOps.exif_transpose(image).convert("F")
        thumbnail = grey.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BOX)
        shading = thumbnail.resize((_SHADING_SIDE, _SHADING_SIDE)).resize(thumbnail.size)
        detail = np.asarray(thumbnail) - np.asarray(shading)
        return detail.ravel() / (np.linalg.norm(detail) + 1)
    return np.zeros(_THUMBNAIL_SIDE * _THUMBNAIL_SIDE)
