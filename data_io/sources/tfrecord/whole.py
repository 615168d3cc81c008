"""TFRecords whose records stay whole, for a task that has a decoder of its own."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import BadExample, Faults, UserError
from data_io.hints import Hints
from data_io.schema import Example, Field, Schema
from data_io.sources.source import Indexes, Source
from data_io.sources.tfrecord import foreign
from data_io.sources.tfrecord.examples import Values
from data_io.sources.tfrecord.index import Shard
from data_io.sources.tfrecord.source import TFRecordSource

RECORD = "record"


class WholeRecords(TFRecordSource):
    """Its one field is the serialised record."""

    def parse(self, records: tf.Tensor, schema: Schema) -> Example:
        return dict.fromkeys(schema.fields, records)

    def digests(self) -> np.ndarray:
        indexed = np.concatenate([shard.index.digests for shard in self.shards])
        return indexed if len(indexed) == len(self) else Source.digests(self)

    def labels(self) -> np.ndarray | None:
        """As they are stored, if the index noted one for each record."""
        found = (np.array(x.index.stored_labels, int)[x.index.labels] for x in self.shards)
        return labels if len(labels := np.concatenate(list(found))) == len(self) else None

    def label_texts(self) -> dict[Any, str | None]:
        """Each label that the index noted, with what the records call it."""
        pairs = (zip(x.index.stored_labels, x.index.label_texts, strict=True) for x in self.shards)
        return {label: text for own in pairs for label, text in own}

    def checked_fields(self) -> Mapping[str, Field]:
        return {}

    def stored(self, indexes: Indexes | None = None) -> Iterator[tuple[int, Values | BadExample]]:
        return Source.stored(self, indexes)


def open_whole(
    by_split: Mapping[str, Sequence[str]],
    checked: Mapping[str, Field],
    faults: Faults,
    hints: Hints,
) -> dict[str, Source]:
    """Each record must have the `checked` fields, from which the index learns images and labels."""
    indexes = foreign.index_all(by_split, dict.fromkeys(by_split, checked), faults)
    foreign.report(indexes, faults)
    foreign.require_records(by_split, indexes, hints)
    if empty_boxes := sum(index.empty_boxes for index in indexes.values()):
        say(f"{empty_boxes:,} boxes have no area. The task's own decoder gets them as they are.")
    schema = Schema({RECORD: Field("string", (), RECORD)})
    sources: dict[str, Source] = {
        split: WholeRecords([Shard(path, indexes[path]) for path in paths], schema)
        for split, paths in by_split.items()
    }
    if not all(map(len, sources.values())):
        raise UserError(f"{next(iter(indexes))} and its fellows hold no records.")
    faults.check_budget(sum(map(len, sources.values())))
    return sources
