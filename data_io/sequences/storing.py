"""Tokenizes a source's examples, and makes records of them: one for each row, without padding."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.parallel import ordered_map
from data_io.packing.conversion import ConvertedRecord, SplitToPack, make_record
from data_io.schema import Example, Field, Schema
from data_io.sequences.options import Packing, RowFormat
from data_io.sequences.planning import best_fit
from data_io.sources import protocols, sizes
from data_io.sources.source import Source
from data_io.sources.tfrecord.examples import Values, to_values

SEGMENT_LENGTHS = "lockstep/segment_lengths"
EXAMPLE_INDEXES = "lockstep/example_indexes"  # Which example each segment comes from.
_EXAMPLES_PACKED_TOGETHER = 1024  # Stored runs depend on it.
_BYTES_TOKENIZED_AT_ONCE = 256 << 10


class Segment(NamedTuple):
    """One example's sequences, or a piece of them."""

    example_index: int
    length: int
    tokens: dict[str, list[Any]]
    other_values: Values

    def cut(self, length: int) -> Iterator["Segment"]:
        for start in range(0, self.length, length):
            tokens = {name: values[start : start + length] for name, values in self.tokens.items()}
            yield self._replace(length=min(length, self.length - start), tokens=tokens)


def split_of_rows(
    source: Source, row_format: RowFormat, on_cut: Callable[[int], object]
) -> SplitToPack:
    """Prepares to write the rows. `on_cut` gets the index of each example that fills several."""
    block_size = _EXAMPLES_PACKED_TOGETHER

    def records(indexes: np.ndarray) -> Iterator[tuple[int, ConvertedRecord]]:
        # A part takes each block that starts within it, so that parts do not change the rows.
        start = math.ceil(indexes[0] / block_size) * block_size
        stop = min(math.ceil((indexes[-1] + 1) / block_size) * block_size, len(source))
        segments = tokenize(source, row_format, range(start, stop))
        for _, block in itertools.groupby(segments, lambda each: each.example_index // block_size):
            for row in _into_rows(source, row_format, block, on_cut):
                yield row[0].example_index, _to_record(row)

    return SplitToPack(
        schema=_stored_schema(source, row_format),
        size=len(source),
        example_bytes=lambda: source.example_bytes,
        fingerprint=source.fingerprint,
        records=records,
    )


def tokenize(source: Source, row_format: RowFormat, indexes: range) -> Iterator[Segment]:
    """Yields a segment for each of these examples, and works on all cores.

    Raises:
        UserError: If an example's sequences differ in length.
    """
    names = list(row_format.token_dtypes(source.schema))
    other_schema = protocols.stored_schema(source).select(row_format.other_fields(source.schema))

    def segments_of(batch: tuple[np.ndarray, Example]) -> list[Segment]:
        batch_indexes, examples = batch
        sequences = examples
        if row_format.tokenization:
            with tf.device("CPU:0"):
                sequences = dict(row_format.tokenization.tokenize(_to_tensors(examples, source)))
        others = to_values(examples, other_schema) if other_schema.fields else itertools.repeat({})
        rows = zip(batch_indexes.tolist(), *(_to_lists(sequences[x]) for x in names), strict=True)
        segments = []
        for (index, *lists), other_values in zip(rows, others, strict=False):
            if len(set(map(len, lists))) > 1:
                lengths = ", ".join(f"'{x}' {len(y):,}" for x, y in zip(names, lists, strict=True))
                raise UserError(
                    f"{source.names([index])[0]}: its sequences differ in length ({lengths}). Give "
                    "each a value for every token."
                )
            tokens = dict(zip(names, lists, strict=True))
            segments.append(Segment(index, len(lists[0]), tokens, other_values))
        return segments

    if indexes:
        for segments in ordered_map(segments_of, _small_batches(source, indexes)):
            yield from segments


def _small_batches(source: Source, indexes: range) -> Iterator[tuple[np.ndarray, Example]]:
    size = sizes.examples_in(source, _BYTES_TOKENIZED_AT_ONCE)
    for chunk_indexes, chunk in source.scan(indexes):
        for start in range(0, len(chunk_indexes), size):
            rows = slice(start, start + size)
            yield chunk_indexes[rows], {name: values[rows] for name, values in chunk.items()}


def _to_tensors(examples: Example, source: Source) -> Example:
    return {
        name: (
            tf.ragged.constant(_to_lists(examples[name]), field.dtype, ragged_rank=1)
            if None in field.shape
            else tf.constant(examples[name], field.dtype)
        )
        for name, field in source.schema.fields.items()
    }


def _to_lists(rows: Any) -> list[list[Any]]:
    if isinstance(rows, tf.RaggedTensor):
        return rows.to_list()
    return [row if isinstance(row, list) else np.asarray(row).tolist() for row in rows]


def _into_rows(
    source: Source,
    row_format: RowFormat,
    segments: Iterable[Segment],
    on_cut: Callable[[int], object],
) -> Iterator[list[Segment]]:
    length = row_format.length
    if not isinstance(row_format, Packing):
        for segment in segments:
            if segment.length > length:
                raise UserError(
                    f"{source.names([segment.example_index])[0]} has {segment.length:,} tokens, "
                    f"and the longest bucket {length:,}. Shorten it, or raise the buckets' length."
                )
            yield [segment]
        return

    short_pieces = []
    for segment in segments:
        if segment.length > length:
            on_cut(segment.example_index)
        for piece in segment.cut(length):
            if piece.length == length:
                yield [piece]
            else:
                short_pieces.append(piece)
    for row in best_fit([piece.length for piece in short_pieces], length):
        yield [short_pieces[index] for index in row]


def _to_record(row: list[Segment]) -> ConvertedRecord:
    values = dict(row[0].other_values)
    for name in row[0].tokens:
        values[name] = list(itertools.chain.from_iterable(each.tokens[name] for each in row))
    values[SEGMENT_LENGTHS] = [segment.length for segment in row]
    values[EXAMPLE_INDEXES] = [segment.example_index for segment in row]
    return make_record(values, original_digest=0)


def _stored_schema(source: Source, row_format: RowFormat) -> Schema:
    schema = protocols.stored_schema(source).select(row_format.other_fields(source.schema))
    dtypes = row_format.token_dtypes(source.schema) | {SEGMENT_LENGTHS: "", EXAMPLE_INDEXES: ""}
    lists = {
        name: Field("float32" if "float" in dtype else "int64", (None,), key=name)
        for name, dtype in dtypes.items()
    }
    return dataclasses.replace(schema, fields=schema.fields | lists)
