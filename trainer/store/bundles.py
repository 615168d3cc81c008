"""TensorFlow's checksummed bundles of named tensors, written and read a piece at a time.

A bundle is an index and some data files. Each data file is a *piece*: it holds at most
`PIECE_BYTES`, and is written on its own, by any worker. A tensor that is larger than that, or that
is sharded between workers, is stored as blocks. The pieces' indexes are merged last.
"""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from data_io.storage import files
from data_io.storage.failures import tf_storage_errors

_TENSOR_ALIGNMENT = 64
PIECE_BYTES = 128 << 20
INDEX = ".index"
_ONLY_DATA_FILE = ".data-00000-of-00001"
# Each piece has a tensor of JSON with this prefix, which lists the piece's blocks.
_BLOCK_LIST = "blocks/"


class Region(NamedTuple):
    """A block of a tensor."""

    whole_shape: tuple[int, ...]
    start: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Region":
        return cls(tuple(shape), (0,) * len(shape), tuple(shape))

    @property
    def is_whole(self) -> bool:
        return self.size == self.whole_shape

    def narrowed(self, axis: int, start: int, stop: int) -> "Region":
        """The part of this block from `start` to `stop` along an axis of the whole tensor."""
        starts, sizes = list(self.start), list(self.size)
        starts[axis] = max(start, self.start[axis])
        sizes[axis] = max(0, min(stop, self.start[axis] + self.size[axis]) - starts[axis])
        return Region(self.whole_shape, tuple(starts), tuple(sizes))

    def overlap(self, other: "Region") -> "Region":
        region = self
        for axis, (start, size) in enumerate(zip(other.start, other.size, strict=True)):
            region = region.narrowed(axis, start, start + size)
        return region

    def within(self, outer: "Region") -> tuple[slice, ...]:
        """The index of this block in an array that holds `outer`."""
        offsets = np.subtract(self.start, outer.start).tolist()
        return tuple(slice(at, at + size) for at, size in zip(offsets, self.size, strict=True))

    def blocks(self, item_bytes: int) -> Iterator["Region"]:
        """Cuts it into blocks of at most `PIECE_BYTES`."""
        if math.prod(self.size) * item_bytes <= PIECE_BYTES:
            yield self
            return
        axis = next(axis for axis, size in enumerate(self.size) if size > 1)
        step = max(1, PIECE_BYTES // (math.prod(self.size[axis + 1 :]) * item_bytes))
        for start in range(self.start[axis], self.start[axis] + self.size[axis], step):
            yield from self.narrowed(axis, start, start + step).blocks(item_bytes)

    def slice_spec(self) -> str:
        """As TensorFlow's ops for saving and restoring name it."""
        if self.is_whole:
            return ""
        extents = (f"{start},{size}" for start, size in zip(self.start, self.size, strict=True))
        return " ".join([*map(str, self.whole_shape), ":".join(extents)])


class Block(NamedTuple):
    name: str
    region: Region
    values: np.ndarray


Piece = list[Block]
# From a tensor's name and shape to the region of it that is wanted, or None.
Selection = Callable[[str, tuple[int, ...]], Region | None]


def data_file(prefix: str, number: int, count: int) -> str:
    return f"{prefix}.data-{number:05d}-of-{count:05d}"


def cut_into_pieces(values: Mapping[str, np.ndarray], regions: Mapping[str, Region]) -> list[Piece]:
    """Copies nothing. `regions` say where those values lie that are not a whole tensor."""
    pieces: list[Piece] = []
    free_bytes = 0
    for name, array in values.items():
        region = regions.get(name) or Region.whole(array.shape)
        for block in region.blocks(array.itemsize):
            if 0 in block.size and not block.is_whole:
                continue
            block_values = np.asarray(array[block.within(region)])
            if not pieces or block_values.nbytes > free_bytes:
                pieces.append([])
                free_bytes = PIECE_BYTES
            pieces[-1].append(Block(name, block, block_values))
            free_bytes -= block_values.nbytes
    return pieces


def write_piece(
    prefix: str, number: int, count: int, piece: Piece, first: Mapping[str, str]
) -> bytes:
    """Stores one data file, whole or not at all, and returns its part of the index.

    Args:
        prefix: That of the bundle's files.
        number: Which of the bundle's pieces this is.
        count: How many it has.
        piece: The values.
        first: Tensors of text, by name, with which the file is to start.
    """
    parts = [[name, region] for name, region, _ in piece if not region.is_whole]
    texts = {**first, f"{_BLOCK_LIST}{number}": json.dumps(parts)}
    with files.scratch_prefix(os.path.dirname(prefix)) as scratch_prefix:
        scratch = f"{scratch_prefix}piece"
        with tf_storage_errors(prefix), tf.device("CPU:0"):
            tf.raw_ops.SaveV2(
                prefix=scratch,
                tensor_names=[*texts, *(block.name for block in piece)],
                shape_and_slices=[""] * len(texts) + [block.region.slice_spec() for block in piece],
                tensors=[
                    *map(tf.constant, texts.values()),
                    *(tf.constant(b.values) for b in piece),
                ],
            )
        index = files.read_bytes(scratch + INDEX)
        files.remove(scratch + INDEX)
        files.publish(scratch + _ONLY_DATA_FILE, data_file(prefix, number, count))
    return index


def write_index(prefix: str, indexes: Sequence[bytes]) -> None:
    """Merges what `write_piece` returned for every piece, in their order, and stores that."""
    with files.scratch_folder() as folder:
        pieces = [os.path.join(folder, str(number)) for number in range(len(indexes))]
        for piece, index in zip(pieces, indexes, strict=True):
            for suffix, content in ((INDEX, index), (_ONLY_DATA_FILE, b"")):  # The op renames both.
                with files.open_binary(piece + suffix, "wb") as file:
                    file.write(content)
        merged = os.path.join(folder, "merged")
        with tf_storage_errors(merged), tf.device("CPU:0"):
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=pieces, destination_prefix=merged, delete_old_dirs=False
            )
        files.write_atomically(prefix + INDEX, files.read_bytes(merged + INDEX))


def read(prefix: str, select: Selection) -> dict[str, np.ndarray]:
    """Reads a local bundle block by block, which checks every checksum, and keeps what is selected.

    Raises:
        tf.errors.OpError: If the bundle is damaged.
    """
    reader = tf.compat.v1.train.NewCheckpointReader(prefix)
    shapes = reader.get_variable_to_shape_map()
    blocks: dict[str, list[Region]] = {}
    for list_name in [name for name in shapes if name.startswith(_BLOCK_LIST)]:
        del shapes[list_name]
        for name, region in json.loads(reader.get_tensor(list_name)):
            blocks.setdefault(name, []).append(Region(*map(tuple, region)))

    dtypes = reader.get_variable_to_dtype_map()
    kept = {}
    for name, shape in shapes.items():
        wanted = select(name, tuple(shape))
        if name in blocks:
            values = _read_blocks(prefix, name, dtypes[name], blocks[name], wanted)
        else:
            values = reader.get_tensor(name)
            if wanted and not wanted.is_whole:
                values = values[wanted.within(Region.whole(shape))].copy()
        if wanted:
            kept[name] = values
    return kept


def _read_blocks(
    prefix: str, name: str, dtype: tf.DType, blocks: Iterable[Region], wanted: Region | None
) -> np.ndarray:
    result = _empty_for_tensorflow(wanted.size if wanted else (0,), dtype)
    missing_count = result.size
    for block in blocks:
        with tf.device("CPU:0"):
            (values,) = tf.raw_ops.RestoreV2(
                prefix=prefix,
                tensor_names=[name],
                shape_and_slices=[block.slice_spec()],
                dtypes=[dtype],
            )
        if wanted and math.prod((overlap := block.overlap(wanted)).size):
            result[overlap.within(wanted)] = np.asarray(values)[overlap.within(block)]
            missing_count -= math.prod(overlap.size)
    if missing_count:
        raise tf.errors.DataLossError(None, None, f"Some blocks of {name} are missing.")
    return result


def _empty_for_tensorflow(shape: tuple[int, ...], dtype: tf.DType) -> np.ndarray:
    """Returns an array that is aligned as a tensor must be, so that `assign` need not copy it."""
    size = math.prod(shape) * dtype.size
    spacious = np.empty(size + _TENSOR_ALIGNMENT, np.uint8)
    start = -spacious.ctypes.data % _TENSOR_ALIGNMENT
    return spacious[start : start + size].view(dtype.as_numpy_dtype).reshape(shape)


def assign(variable: tf.Variable, values: np.ndarray) -> None:
    """A variable on a CPU shares a large array's memory, until its first update copies it."""
    can_share = (
        isinstance(variable, tf.Variable)
        and np.asarray(values).nbytes > PIECE_BYTES
        and values.dtype.kind in "fi"
        and values.flags.c_contiguous
        and values.ctypes.data % _TENSOR_ALIGNMENT == 0
    )
    variable.assign(
        tf.experimental.dlpack.from_dlpack(values.__dlpack__()) if can_share else values
    )
