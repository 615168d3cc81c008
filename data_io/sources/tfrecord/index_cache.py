"""Indexing other people's TFRecords into the cache: once, and shared among a job's workers."""

import contextlib
import os
from collections.abc import Collection, Mapping, Sequence

from data_io.base import job_workers
from data_io.base.console import progress
from data_io.base.errors import Faults, UserError
from data_io.base.parallel import ordered_map
from data_io.schema import Field
from data_io.sources.tfrecord import schemas
from data_io.sources.tfrecord.index import INDEX_VERSION, SUFFIX, Index, are_small
from data_io.sources.tfrecord.indexing import scan_file
from data_io.storage import cache, files, locks


def index_files(
    paths: Collection[str], fields: Mapping[str, Field], faults: Faults
) -> dict[str, Index]:
    """Returns each file's index, from the cache or by checking its records against `fields`.

    Each index is stored as soon as it is made, so a job that is killed loses little.
    """
    indexer = _Indexer(fields, decode_images=faults.skip)
    # Links to one file share its index.
    targets = {path: os.path.realpath(path) if files.is_local(path) else path for path in paths}
    distinct = list(dict.fromkeys(targets.values()))
    job_workers.do_own_share(distinct, indexer.index_all)
    indexes = indexer.index_all(distinct)
    if are_small(indexes[target] for target in targets.values()):
        indexes = dict(
            zip(distinct, ordered_map(indexer.with_entries, indexes.items()), strict=True)
        )
    return {path: indexes[target] for path, target in targets.items()}


class _Indexer:
    def __init__(self, fields: Mapping[str, Field], decode_images: bool) -> None:
        self._fields = fields
        self._decode_images = decode_images

    def index_all(self, paths: Sequence[str]) -> dict[str, Index]:
        indexes = progress(ordered_map(self._index, paths), "Indexing", len(paths), "files")
        return dict(zip(paths, indexes, strict=True))

    def with_entries(self, path_and_index: tuple[str, Index]) -> Index:
        """Reads the entries into memory, and makes them again if they are damaged."""
        path, index = path_and_index
        try:
            return index.in_memory()
        except UserError:
            return self._scan(path).in_memory()

    def _index(self, path: str) -> Index:
        if index := self._load(path):
            return index
        with locks.locked(cache.entry_path("locks", path)):  # Another job may be at this file.
            return self._load(path) or self._scan(path)

    def _load(self, path: str) -> Index | None:
        with contextlib.suppress(UserError):  # One that is missing or damaged is made again.
            index = Index.load(self._index_path(path))
            if files.exists(cache.mark_used(str(index.entries_path))):
                return index
        return None

    def _scan(self, path: str) -> Index:
        index_path = self._index_path(path)
        text_key = schemas.text_key(self._fields)
        scan_file(path, self._fields, text_key, decode_images=self._decode_images).save(index_path)
        return Index.load(index_path)  # Without its entries, which may be too many to keep.

    def _index_path(self, path: str) -> str:
        fields = {name: vars(field) for name, field in self._fields.items()}
        key = [INDEX_VERSION, cache.READERS_VERSION, files.stamp(path), self._decode_images, fields]
        return cache.entry_path("indexes", key, SUFFIX)
