"""Counts the floating-point operations of a model's training step, from its trace.

As is usual for model FLOPs, only matrix products and convolutions count, at two operations for each
multiplication, and nothing that is recomputed does. The backward pass repeats a product once for
each of its operands that needs a gradient.
"""

import math
from collections.abc import Callable, Collection, Iterable

import tensorflow as tf

from trainer.internals import tf_tracing
from trainer.model import graphs

_WITHOUT_GRADIENT = {"StopGradient", "Shape", "ShapeN", "Size"}


class _Uncountable(Exception):
    """A shape, or the length of a loop, is known only when the step runs."""


def count_flops(results: Iterable[tf.Tensor], differentiated: Iterable[tf.Variable]) -> int | None:
    """Counts what it takes to compute the results, and their gradients for these variables.

    Returns None if the trace does not show it.
    """
    handles = {id(handle) for each in differentiated for handle in tf_tracing.handles(each)}

    def is_differentiated(tensor: tf.Tensor) -> bool:
        is_variable = tensor.dtype == tf.resource
        return is_variable and not handles.isdisjoint(map(id, graphs.eager_sources(tensor)))

    try:
        return _count(list(results), is_differentiated)
    except _Uncountable:
        return None


def _count(results: Collection[tf.Tensor], is_differentiated: Callable[[tf.Tensor], bool]) -> int:
    """`is_differentiated` says it of the inputs of the results' graph."""
    needed = graphs.ancestors(results)
    if not needed:
        return 0
    with_gradient: set[tf.Operation] = set()
    total = 0
    for op in filter(needed.__contains__, next(iter(needed)).graph.get_operations()):
        needs_gradient = [tensor.op in with_gradient for tensor in op.inputs]
        is_source = op.type == "Placeholder" and is_differentiated(op.outputs[0])
        if is_source or (any(needs_gradient) and op.type not in _WITHOUT_GRADIENT):
            with_gradient.add(op)
        total += 2 * _multiplications(op) * (1 + sum(needs_gradient))
        total += _count_in_called_graphs(op, needs_gradient)
    return total


def _count_in_called_graphs(op: tf.Operation, needs_gradient: list[bool]) -> int:
    """A conditional counts as its costliest branch."""
    is_loop = op.type.endswith("While")
    counts = [0]
    for graph in tf_tracing.called_graphs(op):
        # A conditional's first input chooses the branch, and the others are the graph's.
        pairs = zip(reversed(graph.inputs), reversed(needs_gradient), strict=False)
        differentiated = {tensor.op for tensor, needs in pairs if needs}
        if is_loop and differentiated:  # The loop's state comes to depend on them too.
            differentiated |= {tensor.op for tensor in graph.inputs if tensor.dtype.is_floating}
        counts.append(_count(graph.outputs, lambda tensor: tensor.op in differentiated))  # noqa: B023
    return max(counts) * _iterations(op) if is_loop and max(counts) else max(counts)


def _iterations(loop: tf.Operation) -> int:
    """A recurrent layer has one for each row of the tensor that it unstacks."""
    for tensor in loop.inputs:
        if tensor.op.type == "TensorListFromTensor":
            return _shape(tensor.op.inputs[0])[0]
    maximum_iterations = tf.get_static_value(loop.inputs[1])
    if maximum_iterations is None or maximum_iterations < 0:
        raise _Uncountable
    return int(maximum_iterations)


def _multiplications(op: tf.Operation) -> int:
    if op.type == "MatMul" or op.type.startswith("BatchMatMul"):
        is_transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        return math.prod(_shape(op.outputs[0])) * _shape(op.inputs[0])[-2 if is_transposed else -1]
    if op.type == "Einsum" and len(op.inputs) == 2:
        return math.prod(_shape(op.outputs[0])) * _summed_size(op)
    if op.type.startswith(("Conv", "DepthwiseConv")):
        kernel = _shape(op.outputs[0] if "BackpropFilter" in op.type else op.inputs[1])
        feature_map = _shape(op.inputs[2] if "Backprop" in op.type else op.outputs[0])
        channels = math.prod(kernel[-2:]) if op.type.startswith("Depthwise") else kernel[-1]
        return math.prod(feature_map) // channels * math.prod(kernel)
    if op.type.startswith("CudnnRNN"):
        raise _Uncountable
    return 0


def _summed_size(einsum: tf.Operation) -> int:
    """The product of the lengths of the axes that an einsum of two operands sums over."""
    operands, _, result = einsum.get_attr("equation").decode().partition("->")
    first, second = operands.split(",")
    leading, _, trailing = first.partition("...")
    shape = _shape(einsum.inputs[0])
    lengths = dict(zip(leading, shape, strict=False))
    lengths |= dict(zip(reversed(trailing), reversed(shape), strict=False))
    return math.prod(lengths[axis] for axis in lengths if axis in second and axis not in result)


def _shape(tensor: tf.Tensor) -> list[int]:
    if not tensor.shape.is_fully_defined():
        raise _Uncountable
    return tensor.shape.as_list()
