"""Arrays with a value for each example, of which there may be more than memory holds.

A large array is backed by a nameless file, so that the system can page it out. The functions here
work through such arrays in blocks, and never make a second one in memory.
"""

import tempfile
from collections.abc import Iterator
from typing import IO

import numpy as np
import numpy.typing as npt

from data_io.storage import cache_folder

BLOCK_SIZE = 1 << 18  # In values.


def zeros(count: int, dtype: npt.DTypeLike) -> np.ndarray:
    """Returns a vector of zeros, which is backed by a file if it is longer than one block."""
    if count <= BLOCK_SIZE:
        return np.zeros(count, dtype)
    with tempfile.TemporaryFile(dir=cache_folder.spill_folder()) as file:
        # With a sparse file, a full disk would kill the process when it touched the map.
        for start in range(0, count, BLOCK_SIZE):
            file.write(np.zeros(min(BLOCK_SIZE, count - start), dtype).data)
        return np.asarray(np.memmap(file, dtype, "r+"))


def blocks(count: int) -> Iterator[slice]:
    """Returns the slices that cut a vector of length `count` into blocks."""
    return (slice(start, start + BLOCK_SIZE) for start in range(0, count, BLOCK_SIZE))


def without(values: np.ndarray, is_unwanted: np.ndarray) -> np.ndarray:
    """Returns `values[~is_unwanted]`."""
    result = zeros(len(values) - int(np.count_nonzero(is_unwanted)), values.dtype)
    start = 0
    for block in blocks(len(values)):
        wanted = values[block][~is_unwanted[block]]
        result[start : start + len(wanted)] = wanted
        start += len(wanted)
    return result


def concatenate(*arrays: np.ndarray) -> np.ndarray:
    """Joins vectors end to end."""
    result = zeros(sum(map(len, arrays)), arrays[0].dtype)
    return np.concatenate(arrays, out=result)


def distinct(*arrays: np.ndarray) -> np.ndarray:
    """Returns the distinct values of all the vectors, sorted."""
    values = concatenate(*arrays)
    values.sort()
    is_repeat = zeros(len(values), bool)
    np.equal(values[1:], values[:-1], out=is_repeat[1:])
    return without(values, is_repeat)


def load(file: IO[bytes]) -> np.ndarray:
    """Reads an array that `np.save` wrote.

    Raises:
        ValueError: If the file is damaged.
    """
    np.lib.format.read_magic(file)
    shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    values = zeros(int(np.prod(shape)), dtype)
    for block in blocks(len(values)):
        target = values[block]
        target[:] = np.frombuffer(file.read(target.nbytes), dtype, len(target))
    return values.reshape(shape, order="F" if is_fortran_order else "C")
