"""Perceptual hashes (pHash), which differ in few bits between two photos of the same thing.

A hash is the signs of a thumbnail's cosine transform, so exposure and size hardly change it. It
does not survive a large shift or a turn.
"""

from collections.abc import Iterator

import numpy as np
from PIL import Image

THUMBNAIL_SIDE = 16
WORDS = THUMBNAIL_SIDE**2 // 64  # A hash is this many uint64.

_FREQUENCY, _PIXEL = np.indices((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
# With whole numbers the transform is exact, so every machine gets the same hash.
_COSINES = np.round(1024 * np.cos(np.pi * _FREQUENCY * (_PIXEL + 0.5) / THUMBNAIL_SIDE))
_BITS_IN_BYTE = np.array([byte.bit_count() for byte in range(256)], np.uint8)
_BITS_IN_UINT16 = np.add.outer(_BITS_IN_BYTE, _BITS_IN_BYTE).ravel()
_MIN_BITS_SET = 64  # A blank or striped image has fewer, and its hash tells nothing apart.
_NEIGHBOURS_COMPARED = 4


def hash_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Returns a row of `WORDS` uint64 for each grey thumbnail of whole numbers."""
    is_positive = (_COSINES @ thumbnails @ _COSINES.T) > 0
    return np.packbits(is_positive.reshape(len(thumbnails), -1), axis=1).view("<u8")


def hash_image(image: Image.Image) -> np.ndarray:
    """Returns the hash of one image."""
    size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    grey = image.getchannel("L") if image.mode == "LAB" else image.convert("L")
    thumbnail = grey.resize(size, Image.Resampling.BOX, reducing_gap=3)
    return hash_thumbnails(np.asarray(thumbnail)[None])[0]


def close_pairs(hashes: np.ndarray, max_distance: int) -> np.ndarray:
    """Returns a row (index, other index, Hamming distance) for pairs of hashes that are close.

    To take n log n time, it sorts the hashes by each of their bytes in turn and those that follow,
    and compares only neighbours. So it may miss a pair, more often the further apart that is.
    """
    pairs = [np.zeros((0, 3), np.int32)]
    for order in _sorted_orders(hashes):
        in_order = hashes[order]
        distances = np.full((_NEIGHBOURS_COMPARED, len(order)), max_distance + 1, np.int16)
        for offset, row in enumerate(distances, 1):
            row[:-offset] = count_bits(in_order[offset:] ^ in_order[:-offset])
        # One partner for each hash in each pass keeps clusters connected, and bounds the memory.
        least = distances.min(axis=0)
        close = np.flatnonzero(least <= max_distance)
        partners = close + 1 + distances[:, close].argmin(axis=0)
        pairs.append(np.stack([order[close], order[partners], least[close]], 1, dtype=np.int32))
    return np.concatenate(pairs)


def _sorted_orders(hashes: np.ndarray) -> Iterator[np.ndarray]:
    informative = np.flatnonzero(count_bits(hashes) >= _MIN_BITS_SET)
    hash_bytes = hashes[informative].view(np.uint8)
    byte_count = hash_bytes.shape[1]
    for first in range(byte_count):
        key_bytes = hash_bytes.take(range(first, first + 8), axis=1, mode="wrap")
        yield informative[np.argsort(key_bytes.view(">u8")[:, 0], kind="stable")]


def count_bits(hashes: np.ndarray) -> np.ndarray:
    """Returns how many bits are set in each hash."""
    # For such short rows, einsum is much faster than `sum`.
    return np.einsum("ij->i", _BITS_IN_UINT16.take(hashes.view(np.uint16)), dtype=np.int16)
