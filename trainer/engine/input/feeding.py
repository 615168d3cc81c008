"""Calls a task's `input_fn`, and turns what it returns into each host's batches."""

import dataclasses
import textwrap
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from data_io import pipeline
from data_io.base.errors import UserError
from data_io.pipeline import ONLY_HOST, Batch, Plan
from data_io.virtual_batches import rearrange
from tasks.base import Task, has_own_input
from trainer.cluster.placement import has_remote_input
from trainer.engine.input import input_seeding
from trainer.engine.input.ordered_service import from_service

_BATCHES_ON_A_DEVICE = 2


def distribute(strategy: tf.distribute.Strategy, task: Task, plan: Plan) -> Any:
    """The distributed dataset that a runner reads."""
    plan = dataclasses.replace(plan, is_remote=has_remote_input(strategy))
    return on_the_devices(strategy, lambda context: for_host(task, context, plan))


def on_the_devices(
    strategy: tf.distribute.Strategy,
    make_dataset: Callable[[tf.distribute.InputContext], tf.data.Dataset],
) -> Any:
    """Deals each host's batches to its replicas, and copies them there ahead of their step."""
    options = tf.distribute.InputOptions(experimental_per_replica_buffer_size=_BATCHES_ON_A_DEVICE)
    return strategy.distribute_datasets_from_function(make_dataset, options)


def for_host(task: Task, context: tf.distribute.InputContext, plan: Plan) -> tf.data.Dataset:
    """One host's batches, ready for its devices."""
    layout = plan.layout
    if layout is None:
        return pipeline.finish(_read_shard(task, context, plan), plan)

    # A whole step is read at a time, and then dealt to the replicas.
    host = context.input_pipeline_id
    shard = layout.reading_context(host)
    offsets = layout.offsets_of_shard(shard)
    steps = _read_shard(task, shard, dataclasses.replace(plan, batch_size=len(offsets)))
    if layout.sorts_standard_input:
        offsets = layout.sorted_by_virtual_batch(offsets)
    wanted = layout.offsets_of_host(host, plan.batch_size)
    return pipeline.finish(rearrange(steps, offsets, wanted, plan.batch_size), plan)


def on_one_host(task: Task, plan: Plan) -> tf.data.Dataset:
    """The batches of a job that has a single replica."""
    layout = plan.layout and plan.layout.on_one_replica()
    return for_host(task, ONLY_HOST, dataclasses.replace(plan, layout=layout))


def _read_shard(task: Task, context: tf.distribute.InputContext, plan: Plan) -> tf.data.Dataset:
    def make_batches(plan: Plan) -> tf.data.Dataset:
        # Where Lockstep shards or skips, the task is asked for all its input, from the beginning.
        task_context = ONLY_HOST if plan.shards_between_hosts else context
        task_plan = dataclasses.replace(plan, start=0) if plan.skips_to_start else plan
        if plan.layout and plan.layout.input_works_on_batches:
            task_plan = dataclasses.replace(task_plan, batch_size=plan.layout.virtual_batch_size)
        dataset = call_input_fn(task, task_context, task_plan, task_context.input_pipeline_id)
        return pipeline.as_batches(dataset, context, plan)

    if plan.training and plan.options.service:
        return from_service(make_batches, plan, context.num_input_pipelines)
    return make_batches(plan)


def call_input_fn(
    task: Task, context: tf.distribute.InputContext, plan: Plan, host: int = 0
) -> tf.data.Dataset | None:
    """Calls `input_fn`, so that its shuffles follow the plan's seed, and its augmentation `host`.

    Raises:
        UserError: If the task's own `input_fn` cannot find its files.
    """
    if not has_own_input(task):
        return task.input_fn(context, plan)
    try:
        with input_seeding.seeded(plan, host) as transformations:
            dataset = task.input_fn(context, plan)
        if plan.training or not _drops_its_remainder(dataset):
            return dataset
        # Evaluation counts every example, so the dataset is made again with its short last batch.
        with input_seeding.seeded(plan, host, last_batch_call=transformations.batch_calls):
            return task.input_fn(context, plan)
    except (tf.errors.InvalidArgumentError, tf.errors.NotFoundError) as error:
        raise UserError(
            f"{type(task).__name__}.input_fn failed for the split '{plan.split}': "
            f"{textwrap.shorten(error.message, 300)} Check the split's name and its files."
        ) from error


def _drops_its_remainder(dataset: tf.data.Dataset | None) -> bool:
    """Whether it gives (features, targets) whose batch size is fixed."""
    element_spec = getattr(dataset, "element_spec", None)
    if not isinstance(element_spec, tuple) or isinstance(element_spec, Batch):
        return False
    shapes = [spec.shape for spec in tf.nest.flatten(element_spec)]
    return any(shape.rank and shape[0] is not None for shape in shapes)
