"""Finds out from a traced step whether it looks across the examples of a batch.

The trace has a prime batch size, so that the batch axis of a tensor stands out. Each tensor is
classed by how it depends on the examples. One that loses its batch axis in an unknown way counts as
mixed, which costs some speed and never changes a result.
"""

import enum
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.internals import tf_tracing
from trainer.model import graphs


class Kind(enum.IntEnum):
    """How a tensor depends on the examples of its batch. A later kind outranks an earlier one."""

    CONSTANT = enum.auto()  # Not at all.
    PER_EXAMPLE = enum.auto()  # Each place along its batch axis depends on one example.
    MEAN = enum.auto()  # It is a mean over the examples, so the means of any parts give it.
    SUM = enum.auto()  # It is a sum over them, which may yet be divided by their number.
    MIXED = enum.auto()


class Dependence(NamedTuple):
    kind: Kind
    op_name: str = ""  # An op that combined examples on the way to it.


_CONSTANT = Dependence(Kind.CONSTANT)
_PER_EXAMPLE = Dependence(Kind.PER_EXAMPLE)

_SHAPE_ONLY_OPS = {"Shape", "ShapeN", "Size", "Rank", "OnesLike", "ZerosLike"}
_REDUCTIONS = {"Sum": Kind.SUM, "L2Loss": Kind.SUM, "Mean": Kind.MEAN}
_DIVISIONS = {"RealDiv", "DivNoNan"}
_PRODUCTS = {"Mul", "MulNoNan"}
_OPS_LINEAR_IN_ALL_INPUTS = {"Add", "AddV2", "AddN", "Sub", "Pack", "ConcatV2"}
_OTHER_LINEAR_OPS = {
    *("Identity", "Cast", "Neg", "Reshape", "Squeeze", "ExpandDims", "StridedSlice", "Fill"),
    *("Sum", "Mean", "CheckNumerics", "EnsureShape", "UnsortedSegmentSum"),
}
# These keep the batch axis, and may still move values along it.
_MOVING_OPS = re.compile(r"Scatter|Segment|Stitch|Shuffle|Unique|GatherNd|PyFunc")
_OPS_OVER_LATER_AXES = re.compile(r"TopK|FFT|Conv\d|Pool|Resize")
_MATRIX_OPS = re.compile(r"Qr|Svd|Eig|Cholesky|Matrix(Band|Solve|Triangular)")
_INDEX_OF_AXIS_INPUT = {
    "ReverseV2": 1,
    "Cumsum": 1,
    "Cumprod": 1,
    "CumulativeLogsumexp": 1,
    "Roll": 2,
    "GatherV2": 2,
}


class ExampleMixing:
    """The dependence of each tensor in a graph on the examples of a batch."""

    def __init__(
        self,
        graph: tf.Graph,
        batch_size: int,
        inputs: Mapping[Any, Dependence],
        overrides: Mapping[Any, Sequence[tf.Tensor]] | None = None,
    ) -> None:
        """Follows the graph's ops in order.

        Args:
            graph: It has been traced for batches of `batch_size`.
            batch_size: A prime that divides no other axis.
            inputs: The dependence of some tensors, by their `ref()`. Other inputs are constant.
            overrides: Likewise, tensors that count as others do, whatever ops lie between.
        """
        self._batch_size = batch_size
        self._dependences = dict(inputs)
        overrides = overrides or {}
        for op in graph.get_operations():
            operands = [self.of(tensor) for tensor in op.inputs]
            if self._depends_on_division(op):
                operands.append(Dependence(Kind.MIXED, op.name))
            if op.type not in _SHAPE_ONLY_OPS and max(operands, default=_CONSTANT) > _CONSTANT:
                results = self._of_results(op, operands)
                self._dependences |= zip((each.ref() for each in op.outputs), results, strict=False)
                for handle in graphs.written_handles(op):  # Later reads see the whole batch.
                    self._dependences[handle.ref()] = Dependence(Kind.MIXED, op.name)
            for output in op.outputs:
                if output.ref() in overrides:
                    self._dependences[output.ref()] = self.of(*overrides[output.ref()])

    @classmethod
    def from_batch(
        cls,
        rows: Sequence[tf.Tensor],
        overrides: Mapping[Any, Sequence[tf.Tensor]],
    ) -> "ExampleMixing":
        """Follows the graph that is being traced from a batch's tensors."""
        inputs = {tensor.ref(): _PER_EXAMPLE for tensor in rows}
        return cls(tf.compat.v1.get_default_graph(), rows[0].shape[0], inputs, overrides)

    def of(self, *tensors: tf.Tensor) -> Dependence:
        """The highest kind among these tensors."""
        dependences = (self._dependences.get(tensor.ref(), _CONSTANT) for tensor in tensors)
        return max(dependences, default=_CONSTANT)

    def mixing_op(self, tensors: Iterable[tf.Tensor], allowed: Kind) -> str | None:
        """Names an op by which any of the tensors is of a higher kind than `allowed`."""
        dependence = self.of(*tensors)
        return dependence.op_name if dependence.kind > allowed else None

    def _depends_on_division(self, op: tf.Operation) -> bool:
        """Whether the op numbers a batch's rows, or counts them in a variable."""
        if op.type == "Range":
            return bool(self._batch_axes(op.outputs[0]))
        return op.type == "AssignAddVariableOp" and bool(self._power_from_batch_size(op.inputs[1]))

    def _of_results(self, op: tf.Operation, operands: list[Dependence]) -> list[Dependence]:
        if op.type == "IdentityN":
            return operands
        if called_graphs := tf_tracing.called_graphs(op):
            return self._of_call(op, operands, called_graphs)
        worst = max(operands)
        if worst.kind is Kind.PER_EXAMPLE:
            kinds = [self._kind_from_rows(op, operands, output) for output in op.outputs]
            return [
                _PER_EXAMPLE if kind is Kind.PER_EXAMPLE else Dependence(kind, op.name)
                for kind in kinds
            ]
        return [worst._replace(kind=self._kind_from_reduced(op, operands))] * len(op.outputs)

    def _kind_from_rows(
        self, op: tf.Operation, operands: list[Dependence], output: tf.Tensor
    ) -> Kind:
        if self._moves_along_batch_axis(op, operands) or self._scaling_by_batch_size(op):
            return Kind.MIXED
        if output.dtype == tf.variant or len(self._batch_axes(output)) == 1:
            return Kind.PER_EXAMPLE
        is_reduced = op.type in _REDUCTIONS and op.inputs[0].shape.is_fully_defined()
        return _REDUCTIONS[op.type] if is_reduced else Kind.MIXED

    def _moves_along_batch_axis(self, op: tf.Operation, operands: list[Dependence]) -> bool:
        if any(len(self._batch_axes(tensor)) > 1 for tensor in op.inputs):
            return True
        if _MOVING_OPS.search(op.type):
            return True
        axes = self._batch_axes(op.inputs[0])
        if operands[0].kind is not Kind.PER_EXAMPLE or not axes:
            return False
        (axis,) = axes
        rank = op.inputs[0].shape.rank
        if op.type.startswith("FusedBatchNorm"):
            channel_axis = op.get_attr("data_format").index(b"C")  # Where LayerNorm has its rows.
            return op.get_attr("is_training") and axis != channel_axis
        if op.type == "TensorListFromTensor":  # A loop over the examples may carry anything along.
            return axis == 0
        if op.type == "StridedSlice":
            return self._reverses_or_shifts(op, axis)
        if _MATRIX_OPS.search(op.type):
            return axis >= rank - 2
        if op.type in _INDEX_OF_AXIS_INPUT:
            moved_axes = tf.get_static_value(op.inputs[_INDEX_OF_AXIS_INPUT[op.type]])
            return moved_axes is None or axis in np.ravel(moved_axes) % rank
        if "Softmax" in op.type:
            return axis == rank - 1
        return bool(_OPS_OVER_LATER_AXES.search(op.type)) and (axis > 0 or rank == 1)

    def _reverses_or_shifts(self, op: tf.Operation, axis: int) -> bool:
        """Whether a slice does. Its masks are read as far as to find the entry for `axis`."""
        begin, strides = tf.get_static_value(op.inputs[1]), tf.get_static_value(op.inputs[3])
        if strides is None:
            return True
        if op.get_attr("ellipsis_mask") or op.get_attr("new_axis_mask"):
            return min(strides) < 0 and (axis > 0 or not op.get_attr("ellipsis_mask") & 1)
        is_shifted = begin is not None and axis < len(begin) and begin[axis] % self._batch_size
        return bool(is_shifted or (axis < len(strides) and strides[axis] < 0))

    def _kind_from_reduced(self, op: tf.Operation, operands: list[Dependence]) -> Kind:
        """A mean stays one only through ops that are linear in it."""
        kinds = [operand.kind for operand in operands]
        kind = max(kinds)
        dependent_count = len(kinds) - kinds.count(Kind.CONSTANT)
        if op.type in _OPS_LINEAR_IN_ALL_INPUTS:
            # A constant added to a sum would count once for each part of the batch.
            allowed = {Kind.MEAN, Kind.CONSTANT} if kind is Kind.MEAN else {kind}
            terms = kinds[:-1] if op.type == "ConcatV2" else kinds
            return kind if allowed.issuperset(terms) else Kind.MIXED
        is_linear = dependent_count == 1 and (
            op.type in _PRODUCTS | _OTHER_LINEAR_OPS or (op.type in _DIVISIONS and kinds[0] is kind)
        )
        power = self._scaling_by_batch_size(op)
        if is_linear and kind is Kind.SUM and power == -1:
            return Kind.MEAN
        return kind if is_linear and not power else Kind.MIXED

    def _of_call(
        self, op: tf.Operation, operands: list[Dependence], called_graphs: Sequence[Any]
    ) -> list[Dependence]:
        """Follows a function, the branches of a conditional, or a loop's body and its condition."""
        if "While" in op.type:
            # What starts as zeros may hold the examples' values after one pass.
            operands = [
                max(operand, _PER_EXAMPLE) if self._may_hold_rows(tensor) else operand
                for operand, tensor in zip(operands, op.inputs, strict=True)
            ]
        results = []
        for graph in called_graphs:
            arguments = operands[len(operands) - len(graph.inputs) :]
            inputs = dict(zip((each.ref() for each in graph.inputs), arguments, strict=True))
            inner = ExampleMixing(graph, self._batch_size, inputs)
            results.append([inner.of(output) for output in graph.outputs])

        if "While" in op.type:
            after_one_pass, (condition,) = results
            is_steady = all(new <= old for new, old in zip(after_one_pass, operands, strict=True))
            if is_steady and condition == _CONSTANT:
                return operands
        elif "Call" in op.type or operands[0] == _CONSTANT:
            return [max(alternatives) for alternatives in zip(*results, strict=True)]
        return [Dependence(Kind.MIXED, op.name)] * len(op.outputs)

    def _may_hold_rows(self, tensor: tf.Tensor) -> bool:
        return tensor.dtype == tf.variant or bool(self._batch_axes(tensor))

    def _batch_axes(self, tensor: tf.Tensor) -> list[int]:
        lengths = enumerate(tensor.shape or ())
        return [axis for axis, length in lengths if length and length % self._batch_size == 0]

    def _scaling_by_batch_size(self, op: tf.Operation) -> int:
        """1 if the op multiplies by the batch size, -1 if it divides by it, and else 0."""
        if op.type not in _PRODUCTS | _DIVISIONS:
            return 0
        first, second = (self._power_from_batch_size(tensor) for tensor in op.inputs)
        return first - second if op.type in _DIVISIONS else first + second

    def _power_from_batch_size(self, scalar: tf.Tensor) -> int:
        if self.of(scalar) != _CONSTANT or (scalar.shape.num_elements() or np.inf) > 8:
            return 0
        value = tf.get_static_value(scalar)
        if value is None:
            if scalar.op.type in ("Cast", "Prod", "Identity"):
                return self._power_from_batch_size(scalar.op.inputs[0])
            if scalar.op.type == "StridedSlice":  # As in `tf.shape(rows)[0]`.
                sizes, begin = map(tf.get_static_value, scalar.op.inputs[:2])
                is_known = sizes is not None and begin is not None and sizes.ndim == 1
                return self._power_in(sizes[begin[0]]) if is_known else 0
            return self._scaling_by_batch_size(scalar.op)
        return self._power_in(value)

    def _power_in(self, factors: Any) -> int:
        number = abs(float(np.prod(factors, dtype=np.float64)))
        if number and number % self._batch_size == 0:
            return 1
        return -1 if np.isclose(number * self._batch_size, 1) else 0
