"""TFRecords whose records stay whole, for a task that has a decoder of its own."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import BadExample, Faults, UserError
from data_io.hints import Hints
from data_io.schema import Example, Field, Schema
from data_io.sources import protocols
from data_io.sources.protocols import Indexes, Packable
from data_io.sources.source import Source
from data_io.sources.tfrecord import foreign, index_cache, shard_sets
from data_io.sources.tfrecord.examples import Values
from data_io.sources.tfrecord.index import Shard
from data_io.sources.tfrecord.source import TFRecordSource

RECORD = "record"


class WholeRecords(TFRecordSource):
    """A source whose one field, `RECORD`, is the serialised record."""

    def parse(self, records: tf.Tensor, schema: Schema) -> Example:
        return dict.fromkeys(schema.fields, records)

    def _is_known_by_its_image(self) -> bool:
        return True

    def labels(self) -> np.ndarray | None:
        """Returns the labels as they are stored, if the indexes have one for each record."""
        indexes = [shard.index for shard in self.shards]
        if not all(index.has_labels for index in indexes):
            return None
        protocols.require_listable(self)
        return np.concatenate(
            [np.array(index.stored_labels, int)[index.entries_at()["label"]] for index in indexes]
        )

    def label_texts(self) -> dict[Any, str | None]:
        """Returns what the records call each label that the indexes have."""
        texts: dict[Any, str | None] = {}
        for shard in self.shards:
            texts.update(zip(shard.index.stored_labels, shard.index.label_texts, strict=True))
        return texts

    def checked_fields(self) -> Mapping[str, Field]:
        return {}

    def stored(self, indexes: Indexes | None = None) -> Iterator[tuple[int, Values | BadExample]]:
        return Packable.stored(self, indexes)


def open_whole(
    paths_by_split: Mapping[str, Sequence[str]],
    checked_fields: Mapping[str, Field],
    faults: Faults,
    hints: Hints,
) -> dict[str, Source]:
    """Indexes TFRecord files, and returns a `WholeRecords` for each split.

    Every record must have the `checked_fields`, from which the index learns its image and labels.

    Raises:
        UserError: If a split has no records, or too many records are bad.
    """
    distinct_paths = dict.fromkeys(path for paths in paths_by_split.values() for path in paths)
    indexes = index_cache.index_files(distinct_paths, checked_fields, faults)
    foreign.report_bad_records(indexes, faults)
    shard_sets.check_empty_shards(paths_by_split, indexes, hints)
    if empty_boxes := sum(index.empty_boxes for index in indexes.values()):
        say(f"{empty_boxes:,} boxes have no area. The task's own decoder gets them as they are.")
    schema = Schema({RECORD: Field("string", (), RECORD)})
    sources: dict[str, Source] = {
        split: WholeRecords([Shard(path, indexes[path]) for path in paths], schema)
        for split, paths in paths_by_split.items()
    }
    if not all(map(len, sources.values())):
        raise UserError(f"{next(iter(indexes))} and the other files hold no records.")
    faults.check_budget(sum(map(len, sources.values())))
    return sources
