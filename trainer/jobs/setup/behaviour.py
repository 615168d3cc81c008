"""What a task's functions give for fixed inputs. An edit matters only if it changes that.

The results do not depend on the weights or the hardware: every call runs on the CPU, and any
variable that it reads is replaced by one with made-up values.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.errors import StorageError
from data_io.pipeline import Batch
from data_io.schema import Example
from data_io.sources.source import Source
from tasks.base import Task
from tasks.objectives import at_step
from trainer import internals
from trainer.engine.input.task_input import has_preprocess
from trainer.model import lookup_tables, synthetic_inputs, tracing
from trainer.model.graphs import Traced
from trainer.model.network import Network
from trainer.model.randomness import augmentation, seeded_ops
from trainer.model.scores import Score, WeightedSum, score_batch
from trainer.store import fingerprints
from trainer.store.fingerprints import Behaviour, Fingerprint
from trainer.store.history import LOSSES, METRIC, POSTPROCESS, REAL_TRIAL

Trials = dict[str, Fingerprint]
_REAL_EXAMPLES, _REAL_BYTES = 16, 16 << 20
_STEPS_APART = 300  # Between two trials, so that a loss that is annealed shows it.


def of_preprocess(
    task: Task, survey: augmentation.PreprocessTrace | None, validation: Source | None = None
) -> Trials:
    """In evaluation, unless given the `survey` of training."""
    trials: Trials = {}
    if not (task.schema.fields and has_preprocess(task)):
        return trials
    with _trying():
        traced = (survey or augmentation.trace_randomness(task, training=False)).function
        if tables := lookup_tables.digests(traced):
            trials["lookup tables"] = fingerprints.of(tables)
        for within in synthetic_inputs.RANGES:
            with _trying():
                example = synthetic_inputs.example(task.schema, within)
                trials[within.name] = fingerprints.of(_preprocess(task, traced, example))
        if validation is not None:
            count = min(len(validation), _REAL_EXAMPLES, validation.examples_in(_REAL_BYTES))
            rows = [_preprocess(task, traced, one) for one in validation.examples(range(count))]
            trials[REAL_TRIAL] = fingerprints.of(zip(*rows, strict=True))
    return trials


def _preprocess(task: Task, traced: Traced, example: Example) -> list[np.ndarray]:
    (field_specs, seed_spec), _ = traced.structured_input_signature

    def as_argument(value: Any, spec: tf.TypeSpec) -> Any:
        tensor = tf.convert_to_tensor(value, spec.dtype)
        if not task.vectorized:
            return tensor
        copies = tf.repeat(tensor[None], spec.shape[0], axis=0)
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensor.from_tensor(copies, ragged_rank=spec.ragged_rank)
        return copies

    fields = {name: as_argument(example[name], spec) for name, spec in field_specs.items()}
    seed = None if seed_spec is None else as_argument([1, 2], seed_spec)
    results = map(np.asarray, tf.nest.flatten(traced(fields, seed)))
    return [values[0] if task.vectorized else values for values in results]


def of_outputs(
    task: Task, network: Network, spec: Batch, training_outputs: Any, inference_outputs: Any
) -> Behaviour:
    """Of what is computed from the model's outputs, whose TensorSpecs these are."""

    def scores(batch: Batch, outputs: Any) -> dict[str, Any]:
        if network.adapter:
            loss = network.adapter.loss_of(batch, outputs)
            return {} if loss is None else {LOSSES: loss}
        terms, metrics = score_batch(task, batch, outputs)
        means = {METRIC + name: _mean(values) for name, values in metrics.items()}
        return {LOSSES: tf.add_n([_mean(term) for term in terms.values()]), **means}

    def predictions(batch: Batch, outputs: Any) -> dict[str, Any]:
        named = internals.with_autograph(task.postprocess)(outputs)
        return {POSTPROCESS: [tf.constant(sorted(named)), dict(named)]}

    scored_outputs = inference_outputs if network.adapter else training_outputs
    behaviour = _on_made_up(scores, spec, scored_outputs, network)
    behaviour |= _on_made_up(predictions, spec, inference_outputs, network)
    with _trying():
        behaviour.setdefault(LOSSES, {})["regularizers"] = _of_regularizers(network.layers)
    return behaviour


def _on_made_up(
    function: Callable[[Batch, Any], dict[str, Any]], batch: Batch, outputs: Any, network: Network
) -> Behaviour:
    def pinned(batch: Batch, outputs: Any, step: tf.Tensor) -> dict[str, Any]:
        with at_step(step), seeded_ops.seeding(seeded_ops.SeedContext(tf.zeros([1, 2], tf.int32))):
            return function(batch, outputs)

    behaviour: Behaviour = {}
    with _trying():
        specs = tf.nest.map_structure(synthetic_inputs.with_known_shape, (batch, outputs))
        traced = tracing.trace(pinned, *specs, tf.TensorSpec([], tf.int64))
        if traced.variables and network.precision != "float32":
            return behaviour  # Layers in 16 bits would not give what they do in `evaluate`.
        for variable in internals.with_stand_ins(traced, traced.variables):
            variable.assign(_made_up_weights(variable))
        for nth, within in enumerate(synthetic_inputs.RANGES):
            with _trying():
                step = tf.constant(nth * _STEPS_APART, tf.int64)
                results = traced(*synthetic_inputs.tensors(specs, within), step)
                for name, values in results.items():
                    flat = tf.nest.flatten(values, expand_composites=True)
                    behaviour.setdefault(name, {})[within.name] = fingerprints.of(flat)
    return behaviour


def _made_up_weights(variable: tf.Variable) -> tf.Tensor:
    """Positive, as a variance must be, and small enough that a deep model stays finite."""
    inputs = int(np.prod(variable.shape[:-1])) or 1
    within = synthetic_inputs.ValueRange("weights", 0.1 / inputs, 1 / inputs, 1)
    return synthetic_inputs.tensors(tf.TensorSpec(variable.shape, variable.dtype), within)


def _mean(score: Score) -> tf.Tensor:
    if isinstance(score, WeightedSum):
        return tf.math.divide_no_nan(tf.reduce_sum(score.total), tf.reduce_sum(score.weight))
    return tf.reduce_mean(score)


def _of_regularizers(layers: Sequence[Any]) -> Fingerprint:
    weights = synthetic_inputs.tensors(tf.TensorSpec([4, 4]), synthetic_inputs.RANGES[1])
    penalty = functools.cache(lambda regularizer: float(regularizer(weights)))
    penalties = [
        penalty(value)
        for layer in layers
        for name, value in sorted(vars(layer).items(), key=lambda pair: pair[0])
        if name.endswith("_regularizer") and callable(value)
    ]
    # By their logarithms, since they are small beside the tolerance.
    return fingerprints.of([np.log([value for value in penalties if value > 0])])


@contextlib.contextmanager
def _trying() -> Iterator[None]:
    """A function may reject made-up values in any way. Real faults show when it gets real ones."""
    try:
        with tf.device("CPU:0"):
            yield
    except StorageError:
        raise
    except Exception:
        pass
