"""Arrays with a value for each example, of which there may be more than memory holds.

A large one is backed by a nameless file, so the system can page it out. The functions here work
through it in blocks, and never make a second one in memory.
"""

import tempfile
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
import numpy.typing as npt

from data_io.storage import files

BLOCK = 1 << 18  # Values.


def zeros(count: int, dtype: npt.DTypeLike) -> np.ndarray:
    if count <= BLOCK:
        return np.zeros(count, dtype)
    with tempfile.TemporaryFile(dir=files.room_on_disk()) as file:
        # Written out, since a full disk would otherwise end the process as it touched the map.
        file.writelines(np.zeros(len(range(count)[part]), dtype).data for part in blocks(count))
        return np.asarray(np.memmap(file, dtype, "r+"))


def blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + BLOCK) for start in range(0, count, BLOCK))


def mask(values: np.ndarray, test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    found = zeros(len(values), bool)
    for part in blocks(len(values)):
        found[part] = test(values[part])
    return found


def without(values: np.ndarray, is_unwanted: np.ndarray) -> np.ndarray:
    kept, done = zeros(len(values) - int(np.count_nonzero(is_unwanted)), values.dtype), 0
    for part in blocks(len(values)):
        own = values[part][~is_unwanted[part]]
        kept[done : (done := done + len(own))] = own
    return kept


def joined(*arrays: np.ndarray) -> np.ndarray:
    return np.concatenate(arrays, out=zeros(sum(map(len, arrays)), arrays[0].dtype))


def distinct(*arrays: np.ndarray) -> np.ndarray:
    """Sorted."""
    (values := joined(*arrays)).sort()
    repeats = zeros(len(values), bool)
    np.equal(values[1:], values[:-1], out=repeats[1:])
    return without(values, repeats)


def load(file: IO[bytes]) -> np.ndarray:
    """What `np.save` wrote. Raises ValueError if it is damaged."""
    np.lib.format.read_magic(file)
    shape, is_transposed, dtype = np.lib.format.read_array_header_1_0(file)
    values = zeros(int(np.prod(shape)), dtype)
    for part in blocks(len(values)):
        values[part] = np.frombuffer(file.read(values[part].nbytes), dtype, len(values[part]))
    return values.reshape(shape, order="F" if is_transposed else "C")
