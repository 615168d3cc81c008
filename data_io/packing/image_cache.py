"""Loose images as sources. Each is packed into the cache once, however its files move or grow.

A record is known by a key: a digest of its image's bytes, its name and its labels. Those that the
cache lacks are packed as one batch. A source is then just what packing afresh would give, so
nothing about a run depends on what the cache held.
"""

import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from data_io.base.console import progress, say
from data_io.base.errors import Faults, UserError
from data_io.formats.boxes import NOTES
from data_io.formats.listing import Item, Listing
from data_io.packing.conversion import (
    Converted,
    Converter,
    Split,
    extremes_of,
    file_digests,
    in_packing_order,
    pixel_range_of,
    say_notes,
)
from data_io.schema import Schema
from data_io.sources import digests
from data_io.sources.source import Source
from data_io.sources.tfrecord import framing, packed
from data_io.sources.tfrecord.examples import Values
from data_io.sources.tfrecord.index import ORIGINAL_DIGEST
from data_io.sources.tfrecord.picked import Picked
from data_io.sources.tfrecord.source import TFRecordSource
from data_io.storage import cache, files

# Beside a shard, and written after it. Its rows are the records' keys, checksums and notes.
_KEYS = ".keys.npy"
_Shards = dict[str, np.ndarray]  # What that file holds, by the path of its shard.


def open_listing(listing: Listing, faults: Faults) -> dict[str, Source]:
    converter, items = Converter(faults), in_packing_order(listing)
    stamps = {name: _stamps(items[name]) for name in items}
    keys = {name: _keys(items[name], stamps[name]) for name in items}
    extremes = cache.numbers("digests", ["extremes", stamps], lambda: extremes_of(listing.items))
    scale, hints = pixel_range_of(listing, extremes), listing.hints
    splits = {name: converter.listed(listing, items[name], scale) for name in items}
    kind = [cache.READERS, listing.classes, listing.has_boxes, listing.in_fractions, scale]
    kind += [
        hints.box_frame,
        not hints.cross_checks and listing.has_boxes,
        bool(scale and hints.pixel_range),
    ]
    kind += [listing.legend, hints.group] if listing.legend or listing.has_groups else []
    if not files.is_local(files.cache_root()):  # Scattered reads are slow there, so none is shared.
        kind.append([own.tolist() for own in keys.values()])
    pool = files.cache_path("images", kind)
    with files.locked(cache.entry("locks", kind)):
        shards = _shards_of(pool)
        known = np.sort(_table(shards.values())[0])
        new = {name: np.flatnonzero(~digests.among(own, known)) for name, own in keys.items()}
        folder = f"{pool}-{files.digest([keys[name][new[name]].tolist() for name in keys])}"

        @functools.cache
        def begin() -> None:  # Not for bad images alone, which are tried again each time.
            say(f"Packing {sum(map(len, new.values())):,} images into {folder}, once.")
            cache.note_origin(folder, os.path.commonpath([item.path for item in listing.items]))

        for name, split in splits.items():
            records = _keyed_records(split, items[name], keys[name], new[name], begin)
            shards |= _pack(folder, name, split.schema, records, len(new[name]))
    table = _table(shards.values())
    in_use = digests.among(table[0], np.sort(np.hstack([known[:0], *keys.values()])))
    say_notes(table[2:, in_use][:, np.unique(table[0, in_use], return_index=True)[1]].sum(axis=1))
    found = {name: _view(shards, keys[name], split.schema) for name, split in splits.items()}
    views = {name: view for name, view in found.items() if view is not None}
    if not views:
        raise UserError(f"No example is usable. {''.join(faults.found[:1])}")
    are_exact = all(view.fingerprint() == view.below.fingerprint() for view in views.values())
    return {name: view.below if are_exact else view for name, view in views.items()}


def _key(item: Item, image_digest: int) -> int:
    boxes = [box._replace(where="") for box in item.boxes]
    facts = [image_digest, item.name, item.label, boxes, item.declared_size]
    if isinstance(mask := item.mask, str):
        mask = str(files.exists(mask) and digests.of_bytes(files.read_bytes(mask)))
    facts += [mask, item.group] if mask or item.group is not None else []
    return int(files.digest(facts)[:16], 16)


def _stamps(items: Sequence[Item]) -> str:
    return files.digest(
        [
            files.digest([x, _stamp(x.path), isinstance(x.mask, str) and _stamp(x.mask)])
            for x in items
        ]
    )


def _stamp(path: str) -> object:
    return files.exists(path) and files.stamp(path)


def _keys(items: Sequence[Item], stamps: str) -> np.ndarray:
    """The files are read again only if the stamp of one has changed."""
    return cache.numbers(
        "digests",
        stamps,
        lambda: np.fromiter(map(_key, items, file_digests(items).tolist()), np.uint64),
    )


def _table(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.hstack([np.zeros((2 + len(NOTES), 0), np.uint64), *parts])


def _shards_of(pool: str) -> _Shards:
    """Those that are whole and undamaged."""
    home, prefix = os.path.split(pool)
    shards = {}
    for batch in (name for name in files.list_names(home) if name.startswith(prefix)):
        names = files.list_names(folder := os.path.join(home, batch))
        for name in (name for name in names if name + _KEYS in names):
            path = os.path.join(folder, name)
            if (keys := cache.load_numbers(path + _KEYS)) is not None and _is_sound(path, keys):
                shards[path] = keys
    return shards


def _is_sound(path: str, keys: np.ndarray) -> bool:
    """Its records are read through only if the shard has been written to since they last were.

    Reading all images at each start would take too long, and each record's own checksum is also
    compared whenever it is used.
    """

    def record_checksums() -> np.ndarray:
        payloads = (x.payload for x in framing.scan(path, "") if not x.fault)
        return np.fromiter(map(_checksum, payloads), np.uint64)

    try:
        if int(packed.open_shard(path).index.lengths.sum()) != files.stamp(path)[1]:
            return False
    except UserError:  # Its index is missing or damaged.
        return False
    return np.array_equal(_remembered_checksums(path, record_checksums), keys[1])


def _remembered_checksums(shard: str, work_out: Callable[[], np.ndarray]) -> np.ndarray:
    return cache.numbers("digests", ["records", files.stamp(shard)], work_out)


def _checksum(payload: bytes) -> int:
    return int.from_bytes(framing.checksum(payload), "little")


def _keyed_records(
    split: Split,
    items: Sequence[Item],
    keys: np.ndarray,
    indexes: np.ndarray,
    begin: Callable[[], None],
) -> Iterator[tuple[int, Converted]]:
    for index, record in split.records(indexes):
        begin()
        if (key := _key(items[index], record.values[ORIGINAL_DIGEST][0])) != int(keys[index]):
            raise UserError(
                f"{items[index].path} changed while it was read. Run the command again."
            )
        yield key, record


def _pack(
    folder: str, split: str, schema: Schema, keyed: Iterable[tuple[int, Converted]], count: int
) -> _Shards:
    """Packers that cannot lock the cache write the same files, each whole, and delete none."""
    columns, shards = list[tuple[int, ...]](), {}

    def records() -> Iterator[tuple[bytes, Values]]:
        for key, (payload, values, notes) in progress(keyed, f"Packing {split}", count, "examples"):
            columns.append((key, _checksum(payload), *notes))
            yield payload, values

    def keep(path: str) -> None:  # At once, so that a bad image further on wastes none of it.
        shards[path] = np.array(columns, np.uint64).T
        cache.save_numbers(path + _KEYS, shards[path])
        _remembered_checksums(path, lambda: shards[path][1])
        columns.clear()

    packed.write_split(folder, split, schema, records(), count, on_shard=keep)
    return shards


def _view(shards: _Shards, keys: np.ndarray, schema: Schema) -> Picked | None:
    """The records of `keys`, in their order. Those of bad images are not there."""
    wanted = np.sort(keys)
    used = [path for path in sorted(shards) if digests.among(shards[path][0], wanted).any()]
    if not used:
        return None
    for folder in set(map(os.path.dirname, used)):
        cache.mark_used(folder)
    below = TFRecordSource([packed.open_shard(path) for path in used], schema)
    held, checksums, *_ = _table(shards[path] for path in used)
    by_key = np.argsort(held, kind="stable")
    numbers = by_key[np.searchsorted(held[by_key], keys[digests.among(keys, held[by_key])])]

    lengths = np.concatenate([shard.index.lengths for shard in below.shards])[numbers]
    cutter = packed.Cutter(len(keys))
    ends = [nth for nth, length in enumerate(lengths.tolist(), 1) if cutter.ends_shard(length)]
    afresh = (part.astype("<u4") for part in np.split(checksums[numbers], ends) if len(part))
    shard_digests = [hashlib.sha256(part.tobytes()).hexdigest()[:20] for part in afresh]
    return Picked(below, numbers, shard_digests, int(lengths.sum()))
