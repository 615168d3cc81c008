"""A few numbers that stand for some arrays. Unlike a hash, they can be compared up to rounding.

A run keeps fingerprints of what its task's functions return, to notice an edit that changes that.
They give away no example. Stored runs depend on how they are computed.
"""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

Fingerprint = list[list[float]]  # For each array: its norm, then random projections of it.
# By the function that was called, then by the input that it got. A call that failed is left out.
Behaviour = dict[str, dict[str, Fingerprint]]

_PROJECTIONS = 3
_MAX_VALUES = 1 << 18  # Of a larger array, roughly this many are used.
_RELATIVE_TOLERANCE = 1e-4
_MIN_NORM = 1e-3


def fingerprint(arrays: Iterable[Any]) -> Fingerprint:
    return [_project(np.asarray(array)) for array in arrays]


def changed_functions(before: Behaviour, now: Behaviour) -> list[str]:
    """The names of the functions that give other results now, for an input that both have tried."""
    return [name for name in before if name in now and _any_differs(before[name], now[name])]


def _project(array: np.ndarray) -> list[float]:
    stride = 2 * (array.size // (2 * _MAX_VALUES)) + 1  # It is odd, so as to meet every channel.
    values = _compress_range(array.ravel()[::stride])
    generator = np.random.RandomState(0)  # NumPy promises never to change this generator.
    directions = generator.uniform(-1, 1, (_PROJECTIONS, len(values)))
    return [float(np.linalg.norm(values)), *(directions @ values).tolist()]


def _compress_range(values: np.ndarray) -> np.ndarray:
    """Small floats, so that a large value hides no change, and token 1001 differs from 1000."""
    if values.dtype.kind in "OSU":  # Text.
        values = np.array([zlib.crc32(repr(text).encode()) for text in values.tolist()], np.int64)
    if values.dtype.kind in "iu" and values.dtype != np.uint8:  # Ids, and not pixels.
        return np.sin(values.astype(np.int64) % (1 << 31))
    if values.dtype.kind == "c":
        values = np.concatenate([values.real, values.imag])
    return np.nan_to_num(np.arcsinh(values.astype(np.float64)), nan=-100, posinf=99, neginf=-99)


def _any_differs(before: Mapping[str, Fingerprint], now: Mapping[str, Fingerprint]) -> bool:
    return not all(_agree(before[trial], now[trial]) for trial in before.keys() & now.keys())


def _agree(before: Fingerprint, now: Fingerprint) -> bool:
    if len(before) != len(now):
        return False
    for old, new in zip(before, now, strict=True):
        norm = old[0]
        if not np.allclose(old, new, rtol=0, atol=_RELATIVE_TOLERANCE * max(norm, _MIN_NORM)):
            return False
    return True
