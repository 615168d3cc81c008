"""Packed data: shards, an index beside each, and a manifest that is written last."""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from data_io.base.errors import BadExample, UserError
from data_io.base.limits import MAX_RECORD_BYTES
from data_io.base.splits import TEST, TRAIN, VALIDATION
from data_io.schema import Schema
from data_io.sources.tfrecord import examples, framing
from data_io.sources.tfrecord.index import Index, IndexBuilder, Shard
from data_io.sources.tfrecord.source import SHARD_BYTES, TFRecordSource
from data_io.storage import files

PACKED_VERSION = 2  # Written only for what it adds: `pixel_range`, `legend` and tables.
MANIFEST = "manifest.json"
_UNFINISHED = "PACKING-UNFINISHED"
_OUR_FILE = re.compile(rf"({TRAIN}|{VALIDATION}|{TEST})-\d{{5}}\.(tfrecord|npz)")
_INDEXES = "index"


def is_packed(folder: str) -> bool:
    if files.exists(os.path.join(folder, _UNFINISHED)):
        raise UserError(f"Packing into {folder} did not finish. Run `lockstep pack` again.")
    return is_finished(folder)


def is_finished(folder: str) -> bool:
    return {MANIFEST, _INDEXES, _UNFINISHED} & set(files.list_names(folder)) == {MANIFEST, _INDEXES}


def open_packed(folder: str) -> tuple[dict[str, TFRecordSource], dict[str, Any]]:
    """Each split's source, and the manifest."""
    manifest = files.read_versioned(path := os.path.join(folder, MANIFEST), PACKED_VERSION)
    sources, present = {}, set(files.list_names(folder))
    with files.interpreting(path):
        for split, entry in manifest["splits"].items():
            for name in sorted(set(entry["shards"]) - present):
                missing = os.path.join(folder, name)
                raise UserError(f"The shard {missing} is missing. Restore it, or pack again.")
            shards = [open_shard(os.path.join(folder, name)) for name in entry["shards"]]
            sources[split] = TFRecordSource(shards, Schema.from_json(entry["schema"]))
    return sources, manifest


def open_shard(path: str) -> Shard:
    return Shard(path, Index.load(_index_path(path)))


def _index_path(shard: str) -> str:
    folder, name = os.path.split(shard)
    return os.path.join(folder, _INDEXES, name.replace(".tfrecord", ".npz"))


def require_free(folder: str) -> None:
    """Only a folder that is new, empty or half packed may be packed into."""
    present = [name for name in files.list_names(folder) if not name.startswith(".")]
    if MANIFEST in present and _UNFINISHED in present:
        files.read_versioned(os.path.join(folder, MANIFEST), PACKED_VERSION)
    if present and _UNFINISHED not in present:
        raise UserError(f"{folder} is not empty. Choose a new folder, or delete this one.")


@contextlib.contextmanager
def packing_into(folder: str) -> Iterator[dict[str, Any]]:
    """Yields the manifest to fill. Until the block ends, the folder is unfinished."""
    require_free(folder)
    marker = os.path.join(folder, _UNFINISHED)
    files.write_atomically(marker, "Run `lockstep pack` again to finish.\n")
    for place in (folder, os.path.join(folder, _INDEXES)):
        files.remove_partial(place)
        for name in filter(_OUR_FILE.fullmatch, files.list_names(place)):
            files.remove(os.path.join(place, name))
    manifest: dict[str, Any] = {"splits": {}}
    yield manifest
    schemas = (Schema.from_json(split["schema"]) for split in manifest["splits"].values())
    is_new = any(x.pixel_range or x.legend or x.is_table for x in schemas)
    files.write_versioned(os.path.join(folder, MANIFEST), PACKED_VERSION if is_new else 1, manifest)
    files.remove(marker)


def to_record(values: examples.Values) -> tuple[bytes, examples.Values]:
    payload = examples.serialize(values)
    if len(payload) > MAX_RECORD_BYTES:
        raise BadExample(f"it takes {len(payload):,} bytes, over the limit of {MAX_RECORD_BYTES:,}")
    return payload, values


@dataclasses.dataclass
class Cutter:
    """Decides, record by record, where a split's shards end."""

    most_records: int
    shard_bytes: tuple[int, int] = SHARD_BYTES
    count: int = 0
    total_bytes: int = 0
    offset: int = 0  # Of the next record, in its shard.

    def ends_shard(self, length: int) -> bool:
        smallest, largest = self.shard_bytes
        self.count, self.total_bytes = self.count + 1, self.total_bytes + length
        size = self.offset + length
        # Share out what is expected to remain, so that the last shard is no runt.
        remaining = size + (self.most_records - self.count) * self.total_bytes / self.count
        shards_left = -(-remaining // (0.95 * largest))
        is_full = shards_left > 1 and size >= max(smallest, remaining / shards_left)
        self.offset = 0 if is_full else size
        return is_full


def write_split(
    folder: str,
    split: str,
    schema: Schema,
    records: Iterable[tuple[bytes, examples.Values]],
    most_records: int,
    shard_bytes: tuple[int, int] = SHARD_BYTES,
    on_shard: Callable[[str], None] = lambda path: None,
) -> Mapping[str, Any]:
    """Writes records to shards, and returns the split's entry for the manifest."""
    stream, cutter = iter(records), Cutter(most_records, shard_bytes)
    names: list[str] = []
    for first in stream:
        names.append(f"{split}-{len(names):05d}.tfrecord")
        path, index = os.path.join(folder, names[-1]), IndexBuilder(schema.fields)
        with files.staged(path) as scratch, files.open_binary(scratch, "wb") as file:
            for number, (payload, values) in enumerate(itertools.chain([first], stream), 1):
                file.write(framed := framing.frame(payload))
                index.add(framing.Record(number, cutter.offset, payload), values)
                if cutter.ends_shard(len(framed)):
                    break
        index.build().save(_index_path(path))
        on_shard(path)
    return {"examples": cutter.count, "shards": names, "schema": schema.to_json()}
