"""Random numbers as a pure function of a seed, equal on every device.

Each row of `seeds` gives its own part of a result, so that part is the same in any batch.
"""

import math

import tensorflow as tf

_BEYOND_TWO_SIGMA = math.erfc(math.sqrt(2)) / 2
_FRACTION_BITS = {tf.float16: 10, tf.bfloat16: 7}  # More could round up to 1.


def scramble(bits: tf.Tensor) -> tf.Tensor:
    """MurmurHash3's finaliser. TPUs have no 64-bit arithmetic."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits ^= tf.bitwise.right_shift(bits, tf.constant(shift, tf.uint32))
        bits *= tf.constant(factor, tf.uint32)
    return bits


def keys(seeds: tf.Tensor, salt: tf.Tensor | int) -> tf.Tensor:
    """[n, 1], from [n, 2] seeds. Each use of the same seeds has a `salt` of its own."""
    seeds = tf.cast(seeds, tf.uint32)
    return scramble(scramble(seeds[:, :1] + salt) ^ seeds[:, 1:])


def fold(values: tf.Tensor) -> tf.Tensor:
    """One uint32 that depends on all of a few whole numbers."""
    words = tf.reshape(tf.cast(values, tf.uint32), [-1])
    places = tf.cast(tf.range(1, tf.size(words) + 1), tf.uint32)
    return tf.reduce_sum(scramble(words + scramble(places)))


def bits(keys: tf.Tensor, shape: tf.Tensor, axis: int = 0) -> tf.Tensor:
    """uint32. `axis` is cut into a part for each key, as TimeDistributed and the like fold it."""
    shape, count = tf.cast(shape, tf.int32), tf.shape(keys)[0]
    places = tf.cast(tf.range(tf.reduce_prod(shape) // count), tf.uint32)
    rows = scramble(keys + scramble(places))
    if axis:
        rows = tf.transpose(tf.reshape(rows, [count, tf.reduce_prod(shape[:axis]), -1]), [1, 0, 2])
    return tf.reshape(rows, shape)


def uniform(bits: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """In [0, 1)."""
    kept = _FRACTION_BITS.get(dtype, 24)
    whole = tf.bitwise.right_shift(bits, tf.constant(32 - kept, tf.uint32))
    return tf.cast(tf.cast(whole, tf.float32) / (1 << kept), dtype)


def normal(bits: tf.Tensor, dtype: tf.DType, is_truncated: bool = False) -> tf.Tensor:
    """Truncated means to two standard deviations, as in TensorFlow."""
    tail = _BEYOND_TWO_SIGMA if is_truncated else 2**-24
    return tf.cast(tf.math.ndtri(tail + (1 - 2 * tail) * uniform(bits)), dtype)


def whole_numbers(bits: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Over all of the type's range."""
    if dtype.size <= 4:
        return tf.cast(bits, dtype)
    return tf.cast(tf.bitcast(tf.stack([bits, scramble(~bits)], -1), tf.int64), dtype)


def between(bits: tf.Tensor, least: tf.Tensor, beyond: tf.Tensor) -> tf.Tensor:
    if least.dtype.size > 4:
        return least + whole_numbers(bits, least.dtype) % (beyond - least)
    return least + tf.cast(bits % tf.cast(beyond - least, tf.uint32), least.dtype)


def categories(bits: tf.Tensor, logits: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """[rows, samples], as `bits` is."""
    below = tf.cumsum(tf.nn.softmax(tf.cast(logits, tf.float32)), axis=1)
    return tf.searchsorted(below, uniform(bits) * below[:, -1:], side="right", out_type=dtype)
