"""Indexed TFRecord files as a source, which is read with no Python unless it is in S3."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base import json_values
from data_io.base.errors import BadExample, UserError
from data_io.base.limits import MAX_LISTED_RECORDS, MAX_RECORDS
from data_io.base.parallel import ordered_map
from data_io.images import decode, image_files
from data_io.order import RUN_BYTES, Order
from data_io.schema import BOX_EDGES, ID, IMAGE, LABEL, Example, Field, Schema
from data_io.sources import digests, protocols, sizes
from data_io.sources.options import InputOptions
from data_io.sources.protocols import ClassCounts, Indexes, Packable, Storage
from data_io.sources.sizes import ReadSizes
from data_io.sources.source import Source
from data_io.sources.tfrecord import box_cleaning, examples, exif_boxes, framing
from data_io.sources.tfrecord.index import Index, Shard, are_small
from data_io.sources.tfrecord.indexing import check_record
from data_io.sources.tfrecord.reading import choosing, graph_reading
from data_io.sources.tfrecord.reading.native_reading import NativeReader
from data_io.storage import files, remote, s3

SHARD_BYTES = (100_000_000, 200_000_000)  # The smallest and the largest that a shard should be.
_PARSE_BYTES = 4 << 20  # Records are parsed in pieces of about this size.


class TFRecordSource(Source, ReadSizes, Storage, Packable, ClassCounts):
    """The good records of some shards, numbered one shard after another."""

    joins_reads = True

    def __init__(
        self, shards: Sequence[Shard], schema: Schema, shard_digests: Sequence[str] = ()
    ) -> None:
        """`shard_digests` stand for the content, in place of those in the shards' indexes.

        Raises:
            UserError: If the shards hold more records than one split may.
        """
        indexes = [shard.index for shard in shards]
        if are_small(indexes):
            indexes = list(ordered_map(Index.in_memory, indexes))
        self.shards = [
            Shard(shard.path, index) for shard, index in zip(shards, indexes, strict=True)
        ]
        self.shard_digests = list(shard_digests) or [
            index.digest for index in indexes if index.size
        ]
        self.schema = schema
        self.compressed = any(shard.index.compression for shard in shards)
        self.needs_python = any(s3.is_s3(shard.path) for shard in shards)
        self.needs_packing = _reason_to_pack(shards)
        self._starts = np.cumsum([0, *(index.size for index in indexes)])
        self._total_bytes = sum(index.total_bytes for index in indexes)
        self._all_fields = schema.fields  # These are still known after `select` has dropped some.
        self._box_edges = box_cleaning.edge_fields(schema.fields)
        self._has_empty_boxes = any(shard.index.empty_boxes for shard in shards)
        # The EXIF orientation of each record whose boxes must be turned upright, by its index.
        self._box_orientations = {
            int(start) + place: orientation
            for shard, start in zip(shards, self._starts, strict=False)
            for place, orientation in shard.index.turned
        }
        if len(self) > MAX_RECORDS:
            raise UserError(
                f"{shards[0].path} and the other files hold {len(self):,} records, over the limit "
                f"of {MAX_RECORDS:,} a split. Use fewer files."
            )

    # What the indexes tell, without reading a record.

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def example_bytes(self) -> float:
        return self._total_bytes / max(1, len(self))

    def block_bytes(self, options: InputOptions) -> int:
        if options.block_bytes is not None:
            return options.block_bytes
        return max((remote.block_bytes(shard.path) for shard in self.shards), default=0)

    def fingerprint(self) -> str:
        return json_values.json_digest(self.shard_digests)

    def unlisted_parts(self) -> Mapping[str, Callable[[], Source]]:
        if len(self) <= MAX_LISTED_RECORDS:
            return {}
        return {
            shard.index.digest: functools.partial(type(self), [shard], self.schema)
            for shard in self.shards
            if shard.index.size
        }

    def order(self, seed: int, run_bytes: int = RUN_BYTES) -> Order:
        return Order.for_records(len(self), seed, self.example_bytes, run_bytes)

    def where(self, index: int) -> str:
        shard_number = int(np.searchsorted(self._starts, index, side="right")) - 1
        shard = self.shards[shard_number]
        (entry,) = shard.index.entries_at(np.array([index - self._starts[shard_number]]))
        return f"{shard.path}, record {entry['number']}"

    def digests(self) -> np.ndarray:
        protocols.require_listable(self)
        if self._is_known_by_its_image() and all(each.index.has_digests for each in self.shards):
            return np.concatenate([shard.index.entries_at()["digest"] for shard in self.shards])
        return super().digests()

    def _is_known_by_its_image(self) -> bool:
        return IMAGE in self.schema.fields

    def labels(self) -> np.ndarray | None:
        if LABEL not in self.schema.fields or not self.schema.stored_labels:
            return None
        protocols.require_listable(self)
        class_of_label = {label: number for number, label in enumerate(self.schema.stored_labels)}
        labels_by_shard = []
        for shard in self.shards:
            classes = np.array([class_of_label[label] for label in shard.index.stored_labels], int)
            labels_by_shard.append(classes[shard.index.entries_at()["label"]])
        return np.concatenate(labels_by_shard)

    def class_counts(self) -> dict[str, int]:
        if not self.schema.stored_labels:
            return super().class_counts()
        counts: collections.Counter[int | str] = collections.Counter()
        for shard in self.shards:
            index = shard.index
            counts.update(dict(zip(index.stored_labels, index.label_counts, strict=True)))
        classes = zip(self.schema.classes, self.schema.stored_labels, strict=False)
        return {name: counts[label] for name, label in classes}

    def storage(self) -> dict[str, Any]:
        shard_bytes = {
            os.path.basename(shard.path): shard.index.total_bytes for shard in self.shards
        }
        smallest, largest = SHARD_BYTES
        if len(shard_bytes) <= 1:  # A split that would not fill two shards cannot be cut better.
            smallest = 0
        shards = {
            "count": len(self.shards),
            "bytes": sum(shard_bytes.values()),
            "compressed": self.compressed,
            "too_large": [name for name, size in shard_bytes.items() if size > largest],
            "too_small": [name for name, size in shard_bytes.items() if size < smallest],
        }
        return {"shards": shards}

    def followed_by(self, others: Sequence["TFRecordSource"]) -> "TFRecordSource":
        sources = [self, *others]
        shards = [shard for source in sources for shard in source.shards]
        shard_digests = [digest for source in sources for digest in source.shard_digests]
        return type(self)(shards, self.schema, shard_digests)

    # Reading in the graph, for training and evaluation.

    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        if not self._box_orientations or self.schema.fields.keys().isdisjoint(BOX_EDGES):
            return self._read(options, self.schema, requests)
        protocols.require_listable(self)
        orientations = np.full(len(self), exif_boxes.UPRIGHT, np.uint8)
        orientations[list(self._box_orientations)] = list(self._box_orientations.values())
        # Turning a box takes all four of its edges, whichever are selected.
        fields = self.schema.fields | {edge: self._all_fields[edge] for edge in BOX_EDGES}
        schema = dataclasses.replace(self.schema, fields=fields)
        read = functools.partial(self._read, options, schema)
        return exif_boxes.read_with_upright_boxes(read, requests, tf.constant(orientations))

    def parse(self, records: tf.Tensor, schema: Schema) -> Example:
        """Turns a vector of serialised records into a batch of examples, with cleaned boxes."""
        if not self._box_edges or not any(map(box_cleaning.is_per_box, schema.fields.values())):
            return examples.parse(records, schema)
        if not self._has_empty_boxes:
            return box_cleaning.clip_boxes(examples.parse(records, schema))
        fields = schema.fields | self._box_edges  # The edges tell which boxes to drop.
        batch = examples.parse(records, dataclasses.replace(schema, fields=fields))
        batch = box_cleaning.drop_empty_boxes(box_cleaning.clip_boxes(batch), fields)
        return {name: batch[name] for name in schema.fields}

    def _read(
        self, options: InputOptions, schema: Schema, requests: tf.data.Dataset
    ) -> tf.data.Dataset:
        piece_size = sizes.examples_in(self, _PARSE_BYTES)
        block_bytes = self.block_bytes(options)
        fits_in_memory = self.fits_in(options.cache_bytes)
        locations = choosing.locations_of(self.shards, options)
        native = None
        if not block_bytes:
            native = NativeReader.if_possible(locations, options.read_parallelism)

        def parse(tags: tf.Tensor, records: tf.Tensor) -> tuple[tf.Tensor, Example]:
            return tags, self.parse(records, schema)

        if native and not fits_in_memory:
            return native.read_pieces(requests, piece_size).map(
                lambda tags, indexes, records: parse(tags, native.complete(indexes, records)),
                tf.data.AUTOTUNE,
                deterministic=True,
            )
        fetch: graph_reading.Fetch
        if native:
            fetch = native.fetch_as_dataset
        else:
            fetch = choosing.make_fetcher(locations, options.read_parallelism, block_bytes)
        if fits_in_memory:
            return graph_reading.read_from_memory(fetch, requests, len(self), piece_size).map(parse)
        return graph_reading.read_each_request(fetch, requests, piece_size).map(parse)

    # Reading on the host, for checks, for packing and for a few examples at a time.

    def names(self, indexes: Indexes) -> list[str]:
        id_field = self._all_fields.get(ID)
        if id_field is None or id_field.shape:
            return super().names(indexes)
        only_ids = self.with_schema(Schema({ID: id_field}))
        ids = (example[ID] for example in only_ids.examples(indexes))
        return [
            name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in ids
        ]

    def records(self, indexes: Indexes | None = None) -> Iterator[tuple[int, framing.Record]]:
        """Yields (index, record) in the order of the files, each with any fault that it has now.

        Raises:
            UserError: If a shard is missing.
        """
        wanted = np.unique([] if indexes is None else indexes).astype(np.int64)
        numbers: Iterable[int] = range(len(self.shards))
        if indexes is not None:
            numbers = np.unique(np.searchsorted(self._starts, wanted, side="right") - 1)
        for number in numbers:
            shard, start, end = self.shards[number], self._starts[number], self._starts[number + 1]
            in_shard = slice(*np.searchsorted(wanted, [start, end]))
            places = np.arange(end - start) if indexes is None else wanted[in_shard] - start
            if not len(places):
                continue
            if not files.exists(shard.path):
                raise UserError(f"{shard.path} has gone. Restore it.")
            reads_whole_file = shard.index.compression or indexes is None
            read_records = _scan_for_records if reads_whole_file else _seek_records
            for place, record in read_records(shard, places):
                yield start + place, record

    def read_at_once(self, indexes: np.ndarray) -> Example | None:
        """Reads plain local records on the host. Anything amiss is left to `read` to report."""
        is_plain = not self.compressed and all(files.is_local(shard.path) for shard in self.shards)
        if not is_plain or self._box_orientations or type(self).read is not TFRecordSource.read:
            return None
        records = dict(self.records(indexes))
        if any(index not in records or records[index].fault for index in indexes):
            return None
        return self.parse(tf.constant([records[index].payload for index in indexes]), self.schema)

    def checked_fields(self) -> Mapping[str, Field]:
        """Returns the fields that `faults` requires every record to have."""
        return self.schema.fields

    def faults(self, indexes: Indexes | None = None) -> Iterator[str]:
        """Checks each record's checksum, fields and image, as the files are now."""
        for index, record in self.records(indexes):
            try:
                checked = check_record(record, self.checked_fields(), decode_images=True)
                if digests.has_image(self.schema.fields):
                    content = checked.values[self.schema.fields[IMAGE].key][0]
                    image_files.require_one_picture(content)
                    decode.decode_bytes(content)
            except BadExample as fault:
                yield f"{self.where(index)}: {fault}"

    @property
    def stored_schema(self) -> Schema:
        return self.schema

    def stored(
        self, indexes: Indexes | None = None
    ) -> Iterator[tuple[int, examples.Values | BadExample]]:
        """Yields every key of each record, whether the schema names it or not."""
        for index, record in self.records(indexes):
            try:
                yield index, self._cleaned_values(index, record)
            except BadExample as fault:
                yield index, fault

    def _cleaned_values(self, index: int, record: framing.Record) -> examples.Values:
        if record.fault:
            raise BadExample(record.fault)
        values, _ = examples.deserialize(record.payload)
        if self._box_edges:
            values = box_cleaning.clean_record(values, self._box_edges)
        if orientation := self._box_orientations.get(index):
            values = exif_boxes.turn_boxes_upright(values, self._all_fields, orientation)
        return values


def _reason_to_pack(shards: Sequence[Shard]) -> str | None:
    for shard in shards:
        if reason := shard.index.needs_packing:
            return f"{shard.path} cannot be read in place: {reason}"
    return None


def _scan_for_records(shard: Shard, places: np.ndarray) -> Iterator[tuple[int, framing.Record]]:
    """Reads the file from its start, and yields (place, record) for these places in its index."""
    offsets = shard.index.entries_at(places)["offset"].tolist()
    pending = dict(zip(offsets, places.tolist(), strict=True))
    for record in framing.scan(shard.path, shard.index.compression):
        if record.offset in pending:
            yield pending.pop(record.offset), record
        if not pending:
            break
    for offset, place in pending.items():
        yield place, framing.Record(0, offset, b"", "it is no longer there")


def _seek_records(shard: Shard, places: np.ndarray) -> Iterator[tuple[int, framing.Record]]:
    for place, entry in zip(places, shard.index.entries_at(places), strict=True):
        yield place, framing.record_at(shard.path, int(entry["offset"]), int(entry["length"]))
