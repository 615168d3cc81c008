"""Seeded hashes and permutations, in graph ops and constant memory.

Lockstep has its own because stored runs depend on every bit of them, whatever TensorFlow's version,
and because `tf.random.experimental.index_shuffle` is not a permutation for sizes such as 65,537.
"""

import math

import tensorflow as tf

_FEISTEL_ROUNDS = 6
_KEY_MULTIPLIER = 0xD1342543DE82EF95
# The constants of SplitMix64.
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_SHIFTS_AND_MULTIPLIERS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_FINAL_SHIFT = 31


def hash_pair(key: tf.Tensor | int, value: tf.Tensor | int) -> tf.Tensor:
    """Returns a uint64 hash of the pair. Unlike with `key + value`, (0, 1) differs from (1, 0)."""
    key = _uint64(key) if isinstance(key, int) else tf.cast(key, tf.uint64)
    value = _uint64(value) if isinstance(value, int) else tf.cast(value, tf.uint64)
    bits = key * _uint64(_KEY_MULTIPLIER) + (value + _uint64(1)) * _uint64(_GOLDEN_GAMMA)
    for shift, multiplier in _SHIFTS_AND_MULTIPLIERS:
        bits = _xor_shift(bits, shift) * _uint64(multiplier)
    return _xor_shift(bits, _FINAL_SHIFT)


def to_range(hashed: tf.Tensor, size: tf.Tensor | int) -> tf.Tensor:
    """Reduces a hash to an int64 in [0, size)."""
    return tf.cast(hashed % _uint64(size), tf.int64)


def permute(indexes: tf.Tensor, size: tf.Tensor | int, keys: tf.Tensor) -> tf.Tensor:
    """Returns where each index lands in a permutation of range(size), without building it.

    Args:
        indexes: An int64 vector of numbers below `size`.
        size: The size of the permutation: one for all, or one for each index.
        keys: The hash that selects the permutation: one for all, or one for each index.
    """
    # A Feistel network shuffles the cells of a near-square grid. The few cells past `size` are
    # shuffled again until they land inside, which keeps the mapping one-to-one.
    if tf.is_tensor(size):
        columns = tf.cast(tf.math.ceil(tf.sqrt(tf.cast(size, tf.float64))), tf.int64)
    else:
        columns = math.isqrt(size - 1) + 1
    rows = -(-size // columns)

    def shuffle_grid(cells: tf.Tensor) -> tf.Tensor:
        row = cells // columns
        column = cells % columns
        for round_number in range(0, _FEISTEL_ROUNDS, 2):
            row_hash = hash_pair(keys, column * _FEISTEL_ROUNDS + round_number)
            row = (row + to_range(row_hash, rows)) % rows
            column_hash = hash_pair(keys, row * _FEISTEL_ROUNDS + round_number + 1)
            column = (column + to_range(column_hash, columns)) % columns
        return row * columns + column

    def any_pending(cells: tf.Tensor, is_pending: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any(is_pending)

    def shuffle_pending(cells: tf.Tensor, is_pending: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        moved = tf.ensure_shape(tf.where(is_pending, shuffle_grid(cells), cells), cells.shape)
        return moved, moved >= size

    all_pending = tf.ones_like(indexes, tf.bool)
    permuted, _ = tf.while_loop(any_pending, shuffle_pending, (indexes, all_pending))
    return permuted


def _uint64(value: tf.Tensor | int) -> tf.Tensor:
    return tf.cast(value, tf.uint64) if tf.is_tensor(value) else tf.constant(value, tf.uint64)


def _xor_shift(bits: tf.Tensor, shift: int) -> tf.Tensor:
    return tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, _uint64(shift)))
