"""Naming the file and the record at fault when an input pipeline fails."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.order import Order
from data_io.sources.source import Source
from data_io.storage.failures import naming_failed_files

# How far the pipeline may have read beyond the examples that the steps were due to take.
_WINDOWS_READ_AHEAD = 3
_EXAMPLES_READ_AHEAD = 20_000  # More than its buffers hold, beyond those windows.


@contextlib.contextmanager
def naming_bad_examples(
    *sources: Source | None,
    train: Source | None = None,
    order: Order | None = None,
    positions_in_flight: Callable[[], range] = lambda: range(0),
) -> Iterator[None]:
    """Looks for the example that caused an input error, since TensorFlow's errors name no file.

    Args:
        *sources: Data that is read whole, such as the validation data. All of it is searched.
        train: The training data. It is searched first, and only where it was being read.
        order: The order in which `train` is read.
        positions_in_flight: Gives the positions in `order` that were due when the error came.

    Raises:
        UserError: If a bad example is found, or if the training input came to an end.
    """
    try:
        with naming_failed_files():
            yield
    except tf.errors.OpError as error:
        if "infinite number of elements" in error.message:
            raise UserError(
                "The training input ended. It must not be empty, and an `input_fn` that wraps the "
                "standard one must leave it endless: TRAIN_STEPS ends the run."
            ) from error
        if "Iterator" not in error.message:
            raise
        if train is not None and order:
            _require_sound_examples(train, _indexes_being_read(order, positions_in_flight()))
        for source in filter(None, sources):
            _require_sound_examples(source, indexes=None)
        raise


def _indexes_being_read(order: Order, positions: range) -> np.ndarray:
    # A small set is read whole into memory, so any of its records may be the cause.
    read_ahead = _WINDOWS_READ_AHEAD * order.window + _EXAMPLES_READ_AHEAD
    count = min(len(positions) + read_ahead, 2 * order.size)
    indexes = order.indexes(tf.range(positions.start, positions.start + count, dtype=tf.int64))
    return np.unique(indexes)


def _require_sound_examples(source: Source, indexes: np.ndarray | None) -> None:
    source.check()
    fault = next(iter(source.faults(indexes)), None)
    if fault is not None:
        raise UserError(
            f"{fault}. Restore the file and run the same command to carry on, or start a new run "
            "with --skip_bad."
        )
