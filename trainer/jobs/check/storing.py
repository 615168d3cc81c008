"""Whether the model comes back from a checkpoint and from an export as it went in."""

import dataclasses
import os
from typing import Any

import numpy as np
import tensorflow as tf

from data_io import unlabelled
from data_io.base.errors import Faults, abridged
from data_io.pipeline import PADDING, Plan
from data_io.sources import holdout
from data_io.sources.source import Source
from trainer.engine.input.feeding import on_one_host
from trainer.engine.input.task_input import has_preprocess, inspect_input
from trainer.engine.run_log import RunLog
from trainer.engine.saving import Saver
from trainer.jobs.check.rehearsal import BATCH, Failed, NotRun, Rehearsal
from trainer.jobs.export import exporting
from trainer.jobs.predict.predictor import Exported, column, of_equal_shapes
from trainer.jobs.train import recording, resuming
from trainer.model import graphs
from trainer.store.progress import Progress
from trainer.store.record import Features

_EVALUATED = 4 * BATCH


def resume(job: Rehearsal) -> str:
    *_, reached = job.batches(3)
    resumed = next(job.batches(1, step=2))
    if not all(map(np.array_equal, *map(tf.nest.flatten, (reached, resumed)))):
        ops = job.parts.feed.unseeded_ops
        cause = (
            f"`preprocess` draws by {abridged(ops)}"
            if ops
            else "`input_fn` must start after `plan.start` examples, and draw only by seeds"
        )
        raise Failed(f"A start after step 2 gets another batch than an unbroken run: {cause}.")
    folder, step = _save(job, "resumed")
    other = job.again()
    resuming.restore(folder, other, job.record)
    for parts in (job.parts, other):
        parts.trainer(step).train(tf.constant(2))
    first, second = job.parts.state.values(), other.state.values()
    if differing := [name for name in first if not np.array_equal(first[name], second[name])]:
        ops = job.parts.model_info.unseeded_random_ops
        cause = f"the model draws by {abridged(ops)}" if ops else "it keeps state outside variables"
        raise Failed(f"Two steps after a restore, {abridged(differing, 3)} differ: {cause}.")
    return "Two steps after a restore, every variable is equal bit for bit."


def _save(job: Rehearsal, name: str) -> tuple[str, int]:
    folder, parts = os.path.join(job.scratch, name), job.parts
    job.record.save(folder)
    saver = Saver(parts.state, folder, 1, parts.cluster, parts.probe, RunLog())
    with saver.finishing():
        saver.save(Progress(step := int(parts.state.step)))
    return folder, step


def _sample(job: Rehearsal) -> Source | None:
    source = job.sources.train if job.sources.validation is None else job.sources.validation
    if source is None:
        return None
    return holdout.split(
        source, 0, np.sort(holdout.shuffled(len(source), min(len(source), _EVALUATED)))
    )[1]


def evaluation(job: Rehearsal) -> str:
    parts = dataclasses.replace(
        job.parts, sources=dataclasses.replace(job.sources, validation=_sample(job))
    )
    if not (evaluator := parts.evaluator()):
        return "There is nothing to evaluate on."
    monitor = recording.monitor(parts)
    if evaluator.source is None:  # It may be long.
        figures = evaluator.summarize([next(evaluator.loops())]).require_finite().figures
    else:
        figures = evaluator.run().require_finite().figures
    monitor.rank({"step": 0, **figures})
    return f"It gives '{monitor.name}', on a sample of {figures['examples']:,} examples."


def export(job: Rehearsal) -> str:
    task, state, source = job.task, job.parts.state, _sample(job)
    feed = (
        inspect_input(task, Plan.for_evaluation(source, BATCH, job.settings.input))
        or job.parts.feed
    )
    folder = _save(job, "exported")[0]
    exporting.export(job.new_task(), folder, output := os.path.join(folder, "export"))
    served = tf.saved_model.load(output)
    if in_python := graphs.python_ops(served.signatures["serving_default"].graph.as_graph_def()):
        raise Failed(f"It calls Python ({abridged(in_python)}), which no other process can do.")

    batch, specs = next(iter(on_one_host(task, feed.plan))), Exported(output, is_trusted=True).specs
    rows = int(np.sum(batch.tags != PADDING))
    features = tf.nest.map_structure(lambda values: values[:rows], batch.features)
    with state.averaged():
        expected = tf.function(lambda: task.postprocess(state.network(features, False)))()
    if job.sources.datasets and job.record.features is Features.PREPROCESSED:
        raise NotRun(
            "It loads. A tf.data.Dataset may not repeat its examples, to compare answers on."
        )
    inputs = _inputs(job, source, specs, features)
    answers, again = (
        tf.nest.map_structure(lambda *rows: tf.concat(rows, 0), *map(served.predict, inputs))
        for _ in range(2)
    )
    if not all(_agree(answers[name], again[name]) for name in answers):
        raise NotRun("It loads, but draws random numbers, so its answers cannot be compared.")
    if differing := [name for name in expected if not _agree(expected[name], answers[name])]:
        raise Failed(
            f"It answers {abridged(differing)} otherwise than evaluation does. `preprocess` must "
            "treat the fields of `serving_specs` as it does the data's."
        )
    return f"It answers as evaluation does, on {rows} examples."


def _inputs(job: Rehearsal, source: Source | None, specs: Any, features: Any) -> list[Any]:
    """The export's batches for the examples of `features`."""
    if (
        source is None
        or job.record.features is not Features.PREPROCESSED
        or not has_preprocess(job.task)
    ):
        return [dict(zip(specs, tf.nest.flatten(features), strict=True))]
    scale = job.task.fitted.get("pixel_range")
    inputs = list(unlabelled.of_source(source, specs, Faults(), scale))[:BATCH]
    return [
        {name: column(alike, name, spec) for name, spec in specs.items()}
        for alike in of_equal_shapes(inputs, specs)
    ]


def _agree(first: tf.Tensor, second: tf.Tensor) -> bool:
    if first.shape != second.shape or not first.dtype.is_floating:
        return np.array_equal(first, second)
    return np.allclose(first, second, rtol=1e-3, atol=1e-4, equal_nan=True)
