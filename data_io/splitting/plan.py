"""Planning a holdout that stands for new data, from whatever ties the examples together."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from data_io.base.errors import UserError, abridged, suggest
from data_io.sources import groups, protocols
from data_io.splitting import choosing, near_duplicates
from data_io.splitting.columns import ColumnSample, is_named_for_groups
from data_io.splitting.inputs import HoldoutInputs

AUTO = "auto"
RANDOM = "random"
_AT_RANDOM = "a random part of the data"


@dataclasses.dataclass(frozen=True)
class HoldoutPlan:
    """Which examples to hold out, and why.

    Attributes:
        description: Says what is held out, in words that follow "Validating on".
        indexes: The sorted indexes to hold out, or None if a random part will do.
        groups: If whole groups are held out, a uint64 for each example that its group shares.
        columns: The columns in which those groups were found.
    """

    description: str = _AT_RANDOM
    indexes: np.ndarray | None = None
    groups: np.ndarray | None = None
    columns: Sequence[str] = ()

    @property
    def ids(self) -> list[str]:
        """The columns that only name groups. New groups have new names, so they are no input."""
        return list(filter(is_named_for_groups, self.columns))


def plan_holdout(
    inputs: HoldoutInputs, fraction: float, holdout_by: str, given_groups: np.ndarray | None
) -> HoldoutPlan:
    """Follows the user's flags, or else looks for groups, near-duplicates and drift over time.

    Args:
        inputs: The examples to divide.
        fraction: The part to hold out.
        holdout_by: `AUTO`, `RANDOM`, or the column by which the latest rows are held out.
        given_groups: The groups of `--group`, if that was given.

    Raises:
        UserError: If the flags cannot be followed.
    """
    if holdout_by == AUTO and given_groups is None:
        return _search(inputs, fraction)
    plan = HoldoutPlan()
    if given_groups is not None:
        numbers = _joined_by_copies(given_groups, inputs)
        indexes = choosing.choose_by_group(numbers, fraction, inputs.labels)
        plan = HoldoutPlan("whole groups of --group", indexes, numbers)
    if holdout_by in (AUTO, RANDOM):
        return plan

    columns = inputs.columns
    numeric = [
        name for name, field in columns.items() if field.dtype != "string" and not field.shape
    ]
    if holdout_by not in numeric:
        raise UserError(
            f"--holdout_by is '{holdout_by}'. Give {AUTO}, {RANDOM}, or a column of dates or "
            f"numbers. {suggest(holdout_by, numeric)}"
        )
    if latest := _latest(inputs, fraction, holdout_by, plan):
        return latest
    cause = "rows are at one time" if given_groups is None else "groups of --group begin early"
    raise UserError(
        f"--holdout_by is '{holdout_by}', but most {cause} by it, so none are the latest. "
        "Name another column, or drop the flag."
    )


def _search(inputs: HoldoutInputs, fraction: float) -> HoldoutPlan:
    columns = inputs.columns
    scalars = [name for name in columns if name not in inputs.targets and not columns[name].shape]
    if not scalars:
        return _whole_groups(inputs, fraction, [])

    dates = [name for name in scalars if columns[name].family == "date"]
    sample = ColumnSample(inputs.sample(), inputs.targets, len(inputs.digests))
    group_columns = sample.group_columns(
        candidates=[name for name in scalars if name not in dates],
        is_named_input=lambda name: name not in inputs.metadata and inputs.is_named_input(name),
        has_other_inputs=inputs.has_other_inputs,
    )
    grouped = _whole_groups(inputs, fraction, group_columns)
    time_column = sample.time_column(scalars, dates)
    # Time cannot move a target that is the same throughout each group.
    if time_column is None or any(map(sample.fixes_a_target, grouped.columns)):
        return grouped

    latest = _latest(inputs, fraction, time_column, grouped)
    if latest is None and grouped.groups is not None:  # The groups run side by side.
        latest = _latest(inputs, fraction, time_column, HoldoutPlan())
    if latest is None:
        return grouped
    reason = "the target moves with it" if inputs.targets else "other columns move with it"
    return dataclasses.replace(latest, description=f"{latest.description}, since {reason}")


def _whole_groups(inputs: HoldoutInputs, fraction: float, columns: Sequence[str]) -> HoldoutPlan:
    """Joins the groups of each column, and near-duplicates, as far as that leaves enough groups."""
    candidates = [(name, repr(name), _group_keys(inputs, name)) for name in columns]
    clusters = _near_duplicate_clusters(inputs)
    if clusters is not None:
        sizes = np.bincount(clusters[np.unique(inputs.digests, return_index=True)[1]])
        if count := sizes[sizes > 1].sum():
            keys = groups.merged(inputs.digests, clusters)
            candidates.append(("", f"near-duplicates ({count:,} images)", keys))

    numbers = None
    used_columns = []
    kept_together = []
    not_kept_together = []
    for column, title, keys in candidates:
        joined = keys if numbers is None else groups.merged(numbers, keys)
        if not _leaves_enough_groups(joined, inputs.classes):
            not_kept_together.append(title)
            continue
        if numbers is None or not np.array_equal(joined, numbers):
            kept_together.append(title)
        if column:
            used_columns.append(column)
        numbers = joined

    remark = ""
    if not_kept_together:
        remark = f" (too few groups would be left to keep {abridged(not_kept_together)} together)"
    if numbers is None:
        remark = remark or ", in which no groups and no drift over time were found"
        return HoldoutPlan(_AT_RANDOM + remark)
    numbers = _joined_by_copies(numbers, inputs)
    description = f"whole groups of {' and of '.join(kept_together)}{remark}"
    indexes = choosing.choose_found_groups(numbers, fraction, inputs.classes)
    return HoldoutPlan(description, indexes, numbers, used_columns)


def _joined_by_copies(numbers: np.ndarray, inputs: HoldoutInputs) -> np.ndarray:
    """Joins groups that hold the same image. Equal rows prove nothing: all idle machines log 0."""
    return groups.merged(numbers, inputs.digests) if inputs.has_other_inputs else numbers


def _near_duplicate_clusters(inputs: HoldoutInputs) -> np.ndarray | None:
    hashes = inputs.metadata.get(protocols.IMAGE_HASHES)
    if hashes is None and inputs.source:
        hashes = near_duplicates.hashes_worth_comparing(inputs.source)
    return None if hashes is None else near_duplicates.find_clusters(hashes, inputs.classes)


def _group_keys(inputs: HoldoutInputs, column: str) -> np.ndarray:
    keys, is_missing = inputs.group_keys(column)
    return np.where(is_missing, inputs.digests, keys)  # A row without one is a group of its own.


def _leaves_enough_groups(numbers: np.ndarray, classes: np.ndarray | None) -> bool:
    """Returns False if most examples are in a group that holds most of their class."""
    if classes is None:
        classes = np.zeros(len(numbers), np.int64)
    cells = pd.factorize(numbers + classes.astype(np.uint64))[0]  # One for each group and class.
    return bool(np.mean(2 * np.bincount(cells)[cells] > np.bincount(classes)[classes]) < 0.5)


def _latest(
    inputs: HoldoutInputs, fraction: float, column: str, grouped: HoldoutPlan
) -> HoldoutPlan | None:
    """Plans to hold out the latest rows, or the groups that begin last. None if there are none."""
    times = np.nan_to_num(np.asarray(inputs.column(column), np.float64), nan=-np.inf)
    description = f"the latest rows by '{column}'"
    classes = inputs.classes
    if grouped.groups is not None:
        starts = pd.Series(times).groupby(grouped.groups).transform("min").to_numpy()
        if np.mean(starts > np.quantile(times, 0.5, method="lower")) < fraction:
            return None
        times = starts
        description = f"{grouped.description}: those that begin last by '{column}'"
    indexes = choosing.choose_latest(times, fraction, None)
    if classes is not None and choosing.leaves_out_a_class(indexes, classes):
        if grouped.groups is not None:
            return None
        indexes = choosing.choose_latest(times, fraction, classes)
        description = f"the latest rows of each class by '{column}'"
    if not len(indexes):
        return None
    return dataclasses.replace(grouped, description=description, indexes=indexes)
