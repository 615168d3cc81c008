"""Packed data as an entry of the cache."""

import contextlib
from collections.abc import Callable
from typing import Any

from data_io.base import job_workers
from data_io.base.errors import UserError
from data_io.sources.tfrecord import packed
from data_io.sources.tfrecord.source import TFRecordSource
from data_io.storage import cache, files, locks


def open_or_pack(
    kind: str, key: object, write: Callable[[str], None], origin: str
) -> tuple[dict[str, TFRecordSource], dict[str, Any]]:
    """Returns an entry's splits and its manifest. If it is missing or damaged, `write` packs it.

    Args:
        kind: One of `cache.KINDS`.
        key: A JSON value with everything that the entry depends on.
        write: Packs into the folder that it is given, which is new or half packed.
        origin: The data that the entry is made from, for `lockstep cache` to show.
    """
    key = [cache.READERS_VERSION, packed.PACKED_VERSION, key]
    folder = cache.entry_path(kind, key)
    with cache.chief_first_if_remote(), locks.locked(cache.entry_path("locks", key)):
        if packed.is_finished(folder):
            with contextlib.suppress(UserError):
                return packed.open_packed(folder)
            files.remove(folder)
        with job_workers.alone():  # The others wait for the lock.
            write(folder)
        cache.note_origin(folder, origin)
        return packed.open_packed(folder)
