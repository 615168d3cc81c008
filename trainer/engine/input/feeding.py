"""Calls a task's `input_fn`, and turns what it returns into each host's batches."""

import dataclasses
import textwrap
from typing import Any

import tensorflow as tf

from data_io import pipeline
from data_io.base.errors import UserError
from data_io.pipeline import ONLY_HOST, Batch, Plan
from tasks.base import Task, has_own_input
from trainer.cluster.placement import has_remote_input
from trainer.engine.input import input_seeding


def distribute(strategy: tf.distribute.Strategy, task: Task, plan: Plan) -> Any:
    """The distributed dataset that a runner reads."""
    plan = dataclasses.replace(plan, is_remote=has_remote_input(strategy))
    return strategy.distribute_datasets_from_function(lambda context: for_host(task, context, plan))


def for_host(task: Task, context: tf.distribute.InputContext, plan: Plan) -> tf.data.Dataset:
    """One host's batches, ready for its devices."""
    # Where Lockstep shards or skips, the task is asked for all of its input, from the beginning.
    task_context = ONLY_HOST if plan.shards_between_hosts else context
    task_plan = dataclasses.replace(plan, start=0) if plan.skips_to_start else plan
    dataset = call_input_fn(task, task_context, task_plan, task_context.input_pipeline_id)
    return pipeline.finish(dataset, context, plan)


def on_one_host(task: Task, plan: Plan) -> tf.data.Dataset:
    """The batches of a job that has a single host."""
    return for_host(task, ONLY_HOST, plan)


def call_input_fn(
    task: Task, context: tf.distribute.InputContext, plan: Plan, host: int = 0
) -> tf.data.Dataset | None:
    """Calls `input_fn`, so that its shuffles follow the plan's seed, and its augmentation `host`.

    Raises:
        UserError: If the task's own `input_fn` cannot find its files.
    """
    if not has_own_input(task) or (plan.training and plan.options.service):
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
