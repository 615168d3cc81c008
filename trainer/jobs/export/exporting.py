"""A SavedModel that takes raw fields, holds its preprocessing, and needs only TensorFlow."""

import keyword
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import UserError, require_choice
from data_io.base.optional import with_defaults
from data_io.dataset import Data
from data_io.images import depth
from data_io.pipeline import Batch
from data_io.schema import IMAGE
from data_io.storage import files, ownership
from data_io.storage.failures import reaching_through_tensorflow
from tasks.base import Task
from tasks.exhibits import Answers
from tasks.protocols import (
    Exporting,
)
from trainer import internals
from trainer.cluster.strategy import Hardware
from trainer.jobs.evaluate import scored_data, task_changes
from trainer.jobs.evaluate.evaluation import Scorer, features_of, rebuild
from trainer.jobs.export import portable
from trainer.jobs.export.runtimes import RUNTIMES
from trainer.model import lookup_tables, tracing
from trainer.model.network import Network, sparing_the_caller
from trainer.store import record, trust
from trainer.store.checkpoints import Checkpoints
from trainer.store.outputs import exports, object_checkpoints
from trainer.store.outputs.exports import METADATA
from trainer.store.record import Features, RunRecord

EXPORT_VERSION = 2  # Written only with something that it adds.
_SINCE_VERSION_2 = {"answers", "facts", "pixel_range", "table"}
FORMATS = ("savedmodel", "checkpoint", *RUNTIMES)
Specs = dict[str, tf.TensorSpec]


@sparing_the_caller()
def export(
    task: Task,
    model_dir: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    checkpoint: str | int = "best",
    format: str | None = None,
    int8: bool = False,
    max_drop: float | None = None,
    recall: float | None = None,
    normal_class: str | None = None,
    data: Data | None = None,
) -> int:
    """Writes the export, replacing an earlier one, and returns the step that it is of.

    The `format` is by default that of the output's extension, or else a SavedModel.
    A TFLite or ONNX file is refused if it scores `max_drop` below the checkpoint. That, and a
    threshold for `recall`, go by the run's validation data, unless given other `data`.
    """
    folder, target = record.run_folder(model_dir), ownership.resolved(record.run_folder(output))
    run, chosen = RunRecord.load(folder), Checkpoints(folder).choose(checkpoint)
    format = _format_for(os.fspath(output), format)
    _require_fitting(format, int8, recall, normal_class)
    if format not in RUNTIMES and max_drop is not None:
        raise UserError("--max_drop is for --format=tflite and --format=onnx. Give one of those.")
    if format not in RUNTIMES and recall is None and data is not None:
        raise UserError("--data is for --recall, and for TFLite and ONNX files. Drop it.")
    if format in RUNTIMES:
        file = portable.claim(target, RUNTIMES[format])
    else:
        (object_checkpoints if format == "checkpoint" else exports).require_free(target)
    if recall is not None:
        scorer = Scorer(task, folder, data, None, Hardware())
        scored_data.require_no_test(scorer.scored)
    stored = rebuild(task, folder, run, tf.distribute.get_strategy())
    stored.load(chosen)
    behaviour = stored.behaviour(task_changes.validation_if_readable(task, run, folder))
    task_changes.require_unchanged(task, run, chosen.progress.step, behaviour)
    network, spec = stored.network, stored.spec
    job, threshold = portable.Job(task, network, run, folder, data), {}
    if recall is not None:
        threshold["threshold"] = with_defaults(task, Exporting).choose_threshold(
            lambda: (
                job.observed_in_int8(RUNTIMES[format]) if int8 else scorer.score(chosen).observed
            ),
            recall,
            normal_class,
        )
        task.fitted = {**task.fitted, **threshold}
    if format == "checkpoint":
        object_checkpoints.write(target, network.model, chosen.progress.step)
        return chosen.progress.step
    classes = list(run.fitted.get("classes", run.schema.classes))
    metadata = {"step": chosen.progress.step, "classes": classes, **threshold}
    if pixel_range := run.fitted.get("pixel_range") or run.schema.pixel_range:
        metadata["pixel_range"] = pixel_range
    if format in RUNTIMES:
        max_drop = portable.MAX_DROP if max_drop is None else max_drop
        file.write(job.convert(RUNTIMES[format], int8, max_drop, metadata))
    else:
        _write_saved_model(task, network, spec, run, target, metadata)
    return chosen.progress.step


def _format_for(output: str, asked: str | None) -> str:
    """By default, the one that the output's extension names."""
    extension = os.path.splitext(output.rstrip("/"))[1].lower().removeprefix(".")
    if asked is None:
        return extension if extension in RUNTIMES else "savedmodel"
    require_choice("--format", asked, FORMATS)
    if extension in RUNTIMES and extension != asked:
        raise UserError(f"--format is {asked}, and --output ends in .{extension}. Change one.")
    return asked


def _require_fitting(
    format: str, int8: bool, recall: float | None, normal_class: str | None
) -> None:
    if int8 and format not in RUNTIMES:
        raise UserError("--int8 is for --format=tflite and --format=onnx. Give one of those.")
    if recall is None and normal_class is not None:
        raise UserError(
            "--normal_class is for a threshold. Give --recall too, as in --recall=0.95."
        )
    if recall is not None and not 0 < recall <= 1:
        raise UserError(f"--recall is {recall}. Give a share such as 0.95.")
    if recall is not None and format == "checkpoint":
        raise UserError("A checkpoint cannot hold a threshold. Drop --recall, or --format.")


def _write_saved_model(
    task: Task, network: Network, spec: Batch, run: RunRecord, target: str, metadata: dict[str, Any]
) -> None:
    has_preprocess = type(task).preprocess is not Task.preprocess and bool(run.schema.fields)
    if features_of(task, run) is Features.CHANGED:
        has_preprocess = False
        say(
            f"{type(task).__name__}.input_fn changes the features for evaluation, and an export "
            "cannot hold that. It takes finished features. To give it raw fields, do that work in "
            "`preprocess`."
        )
    specs, to_features = _from_fields(task) if has_preprocess else _from_features(spec)
    served = with_defaults(task, Exporting).served_answers(
        lambda features: network(features, training=False)
    )

    def predict(inputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        if served:
            return dict(served(_in_8_bits(task, inputs)))
        return dict(task.postprocess(network(to_features(inputs), training=False)))

    module = tf.Module()
    module.weights = list(network.variables.values())
    module.resources = list(filter(internals.is_trackable, vars(task).values()))
    module.classes = tf.Variable(tf.constant(metadata["classes"], tf.string), trainable=False)
    names = _serving_names(specs)
    named = {x: tf.TensorSpec(specs[x].shape, specs[x].dtype, names[x]) for x in specs}
    module.predict = tf.function(predict, input_signature=[named])
    module.tables = lookup_tables.read_by(module.predict.get_concrete_function())
    metadata = metadata | {"inputs": tracing.spec_to_json(specs)}
    if renamed := {field: name for field, name in names.items() if name != field}:
        metadata["serving_names"] = renamed
    if (answer_format := with_defaults(task, Exporting).answer_format) is not Answers:
        answers = answer_format.location()
        metadata["answers"] = answers | {"is_noted": True}
        trust.note([answers["module"]], [answers["folder"]])
    if facts := with_defaults(task, Exporting).export_facts():
        metadata["facts"] = facts
    if run.schema.is_table:
        metadata["table"] = run.schema.select(x for x in specs if x in run.schema.fields).to_json()
    with exports.staged(target) as scratch:
        with reaching_through_tensorflow(target):
            tf.saved_model.save(module, scratch, signatures=module.predict)
        version = EXPORT_VERSION if metadata.keys() & _SINCE_VERSION_2 else 1
        files.write_versioned(os.path.join(scratch, METADATA), version, metadata)


def _in_8_bits(task: Task, batch: Mapping[str, tf.Tensor]) -> Mapping[str, tf.Tensor]:
    scale = task.schema.pixel_range  # AutoGraph cannot follow `:=` in a condition.
    if not scale or IMAGE not in batch:
        return batch
    return {**batch, IMAGE: tf.map_fn(lambda x: depth.rescaled(x, scale), batch[IMAGE])}


def _from_fields(task: Task) -> tuple[Specs, Callable[[Any], Any]]:
    """Raw fields go through `preprocess`, exactly as in evaluation."""
    one = with_defaults(task, Exporting).serving_specs()
    needed = tracing.fields_behind_features(task)
    evaluated = tracing.trace_preprocess(task, one, training=False).structured_outputs[0]
    batch = [1] if task.vectorized else []

    def features(given: Mapping[str, tf.Tensor]) -> Any:
        # `preprocess` also makes the targets. It gets blanks for those, and they are pruned.
        blanks = {
            name: tf.zeros([*batch, *(size or 0 for size in field.shape)], field.dtype)
            for name, field in one.items()
        }
        with internals.in_inference():
            return task.preprocess({**blanks, **given}, None)[0]

    def each(given: Mapping[str, tf.Tensor]) -> Any:
        unbatched = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), evaluated)
        return tf.map_fn(features, dict(_in_8_bits(task, given)), fn_output_signature=unbatched)

    specs = {name: tf.TensorSpec([None, *one[name].shape], one[name].dtype) for name in needed}
    return specs, features if task.vectorized else each


def _from_features(spec: Batch) -> tuple[Specs, Callable[[Any], Any]]:
    """A task with only an `input_fn` has no preprocessing that we can see."""
    flat = tf.nest.flatten(spec.features)
    if isinstance(spec.features, dict) and len(spec.features) == len(flat):
        names = sorted(spec.features)
    else:
        names = ["input"] if len(flat) == 1 else [f"input_{nth}" for nth in range(len(flat))]
    return dict(zip(names, flat, strict=True)), lambda given: tf.nest.pack_sequence_as(
        spec.features, [given[name] for name in names]
    )


def _serving_names(fields: Collection[str]) -> dict[str, str]:
    """A serving signature's inputs are both graph nodes and Python's arguments."""

    def as_argument(name: str) -> str:
        return re.sub(r"[./-]", "_", name).lower()

    names: dict[str, str] = {}
    taken: set[str] = set()
    for field in sorted(fields, key=lambda x: not (x.isascii() and x.isidentifier())):
        name = re.sub(r"[^A-Za-z0-9_./-]", "_", field)
        name = name if name[0].isalnum() else f"input{name}"
        while as_argument(name) in taken or keyword.iskeyword(name):
            name += "_"
        names[field] = name
        taken.add(as_argument(name))
    return names
