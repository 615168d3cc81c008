"""What a run logs and records about its model: the names of its metrics, and its identity."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.base.json_values import json_round_trip
from data_io.pipeline import Batch
from tasks.base import Task, row_format_of
from trainer.model import flops, graphs, lookup_tables, tracing
from trainer.model.building import BuiltModel
from trainer.model.scores import Scores
from trainer.model.trace_facts import Trace

FROZEN_WEIGHTS = "frozen weights"  # In a model's identity, if checkpoints leave them out.
# A subclassed model may call these directly, where no layer's settings would show a change.
_ACTIVATIONS = {"Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus", "Erf"}
_TABLE_READS = {"LookupTableFindV2"}
_TABLE_WRITES = {"LookupTableInsertV2", "LookupTableRemoveV2"}
# Layer settings that leave the learned function alone, so a resume may change them.
_NEUTRAL_SETTINGS = {"name", "dtype", "seed", "synchronized", "use_sync_bn", "trainable"}
# A Lambda's bytecode holds its file's path and its line. The reference outputs show real changes.
_NEUTRAL_SETTINGS |= {"function", "module"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """Plain data about a model and its task's losses."""

    # The structure of a training step's metrics: 0.0, or a `WeightedSum` of zeros, by name.
    training_metrics: dict[str, Any]
    identity: dict[str, Any]  # JSON that a resume may not change.
    output_spec: Any  # In training, with None for the batch size. None for an adapter's model.
    unseeded_random_ops: list[str]  # Types of ops whose state no checkpoint holds.
    untracked_variables: Sequence[str]  # Trainable ones that the run's rules leave out.
    flops_per_example: float | None  # In training. None if the trace does not show it.


def task_identity(task: Task) -> dict[str, Any]:
    """What must match a stored run before the task can be given that run's fitted values."""
    identity = {"task": type(task).__name__, "task's": task.identity()}
    row_format = row_format_of(task)
    return json_round_trip(identity | ({"sequences": row_format.identity()} if row_format else {}))


def describe_model(
    built: BuiltModel,
    spec: Batch,
    trace: Trace,
    trainable: Iterable[tf.Variable],
    untracked_variables: Sequence[str],
    rebuilt_variables: Mapping[str, tf.Variable],
) -> ModelInfo:
    """Describes a model by the trace of its training.

    Raises:
        UserError: If the step writes to a lookup table.
    """
    op_types = graphs.op_types(trace.function)
    if op_types & _TABLE_WRITES and built.rules.refuses_lookup_table_writes:
        raise UserError(
            "The step writes to a lookup table, and no checkpoint would hold its entries. Keep "
            "them in a variable, or fill the table in `build_model`."
        )
    identity = {
        "features": tracing.spec_to_json(spec.features),
        "targets": tracing.spec_to_json(spec.targets),
        "model": {
            "layer": _layer_settings(built.layers),
            "activations": sorted(op_types & _ACTIVATIONS),
        },
        "lookup tables": lookup_tables.digests(trace.function) if op_types & _TABLE_READS else [],
    }
    if rebuilt_variables:
        identity[FROZEN_WEIGHTS] = digest_of_weights(rebuilt_variables)
    return ModelInfo(
        training_metrics=_training_metrics(trace.scores),
        identity=json_round_trip(identity),
        output_spec=None if built.adapter else _output_spec(trace),
        unseeded_random_ops=graphs.unseeded_random_ops(trace.function),
        untracked_variables=untracked_variables,
        flops_per_example=_flops_per_example(built, trace, trainable),
    )


def digest_of_weights(variables: Mapping[str, tf.Variable]) -> str:
    """A hash of their present values, in the order of their names."""
    digest = hashlib.sha256()
    for name in sorted(variables):
        digest.update(np.ascontiguousarray(variables[name].read_value()).view(np.uint8).data)
    return digest.hexdigest()[:20]


def _flops_per_example(
    built: BuiltModel, trace: Trace, trainable: Iterable[tf.Variable]
) -> float | None:
    results = list(trace.losses)
    if built.adapter:  # Its trace has the backward pass already.
        gradients = [gradient for gradient, _ in trace.outputs.gradients]
        results += tf.nest.flatten(gradients, expand_composites=True)
        trainable = ()
    total = flops.count_flops(results, trainable)
    return None if total is None else total / trace.batch_size


def _training_metrics(scores: Scores) -> dict[str, Any]:
    # A weighted loss term is a plain number by the time that it is logged.
    terms: dict[str, Any] = dict.fromkeys(scores.terms, 0.0)
    metrics = tf.nest.map_structure(lambda _: 0.0, scores.metrics)
    return {**Scores(terms, metrics).logged(), "loss": 0.0}


def _output_spec(trace: Trace) -> Any:
    def spec_of(tensor: tf.Tensor) -> tf.TensorSpec:
        shape = [None if size == trace.batch_size else size for size in tensor.shape or ()]
        return tf.TensorSpec(shape, tensor.dtype)

    return tf.nest.map_structure(spec_of, trace.outputs)


def _layer_settings(layers: Sequence[Any]) -> dict[str, dict[str, Any]]:
    """The plain settings of each of Keras's own layers, such as its activation."""
    described: dict[str, dict[str, Any]] = {}
    for layer in layers:
        is_built_in = type(layer).__module__.startswith(("keras.", "tf_keras."))
        if not is_built_in or hasattr(layer, "layers"):
            continue
        described[f"{len(described)} ({type(layer).__name__})"] = {
            name: value
            for name, value in _config_or_nothing(layer).items()
            if name not in _NEUTRAL_SETTINGS and _is_plain(value)
        }
    return described


def _config_or_nothing(layer: Any) -> dict[str, Any]:
    try:
        return layer.get_config()
    except Exception:  # As for an activation that is an object of the user's.
        return {}


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)
