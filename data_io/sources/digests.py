"""Knowing an example by its content: 64 bits that stay the same wherever it is stored.

An example with an image is known by the image's bytes alone, so that neither a new name nor another
label makes it a new one. Any other is known by all of its fields.
"""

import hashlib
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from data_io.schema import IMAGE, Example, Field
from data_io.storage import spill

_ODD = np.uint64(0x9E3779B97F4A7C15)


def of_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def has_image(fields: Mapping[str, Field]) -> bool:
    """A table's column of that name is one among others, and may hold anything."""
    image = fields.get(IMAGE)
    return image is not None and image.dtype == "string" and not (image.shape or image.kind)


def of_chunk(chunk: Example, fields: Mapping[str, Field]) -> np.ndarray:
    """One for each example of a chunk that `Source.scan` gave."""
    if has_image(fields):
        return np.fromiter(map(of_bytes, chunk[IMAGE]), np.uint64)
    total = np.zeros(len(next(iter(chunk.values()))), np.uint64)
    for name in sorted(fields):
        values = chunk[name]
        if None in fields[name].shape or not values.size:
            values = [repr(np.asarray(row).tolist()) for row in values]
        elif values.dtype.kind in "fiu" and values.dtype != np.uint8:  # Wider, it is the same.
            values = values.astype(np.float64 if values.dtype.kind == "f" else np.int64)
        with tf.device("CPU:0"):
            total = total * _ODD + tf.fingerprint(values).numpy().view("<u8")[:, 0]
    return total


def among(digests: np.ndarray, known: np.ndarray) -> np.ndarray:
    """A mask of those that are in `known`, which is sorted."""
    if not len(known):
        return spill.zeros(len(digests), bool)
    return spill.mask(digests, lambda x: known.take(np.searchsorted(known, x), mode="clip") == x)
