"""Random numbers as a pure function of a seed, equal on every device. Stored runs depend on them.

Each row of `seeds` gives its own part of a result, so that part is the same in any batch.
"""

import math

import tensorflow as tf

_TAIL_BEYOND_TWO_SIGMA = math.erfc(math.sqrt(2)) / 2
_FRACTION_BITS = {tf.float16: 10, tf.bfloat16: 7}  # More could round up to 1.
_FLOAT32_FRACTION_BITS = 24


def scramble(bits: tf.Tensor) -> tf.Tensor:
    """MurmurHash3's 32-bit finaliser. TPUs have no 64-bit arithmetic."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits ^= tf.bitwise.right_shift(bits, tf.constant(shift, tf.uint32))
        bits *= tf.constant(factor, tf.uint32)
    return bits


def keys(seeds: tf.Tensor, salt: tf.Tensor | int) -> tf.Tensor:
    """Turns [n, 2] seeds into [n, 1] keys. Each use of the same seeds has a `salt` of its own."""
    seeds = tf.cast(seeds, tf.uint32)
    return scramble(scramble(seeds[:, :1] + salt) ^ seeds[:, 1:])


def hash_to_scalar(values: tf.Tensor) -> tf.Tensor:
    """One uint32 that depends on all of a few integers."""
    words = tf.reshape(tf.cast(values, tf.uint32), [-1])
    indexes = tf.cast(tf.range(1, tf.size(words) + 1), tf.uint32)
    return tf.reduce_sum(scramble(words + scramble(indexes)))


def bits(keys: tf.Tensor, shape: tf.Tensor, batch_axis: int = 0) -> tf.Tensor:
    """Random uint32 of `shape`. `batch_axis` is cut into an equal part for each key."""
    shape = tf.cast(shape, tf.int32)
    key_count = tf.shape(keys)[0]
    indexes = tf.cast(tf.range(tf.reduce_prod(shape) // key_count), tf.uint32)
    rows = scramble(keys + scramble(indexes))
    if batch_axis:
        leading_size = tf.reduce_prod(shape[:batch_axis])
        rows = tf.transpose(tf.reshape(rows, [key_count, leading_size, -1]), [1, 0, 2])
    return tf.reshape(rows, shape)


def uniform(bits: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Uniform in [0, 1)."""
    bit_count = _FRACTION_BITS.get(dtype, _FLOAT32_FRACTION_BITS)
    numerator = tf.bitwise.right_shift(bits, tf.constant(32 - bit_count, tf.uint32))
    return tf.cast(tf.cast(numerator, tf.float32) / (1 << bit_count), dtype)


def normal(bits: tf.Tensor, dtype: tf.DType, is_truncated: bool = False) -> tf.Tensor:
    """Standard normal. A truncated one ends at two standard deviations, as TensorFlow's does."""
    tail = _TAIL_BEYOND_TWO_SIGMA if is_truncated else 2**-_FLOAT32_FRACTION_BITS
    return tf.cast(tf.math.ndtri(tail + (1 - 2 * tail) * uniform(bits)), dtype)


def integers(bits: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Uniform over all of the type's range."""
    if dtype.size <= 4:
        return tf.cast(bits, dtype)
    return tf.cast(tf.bitcast(tf.stack([bits, scramble(~bits)], -1), tf.int64), dtype)


def integers_in_range(bits: tf.Tensor, minval: tf.Tensor, maxval: tf.Tensor) -> tf.Tensor:
    """Uniform in [minval, maxval)."""
    if minval.dtype.size > 4:
        return minval + integers(bits, minval.dtype) % (maxval - minval)
    return minval + tf.cast(bits % tf.cast(maxval - minval, tf.uint32), minval.dtype)


def categorical(bits: tf.Tensor, logits: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Class indexes, drawn by each row of `logits`. `bits` and the result are [rows, samples]."""
    cumulative = tf.cumsum(tf.nn.softmax(tf.cast(logits, tf.float32)), axis=1)
    thresholds = uniform(bits) * cumulative[:, -1:]
    return tf.searchsorted(cumulative, thresholds, side="right", out_type=dtype)
