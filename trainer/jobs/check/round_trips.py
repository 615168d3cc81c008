"""Checking that a model can be evaluated, and comes back whole from a checkpoint and an export."""

import dataclasses
import os
from typing import Any

import numpy as np
import tensorflow as tf

from data_io import unlabelled
from data_io.base.errors import Faults, abridged
from data_io.pipeline import PADDING, Plan
from data_io.sequences.options import Packing
from data_io.sources import subsets
from data_io.sources.source import Source
from tasks.base import row_format_of
from trainer.engine.input.feeding import on_one_host
from trainer.engine.input.task_input import has_preprocess, inspect_input
from trainer.engine.run_log import RunLog
from trainer.engine.saving import Saver
from trainer.jobs.check.rehearsal import BATCH_SIZE, CheckFailed, CheckNotRun, Rehearsal
from trainer.jobs.export import exporting
from trainer.jobs.predict.predictor import Predictor
from trainer.jobs.train import resume, run_description
from trainer.model import graphs
from trainer.store.progress import Progress
from trainer.store.record import Features

_SAMPLE_SIZE = 4 * BATCH_SIZE


def check_evaluation(rehearsal: Rehearsal) -> str:
    """Evaluates a sample, and checks that this gives the monitored metric."""
    sources = dataclasses.replace(rehearsal.sources, validation=_sample(rehearsal))
    assembly = dataclasses.replace(rehearsal.assembly, sources=sources)
    evaluator = assembly.evaluator()
    if evaluator is None:
        return "There is nothing to evaluate on."

    monitor = run_description.monitor_of(assembly)
    if evaluator.source is None:  # A task's own dataset may be long, so one loop must do.
        evaluation = evaluator.summarize([next(evaluator.loops())])
    else:
        evaluation = evaluator.run()
    metrics = evaluation.require_finite().metrics
    monitor.rank({"step": 0, **metrics})  # It refuses a metric that is missing, or is not a number.
    return f"It gives '{monitor.name}', on a sample of {metrics['examples']:,} examples."


def _sample(rehearsal: Rehearsal) -> Source | None:
    """A few validation examples, or training examples if there are none."""
    sources = rehearsal.sources
    source = sources.train if sources.validation is None else sources.validation
    if source is None:
        return None
    indexes = subsets.sample_indexes(len(source), _SAMPLE_SIZE)
    _, sample = subsets.split(source, indexes)
    return sample


# Checkpoints.


def check_resume(rehearsal: Rehearsal) -> str:
    """Checks that a resumed run gets the same batches, and the same weights, as an unbroken one."""
    _require_resumable_input(rehearsal)

    unbroken = rehearsal.assembly
    step = int(unbroken.state.step)
    folder = _save_run(rehearsal, "resumed")
    resumed = rehearsal.build_copy()
    resume.restore(folder, resumed, rehearsal.record)
    for assembly in (unbroken, resumed):
        assembly.trainer(step).train(tf.constant(2))

    expected = unbroken.state.values()
    actual = resumed.state.values()
    if names := [name for name in expected if not np.array_equal(expected[name], actual[name])]:
        ops = unbroken.network.info.unseeded_random_ops
        cause = f"the model draws by {abridged(ops)}" if ops else "it keeps state outside variables"
        raise CheckFailed(f"Two steps after a restore, {abridged(names, 3)} differ: {cause}.")
    return "Two steps after a restore, every variable is equal bit for bit."


def _require_resumable_input(rehearsal: Rehearsal) -> None:
    *_, third_batch = rehearsal.batches(3)
    resumed_batch = next(rehearsal.batches(1, step=2))
    if all(map(np.array_equal, tf.nest.flatten(third_batch), tf.nest.flatten(resumed_batch))):
        return
    if ops := rehearsal.assembly.training_input.unseeded_ops:
        cause = f"`preprocess` draws by {abridged(ops)}"
    else:
        cause = "`input_fn` must start after `plan.start` examples, and draw only by seeds"
    raise CheckFailed(f"A start after step 2 gets another batch than an unbroken run: {cause}.")


def _save_run(rehearsal: Rehearsal, name: str) -> str:
    """Saves the record and one checkpoint in a new scratch folder, and returns that folder."""
    assembly = rehearsal.assembly
    folder = os.path.join(rehearsal.scratch, name)
    rehearsal.record.save(folder)
    checkpoints_to_keep = 1
    saver = Saver(
        assembly.state, folder, checkpoints_to_keep, assembly.cluster, assembly.probe, RunLog()
    )
    with saver.finishing():
        saver.save(Progress(int(assembly.state.step)))
    return folder


# Exports.


def check_export(rehearsal: Rehearsal) -> str:
    """Exports a SavedModel, and checks that it predicts what evaluation does on one batch."""
    task = rehearsal.task
    state = rehearsal.assembly.state
    if exporting.has_own_format(task):
        _export(rehearsal)
        raise CheckNotRun("It is written, in the task's own format, which Lockstep cannot run.")
    sample = _sample(rehearsal)
    plan = Plan.for_evaluation(sample, BATCH_SIZE, rehearsal.settings.input)
    task_input = inspect_input(task, plan) or rehearsal.assembly.training_input
    export_folder, saved_model = _export_and_load(rehearsal)

    if isinstance(row_format_of(task), Packing):
        raise CheckNotRun("It loads. It answers for each example, and evaluation for each row.")

    batch = next(iter(on_one_host(task, task_input.plan)))
    specs = Predictor(export_folder, is_trusted=True).specs
    example_count = int(np.sum(batch.tags != PADDING))
    features = tf.nest.map_structure(lambda values: values[:example_count], batch.features)
    with state.averaged():
        expected = tf.function(lambda: task.postprocess(state.network(features, training=False)))()
    if rehearsal.sources.datasets and rehearsal.record.features is Features.PREPROCESSED:
        raise CheckNotRun(
            "It loads. A tf.data.Dataset may not repeat its examples, to compare answers on."
        )

    batches = _serving_batches(rehearsal, sample, specs, features)
    served = _predict(saved_model, batches)
    served_again = _predict(saved_model, batches)
    if not all(_are_close(served[name], served_again[name]) for name in served):
        raise CheckNotRun("It loads, but draws random numbers, so its answers cannot be compared.")
    if names := [name for name in expected if not _are_close(expected[name], served[name])]:
        raise CheckFailed(
            f"It answers {abridged(names)} otherwise than evaluation does. `preprocess` must "
            "treat the fields of `serving_specs` as it does the data's."
        )
    return f"It answers as evaluation does, on {example_count} examples."


def _export(rehearsal: Rehearsal) -> str:
    run_folder = _save_run(rehearsal, "exported")
    export_folder = os.path.join(run_folder, "export")
    exporting.export(rehearsal.new_task(), run_folder, export_folder)
    return export_folder


def _export_and_load(rehearsal: Rehearsal) -> tuple[str, Any]:
    """Returns the export's folder and its loaded SavedModel."""
    export_folder = _export(rehearsal)
    saved_model = tf.saved_model.load(export_folder)
    graph = saved_model.signatures["serving_default"].graph.as_graph_def()
    if ops := graphs.python_ops(graph):
        raise CheckFailed(f"It calls Python ({abridged(ops)}), which no other process can do.")
    return export_folder, saved_model


def _serving_batches(
    rehearsal: Rehearsal, sample: Source | None, specs: Any, features: Any
) -> list[dict[str, tf.Tensor]]:
    """The export's inputs for the examples that `features` were made of."""
    task = rehearsal.task
    is_preprocessed = rehearsal.record.features is Features.PREPROCESSED
    if sample is None or not is_preprocessed or not has_preprocess(task):
        return [dict(zip(specs, tf.nest.flatten(features), strict=True))]
    pixel_range = task.fitted.get("pixel_range")
    part = unlabelled.source_part(sample, specs, Faults(), pixel_range)
    chunks = part.read(range(min(BATCH_SIZE, part.size)))
    return [batch.tensors(specs) for chunk in chunks for batch in chunk.split(BATCH_SIZE, specs)]


def _predict(saved_model: Any, batches: list[dict[str, tf.Tensor]]) -> dict[str, tf.Tensor]:
    predictions = [saved_model.predict(batch) for batch in batches]
    return tf.nest.map_structure(lambda *by_batch: tf.concat(by_batch, 0), *predictions)


def _are_close(first: tf.Tensor, second: tf.Tensor) -> bool:
    if first.shape != second.shape or not first.dtype.is_floating:
        return np.array_equal(first, second)
    return np.allclose(first, second, rtol=1e-3, atol=1e-4, equal_nan=True)
