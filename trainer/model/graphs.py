"""Questions about traced graphs: which ops they hold, and what depends on what."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from trainer.internals import tf_tracing

Traced: TypeAlias = tf.types.experimental.ConcreteFunction
_RANDOM_OPS = re.compile(
    r"Random(?!IndexShuffle)|TruncatedNormal|Multinomial|SampleDistorted|CandidateSampler"
    r"|StatelessShuffle"
)
_WRITING_OPS = re.compile(
    r"Assign\w*VariableOp|Resource(Scatter|StridedSliceAssign)|RngReadAndSkip"
)


def is_random(op_type: str) -> bool:
    return bool(_RANDOM_OPS.search(op_type))


def op_types(traced: Traced) -> set[str]:
    """The types of all ops in a function, and in those that it calls."""
    return {node.op for node in _all_nodes(traced.graph.as_graph_def())}


def python_ops(graph: tf.compat.v1.GraphDef) -> list[str]:
    """The names of the ops that call back into this process's Python."""
    return [node.name for node in _all_nodes(graph) if "PyFunc" in node.op]


def _all_nodes(graph: tf.compat.v1.GraphDef) -> Iterator[Any]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def unseeded_random_ops(traced: Traced) -> list[str]:
    """The types of the stateful random ops whose results are used, and so were not replaced."""
    graph = traced.graph.as_graph_def()
    types = _used_op_types(graph.node, results=[])
    for function in graph.library.function:
        types |= _used_op_types(function.node_def, function.ret.values())
    return sorted(name for name in types if is_random(name) and not name.startswith("Stateless"))


def _used_op_types(nodes: Sequence[Any], results: Iterable[str]) -> set[str]:
    tensor_names = [*results, *(name for node in nodes for name in node.input)]
    used_nodes = {name.partition(":")[0] for name in tensor_names}
    return {node.op for node in nodes if node.name in used_nodes}


def ancestors(tensors: Iterable[tf.Tensor]) -> set[tf.Operation]:
    """The ops that compute `tensors` within their own graph."""
    visited = set()
    pending = [tensor.op for tensor in tensors if tf.is_symbolic_tensor(tensor)]
    while pending:
        op = pending.pop()
        if op in visited:
            continue
        visited.add(op)
        pending += [tensor.op for tensor in op.inputs]
    return visited


def needed_ops(graph: Any) -> list[tf.Operation]:
    """The ops of a function's graph that its results and its effects need, in their order."""
    needed = set()
    pending = [*(tensor.op for tensor in graph.outputs), *graph.control_outputs]
    while pending:
        op = pending.pop()
        if op not in needed:
            needed.add(op)
            pending += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return [op for op in graph.get_operations() if op in needed]


def inputs_of(tensor: tf.Tensor) -> Iterator[tf.Tensor]:
    """The tensor and all that it is computed from, also in the graphs around its own."""
    if not tf.is_symbolic_tensor(tensor):
        return
    ops = ancestors([tensor])
    for op in ops:
        yield from op.outputs
    for outer, inner in getattr(tensor.graph, "captures", ()):
        if inner.op in ops:
            yield from inputs_of(outer)


def reads_variables(*tensors: tf.Tensor) -> bool:
    """Whether any of the tensors is computed from a variable or another resource."""
    return any(source.dtype == tf.resource for op in ancestors(tensors) for source in op.inputs)


def writes_in_part(op: tf.Operation) -> bool:
    """Whether the op changes only some entries of a variable."""
    return op.type.startswith(("ResourceScatter", "ResourceStridedSliceAssign"))


def writes(ops: Iterable[tf.Operation]) -> Iterator[tuple[tf.Operation, tf.Tensor]]:
    """Each op that changes a variable, itself or in a branch or a loop, and that one's handle."""
    for op in ops:
        for tensor in written_handles(op):
            for handle in eager_sources(tensor):
                yield op, handle


def written_handles(op: tf.Operation) -> list[tf.Tensor]:
    """Those of the op's inputs that stand for variables that it changes."""
    read_only_indexes = [] if _WRITING_OPS.match(op.type) else tf_tracing.read_only_inputs(op)
    if read_only_indexes is None:  # It neither writes nor calls a function.
        return []
    return [
        tensor
        for index, tensor in enumerate(op.inputs)
        if tensor.dtype == tf.resource and index not in read_only_indexes
    ]


def eager_sources(tensor: tf.Tensor) -> Iterator[tf.Tensor]:
    """The tensors from outside all graphs that `tensor` is computed from."""
    if not tf.is_symbolic_tensor(tensor):
        yield tensor
        return
    ops = ancestors([tensor])
    for outer, inner in tensor.graph.captures:
        if inner.op in ops:
            yield from eager_sources(outer)


def loop_counters(outermost: tf.Graph) -> list[tf.Tensor]:
    """The counter of each loop that is being traced within `outermost`, from the innermost out."""
    if tf.executing_eagerly():
        return []
    counters = []
    graph = tf.compat.v1.get_default_graph()
    while graph is not None:
        if graph is not outermost and type(graph).__name__ == "WhileBodyFuncGraph":
            counters.append(graph.get_operations()[0].outputs[0])
        if "loop_body" in graph.get_name_scope():  # The scope of tf.vectorized_map.
            indexes = [
                op.outputs[0]
                for op in graph.get_operations()
                if op.type == "PlaceholderWithDefault" and "loop_body" in op.name
            ]
            counters += indexes[-1:]
        if graph is outermost:
            break
        graph = getattr(graph, "outer_graph", None)
    return counters


@contextlib.contextmanager
def without_a_global_seed() -> Iterator[None]:
    """Hides the graph's seed for a while, so that only ops that are given a seed have one."""
    graph = tf.compat.v1.get_default_graph()
    seed = graph.seed
    graph.seed = None
    try:
        yield
    finally:
        graph.seed = seed


def copy_op_with_input(op: tf.Operation, index: int, value: tf.Tensor) -> Sequence[tf.Tensor]:
    """Returns the results of a copy of `op` that has `value` as its input at `index`."""
    input_names = [argument.name for argument in op.op_def.input_arg]
    inputs = dict(zip(input_names, op.inputs, strict=True))
    inputs[input_names[index]] = value
    inferred_attributes = {argument.type_attr for argument in op.op_def.input_arg}
    attributes = {
        attribute.name: op.get_attr(attribute.name)
        for attribute in op.op_def.attr
        if attribute.name not in inferred_attributes
    }
    return tf.nest.flatten(getattr(tf.raw_ops, op.type)(**inputs, **attributes))
