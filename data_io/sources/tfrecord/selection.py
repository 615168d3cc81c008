"""Some records of TFRecord shards, in an order of their own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base import json_values
from data_io.order import RUN_BYTES, Order
from data_io.sources.protocols import ClassCounts
from data_io.sources.tfrecord.source import TFRecordSource
from data_io.sources.views import View


class SelectedRecords(View, ClassCounts):
    """Stands in for shards that would hold just the selected records, down to their fingerprint.

    Attributes:
        indexes: The selected records, as indexes of the source below.
        shard_digests: The digest that each of those shards would have.
        total_bytes: The size that those shards would have together.
    """

    below: TFRecordSource

    def __init__(
        self,
        below: TFRecordSource,
        indexes: np.ndarray,
        shard_digests: Sequence[str],
        total_bytes: int,
    ) -> None:
        super().__init__(below)
        self.indexes = indexes
        self.shard_digests = list(shard_digests)
        self.total_bytes = total_bytes

    def __len__(self) -> int:
        return len(self.indexes)

    def indexes_below(self, indexes: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.indexes, indexes)

    def fingerprint(self) -> str:
        return json_values.json_digest(self.shard_digests)

    @property
    def example_bytes(self) -> float:
        return self.total_bytes / len(self)

    def order(self, seed: int, run_bytes: int = RUN_BYTES) -> Order:
        return Order.for_records(len(self), seed, self.example_bytes, run_bytes)

    def labels(self) -> np.ndarray | None:
        labels = self.below.labels()
        return None if labels is None else labels[self.indexes]

    def class_counts(self) -> dict[str, int]:
        labels = self.labels()
        if labels is None:
            return super().class_counts()
        counts = np.bincount(labels, minlength=len(self.schema.classes))
        return dict(zip(self.schema.classes, counts.tolist(), strict=True))

    def storage(self) -> dict[str, Any]:
        return self.below.storage()

    def followed_by(self, others: Sequence["SelectedRecords"]) -> "SelectedRecords":
        views = [self, *others]
        starts = np.cumsum([0, *(len(view.below) for view in views)])
        indexes = [view.indexes + start for view, start in zip(views, starts, strict=False)]
        return SelectedRecords(
            self.below.followed_by([other.below for other in others]),
            np.concatenate(indexes),
            [digest for view in views for digest in view.shard_digests],
            sum(view.total_bytes for view in views),
        )
