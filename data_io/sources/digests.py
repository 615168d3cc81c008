"""Digests: 64 bits that stand for an example's content, wherever the example is stored.

An example with an image is known by the image's bytes alone, so that neither a new name nor another
label makes it a new example. Any other example is known by all of its fields.
"""

import hashlib
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from data_io.schema import IMAGE, Example, Field
from data_io.storage import spill

_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def digest_bytes(content: bytes) -> int:
    """Returns the first 64 bits of the content's SHA-256."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def has_image(fields: Mapping[str, Field]) -> bool:
    """Returns whether each example is one encoded image, with fields that describe it.

    A table's column called `image` does not count. It is one among others, and may hold anything.
    """
    image = fields.get(IMAGE)
    return image is not None and image.dtype == "string" and not (image.shape or image.kind)


def digest_chunk(chunk: Example, fields: Mapping[str, Field]) -> np.ndarray:
    """Returns the digest of each example in a chunk from `Source.scan`."""
    if has_image(fields):
        return np.fromiter(map(digest_bytes, chunk[IMAGE]), np.uint64)
    example_count = len(next(iter(chunk.values())))
    combined = np.zeros(example_count, np.uint64)
    for name in sorted(fields):
        values = chunk[name]
        if None in fields[name].shape or not values.size:
            values = [repr(np.asarray(row).tolist()) for row in values]
        elif values.dtype.kind in "fiu" and values.dtype != np.uint8:
            # A number has the same digest however wide its dtype is.
            values = values.astype(np.float64 if values.dtype.kind == "f" else np.int64)
        with tf.device("CPU:0"):
            field_digests = tf.fingerprint(values).numpy().view("<u8")[:, 0]
        combined = combined * _ODD_MULTIPLIER + field_digests
    return combined


def isin_sorted(digests: np.ndarray, sorted_digests: np.ndarray) -> np.ndarray:
    """Returns a mask of the `digests` that are in `sorted_digests`, using bounded memory."""
    is_present = spill.zeros(len(digests), bool)
    if len(sorted_digests):
        for block in spill.blocks(len(digests)):
            places = np.searchsorted(sorted_digests, digests[block])
            is_present[block] = sorted_digests.take(places, mode="clip") == digests[block]
    return is_present
