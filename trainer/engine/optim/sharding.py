"""`Settings.shard_optimizer`: each replica keeps and updates one slice of the optimizer's state.

Every replica still holds all weights. It takes its slice of the summed gradients and of the
weights, and has the optimizer update that slice. An all-gather then puts the weights together.

A tensor is sliced along one axis, so that a slice is a block that a checkpoint can name. If the
replicas do not divide that axis, it is padded with zeros. Scalars stay whole on every replica.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from trainer.cluster import replicas
from trainer.internals import keras_optimizers, tf_runtime, tf_tracing
from trainer.store.bundles import Region

Tensors = Mapping[str, tf.Tensor]
Variables = Mapping[str, tf.Variable]
_MIN_BYTES_SENT_ALONE = 1 << 20  # Smaller tensors travel together, to spare the latency.


class Sharding:
    """Which part of a tensor each replica holds. Unlike in `Sliced`, each here holds all of it."""

    is_sharded = False

    # Within the strategy's scope.

    def slice_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of one replica's slice of a tensor."""
        return tuple(shape)

    def variable_for_slice(self, weight: Any) -> Any:
        """The variable that an optimizer updates in place of `weight`."""
        return weight

    def as_saved(self, variable: tf.Variable, whole_shape: Sequence[int]) -> Any:
        """How a checkpoint reads and assigns a variable of which each replica has a slice."""
        return variable

    # Within `strategy.run`.

    def own_slice(self, tensor: tf.Tensor) -> tf.Tensor:
        """This replica's slice of a tensor that is the same on all."""
        return tensor

    def reduce_scatter(self, tensors: Sequence[tf.Tensor], whole: tf.Tensor) -> list[tf.Tensor]:
        """Sums over the replicas. Returns this one's slice of each tensor, and then `whole`."""
        *sums, whole = replicas.all_reduce_sum([*tensors, whole])
        return [*map(self.own_slice, sums), whole]

    def all_gather(self, slices: Tensors, like: Variables) -> Tensors:
        """Puts the replicas' slices together, with the shapes of the variables of their names."""
        return slices

    def add_up(self, partial_sums: Tensors, like: Variables) -> tf.Tensor:
        """Adds numbers that are each a sum over this replica's slice, for the whole tensors."""
        return tf.add_n(list(partial_sums.values()))

    def on_all_slices(self, condition: tf.Tensor) -> tf.Tensor:
        """Whether what this replica found of its slices holds for the others' too."""
        return condition

    @contextlib.contextmanager
    def updating(self, weights: Variables, slices: Variables) -> Iterator[None]:
        """Gives the slices the weights' values, and afterwards the weights those of the slices."""
        yield

    def summing_norms(self, slices: Variables) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which an optimizer's norm of a slice is that of the whole tensor."""
        return contextlib.nullcontext()


class _Cut(NamedTuple):
    """How a tensor is cut into slices."""

    axis: int
    length: int  # Of each slice along that axis, with any padding.


class Sliced(Sharding):
    """Each of a strategy's replicas holds one slice."""

    is_sharded = True

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self._count = strategy.num_replicas_in_sync
        self._has_cpu_workers = tf_runtime.has_cpu_workers(strategy)
        replica_ids = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        self._first_local_replica = int(strategy.experimental_local_results(replica_ids)[0])

    def slice_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        if not len(shape):
            return ()
        axis, length = self._cut(shape)
        return _with_length(shape, axis, length)

    def variable_for_slice(self, weight: Any) -> Any:
        return variable_like(weight, tf.zeros(self.slice_shape(weight.shape), weight.dtype))

    def as_saved(self, variable: tf.Variable, whole_shape: Sequence[int]) -> Any:
        if not len(whole_shape):
            return variable
        axis, length = self._cut(whole_shape)
        local_slices = self._strategy.experimental_local_results(variable)
        start = min(self._first_local_replica * length, whole_shape[axis])
        stop = min(start + len(local_slices) * length, whole_shape[axis])
        region = Region.whole(whole_shape).narrowed(axis, start, stop)
        return SlicedVariable(local_slices, axis, region)

    def own_slice(self, tensor: tf.Tensor) -> tf.Tensor:
        tensor = tf.convert_to_tensor(tensor)
        rank = tensor.shape.rank
        if not rank:
            return tensor
        axis, length = self._cut(tensor.shape)
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        start = _with_length([0] * rank, axis, replica * length)
        return tf.slice(self._padded(tensor), start, self.slice_shape(tensor.shape))

    def reduce_scatter(self, tensors: Sequence[tf.Tensor], whole: tf.Tensor) -> list[tf.Tensor]:
        """Workers on CPUs send each other only the slices of large tensors, at half the bytes."""
        # Collectives run in this order, and the last layer's gradient is the first to be ready.
        scattered = {
            place: self._sum_by_all_to_all(tensor)
            for place, tensor in reversed(list(enumerate(tensors)))
            if self._has_cpu_workers and isinstance(tensor, tf.Tensor) and _is_large(tensor)
        }
        others = [tensor for place, tensor in enumerate(tensors) if place not in scattered]
        reduced = iter(super().reduce_scatter(others, whole))
        places = range(len(tensors) + 1)
        return [scattered[place] if place in scattered else next(reduced) for place in places]

    def all_gather(self, slices: Tensors, like: Variables) -> Tensors:
        whole = dict(slices)
        for names in _packs(slices):
            flat = [tf.reshape(slices[name], [1, -1]) for name in names]
            row = tf.concat(flat, 1)
            is_direct = self._has_cpu_workers and row.dtype == tf.float32
            rows = (
                tf_runtime.all_gather_equal_shapes(row) if is_direct else replicas.all_gather(row)
            )
            rows_by_name = tf.split(rows, [each.shape[1] for each in flat], 1)
            for name, row_of_each_replica in zip(names, rows_by_name, strict=True):
                whole[name] = self._join(row_of_each_replica, like[name].shape)
        return whole

    def add_up(self, partial_sums: Tensors, like: Variables) -> tf.Tensor:
        shares = [
            value if len(like[name].shape) else value / self._count
            for name, value in partial_sums.items()
        ]
        return replicas.all_reduce_sum(tf.add_n(shares))

    def on_all_slices(self, condition: tf.Tensor) -> tf.Tensor:
        return replicas.all_reduce_sum(tf.cast(~condition, tf.float32)) == 0

    @contextlib.contextmanager
    def updating(self, weights: Variables, slices: Variables) -> Iterator[None]:
        before = [self.own_slice(weights[name].read_value()) for name in slices]
        replicas.assign(list(slices.values()), before)
        yield
        updated = {name: variable.read_value() for name, variable in slices.items()}
        after = self.all_gather(updated, weights)
        replicas.assign([weights[name] for name in after], list(after.values()))

    def summing_norms(self, slices: Variables) -> contextlib.AbstractContextManager[None]:
        """All-reduces the result of each op that sums a tensor of a slice's shape to one number.

        That is how every library takes a norm. A mean or a maximum is left as it is, and so fails
        the trial in `sharding_trial`.
        """
        slice_shapes = {tuple(variable.shape) for variable in slices.values()} - {()}

        def sum_over_replicas(op: tf.Operation) -> list[tf.Tensor] | None:
            if op.type not in ("Sum", "L2Loss") or op.outputs[0].shape.num_elements() != 1:
                return None
            summed = op.inputs[0]
            # A global norm goes on to add a stack of such sums, which are whole already.
            if tuple(summed.shape) not in slice_shapes or summed.op.type == "Pack":
                return None
            return [replicas.all_reduce_sum(op.outputs[0])]

        return tf_tracing.updating_within_replicas(self._strategy, sum_over_replicas)

    def _cut(self, shape: Sequence[int]) -> _Cut:
        """Takes the first of the axes that need the least padding."""
        cuts = [_Cut(axis, -(-size // self._count)) for axis, size in enumerate(shape)]
        return min(cuts, key=lambda cut: math.prod(_with_length(shape, *cut)))

    def _padded(self, tensor: tf.Tensor) -> tf.Tensor:
        axis, length = self._cut(tensor.shape)
        padding = length * self._count - tensor.shape[axis]
        return (
            tf.pad(tensor, _padding_after(tensor.shape.rank, axis, padding)) if padding else tensor
        )

    def _sum_by_all_to_all(self, tensor: tf.Tensor) -> tf.Tensor:
        shape = tensor.shape
        axis, _ = self._cut(shape)
        by_replica = tf.reshape(self._padded(tensor), [math.prod(shape[:axis]), self._count, -1])
        received = tf_runtime.all_to_all(tf.transpose(by_replica, [1, 0, 2]))
        return tf.reshape(tf.reduce_sum(received, 0), self.slice_shape(shape))

    def _join(self, row_of_each_replica: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
        axis, length = self._cut(shape)
        by_replica = tf.reshape(row_of_each_replica, [self._count, math.prod(shape[:axis]), -1])
        padded_shape = _with_length(shape, axis, length * self._count)
        padded = tf.reshape(tf.transpose(by_replica, [1, 0, 2]), padded_shape)
        return tf.slice(padded, [0] * len(shape), list(shape))


class SlicedVariable:
    """The slices that this worker's replicas hold of one tensor, seen from the host as one array.

    Attributes:
        region: Where that array lies in the whole tensor.
        shape: Its shape, without any padding.
    """

    def __init__(self, local_slices: Sequence[tf.Variable], axis: int, region: Region) -> None:
        self._local_slices = local_slices
        self._axis = axis
        self.region = region
        self.shape = region.size

    def numpy(self) -> np.ndarray:
        """Returns the values. A single slice on a CPU is not copied."""
        first, *others = (np.asarray(each.value()) for each in self._local_slices)
        padded = np.concatenate([first, *others], self._axis) if others else first
        return padded[tuple(map(slice, self.shape))]

    def assign(self, values: np.ndarray) -> None:
        """Gives each replica its slice of the values."""
        length = self._local_slices[0].shape[self._axis]
        starts = range(length, length * len(self._local_slices), length)
        for variable, part in zip(
            self._local_slices, np.split(values, starts, self._axis), strict=True
        ):
            if padding := length - part.shape[self._axis]:
                part = np.pad(part, _padding_after(part.ndim, self._axis, padding))
            variable.assign(part)


def variable_like(weight: Any, value: tf.Tensor) -> Any:
    """Makes a variable of the weight's library and name. Optimizers go by both."""
    if isinstance(weight, keras.Variable):
        return keras_optimizers.keras_variable_like(weight, value)
    return tf.Variable(value, name=weight.name.removesuffix(":0"))


def _with_length(shape: Sequence[Any], axis: int, length: Any) -> tuple[Any, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _padding_after(rank: int, axis: int, amount: int) -> tuple[tuple[int, int], ...]:
    return _with_length([(0, 0)] * rank, axis, (0, amount))


def _is_large(tensor: tf.Tensor) -> bool:
    return (tensor.shape.num_elements() or 0) * tensor.dtype.size >= _MIN_BYTES_SENT_ALONE


def _packs(slices: Tensors) -> Iterator[list[str]]:
    """Groups the names of the slices by the collective that gathers them. Scalars need none."""
    small_by_dtype: dict[tf.DType, list[str]] = {}
    for name, values in slices.items():
        if _is_large(values):
            yield [name]
        elif values.shape.rank:
            small_by_dtype.setdefault(values.dtype, []).append(name)
    yield from small_by_dtype.values()
