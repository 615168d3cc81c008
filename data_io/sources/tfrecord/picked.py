"""Some records of TFRecord shards, in an order of their own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.order import RUN_BYTES, Order
from data_io.sources.tfrecord.source import TFRecordSource
from data_io.sources.views import View
from data_io.storage import files


class Picked(View):
    """It stands in for shards that hold just these records, and has their digests and size."""

    below: TFRecordSource

    def __init__(
        self, below: TFRecordSource, numbers: np.ndarray, digests: Sequence[str], size: int
    ) -> None:
        super().__init__(below)
        self.numbers, self.shard_digests, self.total_bytes = numbers, list(digests), size

    def __len__(self) -> int:
        return len(self.numbers)

    def indexes_below(self, indexes: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.numbers, indexes)

    def fingerprint(self) -> str:
        return files.digest(self.shard_digests)

    @property
    def example_bytes(self) -> float:
        return self.total_bytes / len(self)

    def order(self, seed: int, run_bytes: int = RUN_BYTES) -> Order:
        return Order.for_records(len(self), seed, self.example_bytes, run_bytes)

    def labels(self) -> np.ndarray | None:
        labels = self.below.labels()
        return None if labels is None else labels[self.numbers]

    def class_counts(self) -> dict[str, int]:
        if (labels := self.labels()) is None:
            return super().class_counts()
        counts = np.bincount(labels, minlength=len(self.schema.classes))
        return dict(zip(self.schema.classes, counts.tolist(), strict=True))

    def storage(self) -> dict[str, Any]:
        return self.below.storage()

    def followed_by(self, others: Sequence["Picked"]) -> "Picked":
        parts = [self, *others]
        firsts = np.cumsum([0, *(len(part.below) for part in parts)])
        return Picked(
            self.below.followed_by([other.below for other in others]),
            np.concatenate([x.numbers + first for x, first in zip(parts, firsts, strict=False)]),
            [digest for part in parts for digest in part.shard_digests],
            sum(part.total_bytes for part in parts),
        )
