"""A few numbers that stand for some arrays. Unlike a hash, they can be compared up to rounding."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

Fingerprint = list[list[float]]  # For each array: its norm, then random projections of it.
# By what was called, then by what it was called with. A call that failed is left out.
Behaviour = dict[str, dict[str, Fingerprint]]
_PROJECTIONS, _MOST_VALUES = 3, 1 << 18
_TOLERANCE, _LEAST_NORM = 1e-4, 1e-3


def of(arrays: Iterable[Any]) -> Fingerprint:
    return [_of_array(np.asarray(array)) for array in arrays]


def _of_array(array: np.ndarray) -> list[float]:
    stride = 2 * (array.size // (2 * _MOST_VALUES)) + 1  # Odd, to meet every channel.
    values = _on_one_scale(array.ravel()[::stride])
    # NumPy promises never to change this generator.
    directions = np.random.RandomState(0).uniform(-1, 1, (_PROJECTIONS, len(values)))
    return [float(np.linalg.norm(values)), *(directions @ values).tolist()]


def _on_one_scale(values: np.ndarray) -> np.ndarray:
    """So that a large value hides no change to a small one, and token 1001 differs from 1000."""
    if values.dtype.kind in "OSU":
        values = np.array([zlib.crc32(repr(text).encode()) for text in values.tolist()], np.int64)
    if values.dtype.kind in "iu" and values.dtype != np.uint8:
        return np.sin(values.astype(np.int64) % (1 << 31))
    if values.dtype.kind == "c":
        values = np.concatenate([values.real, values.imag])
    return np.nan_to_num(np.arcsinh(values.astype(np.float64)), nan=-100, posinf=99, neginf=-99)


def differing(before: Behaviour, now: Behaviour) -> list[str]:
    """What gives other results now, for some input that both have tried."""
    return [
        name for name in before if name in now and not _agree_where_known(before[name], now[name])
    ]


def _agree_where_known(before: Mapping[str, Fingerprint], now: Mapping[str, Fingerprint]) -> bool:
    return all(_agree(before[trial], now[trial]) for trial in before.keys() & now.keys())


def _agree(before: Fingerprint, now: Fingerprint) -> bool:
    if len(before) != len(now):
        return False
    return all(
        np.allclose(first, second, rtol=0, atol=_TOLERANCE * max(first[0], _LEAST_NORM))
        for first, second in zip(before, now, strict=True)
    )
