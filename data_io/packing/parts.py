"""A split is packed in parts of a few shards, which workers share and which outlive a kill.

How it is cut depends on the data alone, so any number of workers write the same files.
"""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from data_io.base.console import progress
from data_io.base.errors import Faults
from data_io.formats.boxes import NOTES
from data_io.packing.conversion import SplitToPack
from data_io.sources.tfrecord import framing, packed
from data_io.sources.tfrecord.examples import Values
from data_io.storage import files

_SHARDS_PER_PART = 8
Indexes = range | np.ndarray


@dataclasses.dataclass
class Receipt:
    """What came of packing a part."""

    shards: list[str]
    examples: int
    skipped: list[str]  # The descriptions of its bad examples.
    note_counts: list[int]  # How often each of the notes about boxes applied.
    # Of each record, with its framing. They are kept only if the part `lists_records`.
    lengths: list[int]
    checksums: list[int]


@dataclasses.dataclass(frozen=True)
class Part:
    """Some consecutive examples of a split that is to be written."""

    name: str  # Its shards' names start so.
    split: SplitToPack
    indexes: Indexes
    shard_bytes: tuple[int, int]
    lists_records: bool

    def pack(self, folder: str, faults: Faults) -> Receipt:
        """Writes the part, unless that is done. It leaves `faults` as it found them."""
        path = packed.receipt_path(folder, self.name)
        if files.exists(path):
            return Receipt(**json.loads(files.read_bytes(path)))
        receipt = self._write(folder, faults)
        files.write_atomically(path, json.dumps(vars(receipt)))
        return receipt

    def _write(self, folder: str, faults: Faults) -> Receipt:
        count = len(self.indexes)
        earlier_faults = len(faults.descriptions)
        note_counts = np.zeros(len(NOTES), int)
        lengths, checksums = [], []

        def records() -> Iterator[tuple[bytes, Values]]:
            converted = self.split.records(np.asarray(self.indexes))
            for _, record in progress(converted, f"Packing {self.name}", count, "examples"):
                if any(record.note_counts):
                    note_counts[:] += record.note_counts
                if self.lists_records:
                    lengths.append(len(record.payload) + framing.FRAMING_BYTES)
                    checksums.append(framing.checksum_number(record.payload))
                yield record.payload, record.values

        schema = self.split.schema
        entry = packed.write_split(folder, self.name, schema, records(), count, self.shard_bytes)
        skipped = faults.descriptions[earlier_faults:]
        del faults.descriptions[earlier_faults:]
        return Receipt(
            entry["shards"], entry["examples"], skipped, note_counts.tolist(), lengths, checksums
        )


def cut_into_parts(
    name: str,
    split: SplitToPack,
    indexes: Indexes,
    record_bytes: float,
    shard_bytes: tuple[int, int],
    are_loose: bool,
) -> list[Part]:
    """Cuts the examples of the split `name` into parts of nearly equal size."""
    total_bytes = len(indexes) * record_bytes
    count = min(len(indexes), round(total_bytes / (_SHARDS_PER_PART * shard_bytes[1])))
    if count <= 1:
        return [Part(name, split, indexes, shard_bytes, lists_records=False)]
    edges = [len(indexes) * number // count for number in range(count + 1)]
    return [
        Part(f"{name}-{number:05d}", split, indexes[start:stop], shard_bytes, are_loose)
        for number, (start, stop) in enumerate(itertools.pairwise(edges))
    ]


def manifest_entry(parts: Sequence[Part], receipts: Sequence[Receipt]) -> dict[str, Any]:
    """Describes the split that these parts make up."""
    entry = {
        "examples": sum(receipt.examples for receipt in receipts),
        "shards": [shard for receipt in receipts for shard in receipt.shards],
        "schema": parts[0].split.schema.to_json(),
    }
    if parts[0].lists_records:
        # A run on loose images knows them by the shards that one writer would make of them all.
        entry["shard_digests"] = packed.digests_of_fresh_shards(
            np.concatenate([receipt.lengths for receipt in receipts]),
            np.concatenate([receipt.checksums for receipt in receipts]),
            sum(len(part.indexes) for part in parts),
        )
    return entry
