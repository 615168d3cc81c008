"""Indexed TFRecord files as a source, read in graph ops alone."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from data_io import decode, files
from data_io.errors import BadExample, UserError
from data_io.limits import MAX_RECORDS
from data_io.schema import ID, IMAGE, LABEL, Schema
from data_io.source import Indexes, InputOptions, Source
from data_io.tfrecord import examples, framing
from data_io.tfrecord.index import Index, check_record

_LONGEST_READ = 4 << 20
_PARSE_BYTES = 4 << 20


@dataclasses.dataclass(frozen=True)
class Shard:
    path: str
    index: Index


class TFRecordSource(Source):
    def __init__(self, shards: Sequence[Shard], schema: Schema) -> None:
        self.shards = list(shards)
        self.schema = schema
        self._id = schema.fields.get(ID)  # Still known after `select` has dropped the field.
        self.compressed = any(shard.index.compression for shard in shards)
        self._firsts = np.cumsum([0, *(len(shard.index.offsets) for shard in shards)])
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
        """Examples, or boxes, of each class."""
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
            if not tf.io.gfile.exists(shard.path):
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

    def faults(self, indexes: Indexes | None = None) -> Iterator[str]:
        """Checks each record's checksum, fields and image, as the files are now."""
        image = self.schema.fields.get(IMAGE)
        for index, record in self.records(indexes):
            try:
                values, _, _ = check_record(record, self.schema.fields, decode_images=True)
                if image and image.dtype == "string":
                    decode.decode_bytes(values[image.key][0])
            except BadExample as fault:
                yield f"{self.where(index)}: {fault}"

    def recheck(self, indexes: Indexes) -> None:
        for fault in self.faults(indexes):
            raise UserError(
                f"{fault}. Restore the file and run the same command to carry on, or start a new "
                "run with --skip_bad."
            )

    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        fetch = self._fetcher(options.read_parallelism)
        piece = self.examples_in(_PARSE_BYTES)

        def deal(records: tf.Tensor, tags: tf.Tensor, places: tf.Tensor) -> tf.data.Dataset:
            pieces = tf.data.Dataset.from_tensors((tags, places)).rebatch(piece)
            return pieces.map(lambda tags, places: (tags, tf.gather(records, places)))

        def load(tags: tf.Tensor, indexes: tf.Tensor) -> tf.data.Dataset:
            wanted = tf.sort(tf.unique(indexes).y)
            return fetch(wanted).map(lambda got: (got, tags, tf.searchsorted(wanted, indexes)))

        def deal_from_memory(records: tf.Tensor) -> tf.data.Dataset:
            return requests.flat_map(lambda tags, indexes: deal(records, tags, indexes))

        if self.fits_in(options.cache_bytes):
            dealt = fetch(tf.range(len(self), dtype=tf.int64)).flat_map(deal_from_memory)
        else:
            dealt = requests.flat_map(load).prefetch(1).flat_map(deal)
        return dealt.map(lambda tags, records: (tags, examples.parse(records, self.schema)))

    def _fetcher(self, parallelism: int) -> Callable[[tf.Tensor], tf.data.Dataset]:
        """A function from sorted indexes to a dataset whose one element is those records."""
        firsts = tf.constant(self._firsts, tf.int64)
        paths = tf.constant([shard.path for shard in self.shards])
        compressions = tf.constant([shard.index.compression for shard in self.shards])
        offsets = tf.constant(np.concatenate([s.index.offsets for s in self.shards]), tf.int64)
        lengths = tf.constant(np.concatenate([s.index.lengths for s in self.shards]), tf.int32)

        def fetch(wanted: tf.Tensor) -> tf.data.Dataset:
            file = tf.searchsorted(firsts, wanted, side="right") - 1
            start = tf.gather(offsets, wanted)
            end = start + tf.cast(tf.gather(lengths, wanted), tf.int64)
            # One read serves records that touch. A compressed file can only be read from its
            # start, so there one read serves all that are wanted from it.
            touches = (start[1:] == end[:-1]) & (
                start[1:] // _LONGEST_READ == start[:-1] // _LONGEST_READ
            )
            joined = (file[1:] == file[:-1]) & (touches | (tf.gather(compressions, file[1:]) != ""))
            heads = tf.where(tf.concat([[True], ~joined], 0))[:, 0]
            tails = tf.concat([heads[1:], [tf.size(wanted, tf.int64)]], 0)
            # Worked out for all runs at once, because an op in each run is costly.
            run_file, run_start = tf.gather(file, heads), tf.gather(start, heads)
            compression = tf.gather(compressions, run_file)
            entry = tf.where(compression == "", run_start, tf.zeros_like(run_start))
            size = tf.minimum(tf.gather(end, tails - 1) - run_start, _LONGEST_READ)
            places = _Place(tf.gather(paths, run_file), compression, entry, size)

            def read_run(place: _Place, head: tf.Tensor, length: tf.Tensor) -> tf.data.Dataset:
                records = _open_at(place)
                if self.compressed:
                    records = _only_at(records, place.offset, start[head : head + length])
                return records.take(length).batch(length)

            runs = tf.data.Dataset.from_tensor_slices((places, heads, tails - heads))
            read = runs.interleave(read_run, parallelism, 1, parallelism, deterministic=True)
            count = tf.size(wanted, tf.int64)
            return read.unbatch().batch(count).apply(_whole(count))

        return fetch

    def _locate(self, index: int) -> tuple[Shard, int]:
        nth = int(np.searchsorted(self._firsts, index, side="right")) - 1
        return self.shards[nth], index - int(self._firsts[nth])


class _Place(NamedTuple):
    path: tf.Tensor
    compression: tf.Tensor
    offset: tf.Tensor
    buffer_bytes: tf.Tensor


def _open_at(place: _Place) -> tf.data.Dataset:
    # Only the raw op can seek, and it builds only inside a dataset function.
    variant = tf.raw_ops.TFRecordDatasetV2(
        filenames=place.path,
        compression_type=place.compression,
        buffer_size=place.buffer_bytes,
        byte_offsets=place.offset,
    )
    return tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))


def _only_at(records: tf.data.Dataset, entry: tf.Tensor, offsets: tf.Tensor) -> tf.data.Dataset:
    """Of records read from `entry` on, those that start at one of `offsets`."""
    framing_bytes = framing.HEADER_BYTES + framing.FOOTER_BYTES

    def mark(offset: tf.Tensor, record: tf.Tensor) -> tuple[tf.Tensor, tuple[tf.Tensor, ...]]:
        following = offset + tf.cast(tf.strings.length(record), tf.int64) + framing_bytes
        return following, (tf.reduce_any(offsets == offset), record)

    marked = records.scan(entry, mark).filter(lambda wanted, _: wanted)
    return marked.map(lambda _, record: record)


def _whole(count: tf.Tensor) -> Callable[[tf.data.Dataset], tf.data.Dataset]:
    """Fails if records are missing: a file cut between two records reads without an error."""

    def checked(records: tf.Tensor) -> tf.Tensor:
        return tf.reshape(records, [count])

    nothing = tf.data.Dataset.from_tensors(tf.zeros([0], tf.string))
    return lambda dataset: dataset.concatenate(nothing).take(1).map(checked)
