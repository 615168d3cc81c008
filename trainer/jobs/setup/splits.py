"""Opening data as a task reads it, and making the training source out of its splits."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from data_io import dataset
from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.base.optional import with_defaults
from data_io.base.splits import TRAIN, split_named
from data_io.dataset import Data, DataOptions
from data_io.hints import Hints
from data_io.sources import groups, protocols, subsets
from data_io.sources.source import Source
from data_io.splitting import overlap
from tasks.adapter import Adapter
from tasks.base import Task
from tasks.protocols import DataPreferences


def open_splits(task: Task, data: Data, options: DataOptions, hints: Hints) -> dict[str, Source]:
    """Opens every split of `data`, by name, in the way that the task prefers."""
    preferences = with_defaults(task, DataPreferences)
    hints = dataclasses.replace(
        hints,
        masks=preferences.reads_masks,
        tabular=preferences.reads_columns,
        documents=preferences.reads_documents,
        targets=preferences.target_fields(),
    )
    if isinstance(task, Adapter):
        return task.open_splits(data, options, hints)
    return dataset.open_splits(data, options, hints=hints)


def with_task_fields(task: Task, train: Source, options: DataOptions) -> Source:
    """Narrows the training data to the fields that the task reads, and checks that it is usable."""
    train = train.select(task.fields(train.schema))
    if not len(train):
        raise UserError("The training data has no rows. Give it examples.")
    if options.group and protocols.group_numbers(train) is None:
        raise UserError("These records are read whole, so --group cannot look into them. Drop it.")
    return train


def mix_in_other_data(
    task: Task,
    train: Source,
    validations: Sequence[Source | None],
    splits: Mapping[str, Source],
    options: DataOptions,
    found_groups: Source | None = None,
) -> Source:
    """Joins `train` with the training splits of the data that `--mix` names, if any.

    That data is kept apart from the groups of `validations`, and of the other `splits` that the
    run does not train on. `found_groups` is the held-out data with all of its fields, if its groups
    were found and not given.
    """
    if not options.mix:
        return train
    protocols.require_listable(train)
    hints = dataclasses.replace(options.hints(), images=None)
    hints = dataset.hints_for_other_data(hints, train.schema)
    trained_on = {split_named(name) for name in options.train_splits}
    kept_unseen = [*validations, *(splits[name] for name in splits.keys() - trained_on)]

    other_data = {}
    for path in options.mix:
        source = dataset.pick_split(open_splits(task, path, options, hints), TRAIN)
        protocols.require_listable(source)
        is_shared = groups.shares_group_with(source, kept_unseen)
        if found_groups is not None:
            is_shared |= overlap.is_tied_to(source, found_groups)
        other_data[path] = _without(source, is_shared, path)
    return dataset.mix_sources(train, other_data, options.mix)


def _without(source: Source, is_shared: np.ndarray, path: str) -> Source:
    if not is_shared.any():
        return source
    if is_shared.all():
        raise UserError(f"Every group of {path} is one that is kept for scoring. Drop it.")
    say(f"Left out of {path}: {is_shared.sum():,} examples of groups that are kept for scoring.")
    return subsets.subset(source, np.flatnonzero(~is_shared))
