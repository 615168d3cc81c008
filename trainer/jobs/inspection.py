"""Showing people their data: in words, as pictures, and step by step."""

import dataclasses

import numpy as np
import tensorflow as tf

from data_io import images, pipeline
from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from data_io.dataset import Data
from data_io.images import drawing
from data_io.inspection.summary import readable
from data_io.storage import files, ownership
from tasks.base import Task
from tasks.protocols import (
    Reporting,
)
from trainer.engine.input.feeding import on_one_host
from trainer.jobs.evaluate.evaluation import stored_sources
from trainer.jobs.setup import sources
from trainer.jobs.setup.assembly import prepare_task, training_feed
from trainer.settings import Settings
from trainer.store.record import RunRecord

__all__ = ["claim_sheet", "preview", "readable", "step_examples"]

_SHEET_PICTURES = 36


def step_examples(
    task: Task, folder: str, step: int, data: Data | None, sheet: str | None
) -> list[str]:
    run, output = RunRecord.load(folder), sheet and claim_sheet(sheet)
    settings, source = run.stored_settings(), stored_sources(task, run, folder, data).train
    prepare_task(task, sources.Sources(), run)
    size = settings.global_batch_size
    feed = training_feed(task, source, settings, size, run.order)
    order = feed.plan.order
    if source is None or order is None or not feed.keeps_order() or settings.input.service:
        raise UserError(
            f"The order of {folder} came from its input_fn or a service, and is unknown."
        )
    start = (step - 1) * size
    if output:
        _write_sheet(task, dataclasses.replace(feed.plan, start=start), output)
    return source.names(order.indexes(tf.range(start, start + size, dtype=tf.int64)).numpy())


def preview(task: Task, data: Data, settings: Settings, sheet: str) -> None:
    """The first examples that a new run would train on."""
    output, opened = claim_sheet(sheet), sources.open_sources(task, data, None, settings)
    prepare_task(task, opened, None)
    _write_sheet(task, training_feed(task, opened.train, settings, _SHEET_PICTURES).plan, output)


def claim_sheet(path: str) -> ownership.Output:
    return ownership.claim(
        path, "--contact_sheet", lambda found: drawing.is_contact_sheet(files.read_bytes(found))
    )


def _write_sheet(task: Task, plan: pipeline.Plan, output: ownership.Output) -> None:
    uncached = dataclasses.replace(plan.options, cache_bytes=0, service=None)
    batch = on_one_host(task, dataclasses.replace(plan, options=uncached)).take(1).unbatch()
    shown = (
        with_defaults(task, Reporting).preview(*tf.nest.map_structure(np.asarray, one[:2]))
        for one in batch
    )
    if not (pictures := [picture for picture in shown if picture]):
        raise UserError(f"{type(task).__name__} draws no pictures. Implement its `preview`.")
    output.write(images.encode(drawing.contact_sheet(pictures), "PNG"))
    say(f"Wrote {output.path}")
