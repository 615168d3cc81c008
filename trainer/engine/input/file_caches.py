"""Where `Dataset.cache(filename)` writes while Lockstep runs a user's `input_fn`.

tf.data refuses a cache that a killed run left half written, or that two readers write at once. And
one that was written for one shard would be read for another. So each dataset writes its own.
"""

import contextlib
import os
import weakref
from collections.abc import Callable

import tensorflow as tf

from data_io.storage import cache_folder, files

_removals: list[Callable[[], object]] = []


def private_cache(cache: Callable[[str], tf.data.Dataset], filename: str) -> tf.data.Dataset:
    """Calls `cache` with a file in a scratch folder, unless `filename` is a whole cache already."""
    if files.exists(f"{filename}.index"):
        return cache(filename)
    parent = os.path.dirname(files.absolute(filename))
    is_usable = files.is_local(parent) and files.is_folder(parent)
    stack = contextlib.ExitStack()
    folder = stack.enter_context(
        files.scratch_folder(parent if is_usable else cache_folder.spill_folder())
    )
    dataset = cache(os.path.join(folder, "cache"))
    _removals.append(weakref.finalize(dataset, stack.close))
    return dataset


def remove_all() -> None:
    """Call it at the end of a job, since the command exits without collecting its datasets."""
    while _removals:
        _removals.pop()()
