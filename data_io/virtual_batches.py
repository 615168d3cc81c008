"""Which examples of a step the model sees together, and which replica holds them.

A global batch has `count` virtual batches. Virtual batch v is the examples whose offsets in the
global batch are v, v + count, v + 2 * count and so on. Hosts read every n-th position, so if n
divides `count`, each host reads whole virtual batches.

The replicas form equal *replica groups*, as for a cross-replica sum. Of g groups, each takes every
g-th virtual batch, and each of its replicas holds one *piece* of that batch. With 12 examples, 2
virtual batches and 4 replicas:

    virtual batch 0 = 0 2 4 6 8 10    group 0    replica 0: 0 2 4    replica 2: 6 8 10
    virtual batch 1 = 1 3 5 7 9 11    group 1    replica 1: 1 3 5    replica 3: 7 9 11
"""

import dataclasses
import math

import numpy as np
import tensorflow as tf


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchLayout:
    """How one topology holds the virtual batches of a step. Offsets count from the step's start.

    Attributes:
        global_batch_size: The examples in one update.
        virtual_batch_size: The examples that the model sees together.
        replicas: The number of replicas, on all hosts.
        hosts: The number of input pipelines.
        replica_groups: A divisor of both `replicas` and `count`. It is a multiple of
            `gcd(hosts, count)`, since a host reads examples of only some virtual batches. The size
            of a group divides that of a virtual batch.
        spans_replicas: Whether a group's replicas share each virtual batch. If not, each of them
            holds all of it, and they repeat one another's work.
        input_works_on_batches: Whether `input_fn` must get virtual batches, as for MixUp.
        sorts_standard_input: Whether the standard input is to sort each step's examples by their
            virtual batch, because that `input_fn` wraps it.
        input_reorders: Whether that wrapper may drop or move examples.
    """

    global_batch_size: int
    virtual_batch_size: int
    replicas: int = 1
    hosts: int = 1
    replica_groups: int = 1
    spans_replicas: bool = False
    input_works_on_batches: bool = False
    sorts_standard_input: bool = False
    input_reorders: bool = False

    def __post_init__(self) -> None:
        assert self.virtual_batch_size % self.group_size == 0

    @property
    def count(self) -> int:
        """The number of virtual batches in a step."""
        return self.global_batch_size // self.virtual_batch_size

    @property
    def group_size(self) -> int:
        return self.replicas // self.replica_groups

    @property
    def piece_size(self) -> int:
        """How many examples of a virtual batch one replica holds."""
        return self.virtual_batch_size // (self.group_size if self.spans_replicas else 1)

    @property
    def copies(self) -> int:
        """How many replicas hold each example."""
        return 1 if self.spans_replicas else self.group_size

    @property
    def replica_batch_size(self) -> int:
        return self.global_batch_size * self.copies // self.replicas

    def on_one_replica(self) -> "BatchLayout":
        """The same virtual batches, one after the other."""
        return dataclasses.replace(self, replicas=1, hosts=1, replica_groups=1)

    def group_of(self, replica: int) -> int:
        """A host's replicas take turns among the groups whose virtual batches that host reads."""
        host, local_replica = divmod(replica, self.replicas // self.hosts)
        stride = math.gcd(self.hosts, self.count)
        return host % stride + stride * (local_replica % (self.replica_groups // stride))

    def offsets_of_replica(self, replica: int) -> np.ndarray:
        """The examples that a replica holds, piece by piece."""
        offsets = np.arange(self.global_batch_size)
        local_replicas = self.replicas // self.hosts
        host, local_replica = divmod(replica, local_replicas)
        if self.spans_replicas:
            offsets = offsets[host :: self.hosts]
        in_group = offsets[offsets % self.replica_groups == self.group_of(replica)]
        pieces = self.sorted_by_virtual_batch(in_group).reshape(
            self.count // self.replica_groups, -1, self.piece_size
        )
        groups_on_host = self.replica_groups // math.gcd(self.hosts, self.count)
        return pieces[:, local_replica // groups_on_host if self.spans_replicas else 0].ravel()

    def offsets_of_host(self, host: int, batch_size: int) -> np.ndarray:
        """The examples of a host's replicas, which take turns to get `batch_size` of them."""
        local_replicas = self.replicas // self.hosts
        replicas = range(host * local_replicas, (host + 1) * local_replicas)
        by_replica = np.array([self.offsets_of_replica(replica) for replica in replicas])
        return by_replica.reshape(local_replicas, -1, batch_size).swapaxes(0, 1).ravel()

    def reading_context(self, host: int) -> tf.distribute.InputContext:
        """The shard of the input that a host reads. It may be more than its replicas hold."""
        shards = self.hosts
        if self.input_reorders:  # Otherwise what it drops would move other examples between hosts.
            shards = 1
        elif self.sorts_standard_input or not self.spans_replicas:
            shards = math.gcd(self.hosts, self.count)
        return tf.distribute.InputContext(shards, host % shards, self.replicas)

    def offsets_of_shard(self, context: tf.distribute.InputContext) -> np.ndarray:
        first, stride = context.input_pipeline_id, context.num_input_pipelines
        return np.arange(first, self.global_batch_size, stride)

    def sorted_by_virtual_batch(self, offsets: np.ndarray) -> np.ndarray:
        return offsets[np.argsort(offsets % self.count, kind="stable")]


def rows_of(wanted: np.ndarray, present: np.ndarray) -> np.ndarray:
    """The index in `present` of each of the `wanted` offsets."""
    order = np.argsort(present)
    return order[np.searchsorted(present, wanted, sorter=order)]


def rearrange(
    steps: tf.data.Dataset, present: np.ndarray, wanted: np.ndarray, batch_size: int
) -> tf.data.Dataset:
    """Turns a dataset with one step's `present` examples in each element into `wanted` batches."""
    if not np.array_equal(present, wanted):
        rows = rows_of(wanted, present)
        steps = steps.map(
            lambda step: tf.nest.map_structure(lambda values: tf.gather(values, rows), step)
        )
    return steps if len(wanted) == batch_size else steps.rebatch(batch_size, drop_remainder=True)
