"""Loose images as sources. Each image is packed into the cache once, wherever its file moves.

A record is known by its *key*: a digest of its image's bytes, its name and its labels. Records that
were made in the same way share a *pool* in the cache. Those that the pool lacks are packed together
into a new folder of it. Each split is then a selection from the pool that equals what packing
afresh would give, down to its fingerprint, so nothing about a run depends on what the cache held.
"""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from data_io.base import json_values
from data_io.base.console import progress, say
from data_io.base.errors import Faults, UserError
from data_io.formats.boxes import NOTES
from data_io.formats.listing import Item, Listing
from data_io.hints import PixelRange
from data_io.images import perceptual_hash
from data_io.packing import listings
from data_io.packing.conversion import ConvertedRecord, ImageOptions, SplitToPack
from data_io.schema import Schema
from data_io.sources import groups
from data_io.sources.digests import digest_bytes, isin_sorted
from data_io.sources.source import Source
from data_io.sources.tfrecord import framing, packed
from data_io.sources.tfrecord.examples import Values
from data_io.sources.tfrecord.indexing import ORIGINAL_DIGEST
from data_io.sources.tfrecord.selection import SelectedRecords
from data_io.sources.tfrecord.source import TFRecordSource
from data_io.storage import cache, cache_folder, files, locks

# Beside each shard, and written after it, is its key table: a column of uint64 for each record.
_KEY_TABLE_SUFFIX = ".keys.npy"
_KEY_ROW = 0
_CHECKSUM_ROW = 1
_HASH_ROWS = slice(2, 2 + perceptual_hash.WORDS)
_FIRST_NOTE_ROW = _HASH_ROWS.stop  # From here on, a count for each of the notes about boxes.

_KeyTables = dict[str, np.ndarray]  # By the path of the shard.


def open_listing(listing: Listing, faults: Faults) -> dict[str, Source]:
    """Packs whichever images the cache lacks, and returns a source for each split.

    Raises:
        UserError: If no image is usable, a bad one may not be skipped, or one changes meanwhile.
    """
    items = listings.in_packing_order(listing)
    stamps = {name: listings.digest_of_stamps(items[name]) for name in items}
    keys = {name: _cached_keys(items[name], stamps[name]) for name in items}
    extremes = cache.cached_array(
        "digests",
        ["extremes", cache.READERS_VERSION, stamps],
        lambda: listings.pixel_extremes(listing.items),
    )
    pixel_range = listings.choose_pixel_range(listing, extremes)
    splits = {
        name: listings.split_from_listing(listing, items[name], pixel_range, ImageOptions(), faults)
        for name in items
    }
    key_tables = _fill_pool(_pool_key(listing, pixel_range, keys), listing, splits, items, keys)
    table = _join_tables(key_tables.values())
    _say_box_notes(table, keys.values())

    selections = {}
    for name, split in splits.items():
        selection = _select_records(key_tables, keys[name], split.schema)
        if selection is not None:
            selections[name] = selection
    if not selections:
        raise UserError(f"No example is usable. {''.join(faults.descriptions[:1])}")
    # If the shards hold exactly these records, they can be read directly.
    is_exact = all(view.fingerprint() == view.below.fingerprint() for view in selections.values())
    return {
        name: groups.with_metadata(
            view.below if is_exact else view, _metadata(listing, items[name], keys[name], table)
        )
        for name, view in selections.items()
    }


def _metadata(
    listing: Listing, items: Sequence[Item], keys: np.ndarray, key_table: np.ndarray
) -> dict[str, np.ndarray]:
    is_good, columns = _look_up(keys, key_table)
    hashes = np.ascontiguousarray(key_table[_HASH_ROWS, columns].T)
    return listings.metadata(listing, list(itertools.compress(items, is_good)), hashes)


# The keys of records and of pools.


def _record_key(item: Item, image_digest: int) -> int:
    boxes = [box._replace(where="") for box in item.boxes]
    facts = [image_digest, item.name, item.label, boxes, item.declared_size]
    mask = item.mask
    if isinstance(mask, str):  # It is a path, and the file's content is what counts.
        mask = str(files.exists(mask) and digest_bytes(files.read_bytes(mask)))
    if mask or item.group is not None:
        facts += [mask, item.group]
    return int(json_values.json_digest(facts)[:16], 16)


def _cached_keys(items: Sequence[Item], digest_of_stamps: str) -> np.ndarray:
    """Returns each item's key. The files are read again only if the stamp of one has changed."""

    def compute_keys() -> np.ndarray:
        image_digests = listings.file_digests(items).tolist()
        return np.fromiter(map(_record_key, items, image_digests), np.uint64)

    return cache.cached_array("digests", digest_of_stamps, compute_keys)


def _pool_key(
    listing: Listing, pixel_range: PixelRange | None, keys: Mapping[str, np.ndarray]
) -> list[object]:
    """Returns all that decides what a record holds, other than the record's own key."""
    hints = listing.hints
    has_unchecked_boxes = not hints.cross_checks and listing.has_boxes
    has_users_pixel_range = bool(pixel_range and hints.pixel_range)
    pool_key: list[object] = [
        cache.READERS_VERSION,
        listing.classes,
        listing.has_boxes,
        listing.in_fractions,
        pixel_range,
        hints.box_frame,
        has_unchecked_boxes,
        has_users_pixel_range,
        hints.checks_all_pixels,
    ]
    if listing.mask_palette or listing.has_groups:
        pool_key += [listing.mask_palette, hints.group]
    if not files.is_local(cache_folder.cache_root()):
        # Scattered reads are slow in a bucket, so there each data set has a pool of its own.
        pool_key.append([split_keys.tolist() for split_keys in keys.values()])
    return pool_key


# Finding what a pool holds, and adding to it.


def _fill_pool(
    pool_key: list[object],
    listing: Listing,
    splits: Mapping[str, SplitToPack],
    items: Mapping[str, Sequence[Item]],
    keys: Mapping[str, np.ndarray],
) -> _KeyTables:
    """Packs the records that the pool lacks, and returns the key tables of all of its shards."""
    pool = cache_folder.cache_path("images", pool_key)
    with cache.chief_first_if_remote(), locks.locked(cache.entry_path("locks", pool_key)):
        key_tables = _load_key_tables(pool)
        cached_keys = np.sort(_join_tables(key_tables.values())[_KEY_ROW])
        missing = {name: np.flatnonzero(~isin_sorted(keys[name], cached_keys)) for name in keys}
        missing_keys = [keys[name][missing[name]].tolist() for name in keys]
        folder = f"{pool}-{json_values.json_digest(missing_keys)}"

        @functools.cache
        def announce_once() -> None:  # Not for bad images alone, which are tried again each time.
            say(f"Packing {sum(map(len, missing.values())):,} images into {folder}, once.")
            cache.note_origin(folder, os.path.commonpath([item.path for item in listing.items]))

        def keyed_records(name: str) -> Iterator[tuple[int, ConvertedRecord]]:
            for index, record in splits[name].records(missing[name]):
                announce_once()
                item = items[name][index]
                key = _record_key(item, record.values[ORIGINAL_DIGEST][0])
                if key != int(keys[name][index]):
                    raise UserError(
                        f"{item.path} changed while it was read. Run the command again."
                    )
                yield key, record

        for name, split in splits.items():
            records = keyed_records(name)
            key_tables |= _write_shards(folder, name, split.schema, records, len(missing[name]))
    return key_tables


def _write_shards(
    folder: str,
    split: str,
    schema: Schema,
    keyed_records: Iterable[tuple[int, ConvertedRecord]],
    count: int,
) -> _KeyTables:
    """Writes records as shards, each with its key table.

    Packers that cannot lock the cache all write the same files, each whole, and delete none.
    """
    key_tables = {}
    columns: list[tuple[int, ...]] = []  # Of the shard that is being written.

    def records() -> Iterator[tuple[bytes, Values]]:
        for key, record in progress(keyed_records, f"Packing {split}", count, "examples"):
            columns.append(
                (
                    key,
                    framing.checksum_number(record.payload),
                    *record.perceptual_hash,
                    *record.note_counts,
                )
            )
            yield record.payload, record.values

    def save_key_table(path: str) -> None:  # At once, so a bad image further on wastes no shard.
        table = np.array(columns, np.uint64).T
        cache.save_array(path + _KEY_TABLE_SUFFIX, table)
        _cached_checksums(path, lambda: table[_CHECKSUM_ROW])
        key_tables[path] = table
        columns.clear()

    packed.write_split(folder, split, schema, records(), count, on_shard=save_key_table)
    return key_tables


def _load_key_tables(pool: str) -> _KeyTables:
    """Returns the key table of each of the pool's shards that is whole and undamaged."""
    parent, prefix = os.path.split(pool)
    key_tables = {}
    for folder_name in files.list_names(parent):
        if not folder_name.startswith(prefix):
            continue
        folder = os.path.join(parent, folder_name)
        names = files.list_names(folder)
        shard_names = [name for name in names if name + _KEY_TABLE_SUFFIX in names]
        for name in shard_names:
            path = os.path.join(folder, name)
            table = cache.load_array(path + _KEY_TABLE_SUFFIX)
            if table is not None and _is_undamaged(path, table):
                key_tables[path] = table
    return key_tables


def _is_undamaged(shard_path: str, key_table: np.ndarray) -> bool:
    """Compares a shard with its index and its key table.

    Its records are read through only if the shard has been written to since they last were. Reading
    all images at each start would take too long, and each record's own checksum is also compared
    whenever the record is used.
    """

    def read_checksums() -> np.ndarray:
        records = framing.scan(shard_path, compression="")
        checksums = (framing.checksum_number(each.payload) for each in records if not each.fault)
        return np.fromiter(checksums, np.uint64)

    try:
        indexed_bytes = packed.open_shard(shard_path).index.in_memory().total_bytes
    except UserError:  # Its index is missing or damaged.
        return False
    if indexed_bytes != files.stamp(shard_path).size:
        return False
    return np.array_equal(_cached_checksums(shard_path, read_checksums), key_table[_CHECKSUM_ROW])


def _cached_checksums(shard_path: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    return cache.cached_array("digests", ["records", files.stamp(shard_path)], compute)


def _join_tables(key_tables: Iterable[np.ndarray]) -> np.ndarray:
    no_records = np.zeros((_FIRST_NOTE_ROW + len(NOTES), 0), np.uint64)
    return np.hstack([no_records, *key_tables])


# Using a pool.


def _say_box_notes(key_table: np.ndarray, keys_by_split: Iterable[np.ndarray]) -> None:
    """Prints the notes about the records in use, as packing afresh would."""
    keys_in_use = np.unique(np.hstack([np.zeros(0, np.uint64), *keys_by_split]))
    _, columns = _look_up(keys_in_use, key_table)
    listings.say_box_notes(key_table[_FIRST_NOTE_ROW:, columns].sum(axis=1))


def _select_records(
    key_tables: _KeyTables, keys: np.ndarray, schema: Schema
) -> SelectedRecords | None:
    """Returns the records of `keys`, in that order, or None if all of the images were bad."""
    sorted_keys = np.sort(keys)
    paths = [
        path
        for path in sorted(key_tables)
        if isin_sorted(key_tables[path][_KEY_ROW], sorted_keys).any()
    ]
    if not paths:
        return None
    for folder in set(map(os.path.dirname, paths)):
        cache.mark_used(folder)
    source = TFRecordSource([packed.open_shard(path) for path in paths], schema)

    table = _join_tables(key_tables[path] for path in paths)
    _, indexes = _look_up(keys, table)

    lengths = np.concatenate([each.index.entries_at()["length"] for each in source.shards])[indexes]
    shard_digests = packed.digests_of_fresh_shards(
        lengths, table[_CHECKSUM_ROW][indexes], len(keys)
    )
    return SelectedRecords(source, indexes, shard_digests, int(lengths.sum()))


def _look_up(keys: np.ndarray, key_table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns which keys have a record, as a bad image has none, and those records' columns."""
    columns_by_key = np.argsort(key_table[_KEY_ROW], kind="stable")
    cached_keys = key_table[_KEY_ROW][columns_by_key]
    is_good = isin_sorted(keys, cached_keys)
    return is_good, columns_by_key[np.searchsorted(cached_keys, keys[is_good])]
