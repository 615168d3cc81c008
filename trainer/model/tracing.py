"""Traces a task's `preprocess` to learn the specs of its batches, before any data is read."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.internals import with_autograph
from data_io.base.optional import with_defaults
from data_io.pipeline import Batch
from data_io.schema import PADDING_ADVICE, Schema
from tasks.base import Task, schema_for_preprocess
from tasks.protocols import Exporting
from trainer.internals import keras_layers
from trainer.model import graphs
from trainer.model.graphs import Traced
from trainer.model.randomness import seeded_ops

# Smaller ones are often the side of a feature map.
_PRIMES = (211, 233, 239, 241, 251, 263, 269, 271, 277, 281, 283, 293)


def trace(function: Callable[..., Any], *specs: Any) -> Traced:
    """Traces `function`, with AutoGraph unless it is of a package that needs none."""
    converted = with_autograph(function)
    return tf.function(converted, autograph=False).get_concrete_function(*specs)


def unusual_size(tensors: Iterable[Any]) -> int:
    """A batch size that divides no axis of these tensors, so that a batch axis stands out."""
    lengths = {length for tensor in tensors for length in tensor.shape or () if length}
    for prime in _PRIMES:
        if all(length % prime != 0 for length in lengths):
            return prime
    return _PRIMES[0]


def trace_preprocess(
    task: Task,
    specs: Mapping[str, tf.TensorSpec],
    training: bool,
    batch_size: int | None = None,
    around: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> Traced:
    """Traces the task's `preprocess`.

    Args:
        task: The task.
        specs: Those of one example's fields.
        training: Whether `preprocess` gets a seed.
        batch_size: How many examples it gets at once, if the task is vectorized.
        around: Gives a context manager to put around the call, within the graph.

    Raises:
        UserError: If `preprocess` does not return a pair.
    """
    batch_shape = [batch_size] if task.vectorized else []
    example_spec = {}
    for name, spec in specs.items():
        is_ragged = task.vectorized and None in spec.shape
        spec_class = tf.RaggedTensorSpec if is_ragged else tf.TensorSpec
        example_spec[name] = spec_class(batch_shape + spec.shape, spec.dtype)
    seed_spec = tf.TensorSpec([*batch_shape, 2], tf.int32) if training else None

    def preprocess(example: Any, seed: tf.Tensor | None) -> Any:
        with around(), contextlib.nullcontext() if training else keras_layers.in_inference():
            return with_autograph(task.preprocess)(example, seed)

    traced = trace(preprocess, example_spec, seed_spec)
    results = traced.structured_outputs
    if not isinstance(results, tuple | list) or len(results) != 2:
        raise UserError(f"{type(task).__name__}.preprocess must return (features, targets).")
    return traced


def batch_spec(task: Task, pair: Any, batched: bool) -> Batch:
    """The spec of a batch of any size, from the tensors or specs of (features, targets).

    Raises:
        UserError: If any is text, ragged, sparse or of varying shape.
    """
    task_name = type(task).__name__

    def spec_of(value: Any) -> tf.TensorSpec:
        shape = value.shape[1:] if batched else value.shape
        if not isinstance(value, tf.Tensor | tf.TensorSpec) or not shape.is_fully_defined():
            raise UserError(
                f"{task_name} gives each example a tensor of shape {shape}, and features and "
                "targets must be dense and of a fixed shape. Resize images, and use "
                "tf.ensure_shape. For sequences, define `sequences`, or use `tf.pad` or "
                f"`padded_shapes`. {PADDING_ADVICE} A tf.data.Dataset of dicts must not be batched."
            )
        if value.dtype == tf.string:
            raise UserError(
                f"{task_name} gives each example a string tensor, and features and targets must be "
                "numbers. Decode it, look its words up or drop it, in `preprocess` or `input_fn`."
            )
        return tf.TensorSpec([None, *shape], value.dtype)

    features, targets = tf.nest.map_structure(spec_of, tuple(pair[:2]))
    tags = tf.TensorSpec([None], tf.int64)
    seeds = tf.TensorSpec([None, 2], tf.int32)
    return Batch(features, targets, tags, seeds)


def preprocessed_spec(task: Task, schema: Schema | None = None) -> Batch:
    """The spec of the batches that `preprocess` leads to in training, or would for this schema."""
    fields = (schema or schema_for_preprocess(task)).fields
    specs = {name: field.spec for name, field in fields.items()}

    def seeding() -> contextlib.AbstractContextManager[Any]:
        """Without it, a seed generator would create its variable within this trace."""
        return seeded_ops.seeding(seeded_ops.SeedContext(tf.zeros([1, 2])))

    traced = trace_preprocess(task, specs, training=True, around=seeding)
    return batch_spec(task, traced.structured_outputs, batched=task.vectorized)


def fields_behind_features(task: Task) -> list[str]:
    """The fields that the model's input depends on, which are those that an export must take."""
    specs = with_defaults(task, Exporting).serving_specs()
    traced = trace_preprocess(task, specs, training=False)
    (example_spec, _), _ = traced.structured_input_signature
    features, _ = traced.structured_outputs
    ops_behind_features = graphs.ancestors(tf.nest.flatten(features))

    # The graph's inputs are the fields' tensors, sorted by name. A ragged field has several.
    graph_inputs = iter(traced.inputs)
    needed = set()
    for name in sorted(example_spec):
        for _ in tf.nest.flatten(example_spec[name], expand_composites=True):
            if next(graph_inputs).op in ops_behind_features:
                needed.add(name)
    return [name for name in specs if name in needed]


def spec_to_json(structure: Any) -> Any:
    """A structure of batched specs, each as text such as `float32[32, 32, 3]`."""
    if isinstance(structure, tf.TensorSpec):
        return f"{structure.dtype.name}{structure.shape.as_list()[1:]}"
    if isinstance(structure, Mapping):
        return {name: spec_to_json(value) for name, value in structure.items()}
    return [spec_to_json(value) for value in structure or ()]


def spec_from_json(content: Any) -> Any:
    """Undoes `spec_to_json`."""
    if isinstance(content, str):
        dtype, _, sizes = content.rstrip("]").partition("[")
        shape = [None if size == "None" else int(size) for size in sizes.replace(",", " ").split()]
        return tf.TensorSpec([None, *shape], dtype)
    if isinstance(content, dict):
        return {name: spec_from_json(value) for name, value in content.items()}
    return tuple(map(spec_from_json, content))
