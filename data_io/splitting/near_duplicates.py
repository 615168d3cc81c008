"""Finding images that show the same thing without being equal, as two photos of one part do."""

import contextlib
import itertools
import math
from collections.abc import Iterator

import numpy as np

from data_io.base.console import progress
from data_io.base.errors import BadExample
from data_io.base.parallel import ordered_map
from data_io.images import image_files, perceptual_hash
from data_io.images.perceptual_hash import THUMBNAIL_SIDE, WORDS
from data_io.schema import Field
from data_io.sources import digests, protocols, subsets
from data_io.sources.groups import connected_components
from data_io.sources.source import Source
from data_io.storage import cache

# Hamming distances, of 256 bits. Unrelated images are about 128 apart.
SAME_SCENE_DISTANCE = 60
_DISTANCES = (SAME_SCENE_DISTANCE, 48, 36, 24, 12, 4, -1)  # At -1, each image stands alone.
_MAX_PHOTOS_OF_ONE_THING = 20
_INTACT_SHARE = 0.9  # Of a video, so much stays linked at the stricter distance.
# A sample of this many times sqrt(n) images has a few pairs if a twentieth of all have a partner.
_SAMPLE_FACTOR = 10


def find_clusters(hashes: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """Returns a number for each image, which its near-duplicates share.

    Look-alikes, such as all the trousers of a catalogue, also link up into clusters. So a cluster
    is broken up at a stricter distance if it is over half of a class, or if it is large and loose.
    A burst of photos is not loose, since all are close to any one of them. Nor are the frames of a
    video, since they still link up at the stricter distance.
    """
    count = len(hashes)
    class_sizes = count if labels is None else np.bincount(labels)[labels]
    first, second, distances = perceptual_hash.close_pairs(hashes, SAME_SCENE_DISTANCE).T
    clusters = connected_components(count, first, second)
    # Every array below has an entry for each image, which describes that image's cluster.
    is_broken_up = np.ones(count, bool)
    for distance, stricter in itertools.pairwise(_DISTANCES):
        is_close = distances <= stricter
        subclusters = connected_components(count, first[is_close], second[is_close])
        sizes = _size_of_own_cluster(clusters)
        any_member = _greatest_in_cluster(np.arange(count), clusters)
        is_near_it = perceptual_hash.count_bits(hashes ^ hashes[any_member]) <= distance
        is_burst = 2 * np.bincount(clusters, is_near_it)[clusters] > sizes
        largest_subcluster = _greatest_in_cluster(_size_of_own_cluster(subclusters), clusters)
        is_video = largest_subcluster >= _INTACT_SHARE * sizes
        is_loose = (sizes > _MAX_PHOTOS_OF_ONE_THING) & ~is_burst & ~is_video
        is_over_half_a_class = 2 * sizes > _greatest_in_cluster(class_sizes, clusters)
        is_broken_up &= is_loose | is_over_half_a_class  # A cluster that is kept once stays.

        # Adding `count` keeps the subclusters' numbers apart from those of the clusters that stay.
        numbers = np.where(is_broken_up, count + subclusters, clusters)
        _, clusters = np.unique(numbers, return_inverse=True)  # Renumbers them from 0.
    return clusters


def _size_of_own_cluster(clusters: np.ndarray) -> np.ndarray:
    return np.bincount(clusters)[clusters]


def _greatest_in_cluster(values: np.ndarray | int, clusters: np.ndarray) -> np.ndarray:
    greatest = np.zeros(len(clusters), np.int64)
    np.maximum.at(greatest, clusters, values)
    return greatest[clusters]


def image_hashes(source: Source) -> np.ndarray | None:
    """Returns the perceptual hash of each example's image, or None if there are no images."""
    known = protocols.metadata(source).get(protocols.IMAGE_HASHES)
    names = [name for name, field in source.schema.fields.items() if _holds_images(name, field)]
    if known is not None or not names:
        return known
    images = source.select(names[:1])

    def compute() -> np.ndarray:
        hashes = progress(_decode_and_hash(images), "Comparing images", len(images), "images")
        return np.array(list(hashes), np.uint64).reshape(-1, WORDS)

    key = ["perceptual", images.fingerprint(), len(images), names[0]]
    return cache.cached_array("digests", key, compute)


def hashes_worth_comparing(source: Source) -> np.ndarray | None:
    """Does as `image_hashes`, but decodes all images only if a sample has near-duplicates.

    Loose images need no decoding, since they were hashed as they were packed.
    """
    if protocols.IMAGE_HASHES not in protocols.metadata(source):
        hashes = image_hashes(subsets.sample(source, _SAMPLE_FACTOR * math.isqrt(len(source))))
        if hashes is None or not len(perceptual_hash.close_pairs(hashes, SAME_SCENE_DISTANCE)):
            return None
    return image_hashes(source)


def hash_image_file(content: bytes) -> np.ndarray:
    """Returns the perceptual hash of an encoded image, or zeros if it is damaged."""
    with contextlib.suppress(BadExample, OSError):  # Whatever uses the image reports the fault.
        image = image_files.open_header(content)
        image.draft("L", (4 * THUMBNAIL_SIDE, 4 * THUMBNAIL_SIDE))
        return perceptual_hash.hash_image(image)
    return np.zeros(WORDS, np.uint64)


def _holds_images(name: str, field: Field) -> bool:
    if field.dtype == "string":
        return field.kind == "image" or digests.has_image({name: field})
    sides = [side for side in field.shape if side and side >= THUMBNAIL_SIDE]
    return len(sides) == 2 and len(field.shape) <= 3 and None not in field.shape


def _decode_and_hash(images: Source) -> Iterator[np.ndarray]:
    for _, chunk in images.scan():
        (values,) = chunk.values()
        if values.dtype == object:
            yield from ordered_map(hash_image_file, values)
        else:
            yield from perceptual_hash.hash_thumbnails(_thumbnails(values))


def _thumbnails(pixels: np.ndarray) -> np.ndarray:
    """Returns grey thumbnails from 0 to 255, of images of any range whose channels may be first."""
    if pixels.ndim == 4:
        channel_axis = 1 + int(np.argmin(pixels.shape[1:]))  # The shortest, first or last.
        pixels = pixels.sum(axis=channel_axis, dtype=np.float64)
    _, height, width = pixels.shape
    small = _pooling_weights(height) @ (pixels @ _pooling_weights(width).T)
    small -= small.min(axis=(1, 2), keepdims=True)
    return np.round(255 * small / np.maximum(small.max(axis=(1, 2), keepdims=True), 1e-30))


def _pooling_weights(side: int) -> np.ndarray:
    """Returns how much each pixel along a side overlaps each pixel of a thumbnail."""
    cell_edges = side * np.arange(THUMBNAIL_SIDE + 1.0)[:, None]
    pixel_starts = THUMBNAIL_SIDE * np.arange(side)
    return np.diff(np.clip(cell_edges - pixel_starts, 0, THUMBNAIL_SIDE), axis=0)
