"""Readying a task for a run: its optimizer settings, schema, fitted values and input."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from data_io import user_datasets
from data_io.base import json_values
from data_io.base.errors import UserError
from data_io.base.splits import TRAIN
from data_io.order import Order
from data_io.pipeline import Plan
from data_io.schema import Schema
from data_io.sources import protocols
from data_io.sources.source import Source
from tasks.adapter import Adapter
from tasks.base import Task
from trainer.cluster import workers
from trainer.cluster.coordination import Cluster
from trainer.cluster.strategy import single_replica
from trainer.engine.input.sequences import open_rows_for
from trainer.engine.input.task_input import TaskInput, inspect_input
from trainer.jobs.setup import sampling
from trainer.jobs.setup.sources import Sources
from trainer.model.layers import adapted_layers
from trainer.rules import Rules
from trainer.settings import Optimization, Settings
from trainer.store.record import RunRecord


def rules_of(stored_run: RunRecord | None) -> Rules:
    """The rules that a stored run began with, or else those of a new run."""
    return stored_run.rules if stored_run else Rules()


def with_adapter_optimization(
    task: Task, settings: Settings, stored_run: RunRecord | None = None
) -> Settings:
    """Fills in the optimizer settings that an adapter brings, except where the user set them."""
    if not isinstance(task, Adapter):
        return settings
    rules = rules_of(stored_run)
    _follow_rules(task, rules)
    if not rules.explicit_defaults_override_compiled_optimizer:
        optimization = _with_defaults_not_given(settings.optimization)
        settings = dataclasses.replace(settings, optimization=optimization)
    return settings.with_optimization(task.optimization())


def _follow_rules(adapter: Adapter, rules: Rules) -> None:
    """An adapter must know its part of the rules before it first builds its model."""
    adapter.disabled_features = rules.disabled_adapter_features


def _with_defaults_not_given(optimization: Optimization) -> Optimization:
    """Treats each field that equals its default as one that the user did not set."""
    defaults = Optimization()
    changed = [
        name
        for name in vars(defaults)
        if getattr(optimization, name) != getattr(defaults, name) and optimization.is_given(name)
    ]
    return optimization.with_given(changed)


def prepare_task(
    task: Task, sources: Sources, stored_run: RunRecord | None, cluster: Cluster | None = None
) -> None:
    """Gives the task its schema and its fitted values, and checks the data.

    Args:
        task: It is changed in place.
        sources: The data to check. A new run's task is also fitted to it.
        stored_run: The run whose fitted values the task takes, or None for a new run.
        cluster: In a new run, all its workers take the chief's fitted values.

    Raises:
        UserError: If the data is damaged, or does not suit the task.
    """
    if isinstance(task, Adapter):
        _follow_rules(task, rules_of(stored_run))
    to_check = [
        source for source in (sources.train, *sources.validations.values()) if source is not None
    ]
    for source in to_check:
        source.check()

    task.schema = _schema(sources, stored_run)
    if stored_run:
        task.fitted = stored_run.fitted
        states = stored_run.adapted_layers.get("task", {})
        adapted_layers.restore(adapted_layers.in_task(task), states)
    else:
        task.fitted = {}
        if sources.train is not None:
            task.fitted = json_values.json_round_trip(task.fit(sources.train))
        task.fitted = workers.from_chief(cluster or single_replica(), task.fitted)

    if isinstance(task, Adapter):
        task.optimization()  # It builds a model for that, which must not first happen in a trace.
    for source in to_check:
        # Such data passed when the run began, and to go through it again would take hours.
        if not (stored_run and protocols.unlisted_parts(source)):
            task.check(source)


def _schema(sources: Sources, stored_run: RunRecord | None) -> Schema:
    if sources.train is not None:
        return sources.train.schema
    if TRAIN in sources.datasets:
        return user_datasets.schema_of(sources.datasets[TRAIN])
    return stored_run.schema if stored_run else Schema()


def adapt_like_the_chief(layers: Mapping[str, Any], cluster: Cluster) -> adapted_layers.States:
    """Gives adapted layers the states that they have on the chief, and returns those states."""
    states = workers.from_chief(cluster, adapted_layers.states_of(layers))
    adapted_layers.restore(layers, states)
    return states


def inspect_training_input(
    task: Task,
    train: Source | None,
    settings: Settings,
    batch_size: int,
    order: Order | None = None,
    dataset: tf.data.Dataset | None = None,
) -> TaskInput:
    """Plans the task's training input, and finds out what its batches are like.

    Args:
        task: It has been through `prepare_task`.
        train: The training data, unless that is a `dataset` or the task reads its own.
        settings: They give the seed and the input options.
        batch_size: How many examples each batch has.
        order: The order that a run already has. The default is a new one.
        dataset: A user's dataset.

    Raises:
        UserError: If there is nothing to train on.
    """
    if train is not None:
        train = open_rows_for(task, train)
        order = sampling.order_for(task, train, settings, order)
    plan = Plan.for_training(
        train, batch_size, seed=settings.seed, order=order, options=settings.input, dataset=dataset
    )
    task_input = inspect_input(task, plan)
    if task_input is None:
        raise UserError("No data was given. Pass --data.")
    return task_input
