"""What can be learnt about a task by tracing it, before any data is read."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from data_io.pipeline import Batch
from data_io.schema import PAD
from tasks.base import Task
from tasks.protocols import (
    Exporting,
)
from trainer import internals
from trainer.model import graphs
from trainer.model.graphs import Traced
from trainer.model.graphs import op_types as op_types
from trainer.model.randomness.seeded_ops import Pinning, pinned

_PRIMES = (43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89, 97)


def trace(function: Callable[..., Any], *specs: Any) -> Traced:
    converted = internals.with_autograph(function)  # Unless it is of a package that needs none.
    return tf.function(converted, autograph=False).get_concrete_function(*specs)


def unusual_size(tensors: Iterable[Any]) -> int:
    """A batch size that divides none of their axes, so that a batch axis stands out."""
    lengths = {length for one in tensors for length in one.shape or () if length}
    return next((x for x in _PRIMES if all(length % x for length in lengths)), _PRIMES[0])


def trace_preprocess(
    task: Task,
    specs: Mapping[str, tf.TensorSpec],
    training: bool,
    size: int | None = None,
    around: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> Traced:
    """`preprocess` for one example, or for `size` of them if the task is vectorized."""
    batch = [size] if task.vectorized else []
    example = {
        name: (tf.RaggedTensorSpec if batch and None in spec.shape else tf.TensorSpec)(
            batch + spec.shape, spec.dtype
        )
        for name, spec in specs.items()
    }
    seed = tf.TensorSpec([*batch, 2], tf.int32) if training else None

    def preprocess(example: Any, seed: tf.Tensor | None) -> Any:
        with around(), contextlib.nullcontext() if training else internals.in_inference():
            return internals.with_autograph(task.preprocess)(example, seed)

    traced = trace(preprocess, example, seed)
    if (
        not isinstance(traced.structured_outputs, tuple | list)
        or len(traced.structured_outputs) != 2
    ):
        raise UserError(f"{type(task).__name__}.preprocess must return (features, targets).")
    return traced


def batch_spec(task: Task, pair: Any, batched: bool) -> Batch:
    """The spec of a batch of any size, from tensors or specs of (features, targets)."""

    def one(value: Any) -> tf.TensorSpec:
        shape, name = value.shape[1:] if batched else value.shape, type(task).__name__
        if not isinstance(value, tf.Tensor | tf.TensorSpec) or not shape.is_fully_defined():
            raise UserError(
                f"{name} gives each example a tensor of shape {shape}, and features and targets "
                "must be dense and of a fixed shape. Resize images, and use tf.ensure_shape. For "
                "sequences, use `x.to_tensor(shape=...)`, `tf.pad` or `padded_shapes`. "
                f"{PAD} A tf.data.Dataset of dicts must not be batched."
            )
        if value.dtype == tf.string:
            raise UserError(
                f"{name} gives each example a string tensor, and features and targets must be "
                "numbers. Decode it, look its words up or drop it, in `preprocess` or `input_fn`."
            )
        return tf.TensorSpec([None, *shape], value.dtype)

    features, targets = tf.nest.map_structure(one, tuple(pair[:2]))
    return Batch(
        features, targets, tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, 2], tf.int32)
    )


def input_spec(task: Task, element_spec: Any) -> tuple[Batch, set[str]]:
    """The spec of batches with `element_spec`. Without one, that and the ops of `preprocess`."""
    if element_spec is not None:
        return batch_spec(task, element_spec, batched=True), set()
    fields = {name: field.spec for name, field in task.schema.fields.items()}
    # Pinned, or a generator would make a variable here.
    traced = trace_preprocess(task, fields, True, around=lambda: pinned(Pinning(tf.zeros([1, 2]))))
    return batch_spec(task, traced.structured_outputs, task.vectorized), op_types(traced)


def stateful_randomness(types: set[str]) -> list[str]:
    """Those of these op types that draw from a generator, whose state no checkpoint holds."""
    return sorted(t for t in types if graphs.is_random(t) and not t.startswith("Stateless"))


def fields_behind_features(task: Task) -> list[str]:
    """The fields that the model's input depends on, which are those that an export must take."""
    specs = with_defaults(task, Exporting).serving_specs()
    traced = trace_preprocess(task, specs, training=False)
    example = traced.structured_input_signature[0][0]
    inputs = iter(traced.inputs)
    placeholders = {
        name: [next(inputs) for _ in tf.nest.flatten(example[name], expand_composites=True)]
        for name in sorted(example)
    }
    reached = graphs.ancestors(tf.nest.flatten(traced.structured_outputs[0]))
    return [name for name in specs if any(tensor.op in reached for tensor in placeholders[name])]


def spec_to_json(structure: Any) -> Any:
    if isinstance(structure, tf.TensorSpec):
        return f"{structure.dtype.name}{structure.shape.as_list()[1:]}"
    if isinstance(structure, Mapping):
        return {name: spec_to_json(value) for name, value in structure.items()}
    return [spec_to_json(value) for value in structure or ()]


def spec_from_json(content: Any) -> Any:
    if isinstance(content, str):
        dtype, _, sizes = content.rstrip("]").partition("[")
        shape = (None if x == "None" else int(x) for x in sizes.replace(",", " ").split())
        return tf.TensorSpec([None, *shape], dtype)
    if isinstance(content, dict):
        return {name: spec_from_json(value) for name, value in content.items()}
    return tuple(map(spec_from_json, content))
