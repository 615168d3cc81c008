"""What `inspect` shows of training: the examples of one step, and contact sheets."""

import dataclasses

import numpy as np
import tensorflow as tf

from data_io import pipeline
from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from data_io.dataset import Data
from data_io.images import drawing, image_files
from data_io.storage import files, ownership
from tasks.base import Task
from tasks.protocols import Reporting
from trainer.engine.input.feeding import on_one_host
from trainer.jobs.evaluate.scored_data import stored_sources
from trainer.jobs.setup import sources
from trainer.jobs.setup.task_setup import inspect_training_input, prepare_task
from trainer.settings import Settings
from trainer.store.record import RunRecord

_PICTURES_PER_SHEET = 36


def step_examples(
    task: Task, folder: str, step: int, data: Data | None, sheet: str | None
) -> list[str]:
    """Returns the names of the examples that one step of a run trains on.

    Args:
        task: The run's task.
        folder: The run's folder.
        step: The step, counted from 1.
        data: The run's data, if it is not at the path that the run recorded.
        sheet: If given, the path for a contact sheet of those examples, as they were augmented.

    Raises:
        UserError: If Lockstep did not choose the run's order.
    """
    run = RunRecord.load(folder)
    output = claim_sheet(sheet) if sheet else None
    settings = run.stored_settings()
    source = stored_sources(task, run, folder, data).train
    prepare_task(task, sources.Sources(), run)
    batch_size = settings.global_batch_size
    feed = inspect_training_input(task, source, settings, batch_size, run.order)
    order = feed.plan.order
    had_unordered_service = settings.input.service and not run.rules.has_virtual_batches
    if feed.source is None or order is None or not feed.keeps_order or had_unordered_service:
        raise UserError(
            f"The order of {folder} came from its input_fn or a service, and is unknown."
        )
    start = (step - 1) * batch_size
    if output:
        _write_sheet(task, dataclasses.replace(feed.plan, start=start), output)
    positions = tf.range(start, start + batch_size, dtype=tf.int64)
    return feed.source.names(order.indexes(positions).numpy())


def preview(task: Task, data: Data, settings: Settings, sheet: str) -> None:
    """Writes to `sheet` a contact sheet of the first examples that a new run would train on."""
    output = claim_sheet(sheet)
    splits = sources.open_sources(task, data, None, settings)
    prepare_task(task, splits, None)
    feed = inspect_training_input(task, splits.train, settings, _PICTURES_PER_SHEET)
    _write_sheet(task, feed.plan, output)


def claim_sheet(path: str) -> ownership.OutputFile:
    """Checks before any work that a contact sheet may be written at `path`."""

    def is_contact_sheet(existing: str) -> bool:
        return drawing.is_contact_sheet(files.read_bytes(existing))

    return ownership.reserve_output(path, "--contact_sheet", is_contact_sheet)


def _write_sheet(task: Task, plan: pipeline.Plan, output: ownership.OutputFile) -> None:
    """Draws the first batch of the plan with the task's `preview`."""
    uncached = dataclasses.replace(plan.options, cache_bytes=0, service=None)
    batches = on_one_host(task, dataclasses.replace(plan, options=uncached))
    pictures = []
    for example in batches.take(1).unbatch():
        features, targets = tf.nest.map_structure(np.asarray, example[:2])
        if picture := with_defaults(task, Reporting).preview(features, targets):
            pictures.append(picture)
    if not pictures:
        raise UserError(f"{type(task).__name__} draws no pictures. Implement its `preview`.")
    output.write(image_files.encode_image(drawing.contact_sheet(pictures), "PNG"))
    say(f"Wrote {output.path}")
