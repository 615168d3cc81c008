"""`Rows`: the source that a task with sequences trains on. It is stored in the cache.

A row takes the place of an example, so the order, resuming and evaluation work as for any data.
"""

import copy
import hashlib

import numpy as np
import tensorflow as tf

from data_io.base import json_values
from data_io.base.console import say
from data_io.base.errors import Faults, UserError
from data_io.base.splits import TRAIN
from data_io.order import RUN_BYTES, Order
from data_io.packing import cached, pack
from data_io.schema import Example, Schema
from data_io.sequences import storing
from data_io.sequences.options import Packing, RowFormat
from data_io.sequences.storing import EXAMPLE_INDEXES, SEGMENT_LENGTHS
from data_io.sources import protocols
from data_io.sources.options import InputOptions
from data_io.sources.protocols import Indexes
from data_io.sources.source import Source
from data_io.sources.views import View
from data_io.storage import cache, spill

_SHARD_BYTES = (16 << 20, 32 << 20)
_EXAMPLES_IN_THE_KEY = 8


class Rows(View):
    """Some examples' sequences, padded to one length, with `segment_ids` and `positions`.

    Attributes:
        originals: The examples that the rows were made of.
        row_format: How they were made.
        lengths: The number of real tokens in each row.
    """

    def __init__(self, stored: Source, originals: Source, row_format: RowFormat) -> None:
        super().__init__(stored)
        self.schema = row_format.row_schema(originals.schema)
        self.originals = originals
        self.row_format = row_format
        self.lengths = cache.cached_array("sequences", stored.fingerprint(), self._read_lengths)

    def read(self, requests: tf.data.Dataset, options: InputOptions) -> tf.data.Dataset:
        def pad(tags: tf.Tensor, stored: Example) -> tuple[tf.Tensor, Example]:
            padded = self.row_format.pad(self.originals.schema, stored, stored[SEGMENT_LENGTHS])
            rows = stored | padded
            return tags, {name: rows[name] for name in self.schema.fields}

        return self.below.read(requests, options).map(pad)

    def fingerprint(self) -> str:
        """Goes by the lengths, since the shards depend on how the work was cut into parts."""
        first_row = next(self.below.examples([0]))
        first = {name: np.asarray(values).tolist() for name, values in first_row.items()}
        lengths = hashlib.sha256(self.lengths.data).hexdigest()
        return json_values.json_digest([self.originals.fingerprint(), lengths, repr(first)])

    def order(self, seed: int, run_bytes: int = RUN_BYTES) -> Order:
        return self.below.order(seed, run_bytes)

    def with_schema(self, schema: Schema) -> "Rows":
        other = copy.copy(self)
        other.schema = schema
        return other

    def names(self, indexes: Indexes) -> list[str]:
        if not isinstance(self.row_format, Packing):
            return self.originals.names(indexes)
        rows = self.below.select([EXAMPLE_INDEXES]).examples(indexes)
        return [" + ".join(self.originals.names(row[EXAMPLE_INDEXES])) for row in rows]

    def labels(self) -> np.ndarray | None:
        return None if isinstance(self.row_format, Packing) else self.originals.labels()

    def group_numbers(self) -> np.ndarray | None:
        """Packed rows go by their first example, so the pieces of a long one form a group."""
        groups = protocols.group_numbers(self.originals)
        if not isinstance(self.row_format, Packing):
            return groups
        rows = self.below.select([EXAMPLE_INDEXES]).examples()
        first_examples = np.array([row[EXAMPLE_INDEXES][0] for row in rows], np.uint64)
        return first_examples if groups is None else groups[first_examples]

    def _read_lengths(self) -> np.ndarray:
        lengths = spill.zeros(len(self), np.int32)
        for indexes, chunk in self.below.select([SEGMENT_LENGTHS]).scan():
            lengths[indexes] = [segments.sum() for segments in chunk[SEGMENT_LENGTHS]]
        return lengths


def open_rows(source: Source, row_format: RowFormat) -> Rows:
    """Returns the rows of these examples, and first writes them if the cache lacks them.

    Raises:
        UserError: If the examples do not fit the format, or hold no token.
    """
    protocols.require_listable(source)
    cut_examples: list[int] = []
    split = storing.split_of_rows(source, row_format, on_cut=cut_examples.append)
    # What the first examples give shows an edit that the tokenization's `identity` does not.
    first = list(storing.tokenize(source, row_format, range(_EXAMPLES_IN_THE_KEY)[: len(source)]))
    key = [
        source.fingerprint(),
        split.schema.to_json(),
        row_format.identity(),
        json_values.json_digest([segment.tokens for segment in first]),
    ]

    def write(folder: str) -> None:
        say(f"Writing the sequences of {len(source):,} examples into {folder}, once.")
        if not any(segment.length for segment in first) and isinstance(row_format, Packing):
            segments = storing.tokenize(source, row_format, range(len(source)))
            if not any(segment.length for segment in segments):
                raise UserError(f"No example has a token, from {source.names([0])[0]} on.")
        options = pack.PackOptions(holdout=0, shard_bytes=_SHARD_BYTES)
        pack.write(pack.plan_for_splits({TRAIN: split}, options, Faults()), folder, Faults())
        if cut_examples:
            say(
                f"{len(cut_examples):,} of them have over {row_format.length:,} tokens. Each is "
                "cut into pieces, of which none sees the one before."
            )

    stored, _ = cached.open_or_pack("sequences", key, write, origin=source.where(0))
    return Rows(stored[TRAIN], source, row_format)
