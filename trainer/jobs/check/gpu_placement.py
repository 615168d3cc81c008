"""Where a traced loop's tensors would be on a machine with GPUs, worked out without one.

An op with no GPU kernel runs on the host. So do many ops on int32 and bool, whose "GPU" kernels
keep their arguments in the host's memory. Either way the GPU must stop, and copy its tensor there.
This reads the graph as it was traced, which Grappler may yet change.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.internals import gpu_kernels, tf_tracing
from trainer.model import graphs

HOST_DEVICE = "CPU:0"  # Replicas must be on other devices.
_OPS_THAT_READ_ONLY_A_SHAPE = {"Shape", "ShapeN", "Size", "Rank"}


class Memory(enum.Enum):
    HOST = enum.auto()
    GPU = enum.auto()
    # Never counted as a copy: constants, shapes, the traced function's arguments, and what
    # stateless ops compute from those alone.
    EITHER = enum.auto()


class Value(NamedTuple):
    memory: Memory
    size: int  # In elements. One that is not known is taken to be that of the op's largest input.


class Crossing(NamedTuple):
    """An op that takes a tensor from a GPU to the host."""

    op: tf.Operation
    tensor: tf.Tensor
    size: int
    has_gpu_kernel: bool


class Placement:
    """Follows every tensor of a traced function.

    Attributes:
        crossings: Those outside `strategy.gather`, whose results are meant for the host.
        all_reduce_count: The number of sums over the replicas.
    """

    def __init__(self, traced: graphs.Traced) -> None:
        self.crossings: list[Crossing] = []
        self.all_reduce_count = 0
        self._follow(traced.graph, [_as_an_argument(tensor) for tensor in traced.graph.inputs], "")

    def _follow(self, graph: Any, arguments: Sequence[Value], device: str) -> list[Value]:
        """Returns the values of a graph's results. Ops without a device take the caller's."""
        values = {
            tensor.ref(): value for tensor, value in zip(graph.inputs, arguments, strict=False)
        }
        for op in graphs.needed_ops(graph):
            if op.type == "Placeholder":
                values.setdefault(op.outputs[0].ref(), _as_an_argument(op.outputs[0]))
                continue
            inputs = [values[tensor.ref()] for tensor in op.inputs]
            outputs = self._place(op, inputs, op.device or device)
            values.update(zip((tensor.ref() for tensor in op.outputs), outputs, strict=True))
        return [values[tensor.ref()] for tensor in graph.outputs]

    def _place(self, op: tf.Operation, inputs: list[Value], device: str) -> list[Value]:
        if op.type in ("Identity", "IdentityN"):
            return inputs
        if called_graphs := tf_tracing.called_graphs(op):
            is_call = op.type.endswith("PartitionedCall")
            # The first input of a conditional chooses the branch.
            arguments = inputs if is_call or op.type.endswith("While") else inputs[1:]
            results = [self._follow(graph, arguments, device) for graph in called_graphs]
            return results[0]  # Those of a loop's body, or of the first branch.

        is_constant = not op.op_def.is_stateful and all(
            each.memory is Memory.EITHER for each in inputs
        )
        if op.type.startswith("Iterator"):
            return _values(
                op, inputs, [_memory_of_iterator_output(tensor) for tensor in op.outputs]
            )
        if is_constant or op.type in _OPS_THAT_READ_ONLY_A_SHAPE:
            return _values(op, inputs, [Memory.EITHER] * len(op.outputs))

        self.all_reduce_count += op.type.startswith("CollectiveReduce")
        kernel = gpu_kernels.gpu_kernel(op)
        has_gpu_kernel = kernel is not None
        if device.endswith(HOST_DEVICE):
            kernel = None
        wanted = _memories(op, op.op_def.input_arg, op.inputs, kernel)
        for tensor, value, memory in zip(op.inputs, inputs, wanted, strict=True):
            is_handle = tensor.dtype in (tf.resource, tf.variant)
            is_copied = value.memory is Memory.GPU and memory is Memory.HOST and not is_handle
            if is_copied and not _is_within_gather(op):
                self.crossings.append(Crossing(op, tensor, value.size, has_gpu_kernel))
        return _values(op, inputs, list(_memories(op, op.op_def.output_arg, op.outputs, kernel)))


def _as_an_argument(tensor: tf.Tensor) -> Value:
    return Value(Memory.EITHER, tensor.shape.num_elements() or 1)


def _memory_of_iterator_output(tensor: tf.Tensor) -> Memory:
    """Prefetching leaves int32 and strings on the host."""
    return Memory.HOST if tensor.dtype in (tf.int32, tf.string) else Memory.GPU


def _values(op: tf.Operation, inputs: Sequence[Value], memories: Sequence[Memory]) -> list[Value]:
    largest_input = max((value.size for value in inputs), default=1)
    sizes = [tensor.shape.num_elements() for tensor in op.outputs]
    return [
        Value(memory, largest_input if size is None else size)
        for memory, size in zip(memories, sizes, strict=True)
    ]


def _memories(
    op: tf.Operation, arguments: Sequence[Any], tensors: Sequence[tf.Tensor], kernel: Any
) -> Iterator[Memory]:
    """Where `kernel` wants each input or leaves each output. One argument may be many tensors."""
    names = []
    for argument in arguments:
        count = 1
        if argument.number_attr:
            count = op.get_attr(argument.number_attr)
        elif argument.type_list_attr:
            count = len(op.get_attr(argument.type_list_attr))
        names += [argument.name] * count
    for name, tensor in zip(names, tensors, strict=True):
        is_on_host = kernel is None or name in kernel.host_memory_arg or tensor.dtype == tf.string
        yield Memory.HOST if is_on_host else Memory.GPU


def _is_within_gather(op: tf.Operation) -> bool:
    return any(
        frame.name == "gather" and frame.filename.endswith("distribute_lib.py")
        for frame in op.traceback or ()
    )
