"""A set of the global batch's examples, as a bit for each. The sum of such sets is their union.

It can thus travel with the metrics, and needs no exchange between replicas of its own.
"""

import math

import numpy as np
import tensorflow as tf

_BITS_PER_FLOAT = 16  # So that float32 holds every sum exactly.


def float_count(global_batch_size: int) -> int:
    """The length of the vector that `encode` returns."""
    return math.ceil(global_batch_size / _BITS_PER_FLOAT)


def encode(positions: tf.Tensor, is_member: tf.Tensor, global_batch_size: int) -> tf.Tensor:
    """Takes the positions of some of a step's examples, and which of them are in the set."""
    offsets = tf.math.floormod(positions, global_batch_size)
    bit_values = tf.gather(
        np.exp2(np.arange(_BITS_PER_FLOAT, dtype=np.float32)), offsets % _BITS_PER_FLOAT
    )
    return tf.math.unsorted_segment_sum(
        tf.where(is_member, bit_values, 0.0),
        offsets // _BITS_PER_FLOAT,
        float_count(global_batch_size),
    )


def decode(floats: np.ndarray) -> np.ndarray:
    """Returns the offsets of the set's examples within the global batch."""
    bits = np.rint(floats).astype(np.int64)[:, None] >> np.arange(_BITS_PER_FLOAT)
    return np.flatnonzero(bits & 1)
