"""Writing a SavedModel that takes raw fields, holds its preprocessing and needs only TensorFlow."""

import copy
import functools
import keyword
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from data_io.base.console import say
from data_io.base.optional import with_defaults
from data_io.images import rendering
from data_io.images.native.availability import KernelOptions, with_kernel
from data_io.pipeline import Batch
from data_io.storage import versioned
from data_io.storage.failures import tf_storage_errors
from tasks import serving
from tasks.base import Task, row_format_of
from tasks.exhibits import Answers
from tasks.protocols import Exporting
from trainer.internals import keras_layers, tf_tracing
from trainer.jobs.evaluate.stored_model import origin_of_features
from trainer.model import lookup_tables, tracing, variables
from trainer.model.network import Network
from trainer.model.trace_facts import trace_forward
from trainer.store import trust
from trainer.store.outputs import exports, native_preprocessing
from trainer.store.outputs.export_files import METADATA
from trainer.store.outputs.export_migrations import EXPORT_VERSION
from trainer.store.record import Features, RunRecord

_Tensors = Mapping[str, tf.Tensor]
_Model = Callable[[Any], dict[str, tf.Tensor]]  # From a batch of features to its answers.


class _Inputs(NamedTuple):
    """What a SavedModel takes, and how a batch of that becomes the model's features."""

    specs: dict[str, tf.TensorSpec]
    to_features: Callable[[_Tensors], Any]
    # Does the same with the native kernel, if `preprocess` can use it.
    to_features_natively: Callable[[_Tensors], Any] | None = None


def write(
    task: Task,
    network: Network,
    batch_spec: Batch,
    run: RunRecord,
    folder: str,
    metadata: Mapping[str, Any],
) -> None:
    """Writes the SavedModel to `folder`, in place of any earlier export.

    Args:
        task: The run's task, with its `schema` and `fitted` set.
        network: The model, with the weights to export.
        batch_spec: The specs of the batches that the model was trained on.
        run: The run's record.
        folder: Where to write.
        metadata: What every format stores in its `lockstep.json`. This function adds to it.
    """
    exporting = with_defaults(task, Exporting)
    inputs = _choose_inputs(task, run, batch_spec)
    serving_names = _serving_names(inputs.specs)
    run_model = _model_as_evaluated(task, network, batch_spec)
    module = _build_module(task, network, run_model, inputs, serving_names, metadata["classes"])

    metadata = {**metadata, "inputs": tracing.spec_to_json(inputs.specs)}
    if renamed := {field: name for field, name in serving_names.items() if name != field}:
        metadata["serving_names"] = renamed
    if exporting.answer_format is Answers:
        output_names = module.predict.get_concrete_function().structured_outputs
        answers = serving.default_answers_location(output_names)
    else:
        answers = exporting.answer_format.location()
    trust.note([answers["module"]], [answers["folder"]])
    metadata["answers"] = {**answers, "is_noted": True}
    if facts := exporting.export_facts():
        metadata["facts"] = facts
    metadata |= serving.table_metadata(run.schema, inputs.specs)

    with exports.staged(folder) as scratch:
        with tf_storage_errors(folder):
            tf.saved_model.save(module, scratch, signatures=module.predict)
        versioned.write_versioned(os.path.join(scratch, METADATA), EXPORT_VERSION, metadata)


def _model_as_evaluated(task: Task, network: Network, batch_spec: Batch) -> _Model:
    """A model that looks across examples gets virtual batches, as it did when it was scored."""

    def run_model(features: Any) -> dict[str, tf.Tensor]:
        return dict(task.postprocess(network(features, training=False)))

    if network.virtual_batch_size is None:
        return run_model
    facts = network.inference_facts
    if network.adapter:
        strategy = tf.distribute.get_strategy()
        trace = trace_forward(
            task, network, batch_spec, strategy, training=False, with_scores=False
        )
        facts = trace.facts
    if facts.looks_across_examples:
        return functools.partial(_in_batches, run_model, network.virtual_batch_size)
    return run_model


def _in_batches(run_model: _Model, size: int, features: Any) -> dict[str, tf.Tensor]:
    """Runs the model on each `size` consecutive rows. The last batch is short."""

    @tf.function
    def run_batch(index: tf.Tensor) -> dict[str, tf.Tensor]:
        start = index * size
        return run_model(tf.nest.map_structure(lambda rows: rows[start : start + size], features))

    def append_batch(index: tf.Tensor, columns: Any) -> tuple[tf.Tensor, Any]:
        answers = run_batch(index)
        return index + 1, {name: columns[name].write(index, answers[name]) for name in columns}

    row_count = tf.shape(tf.nest.flatten(features)[0])[0]
    batch_count = tf.maximum(1, -(-row_count // size))
    specs = run_batch.get_concrete_function(tf.constant(0)).structured_outputs
    columns = {
        name: tf.TensorArray(spec.dtype, batch_count, infer_shape=False, element_shape=spec.shape)
        for name, spec in specs.items()
    }
    _, columns = tf.while_loop(lambda index, _: index < batch_count, append_batch, (0, columns))
    return {name: column.concat() for name, column in columns.items()}


def _build_module(
    task: Task,
    network: Network,
    run_model: _Model,
    model_inputs: _Inputs,
    serving_names: Mapping[str, str],
    classes: list[str],
) -> tf.Module:
    """Builds the object to save: its `predict` function, and all the state that this reads."""
    serve = with_defaults(task, Exporting).served_answers(
        lambda features: network(features, training=False)
    )

    signature = {
        field: tf.TensorSpec(spec.shape, spec.dtype, serving_names[field])
        for field, spec in model_inputs.specs.items()
    }
    module = tf.Module()
    module.classes = tf.Variable(tf.constant(classes, tf.string), trainable=False)
    answer = run_model
    if model_inputs.to_features_natively and not serve:
        answer = _add_native_preprocessing(
            module, model_inputs.to_features_natively, signature, answer
        )

    def predict(inputs: _Tensors) -> dict[str, tf.Tensor]:
        if serve:
            return dict(serve(serving.as_in_training(task.schema, inputs)))
        return answer(model_inputs.to_features(inputs))

    module.predict = tf.function(predict, input_signature=[signature])
    traced = module.predict.get_concrete_function()
    module.tables = lookup_tables.read_by(traced)

    # What only training reads, such as a teacher, is left out.
    weights = [*network.variables.values(), *network.rebuilt_variables.values()]
    unread = variables.identities(weights) - variables.identities(
        variables.in_order_of_use(traced, weights)
    )
    module.weights = [each for each in weights if variables.identity(each) not in unread]
    module.resources = [
        value
        for value in vars(task).values()
        if tf_tracing.is_trackable(value) and unread.isdisjoint(_identities_within(value))
    ]
    return module


def _identities_within(trackable: Any) -> set[int]:
    """Those of the variables that a SavedModel would hold for it."""
    descendants = tf.train.TrackableView(trackable).descendants()
    return variables.identities(filter(variables.is_variable, descendants))


def _add_native_preprocessing(
    module: tf.Module,
    to_features: Callable[[_Tensors], Any],
    signature: Mapping[str, tf.TensorSpec],
    answer: _Model,
) -> _Model:
    """Returns what to call in place of `answer`, so that the model's graph is stored only once."""
    traced = tf.function(to_features).get_concrete_function(signature)
    if not native_preprocessing.attach(module, traced):
        return answer
    structure = traced.structured_outputs
    module.predict_from_features = tf.function(
        lambda features: answer(tf.nest.pack_sequence_as(structure, features)),
        input_signature=[[tf.TensorSpec(each.shape, each.dtype) for each in traced.outputs]],
    )
    return lambda features: module.predict_from_features(tf.nest.flatten(features))


def _choose_inputs(task: Task, run: RunRecord, batch_spec: Batch) -> _Inputs:
    if origin_of_features(task, run) is Features.CHANGED:
        say(
            f"{type(task).__name__}.input_fn changes the features for evaluation, and an export "
            "cannot hold that. It takes finished features. To give it raw fields, do that work in "
            "`preprocess`."
        )
        return _finished_features(batch_spec)
    if type(task).preprocess is not Task.preprocess and run.schema.fields:
        return _raw_fields(_taking_examples(task))
    return _finished_features(batch_spec)


def _taking_examples(task: Task) -> Task:
    """Returns a task whose `preprocess` takes examples as they are, even if it trains on rows."""
    row_format = row_format_of(task)
    if row_format is None:
        return task

    def preprocess(example: Any, seed: None) -> tuple[Any, Any]:
        if task.vectorized:
            return task.preprocess(row_format.one_per_row(task.schema, example), seed)
        rows = row_format.one_per_row(task.schema, {k: v[None] for k, v in example.items()})
        return task.preprocess({name: values[0] for name, values in rows.items()}, seed)

    other = copy.copy(task)
    vars(other)["preprocess"] = preprocess
    return other


def _raw_fields(task: Task) -> _Inputs:
    """Takes raw fields, and passes them through `preprocess` exactly as evaluation does."""
    example_specs = with_defaults(task, Exporting).serving_specs()
    needed = tracing.fields_behind_features(task)
    traced = tracing.trace_preprocess(task, example_specs, training=False)
    feature_specs = tf.nest.map_structure(
        lambda feature: tf.TensorSpec(feature.shape, feature.dtype), traced.structured_outputs[0]
    )
    batch_axis = [1] if task.vectorized else []

    def preprocess(fields: _Tensors) -> Any:
        # `preprocess` also makes the targets. It gets blanks for those, and their ops are pruned.
        blanks = {
            name: tf.zeros([*batch_axis, *(size or 0 for size in spec.shape)], spec.dtype)
            for name, spec in example_specs.items()
        }
        with keras_layers.in_inference():
            return task.preprocess({**blanks, **fields}, None)[0]

    def for_each(preprocess: Callable[[_Tensors], Any], batch: _Tensors) -> Any:
        converted = dict(serving.as_in_training(task.schema, batch))
        return tf.map_fn(preprocess, converted, fn_output_signature=feature_specs)

    specs = {
        name: tf.TensorSpec([None, *example_specs[name].shape], example_specs[name].dtype)
        for name in needed
    }
    if task.vectorized:
        return _Inputs(specs, preprocess)
    natively = functools.partial(for_each, with_kernel(preprocess, KernelOptions()))
    can_use_kernel = rendering.can_use_kernel(traced.graph)
    return _Inputs(
        specs, functools.partial(for_each, preprocess), natively if can_use_kernel else None
    )


def _finished_features(batch_spec: Batch) -> _Inputs:
    """Takes the model's own features, for a task whose preprocessing is within its `input_fn`."""
    structure = batch_spec.features
    flat_specs = tf.nest.flatten(structure)
    if isinstance(structure, dict) and len(structure) == len(flat_specs):
        names = sorted(structure)
    elif len(flat_specs) == 1:
        names = ["input"]
    else:
        names = [f"input_{index}" for index in range(len(flat_specs))]

    def to_features(batch: _Tensors) -> Any:
        return tf.nest.pack_sequence_as(structure, [batch[name] for name in names])

    return _Inputs(dict(zip(names, flat_specs, strict=True)), to_features)


def _serving_names(fields: Collection[str]) -> dict[str, str]:
    """Gives each field a name in the serving signature.

    Such a name must be valid and unique both as a graph node and as a Python argument. Fields whose
    own names are valid go first, so that they keep them.
    """

    def as_argument(name: str) -> str:
        return re.sub(r"[./-]", "_", name).lower()

    names = {}
    taken = set()
    for field in sorted(fields, key=lambda field: not (field.isascii() and field.isidentifier())):
        name = re.sub(r"[^A-Za-z0-9_./-]", "_", field)
        if not name[0].isalnum():
            name = f"input{name}"
        while as_argument(name) in taken or keyword.iskeyword(name):
            name += "_"
        names[field] = name
        taken.add(as_argument(name))
    return names
