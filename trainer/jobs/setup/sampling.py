"""How often each training example is drawn, and for how long."""

import dataclasses
from typing import Any

import numpy as np

from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from data_io.order import Mixture, Order
from data_io.sources.joined import Joined
from data_io.sources.source import Source
from tasks.base import Task
from tasks.protocols import (
    DataPreferences,
    Starting,
)
from trainer.settings import Settings

_MOST_WEIGHTS = 10_000


def order_for(task: Task, train: Source, settings: Settings, stored: Order | None) -> Order:
    """A new one, unless a run has `stored` its own."""
    mixture = _mixture(task, train, settings.seed)
    if stored is None or (mixture is None and not isinstance(stored, Mixture)):
        return mixture or stored or train.order(settings.seed, settings.run_bytes)
    if mixture is None or mixture != stored:
        raise UserError(
            "The run began with another balance of its classes or data sets, and that is part of "
            "its order. Restore it, or train in a new model_dir."
        )
    return mixture


def _mixture(task: Task, train: Source, seed: int) -> Mixture | None:
    given = with_defaults(task, DataPreferences).weigh_examples(train)
    if given is None and not isinstance(train, Joined):
        return None
    weights = np.ones(len(train)) if given is None else np.asarray(given, float)
    if weights.shape != (len(train),) or not (np.isfinite(weights) & (weights > 0)).all():
        raise UserError(
            f"{type(task).__name__}.weigh_examples must give a number above 0 for each of the "
            f"{len(train):,} examples."
        )
    kinds, strata = np.unique(weights, return_inverse=True)
    if len(kinds) > _MOST_WEIGHTS:
        raise UserError(
            f"{type(task).__name__}.weigh_examples gives {len(kinds):,} different weights. Round "
            f"them, to at most {_MOST_WEIGHTS:,}."
        )
    if isinstance(train, Joined):
        part = train.part_numbers()
        weights = weights * (train.shares / np.bincount(part, weights))[part]
        strata = strata + part * len(kinds)
    return Mixture.of(seed, strata, weights)


def with_usual(task: Task, train: Source | None, settings: Settings) -> Settings:
    """With the task's choice for each setting that is 'auto'."""
    usual = with_defaults(task, Starting).usual_settings(train, settings.global_batch_size)
    chosen: dict[str, Any] = {x: usual[x] for x in usual if getattr(settings, x) == "auto"}
    return dataclasses.replace(settings, **chosen) if chosen else settings


def total_steps(task: Task, train: Source | None, settings: Settings) -> int:
    settings = with_usual(task, train, settings)
    if train is None:
        return settings.total_steps(None)
    return settings.total_steps(
        len(train), with_defaults(task, Starting).examples_to_train_on(len(train))
    )
