"""Indexed TFRecord files as a source, read with no Python."""

import collections
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.errors import BadExample, UserError
from data_io.base.limits import MAX_RECORDS
from data_io.images import decode
from data_io.order import RUN_BYTES, Order
from data_io.schema import BOX_EDGES, ID, IMAGE, LABEL, Example, Field, Schema
from data_io.sources import digests
from data_io.sources.source import Indexes, InputOptions, Source
from data_io.sources.tfrecord import box_cleaning, examples, exif_boxes, framing, reading
from data_io.sources.tfrecord.index import Shard, check_record
from data_io.sources.tfrecord.native_reading import NativeReader
from data_io.storage import files, remote

SHARD_BYTES = (100_000_000, 200_000_000)
_PARSE_BYTES = 4 << 20


class TFRecordSource(Source):
    joins_reads = True

    def __init__(self, shards: Sequence[Shard], schema: Schema) -> None:
        self.shards = list(shards)
        self.schema = schema
        self._id = schema.fields.get(ID)  # Still known after `select` has dropped the field.
        self.compressed = any(shard.index.compression for shard in shards)
        reasons = ((s.path, s.index.needs_packing) for s in shards if s.index.needs_packing)
        self.needs_packing = next(
            (f"{p} cannot be read in place: {why}" for p, why in reasons), None
        )
        self._firsts = np.cumsum([0, *(len(shard.index.offsets) for shard in shards)])
        self._turns = {
            int(first) + nth: turn
            for s, first in zip(shards, self._firsts, strict=False)
            for nth, turn in s.index.turned
        }
        self._all_fields = schema.fields
        self._box_edges = box_cleaning.edge_fields(schema.fields)
        self._has_empty_boxes = any(shard.index.empty_boxes for shard in shards)
        self._bytes = sum(int(shard.index.lengths.sum()) for shard in shards)
        if len(self) > MAX_RECORDS:
            raise UserError(
                f"{shards[0].path} and its fellows hold {len(self):,} records, over the limit of "
                f"{MAX_RECORDS:,} a split. Use fewer files."
            )

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @property
    def example_bytes(self) -> float:
        return self._bytes / max(1, len(self))

    def block_bytes(self, options: InputOptions) -> int:
        if options.block_bytes is not None:
            return options.block_bytes
        return max((remote.block_bytes(shard.path) for shard in self.shards), default=0)

    def fingerprint(self) -> str:
        return files.digest([s.index.digest for s in self.shards if len(s.index.offsets)])

    def where(self, index: int) -> str:
        shard, nth = self._locate(index)
        return f"{shard.path}, record {shard.index.numbers[nth]}"

    def names(self, indexes: Indexes) -> list[str]:
        if self._id is None or self._id.shape:
            return super().names(indexes)
        ids = (
            example[ID] for example in self.with_schema(Schema({ID: self._id})).examples(indexes)
        )
        return [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in ids]

    def digests(self) -> np.ndarray:
        indexed = np.concatenate([shard.index.digests for shard in self.shards])
        is_indexed = IMAGE in self.schema.fields and len(indexed) == len(self)
        return indexed if is_indexed else super().digests()

    def labels(self) -> np.ndarray | None:
        if LABEL not in self.schema.fields or not self.schema.stored_labels:
            return None
        classes = {label: nth for nth, label in enumerate(self.schema.stored_labels)}
        return np.concatenate(
            [
                np.array([classes[x] for x in shard.index.stored_labels], int)[shard.index.labels]
                for shard in self.shards
            ]
        )

    def class_counts(self) -> dict[str, int]:
        if not self.schema.stored_labels:
            return super().class_counts()
        counts: collections.Counter[int | str] = collections.Counter()
        for shard in self.shards:
            counts.update(
                dict(zip(shard.index.stored_labels, shard.index.label_counts, strict=True))
            )
        pairs = zip(self.schema.classes, self.schema.stored_labels, strict=False)
        return {name: counts[label] for name, label in pairs}

    def records(self, indexes: Indexes | None = None) -> Iterator[tuple[int, framing.Record]]:
        """(index, record) in index order, read on the host, with any fault that it has now."""
        wanted = np.arange(len(self)) if indexes is None else np.unique(indexes)
        for shard, first, end in zip(self.shards, self._firsts, self._firsts[1:], strict=False):
            nths = wanted[(wanted >= first) & (wanted < end)] - first
            index = shard.index
            if not len(nths):
                continue
            if not files.exists(shard.path):
                raise UserError(f"{shard.path} has gone. Restore it.")
            if index.compression or indexes is None:
                due = dict(zip(index.offsets[nths].tolist(), nths.tolist(), strict=True))
                for record in framing.scan(shard.path, index.compression):
                    if record.offset in due:
                        yield first + due.pop(record.offset), record
                for offset, nth in due.items():
                    yield first + nth, framing.Record(0, offset, b"", "it is no longer there")
            else:
                for nth in nths:
                    span = int(index.offsets[nth]), int(index.lengths[nth])
                    yield first + nth, framing.record_at(shard.path, *span)

    def checked_fields(self) -> Mapping[str, Field]:
        return self.schema.fields

    def faults(self, indexes: Indexes | None = None) -> Iterator[str]:
        """Checks each record's checksum, fields and image, as the files are now."""
        for index, record in self.records(indexes):
            try:
                values, _, _ = check_record(record, self.checked_fields(), decode_images=True)
                if digests.has_image(self.schema.fields):
                    decode.decode_bytes(values[self.schema.fields[IMAGE].key][0])
            except BadExample as fault:
                yield f"{self.where(index)}: {fault}"

    @property
    def stored_schema(self) -> Schema:
        return self.schema

    def stored(
        self, indexes: Indexes | None = None
    ) -> Iterator[tuple[int, examples.Values | BadExample]]:
        """With every key of the record, whether the schema names it or not."""
        for index, record in self.records(indexes):
            try:
                if record.fault:
                    raise BadExample(record.fault)
                values = examples.deserialize(record.payload)[0]
                if self._box_edges:
                    values = box_cleaning.cleaned_values(values, self._box_edges)
                if turn := self._turns.get(index):
                    values = exif_boxes.turned_values(values, self._all_fields, turn)
                yield index, values
            except BadExample as fault:
                yield index, fault

    def storage(self) -> dict[str, Any]:
        sizes = {os.path.basename(s.path): int(s.index.lengths.sum()) for s in self.shards}
        # A split that would not fill two shards cannot be cut any better.
        smallest, largest = SHARD_BYTES if len(sizes) > 1 else (0, SHARD_BYTES[1])
        shards = {
            "count": len(self.shards),
            "bytes": sum(sizes.values()),
            "compressed": self.compressed,
            "too_large": [name for name, size in sizes.items() if size > largest],
            "too_small": [name for name, size in sizes.items() if size < smallest],
        }
        return {"shards": shards}

    def followed_by(self, others: Sequence["TFRecordSource"]) -> "TFRecordSource":
        return type(self)([s for one in (self, *others) for s in one.shards], self.schema)

    def order(self, seed: int, run_bytes: int = RUN_BYTES) -> Order:
        return Order.for_records(len(self), seed, self.example_bytes, run_bytes)

    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        if not self._turns or self.schema.fields.keys().isdisjoint(BOX_EDGES):
            return self._read(options, self.schema, requests)
        orientations = np.ones(len(self), np.uint8)
        orientations[list(self._turns)] = list(self._turns.values())
        fields = self.schema.fields | {edge: self._all_fields[edge] for edge in BOX_EDGES}
        read = functools.partial(
            self._read, options, dataclasses.replace(self.schema, fields=fields)
        )
        return exif_boxes.reading_turned(read, requests, tf.constant(orientations))

    def parse(self, records: tf.Tensor, schema: Schema) -> Example:
        if not self._box_edges or not any(map(box_cleaning.is_per_box, schema.fields.values())):
            return examples.parse(records, schema)
        if not self._has_empty_boxes:
            return box_cleaning.clipped(examples.parse(records, schema))
        fields = schema.fields | self._box_edges  # They tell which to drop, wanted or not.
        batch = examples.parse(records, dataclasses.replace(schema, fields=fields))
        batch = box_cleaning.without_empty(box_cleaning.clipped(batch), fields)
        return {name: batch[name] for name in schema.fields}

    def _read(
        self, options: InputOptions, schema: Schema, requests: tf.data.Dataset
    ) -> tf.data.Dataset:
        piece, block = self.examples_in(_PARSE_BYTES), self.block_bytes(options)
        native = None if block else NativeReader.if_possible(self.shards, options.read_parallelism)
        is_kept = self.fits_in(options.cache_bytes)

        def parse(tags: tf.Tensor, records: tf.Tensor) -> tuple[tf.Tensor, Example]:
            return tags, self.parse(records, schema)

        if native and not is_kept:
            return native.pieces(requests, piece).map(
                lambda tags, *rest: parse(tags, native.completed(*rest)),
                tf.data.AUTOTUNE,
                deterministic=True,
            )

        def deal(records: tf.Tensor, tags: tf.Tensor, places: tf.Tensor) -> tf.data.Dataset:
            pieces = tf.data.Dataset.from_tensors((tags, places)).rebatch(piece)
            return pieces.map(lambda tags, places: (tags, tf.gather(records, places)))

        def load(tags: tf.Tensor, indexes: tf.Tensor) -> tf.data.Dataset:
            wanted = tf.sort(tf.unique(indexes).y)
            return fetch(wanted).map(lambda got: (got, tags, tf.searchsorted(wanted, indexes)))

        def deal_from_memory(records: tf.Tensor) -> tf.data.Dataset:
            return requests.flat_map(lambda tags, indexes: deal(records, tags, indexes))

        fetch = (
            native.as_dataset
            if native
            else reading.fetcher(self.shards, options.read_parallelism, block)
        )
        if is_kept:
            return fetch(tf.range(len(self), dtype=tf.int64)).flat_map(deal_from_memory).map(parse)
        return requests.flat_map(load).prefetch(1).flat_map(deal).map(parse)

    def read_at_once(self, indexes: np.ndarray) -> Example | None:
        """Leaves anything that is amiss to `read`, and to its errors."""
        is_plain = not self.compressed and all(files.is_local(s.path) for s in self.shards)
        if not is_plain or self._turns or type(self).read is not TFRecordSource.read:
            return None
        found = dict(self.records(indexes))
        if any(index not in found or found[index].fault for index in indexes):
            return None
        return self.parse(tf.constant([found[n].payload for n in indexes]), self.schema)

    def _locate(self, index: int) -> tuple[Shard, int]:
        nth = int(np.searchsorted(self._firsts, index, side="right")) - 1
        return self.shards[nth], index - int(self._firsts[nth])
