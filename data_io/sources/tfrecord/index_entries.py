"""The part of an index that has an entry for each record.

On disk it is a TFRecord file of blocks, which all have one size. So the block with any record's
entry can be found by arithmetic, and be read and checked as any record is: on the host, or by
TensorFlow's own ops on a pod.
"""

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.sources.tfrecord import framing
from data_io.storage import files

ENTRY = np.dtype(
    [
        ("offset", "<i8"),  # Where the record starts, in the uncompressed stream.
        ("length", "<i4"),  # With its framing.
        ("number", "<u4"),  # In the file, counting the bad records too.
        ("label", "<i4"),  # Its place in `Index.stored_labels`.
        ("digest", "<u8"),  # Of its image, before `pack` changed it.
    ]
)
ENTRIES_PER_BLOCK = 128
BLOCK_BYTES = ENTRIES_PER_BLOCK * ENTRY.itemsize + framing.FRAMING_BYTES


def save(path: str, entries: np.ndarray) -> None:
    with files.staged(path) as scratch, files.open_binary(scratch, "wb") as file:
        for start in range(0, len(entries), ENTRIES_PER_BLOCK):
            block = entries[start : start + ENTRIES_PER_BLOCK].tobytes()
            file.write(framing.frame(block.ljust(BLOCK_BYTES - framing.FRAMING_BYTES, b"\0")))


def load(path: str, places: np.ndarray) -> np.ndarray:
    """Returns the entries at these places. Blocks that touch are read in one request.

    Raises:
        UserError: If one of their blocks is missing or damaged.
    """
    blocks, block_of_place = np.unique(places // ENTRIES_PER_BLOCK, return_inverse=True)
    payloads = []
    for neighbours in np.split(blocks, np.flatnonzero(np.diff(blocks) > 1) + 1):
        if len(neighbours):
            payloads += _read_blocks(path, int(neighbours[0]), len(neighbours))
    entries = np.frombuffer(b"".join(payloads), ENTRY)
    return entries[block_of_place * ENTRIES_PER_BLOCK + places % ENTRIES_PER_BLOCK]


def offsets_and_lengths(blocks: tf.Tensor, places: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Reads two fields of some entries, in a graph. `places` count through all of the `blocks`."""
    words = tf.reshape(tf.io.decode_raw(blocks, tf.int32), [-1, ENTRY.itemsize // 4])
    entries = tf.gather(words, places)
    return tf.bitcast(entries[:, :2], tf.int64), entries[:, 2]


def unreadable(path: str, cause: object) -> UserError:
    return UserError(
        f"The index {path} is unreadable ({cause}). Pack again, or delete it from the cache."
    )


def _read_blocks(path: str, first: int, count: int) -> list[bytes]:
    try:
        records = list(framing.records_in(path, first * BLOCK_BYTES, count * BLOCK_BYTES))
    except FileNotFoundError:
        raise unreadable(path, "it is missing") from None
    if fault := next((record.fault for record in records if record.fault), None):
        raise unreadable(path, fault)
    if len(records) != count:
        raise unreadable(path, "it is cut short")
    return [record.payload for record in records]
