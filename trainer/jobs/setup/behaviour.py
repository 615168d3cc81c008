"""Fingerprints of what a task's functions give for fixed inputs.

An edit to the task matters only if it changes one of them. Each function is tried on several
inputs, and each of those trials has a name and a fingerprint.

The results do not depend on the weights or the hardware: every call runs on the CPU, and any
variable that it reads is replaced by one with synthetic values.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.errors import StorageError
from data_io.base.internals import with_autograph
from data_io.base.splits import VALIDATION
from data_io.pipeline import Batch
from data_io.schema import Example
from data_io.sources import sizes
from data_io.sources.source import Source
from tasks.base import Task, schema_for_preprocess
from tasks.objectives import at_step
from trainer.engine.input import own_input
from trainer.engine.input.sequences import open_rows_for
from trainer.engine.input.task_input import TaskInput, has_preprocess
from trainer.internals import tf_runtime, tf_tracing
from trainer.model import lookup_tables, synthetic_inputs, tracing
from trainer.model.graphs import Traced
from trainer.model.network import Network
from trainer.model.randomness import augmentation, seeded_ops
from trainer.model.reference_outputs import ModelProbe
from trainer.model.scores import Score, WeightedSum, score_batch
from trainer.store import fingerprints
from trainer.store.fingerprints import Behaviour, Fingerprint
from trainer.store.history import LOSSES, METRIC, POSTPROCESS, PREPROCESS, REAL_TRIAL

Trials = dict[str, Fingerprint]

_MAX_REAL_EXAMPLES = 16
_MAX_REAL_BYTES = 16 << 20
_AUGMENTATION_SEED = [1, 2]
_STEPS_BETWEEN_TRIALS = 300  # So that a loss that is annealed shows it.


def fingerprint_task(
    task: Task, network: Network, spec: Batch, probe: ModelProbe, validation: Source | None
) -> Behaviour:
    """Fingerprints all that needs no input pipeline. `validation` must be the run's own data."""

    def losses_and_metrics(batch: Batch, outputs: Any) -> dict[str, Any]:
        if network.adapter:
            loss = network.adapter.reference_loss(batch, outputs)
            return {} if loss is None else {LOSSES: loss}
        terms, metrics = score_batch(task, batch, outputs)
        means = {METRIC + name: _mean(values) for name, values in metrics.items()}
        return {LOSSES: tf.add_n([_mean(term) for term in terms.values()]), **means}

    def predictions(batch: Batch, outputs: Any) -> dict[str, Any]:
        by_name = with_autograph(task.postprocess)(outputs)
        return {POSTPROCESS: [tf.constant(sorted(by_name)), dict(by_name)]}

    behaviour = {PREPROCESS: fingerprint_preprocess(task, spec, validation=validation)}
    inference_outputs = probe.output_spec
    scored_outputs = inference_outputs if network.adapter else network.info.output_spec
    behaviour |= _try_on_synthetic_outputs(losses_and_metrics, spec, scored_outputs, network)
    behaviour |= _try_on_synthetic_outputs(predictions, spec, inference_outputs, network)
    with _trial():
        behaviour.setdefault(LOSSES, {})["regularizers"] = _fingerprint_regularizers(network.layers)
    return behaviour


@contextlib.contextmanager
def _trial() -> Iterator[None]:
    """Runs a block on the CPU, and skips it if it fails.

    A function may reject synthetic values in any way. Real faults show when it gets real ones.
    """
    try:
        # Optimising a graph takes longer than these few calls of it.
        with tf.device("CPU:0"), tf_runtime.graph_optimizer_options(disable_meta_optimizer=True):
            yield
    except StorageError:
        raise
    except Exception:
        pass


# Preprocessing.


def fingerprint_preprocess(
    task: Task,
    spec: Batch,
    *,
    training_trace: augmentation.PreprocessTrace | None = None,
    validation: Source | None = None,
) -> Trials:
    """Tries `preprocess` on synthetic examples, and on the first few of `validation`.

    It runs as in evaluation, unless its `training_trace` is given.
    """
    trials: Trials = {}
    if not (task.schema.fields and has_preprocess(task)):
        return trials
    with _trial():
        trace = training_trace or augmentation.trace_randomness(task, training=False)
        if table_digests := lookup_tables.digests(trace.function):
            trials["lookup tables"] = fingerprints.fingerprint(table_digests)

        for value_range in synthetic_inputs.RANGES:
            with _trial():
                example = synthetic_inputs.example(schema_for_preprocess(task), value_range)
                results = _preprocess_one(task, spec, trace.function, example)
                trials[value_range.name] = fingerprints.fingerprint(results)

        if validation is not None:
            validation = open_rows_for(task, validation)
            count = min(
                len(validation), _MAX_REAL_EXAMPLES, sizes.examples_in(validation, _MAX_REAL_BYTES)
            )
            examples = validation.examples(range(count))
            rows = [_preprocess_one(task, spec, trace.function, example) for example in examples]
            trials[REAL_TRIAL] = fingerprints.fingerprint(zip(*rows, strict=True))
    return trials


def _preprocess_one(
    task: Task, spec: Batch, preprocess: Traced, example: Example
) -> list[np.ndarray]:
    """Returns the flat results for one example. A vectorized task gets a batch of its copies."""
    (field_specs, seed_spec), _ = preprocess.structured_input_signature

    def as_argument(value: Any, spec: tf.TypeSpec) -> Any:
        tensor = tf.convert_to_tensor(value, spec.dtype)
        if not task.vectorized:
            return tensor
        copies = tf.repeat(tensor[None], spec.shape[0], axis=0)
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensor.from_tensor(copies, ragged_rank=spec.ragged_rank)
        return copies

    fields = {name: as_argument(example[name], spec) for name, spec in field_specs.items()}
    seed = None if seed_spec is None else as_argument(_AUGMENTATION_SEED, seed_spec)
    results = [np.asarray(tensor) for tensor in tf.nest.flatten(preprocess(fields, seed))]
    if task.vectorized:
        return [values[0] for values in results]
    training_specs = tf.nest.flatten((spec.features, spec.targets))
    if len(training_specs) != len(results):
        return results
    # Evaluation may pad an example to the largest in its data, which differs between commands.
    return [
        values[: each.shape[1]] if values.ndim and each.shape.rank > 1 else values
        for values, each in zip(results, training_specs, strict=True)
    ]


# Losses, metrics and predictions.


def _try_on_synthetic_outputs(
    function: Callable[[Batch, Any], dict[str, Any]],
    batch_spec: Batch,
    output_spec: Any,
    network: Network,
) -> Behaviour:
    """Fingerprints each named result of `function`, once for each range of synthetic values."""

    def with_fixed_seed(batch: Batch, outputs: Any, step: tf.Tensor) -> dict[str, Any]:
        with at_step(step), seeded_ops.seeding(seeded_ops.SeedContext(tf.zeros([1, 2], tf.int32))):
            return function(batch, outputs)

    behaviour: Behaviour = {}
    with _trial():
        specs = tf.nest.map_structure(synthetic_inputs.with_known_shape, (batch_spec, output_spec))
        traced = tracing.trace(with_fixed_seed, *specs, tf.TensorSpec([], tf.int64))
        if traced.variables and network.precision != "float32":
            return behaviour  # Layers in 16 bits would not give what they do in `evaluate`.
        for variable in tf_tracing.rebind_to_new_variables(traced, traced.variables):
            variable.assign(_synthetic_weights(variable))

        for index, value_range in enumerate(synthetic_inputs.RANGES):
            with _trial():
                step = tf.constant(index * _STEPS_BETWEEN_TRIALS, tf.int64)
                results = traced(*synthetic_inputs.tensors(specs, value_range), step)
                for name, values in results.items():
                    tensors = tf.nest.flatten(values, expand_composites=True)
                    behaviour.setdefault(name, {})[value_range.name] = fingerprints.fingerprint(
                        tensors
                    )
    return behaviour


def _synthetic_weights(variable: tf.Variable) -> tf.Tensor:
    """Returns values that are positive, as a variance must be, and keep a deep model finite."""
    fan_in = int(np.prod(variable.shape[:-1])) or 1
    value_range = synthetic_inputs.ValueRange("weights", 0.1 / fan_in, 1 / fan_in, 1)
    return synthetic_inputs.tensors(tf.TensorSpec(variable.shape, variable.dtype), value_range)


def _mean(score: Score) -> tf.Tensor:
    if isinstance(score, WeightedSum):
        return tf.math.divide_no_nan(tf.reduce_sum(score.total), tf.reduce_sum(score.weight))
    return tf.reduce_mean(score)


def _fingerprint_regularizers(layers: Sequence[Any]) -> Fingerprint:
    weights = synthetic_inputs.tensors(tf.TensorSpec([4, 4]), synthetic_inputs.RANGES[1])

    @functools.cache
    def penalty_of(regularizer: Callable[[tf.Tensor], tf.Tensor]) -> float:
        return float(regularizer(weights))

    penalties = []
    for layer in layers:
        attributes = vars(layer)
        for name in sorted(attributes):
            if name.endswith("_regularizer") and callable(attributes[name]):
                penalties.append(penalty_of(attributes[name]))
    # By their logarithms, since they are small beside the tolerance.
    return fingerprints.fingerprint([np.log([penalty for penalty in penalties if penalty > 0])])


# Input.


def fingerprint_input(task_input: TaskInput) -> Trials:
    """Fingerprints the first examples of a task's own `input_fn`, or of a user's dataset."""
    plan = task_input.plan
    is_standard_input = task_input.element_spec is None and plan.dataset is None
    if is_standard_input:
        return {}

    tensors = task_input.first_examples
    if task_input.has_own_dataset and not plan.training:  # Their order changes no score.
        tensors = [np.sort(values, axis=0) for values in task_input.large_sample()]
    trials = {}
    for index, (values, repeats) in enumerate(
        zip(tensors, task_input.is_deterministic, strict=True)
    ):
        if repeats:
            trials[str(index)] = fingerprints.fingerprint([values])

    if task_input.has_own_dataset and plan.training and task_input.file_stamps:
        file_sizes = sorted(size for size, _ in task_input.file_stamps)
        trials["file sizes"] = fingerprints.fingerprint([file_sizes])
    return trials


def fingerprint_validation_input(other_split: TaskInput) -> Trials:
    """Fingerprints a task's own validation input, given the input of another of its splits."""
    if not own_input.examples_if_any(other_split, VALIDATION):
        return {}
    plan = dataclasses.replace(other_split.plan, split=VALIDATION)
    return fingerprint_input(dataclasses.replace(other_split, plan=plan))
