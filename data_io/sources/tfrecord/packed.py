"""Packed data: a folder of shards, an index for each, and a manifest that is written last."""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from data_io.base import job_workers
from data_io.base.errors import BadExample, UserError
from data_io.base.limits import MAX_RECORD_BYTES
from data_io.base.parallel import ordered_map
from data_io.base.splits import TEST, TRAIN, VALIDATION
from data_io.schema import Schema
from data_io.sources.tfrecord import examples, framing
from data_io.sources.tfrecord.index import SUFFIX, Index, Shard
from data_io.sources.tfrecord.indexing import IndexBuilder
from data_io.sources.tfrecord.source import SHARD_BYTES, TFRecordSource
from data_io.storage import files, versioned

PACKED_VERSION = 4  # Earlier versions are the same, but lack some optional keys.
MANIFEST = "manifest.json"
_UNFINISHED_MARKER = "PACKING-UNFINISHED"
_INDEX_FOLDER = "index"
_RECEIPT_SUFFIX = ".finished"
_PACKED_FILE = re.compile(
    rf"({TRAIN}|{VALIDATION}|{TEST})(-\d{{5,}}){{0,2}}\.(tfrecord|npz|entries|finished)"
)
_PLANNED_FULLNESS = 0.95  # Of the largest size, since what remains to be written is an estimate.


def is_packed(folder: str) -> bool:
    """Returns whether the folder holds packed data.

    Raises:
        UserError: If packing into the folder began and did not finish.
    """
    if files.exists(os.path.join(folder, _UNFINISHED_MARKER)):
        raise UserError(f"Packing into {folder} did not finish. Run `lockstep pack` again.")
    return is_finished(folder)


def is_finished(folder: str) -> bool:
    """Returns whether packing into the folder has both begun and ended."""
    names = files.list_names(folder)
    return MANIFEST in names and _INDEX_FOLDER in names and _UNFINISHED_MARKER not in names


def open_packed(folder: str) -> tuple[dict[str, TFRecordSource], dict[str, Any]]:
    """Returns a source for each split, and the manifest.

    Raises:
        UserError: If a shard is missing, or the manifest or an index is damaged or too new.
    """
    manifest_path = os.path.join(folder, MANIFEST)
    manifest = versioned.read_versioned(manifest_path, PACKED_VERSION)
    present = set(files.list_names(folder))
    sources = {}
    with versioned.reporting_damage(manifest_path):
        for split, entry in manifest["splits"].items():
            if missing := set(entry["shards"]) - present:
                path = os.path.join(folder, min(missing))
                raise UserError(f"The shard {path} is missing. Restore it, or pack again.")
            paths = [os.path.join(folder, name) for name in entry["shards"]]
            shards = list(ordered_map(open_shard, paths))
            schema = Schema.from_json(entry["schema"])
            sources[split] = TFRecordSource(shards, schema, entry.get("shard_digests", ()))
    return sources, manifest


def open_shard(path: str) -> Shard:
    """Loads the index of one packed shard."""
    return Shard(path, Index.load(_index_path(path)))


def _index_path(shard_path: str) -> str:
    folder, name = os.path.split(shard_path)
    return os.path.join(folder, _INDEX_FOLDER, name.replace(".tfrecord", SUFFIX))


def receipt_path(folder: str, name: str) -> str:
    """Where an unfinished pack notes that the shards whose names start so are all written."""
    return os.path.join(folder, _INDEX_FOLDER, name + _RECEIPT_SUFFIX)


def require_free(folder: str) -> None:
    """Raises UserError unless the folder may be packed into: it is new, empty or half packed."""
    names = [name for name in files.list_names(folder) if not name.startswith(".")]
    if names and _UNFINISHED_MARKER not in names:
        raise UserError(f"{folder} is not empty. Choose a new folder, or delete this one.")
    if MANIFEST in names:  # It is about to be replaced, so it must be one that Lockstep can read.
        versioned.read_versioned(os.path.join(folder, MANIFEST), PACKED_VERSION)


@contextlib.contextmanager
def packing_into(folder: str, plan: str | None = None) -> Iterator[dict[str, Any]]:
    """Yields the manifest to fill in. The folder is marked as unfinished until the block ends.

    `plan` is a digest of what is to be packed, and how. What an unfinished pack with the same plan
    has written is kept. Of a job's workers, only the first changes anything here.

    Raises:
        UserError: If the folder holds anything but an unfinished pack.
    """
    marker = os.path.join(folder, _UNFINISHED_MARKER)
    index_folder = os.path.join(folder, _INDEX_FOLDER)
    if job_workers.is_first():
        require_free(folder)
        marker_text = f"Run `lockstep pack` again to finish.\n{plan}\n".encode()
        if not (plan and files.exists(marker) and files.read_bytes(marker) == marker_text):
            files.write_atomically(marker, "")
            _remove_packed_files(index_folder)
            _remove_packed_files(folder)
            files.write_atomically(marker, marker_text)
        files.remove_partial(folder)
        files.remove_partial(index_folder)
    job_workers.wait_for_all()
    manifest: dict[str, Any] = {"splits": {}}
    yield manifest
    job_workers.wait_for_all()  # The others have read the receipts.
    if job_workers.is_first():
        versioned.write_versioned(os.path.join(folder, MANIFEST), PACKED_VERSION, manifest)
        files.remove(marker)
        _remove_packed_files(index_folder, _RECEIPT_SUFFIX)


def _remove_packed_files(folder: str, suffix: str = "") -> None:
    for name in files.list_names(folder):
        if _PACKED_FILE.fullmatch(name) and name.endswith(suffix):
            files.remove(os.path.join(folder, name))


def to_record(values: examples.Values) -> tuple[bytes, examples.Values]:
    """Returns (payload, values), as `write_split` takes them.

    Raises:
        BadExample: If the record would be too large.
    """
    payload = examples.serialize(values)
    if len(payload) > MAX_RECORD_BYTES:
        raise BadExample(f"it takes {len(payload):,} bytes, over the limit of {MAX_RECORD_BYTES:,}")
    return payload, values


@dataclasses.dataclass
class ShardCutter:
    """Decides, record by record, where a split's shards end."""

    max_records: int  # In the split. There are fewer if some turn out to be bad.
    shard_bytes: tuple[int, int] = SHARD_BYTES
    record_count: int = 0
    total_bytes: int = 0
    offset: int = 0  # Of the next record, in its shard.

    def ends_shard(self, record_bytes: int) -> bool:
        """Counts one more record, and returns whether its shard should end after it."""
        smallest, largest = self.shard_bytes
        self.record_count += 1
        self.total_bytes += record_bytes
        shard_size = self.offset + record_bytes
        # Divide what is expected to remain evenly, so that the last shard is not much smaller.
        records_left = self.max_records - self.record_count
        remaining_bytes = shard_size + records_left * self.total_bytes / self.record_count
        shards_left = -(-remaining_bytes // (_PLANNED_FULLNESS * largest))
        is_full = shards_left > 1 and shard_size >= max(smallest, remaining_bytes / shards_left)
        self.offset = 0 if is_full else shard_size
        return is_full


def digests_of_fresh_shards(
    lengths: np.ndarray, checksums: np.ndarray, max_records: int
) -> list[str]:
    """Returns the `Index.digest` of each shard that `write_split` would write."""
    cutter = ShardCutter(max_records)
    ends = [count for count, size in enumerate(lengths.tolist(), 1) if cutter.ends_shard(size)]
    return [
        hashlib.sha256(shard_checksums.astype("<u4").tobytes()).hexdigest()[:20]
        for shard_checksums in np.split(checksums, ends)
        if len(shard_checksums)
    ]


def write_split(
    folder: str,
    prefix: str,
    schema: Schema,
    records: Iterable[tuple[bytes, examples.Values]],
    max_records: int,
    shard_bytes: tuple[int, int] = SHARD_BYTES,
    on_shard: Callable[[str], None] = lambda path: None,
) -> Mapping[str, Any]:
    """Writes one split's shards and their indexes, and returns the split's entry for the manifest.

    There are at most `max_records` records, each as `to_record` gives it. The shards' names start
    with `prefix`. `on_shard` is called with the path of each, once it and its index are written.
    """
    cutter = ShardCutter(max_records, shard_bytes)
    remaining = iter(records)
    names: list[str] = []
    for first_record in remaining:  # Each pass takes one shard's records from `remaining`.
        name = f"{prefix}-{len(names):05d}.tfrecord"
        path = os.path.join(folder, name)
        _write_shard(path, schema, itertools.chain([first_record], remaining), cutter)
        names.append(name)
        on_shard(path)
    return {"examples": cutter.record_count, "shards": names, "schema": schema.to_json()}


def _write_shard(
    path: str, schema: Schema, records: Iterator[tuple[bytes, examples.Values]], cutter: ShardCutter
) -> None:
    """Writes records until `cutter` ends the shard, and then writes the shard's index."""
    index = IndexBuilder(schema.fields)
    with files.staged(path) as scratch, files.open_binary(scratch, "wb") as file:
        for number, (payload, values) in enumerate(records, 1):
            framed = framing.frame(payload)
            file.write(framed)
            index.add(framing.Record(number, cutter.offset, payload), values)
            if cutter.ends_shard(len(framed)):
                break
    index.build().save(_index_path(path))
