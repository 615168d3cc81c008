"""`export`: checks the request, loads a run's checkpoint, and writes it in the chosen format."""

import os

from data_io.base.errors import UserError, require_choice
from data_io.base.optional import with_defaults
from data_io.dataset import Data
from data_io.storage import ownership
from tasks import serving
from tasks.base import Task
from tasks.protocols import Exporting, Observed
from trainer.cluster.strategy import single_replica
from trainer.internals import keras_layers
from trainer.jobs.evaluate import scored_data, task_changes
from trainer.jobs.evaluate.evaluation import Scorer
from trainer.jobs.evaluate.stored_model import rebuild_model
from trainer.jobs.export import portable, saved_model
from trainer.jobs.export.runtimes import RUNTIMES
from trainer.model.building import preserving_global_state
from trainer.store import record
from trainer.store.checkpoints import Checkpoints
from trainer.store.outputs import exports, object_checkpoints, output_folders
from trainer.store.record import RunRecord

FORMATS = ("savedmodel", "checkpoint", *RUNTIMES)
_OWN_FORMAT = "the task's own"


@preserving_global_state()
@keras_layers.as_if_without_gpus()  # Keras would choose ops, such as cuDNN's, that no CPU can run.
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
    """Exports one checkpoint of a run. An earlier export at `output` is replaced.

    Args:
        task: The task that the run was trained with.
        model_dir: The run's folder.
        output: The folder or the file to write.
        checkpoint: Which checkpoint to export, by name or by step.
        format: "savedmodel", "checkpoint", "tflite" or "onnx". The default is the format that the
            extension of `output` names, or else a SavedModel.
        int8: Whether to quantise a TFLite or ONNX file.
        max_drop: How much worse than the checkpoint a TFLite or ONNX file may score, on the task's
            monitored metric. The default is 0.02.
        recall: If given, the task's `choose_threshold` picks a threshold with this recall.
        normal_class: Passed to `choose_threshold`.
        data: What to score a file or choose a threshold on, in place of the run's validation data.

    Returns:
        The step of the exported checkpoint.

    Raises:
        UserError: If the arguments do not go together, `output` holds something other than an
            export, the task has changed since training, or the file scores too low.
        StorageError: If a disk or a bucket fails.
    """
    folder = record.resolve_model_dir(model_dir)
    target = ownership.resolved(record.resolve_model_dir(output))
    run = RunRecord.load(folder)
    chosen = Checkpoints(folder).choose(checkpoint)
    step = chosen.progress.step

    format = _choose_format(task, os.fspath(output), format)
    _check_options(format, int8, max_drop, recall, normal_class, data)
    runtime = RUNTIMES.get(format)
    if runtime:
        output_file = portable.claim_file(target, runtime)
    elif format == "checkpoint":
        object_checkpoints.require_free(target)
    elif format == _OWN_FORMAT:
        output_folders.require_empty(target)
    else:
        exports.require_free(target)
    if recall is not None:
        scorer = Scorer(task, folder, data, None, single_replica())
        scored_data.require_no_test(scorer.scored)

    stored = rebuild_model(task, folder, run, single_replica())
    stored.load(chosen)
    behaviour = stored.behaviour(task_changes.validation_if_readable(task, run, folder))
    task_changes.require_unchanged(task, run, step, behaviour)
    if format == "checkpoint":
        object_checkpoints.write(target, stored.network.model, step)
        return step
    if format == _OWN_FORMAT:
        with output_folders.staged_new(target) as scratch:
            with_defaults(task, Exporting).write_export(stored.network.model, scratch)
        return step

    converter = portable.Converter(task, stored.network, run, folder, data)
    metadata = {"step": step, "classes": serving.class_names(run.schema, run.fitted)}
    if recall is not None:

        def validate() -> Observed:
            if int8:
                return converter.observe_in_int8(RUNTIMES[format])
            return scorer.score(chosen).observed

        threshold = with_defaults(task, Exporting).choose_threshold(validate, recall, normal_class)
        task.fitted = {**task.fitted, "threshold": threshold}
        metadata["threshold"] = threshold
    metadata |= serving.image_metadata(run.schema, run.fitted)

    if runtime:
        max_drop = portable.DEFAULT_MAX_DROP if max_drop is None else max_drop
        output_file.write(converter.convert(runtime, metadata, int8=int8, max_drop=max_drop))
    else:
        saved_model.write(task, stored.network, stored.spec, run, target, metadata)
    return step


def has_own_format(task: Task) -> bool:
    """Returns whether the task writes its exports itself."""
    return getattr(type(task), "write_export", None) not in (None, Exporting.write_export)


def _choose_format(task: Task, output: str, requested: str | None) -> str:
    extension = os.path.splitext(output.rstrip("/"))[1].lower().removeprefix(".")
    if has_own_format(task) and requested != "checkpoint":
        if requested or extension in RUNTIMES:
            name = type(task).__name__
            raise UserError(
                f"{name} exports a folder of its own format. Name one, with no --format."
            )
        return _OWN_FORMAT
    if requested is None:
        return extension if extension in RUNTIMES else "savedmodel"
    require_choice("--format", requested, FORMATS)
    if extension in RUNTIMES and extension != requested:
        raise UserError(f"--format is {requested}, and --output ends in .{extension}. Change one.")
    return requested


def _check_options(
    format: str,
    int8: bool,
    max_drop: float | None,
    recall: float | None,
    normal_class: str | None,
    data: Data | None,
) -> None:
    """Refuses an option that the format, or the other options, would leave without effect."""
    is_portable = format in RUNTIMES
    if int8 and not is_portable:
        raise UserError("--int8 is for --format=tflite and --format=onnx. Give one of those.")
    if recall is None and normal_class is not None:
        raise UserError(
            "--normal_class is for a threshold. Give --recall too, as in --recall=0.95."
        )
    if recall is not None and not 0 < recall <= 1:
        raise UserError(f"--recall is {recall}. Give a share such as 0.95.")
    if recall is not None and format in ("checkpoint", _OWN_FORMAT):
        raise UserError("That format cannot hold a threshold. Drop --recall, or --format.")
    if max_drop is not None and not is_portable:
        raise UserError("--max_drop is for --format=tflite and --format=onnx. Give one of those.")
    if data is not None and recall is None and not is_portable:
        raise UserError("--data is for --recall, and for TFLite and ONNX files. Drop it.")
