"""How often each training example is sampled, and how long a run lasts."""

import dataclasses
from typing import Any

import numpy as np

from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from data_io.order import Bucketed, Mixture, Order
from data_io.sequences import planning
from data_io.sequences.options import Buckets
from data_io.sources.joined import Joined
from data_io.sources.source import Source
from tasks.base import Task, has_own_input, row_format_of
from tasks.protocols import DataPreferences, Starting
from trainer.engine.input import sequences
from trainer.settings import Settings

_MAX_DISTINCT_WEIGHTS = 10_000


def order_for(task: Task, train: Source, settings: Settings, stored: Order | None) -> Order:
    """Returns the order of the training examples: a run's `stored` one, or else a new one.

    Raises:
        UserError: If the examples are now weighted otherwise than in the `stored` order.
    """
    row_format = row_format_of(task)
    if not isinstance(row_format, Buckets):
        return _without_buckets(task, train, settings, stored)
    if has_own_input(task):
        raise UserError(
            f"{type(task).__name__} has buckets, whose batches its `input_fn` could spoil. Do that "
            "work in `preprocess`."
        )
    lengths = sequences.row_lengths(train)
    if isinstance(stored, Bucketed):
        bucket_lengths = stored.bucket_lengths
        stored = stored.base
    else:
        bucket_lengths = planning.choose_bucket_lengths(lengths, row_format.count)
    base = _without_buckets(task, train, settings, stored)
    return Bucketed(
        size=len(train),
        seed=settings.seed,
        lanes=base.lanes,  # So that a request still takes in whole strips.
        run_length=base.run_length,
        base=base,
        batch_size=settings.global_batch_size,
        bucket_lengths=bucket_lengths,
        buckets=np.searchsorted(bucket_lengths, lengths).astype(np.uint8),
    )


def _without_buckets(task: Task, train: Source, settings: Settings, stored: Order | None) -> Order:
    mixture = _mixture(task, train, settings.seed)
    if stored is None:
        return mixture or train.order(settings.seed, settings.run_bytes)
    if mixture is None and not isinstance(stored, Mixture):
        return stored
    if mixture is None or mixture != stored:
        raise UserError(
            "The run began with another balance of its classes or data sets, and that is part of "
            "its order. Restore it, or train in a new model_dir."
        )
    return mixture


def _mixture(task: Task, train: Source, seed: int) -> Mixture | None:
    """Returns None unless the task weighs its examples, or several data sets are mixed."""
    task_weights = with_defaults(task, DataPreferences).weigh_examples(train)
    if task_weights is None and not isinstance(train, Joined):
        return None
    weights = np.ones(len(train)) if task_weights is None else np.asarray(task_weights, float)
    if weights.shape != (len(train),) or not (np.isfinite(weights) & (weights > 0)).all():
        raise UserError(
            f"{type(task).__name__}.weigh_examples must give a number above 0 for each of the "
            f"{len(train):,} examples."
        )

    # The examples of one data set that have the same weight form a group.
    distinct_weights, group_numbers = np.unique(weights, return_inverse=True)
    if len(distinct_weights) > _MAX_DISTINCT_WEIGHTS:
        raise UserError(
            f"{type(task).__name__}.weigh_examples gives {len(distinct_weights):,} different "
            f"weights. Round them, to at most {_MAX_DISTINCT_WEIGHTS:,}."
        )
    if isinstance(train, Joined):
        data_set_numbers = train.source_numbers()
        total_weights = np.bincount(data_set_numbers, weights)
        weights = weights * (train.shares / total_weights)[data_set_numbers]
        group_numbers = group_numbers + data_set_numbers * len(distinct_weights)
    return Mixture.from_weights(seed, group_numbers, weights)


def resolve_auto_settings(task: Task, train: Source | None, settings: Settings) -> Settings:
    """Replaces each setting that is 'auto' by the task's usual value, where the task has one."""
    usual = with_defaults(task, Starting).usual_settings(train, settings.global_batch_size)
    resolved: dict[str, Any] = {
        name: value for name, value in usual.items() if getattr(settings, name) == "auto"
    }
    return dataclasses.replace(settings, **resolved) if resolved else settings


def total_steps(task: Task, train: Source | None, settings: Settings) -> int:
    """The run's length: as the settings give it in steps or epochs, or else as the task likes."""
    settings = resolve_auto_settings(task, train, settings)
    if train is None:
        return settings.total_steps(None)
    epoch = len(sequences.open_rows_for(task, train))
    return settings.total_steps(epoch, with_defaults(task, Starting).examples_to_train_on(epoch))
