"""The training order: which example comes when.

A run trains on an endless stream of examples, epoch after epoch. An example's *position* is its
place in that stream, and its *index* is its number in the source. An `Order` is a pure function
from position to index. It has no state, so a run can resume at any step without reading what came
before, and any number of hosts can each work out their own part of the same stream.

Small data gets a full shuffle in each epoch. For large data that would cost a request to the
storage for every record, so the order keeps neighbours close enough to be read together:

- A *strip* is a few records that lie side by side in storage, and are fetched in one read. Each
  epoch cuts the data into strips at a new offset, and shuffles the strips.
- A *window* is the 768 strips that are in use at one time. Each has its own *lane*, from 0 to 767.
  Positions go round the lanes, and take one record from each, until the strips are used up. Then
  the next window begins.

Here is one window, if there were 4 lanes and a strip had 3 records:

                  lane 0   lane 1   lane 2   lane 3
    the strip     30-32     6-8     51-53    18-20
    positions
      0 to 3        30        6       51       18
      4 to 7        31        7       52       19
      8 to 11       32        8       53       20

The storage sees four long reads, yet neighbouring positions come from places far apart, so a batch
is well mixed even if the files are sorted by class. With two hosts, each takes every second
position, which is every second lane, so no strip is read by both.

The records that do not fill a whole window are the *remainder*. They lie spread evenly between the
strips, and come at the end of the epoch, shuffled one by one.

Stored runs and configs call the size of a strip `run_length`, in records, and `run_bytes`. Stored
runs depend on every bit of the order, so a change to it needs a new `ORDER_VERSION`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.permutation import hash_pair, permute, to_range

ORDER_VERSION = 3  # A plain `Order` is of version 1, a `Mixture` of 2, and a `Bucketed` of 3.

# Any number of hosts that divides this gets whole lanes, and so whole strips.
LANES = 768
RUN_BYTES = 512 << 10  # The default size of a strip.
FULL_SHUFFLE_BYTES = 256 << 20  # Data up to this size gets no strips.
_MAX_STRIP_RECORDS = 64  # At the default size. A larger strip may have more, in proportion.

# A mixture's round has this many positions for each group, and at least the minimum.
_ROUND_LENGTH_PER_GROUP = 100
_MIN_ROUND_LENGTH = 1000
_MAX_BATCHES_IN_A_SPAN = 100

# Salts, which derive unrelated keys from the run's seed...
_EPOCH_SALT = 0
_AUGMENTATION_SALT = 1
_ROUND_SALT = 2
_GROUP_SALT = 3
_BUCKET_SALT = 4
# ...and from an epoch's key.
_OFFSET_SALT = 0
_STRIP_SALT = 1
_REMAINDER_SALT = 2


@dataclasses.dataclass(frozen=True)
class Order:
    """A pure function from position to example. Every epoch holds each example once.

    With the defaults, every record is a strip of its own, which makes a full shuffle.

    Attributes:
        size: The number of examples.
        seed: The run's seed.
        lanes: The number of strips in a window.
        run_length: The number of records in a strip.
        version: The `ORDER_VERSION` that a reader of the stored run needs.
    """

    size: int
    seed: int
    lanes: int = 1
    run_length: int = 1
    version: int = 1

    @classmethod
    def for_records(
        cls, size: int, seed: int, record_bytes: float, run_bytes: int = RUN_BYTES
    ) -> "Order":
        """Returns the order for storage where long reads are cheaper than scattered ones.

        `record_bytes` is the mean size of a record, and `run_bytes` the most that a strip may take.
        """
        record_limit = _MAX_STRIP_RECORDS * max(1, run_bytes // RUN_BYTES)
        longest_strip = max(1, min(record_limit, int(run_bytes // record_bytes)))
        window_count = -(-size // (LANES * longest_strip))
        # The strips are shortened until the windows just fit, which keeps the remainder small.
        strip_length = size // (LANES * window_count)
        if size * record_bytes <= FULL_SHUFFLE_BYTES or strip_length < 2:
            return cls(size, seed)
        return cls(size, seed, LANES, strip_length)

    @property
    def window(self) -> int:
        """The number of records in a window."""
        return self.lanes * self.run_length

    def indexes(self, positions: tf.Tensor) -> tf.Tensor:
        """Returns the index of the example at each position. Both are int64 vectors."""
        strip_count = self.size // self.window * self.lanes
        records_in_strips = strip_count * self.run_length
        remainder = self.size - records_in_strips

        epoch_key = hash_pair(hash_pair(self.seed, _EPOCH_SALT), positions // self.size)
        place = positions % self.size  # Within the epoch.

        # Which strip is in this position's lane? (Places in the remainder are replaced below.)
        first_slot_of_window = place // self.window * self.lanes
        lane = place % self.lanes
        slot = tf.minimum(first_slot_of_window + lane, strip_count - 1)
        strip = permute(slot, strip_count, hash_pair(epoch_key, _STRIP_SALT))

        # Before it in storage lie the earlier strips, and their share of the remainder.
        strip_start = strip * self.run_length + strip * remainder // strip_count
        place_in_strip = place % self.window // self.lanes
        index = strip_start + place_in_strip

        if remainder:
            place_in_remainder = tf.maximum(place - records_in_strips, 0)
            record = permute(place_in_remainder, remainder, hash_pair(epoch_key, _REMAINDER_SALT))
            strips_before = -(-(record + 1) * strip_count // remainder)
            is_in_strip = place < records_in_strips
            index = tf.where(is_in_strip, index, strips_before * self.run_length + record)

        # A new offset in each epoch gives a record new neighbours in its strip.
        offset = to_range(hash_pair(epoch_key, _OFFSET_SALT), self.size)
        return (index + offset) % self.size


@dataclasses.dataclass(frozen=True)
class Mixture(Order):
    """An order in which groups of examples, such as classes or data sets, come in set proportions.

    The stream is cut into *rounds* of about 1,000 positions or more. Every round holds each group
    in its proportion, at shuffled places. A group goes through all of its own examples, in a new
    order each time, before it repeats one.

    Attributes:
        quotas: How many positions of each round each group gets.
        groups: Each example's group. This follows from the data, and so is not stored.
    """

    version: int = 2
    quotas: tuple[int, ...] = ()
    groups: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def from_weights(
        cls, seed: int, groups: np.ndarray, weights: Sequence[float] | np.ndarray
    ) -> "Mixture":
        """Returns the mixture in which each example comes in proportion to its weight.

        `groups` and `weights` have a number for each example, which is equal within a group.
        """
        _, groups = np.unique(groups, return_inverse=True)
        proportions = np.bincount(groups, weights) / np.sum(weights)
        round_length = max(_MIN_ROUND_LENGTH, _ROUND_LENGTH_PER_GROUP * len(proportions))
        least_quotas = np.where(proportions > 0, 1, 0)  # A rare group is not rounded away.
        quotas = np.maximum(np.round(proportions * round_length), least_quotas).astype(int)
        return cls(len(groups), seed, quotas=tuple(quotas.tolist()), groups=groups)

    def indexes(self, positions: tf.Tensor) -> tf.Tensor:
        assert self.groups is not None
        quotas = np.array(self.quotas)
        group_sizes = np.bincount(self.groups)
        round_length = sum(self.quotas)

        # Shuffle the round. Its first places then belong to the first group, and so on.
        round_number = positions // round_length
        round_key = hash_pair(hash_pair(self.seed, _ROUND_SALT), round_number)
        place = permute(positions % round_length, round_length, round_key)
        group = tf.searchsorted(quotas.cumsum(), place, side="right")

        # Each group has an endless stream of its own, with its own epochs.
        quota = tf.gather(quotas, group)
        first_place = tf.gather(quotas.cumsum() - quotas, group)
        group_size = tf.gather(group_sizes, group)
        position_in_group = round_number * quota + place - first_place
        group_key = hash_pair(hash_pair(self.seed, _GROUP_SALT), group)
        epoch_key = hash_pair(group_key, position_in_group // group_size)
        member = permute(position_in_group % group_size, group_size, epoch_key)

        indexes_by_group = np.argsort(self.groups, kind="stable")
        first_member = tf.gather(group_sizes.cumsum() - group_sizes, group)
        return tf.gather(indexes_by_group, first_member + member)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bucketed(Order):
    """Another order, rearranged so that the examples of a global batch are of about one length.

    That order's stream is cut into *spans* of up to 100 batches, of which one ends with each epoch.
    A span is sorted by bucket and cut into batches again, and those are shuffled. So after each
    epoch, the run has had the same examples as in that order.

    Attributes:
        base: The other order.
        batch_size: The global batch size.
        bucket_lengths: The length of each bucket, rising.
        buckets: Each example's bucket. This follows from the data, and so is not stored.
    """

    version: int = 3
    base: Order
    batch_size: int
    bucket_lengths: tuple[int, ...]
    buckets: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)

    def indexes(self, positions: tf.Tensor) -> tf.Tensor:
        batch_size = self.batch_size
        step = positions // batch_size
        first_step, _ = self._span_of(step)
        first_steps, span_of_position = tf.unique(first_step, tf.int64)
        _, step_counts = self._span_of(first_steps)

        # Each span gets a row of the greatest length. Places beyond its end are sorted last.
        width = min(-(-self.size // batch_size), _MAX_BATCHES_IN_A_SPAN) * batch_size
        places = tf.range(width, dtype=tf.int64)
        base_positions = tf.reshape(first_steps[:, None] * batch_size + places, [-1])
        unsorted = tf.reshape(self.base.indexes(base_positions), [-1, width])
        is_in_span = places < step_counts[:, None] * batch_size
        buckets = tf.where(is_in_span, self._buckets_of(unsorted), len(self.bucket_lengths))
        by_bucket = tf.gather(unsorted, tf.argsort(buckets * width + places), batch_dims=1)

        span_key = hash_pair(hash_pair(self.seed, _BUCKET_SALT), first_step)
        batch = permute(step - first_step, tf.gather(step_counts, span_of_position), span_key)
        place = batch * batch_size + positions % batch_size
        return tf.gather(tf.reshape(by_bucket, [-1]), span_of_position * width + place)

    def _span_of(self, step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the first step of each step's span, and how many steps that has."""
        epoch = step * self.batch_size // self.size
        epoch_start, epoch_end = (-(-n * self.size // self.batch_size) for n in (epoch, epoch + 1))
        first_step = step - (step - epoch_start) % _MAX_BATCHES_IN_A_SPAN
        return first_step, tf.minimum(epoch_end - first_step, _MAX_BATCHES_IN_A_SPAN)

    def buckets_of_batches(self, positions: tf.Tensor) -> tf.Tensor:
        """Returns for each position the bucket that holds every example of its global batch."""
        last_positions = (positions // self.batch_size + 1) * self.batch_size - 1
        return self._buckets_of(self.indexes(last_positions))

    def _buckets_of(self, indexes: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.gather(self.buckets, indexes), tf.int64)


def to_json(order: Order) -> dict[str, Any]:
    """Returns the order as a run stores it."""
    return {
        name: to_json(value) if isinstance(value, Order) else value
        for name, value in vars(order).items()
        if name not in ("groups", "buckets")
    }


def from_json(content: dict[str, Any]) -> Order:
    """Returns the order that `to_json` stored, without what follows from the data."""
    values: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in content.items()
    }
    if "base" in values:
        values["base"] = from_json(values["base"])
        return Bucketed(**values)
    return Mixture(**values) if "quotas" in values else Order(**values)


def example_seeds(seed: int, positions: tf.Tensor) -> tf.Tensor:
    """Returns an int32 [n, 2] seed for the stateless random ops of the example at each position.

    A seed depends on the position alone, so an example is augmented alike on any host and after
    any resume, and differently in each epoch.
    """
    keys = hash_pair(hash_pair(seed, _AUGMENTATION_SALT), positions)
    pairs = hash_pair(keys[:, None], tf.range(2, dtype=tf.int64))
    return tf.cast(to_range(pairs, 1 << 31), tf.int32)
