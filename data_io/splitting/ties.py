"""What ties examples together, so that a random holdout would not stand for new data."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd

from data_io.base.errors import UserError, abridged, suggest
from data_io.schema import ID, IMAGE, LABEL, MASK, Example, Field
from data_io.sources import digests, groups, holdout, protocols
from data_io.sources.source import Source
from data_io.splitting import near_duplicates
from data_io.splitting.columns import ColumnSample, is_named_for_groups

AUTO = "auto"
RANDOM = "random"

_MIN_SAMPLE_ROWS = 1000
_USUAL_SAMPLE_ROWS = 20_000
_SAMPLE_FACTOR = 30  # This many times sqrt(n) rows hold hundreds of pairs of any small groups.
_SAMPLE_BYTES = 16 << 20
_CONSTANT_TARGET_SHARE = 0.9


@dataclasses.dataclass(frozen=True)
class Examples:
    """What is known of the examples that are to be divided.

    Attributes:
        digests: Each example's digest.
        labels: Each example's class, if that is known.
        metadata: Values for each example that are not fields, as `protocols.metadata` gives them.
        source: The examples with all of their fields, unless they are still loose files.
        targets: The fields to be predicted, if those are known.
        is_needed: Says whether the task would read a field even if that were an id.
    """

    digests: np.ndarray
    labels: np.ndarray | None
    metadata: Mapping[str, np.ndarray]
    source: Source | None = None
    targets: Sequence[str] = ()
    is_needed: Callable[[str], bool] = lambda name: True

    def columns(self) -> dict[str, Field]:
        """Returns the fields and the metadata that hold numbers or a text, by name."""
        fields = self.source.schema.fields if self.source else {}
        is_table = self.source is not None and self.source.schema.is_table
        columns = {
            name: field
            for name, field in fields.items()
            if (is_table or name not in (IMAGE, MASK, ID)) and _is_comparable(field)
        }
        texts = self.metadata.keys() - {protocols.IMAGE_HASHES}
        return columns | dict.fromkeys(sorted(texts), Field("string"))

    def read(self, names: Sequence[str], indexes: np.ndarray | None = None) -> Example:
        """Returns these columns of these examples, or of all."""
        rows = slice(None) if indexes is None else indexes
        values = {name: self.metadata[name][rows] for name in names if name in self.metadata}
        if self.labels is not None and LABEL in names:
            values[LABEL] = self.labels[rows].astype(str).astype(object)
        if self.source and (fields := [name for name in names if name not in values]):
            chunks = [chunk for _, chunk in self.source.select(fields).scan(indexes)]
            values |= {name: np.concatenate([chunk[name] for chunk in chunks]) for name in fields}
        return values


@dataclasses.dataclass(frozen=True)
class Ties:
    """How to hold examples out.

    Attributes:
        groups: A uint64 for each example. Those that share one stay on one side.
        times: A number for each example. The greatest are held out.
        columns: The columns in which the groups were found.
        description: Says what is held out, in words that follow "Validating on".
        is_given: Whether the groups are those of `--group`.
    """

    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    columns: tuple[str, ...] = ()
    description: str = "a random part of the data"
    is_given: bool = False

    @property
    def ids(self) -> list[str]:
        """The columns that only name groups. New groups have new names, so they are no input."""
        return list(filter(is_named_for_groups, self.columns))

    def choose(self, examples: Examples, fraction: float, ranks: np.ndarray | None) -> np.ndarray:
        """Returns the sorted indexes to hold out. `ranks` is as for `holdout.choose_by_content`."""
        if self.times is not None:
            return holdout.choose_latest(self.times, fraction)
        if self.groups is not None:
            choose = holdout.choose_by_group if self.is_given else holdout.choose_typical_groups
            return choose(self.groups, fraction, examples.labels)
        return holdout.choose_by_content(examples.digests, fraction, examples.labels, ranks)


def find_ties(examples: Examples, holdout_by: str, given_groups: np.ndarray | None) -> Ties:
    """Returns the ties that the user gave, or else those that the examples show.

    Args:
        examples: The examples to divide.
        holdout_by: `AUTO`, `RANDOM`, or the column by which the latest rows are held out.
        given_groups: The groups of `--group`, if that was given.

    Raises:
        UserError: If `holdout_by` names no column of dates or numbers.
    """
    given = Ties()
    if given_groups is not None:
        numbers = groups.merged(given_groups, examples.digests)
        given = Ties(numbers, description="whole groups of --group", is_given=True)
    if holdout_by not in (AUTO, RANDOM):
        return _by_time(examples, holdout_by, given)
    if given_groups is not None or holdout_by == RANDOM:
        return given

    columns = examples.columns()
    targets = [name for name in examples.targets if name in columns]
    if not targets and (examples.labels is not None or LABEL in columns):
        targets = [LABEL]
    scalars = [name for name in columns if name not in targets and not columns[name].shape]
    dates = [name for name in scalars if columns[name].family == "date"]
    hashes = examples.metadata.get(protocols.IMAGE_HASHES)
    if hashes is None and examples.source:
        hashes = near_duplicates.hashes_worth_comparing(examples.source)
    if not scalars:
        return _by_groups(examples, [], hashes)

    rows = examples.read(list(dict.fromkeys([*columns, *targets])), _sample_indexes(examples))
    sample = ColumnSample(rows, targets, len(examples.digests))
    group_columns = sample.group_columns(
        candidates=[name for name in scalars if name not in dates],
        is_needed=lambda name: name not in examples.metadata and examples.is_needed(name),
        has_images=hashes is not None or _has_images(examples.source),
    )
    ties = _by_groups(examples, group_columns, hashes)
    # Time cannot move a target that is the same throughout each group.
    is_constant = any(sample.target_share(name) >= _CONSTANT_TARGET_SHARE for name in ties.columns)
    time_column = sample.time_column(scalars, dates)
    if time_column is None or is_constant:
        return ties
    latest = _by_time(examples, time_column, ties)
    reason = "the target moves with it" if targets else "other columns move with it"
    return dataclasses.replace(latest, description=f"{latest.description}, since {reason}")


def _is_comparable(field: Field) -> bool:
    if field.dtype == "string":
        return not field.shape and field.kind != "image"
    return None not in field.shape


def _has_images(source: Source | None) -> bool:
    if source is None:
        return True
    return source.schema.has_image_columns or digests.has_image(source.schema.fields)


def _sample_indexes(examples: Examples) -> np.ndarray:
    """Chooses distinct examples by their content, so that the order of the rows changes nothing."""
    count = max(_USUAL_SAMPLE_ROWS, _SAMPLE_FACTOR * math.isqrt(len(examples.digests)))
    if examples.source:
        rows_that_fit = int(_SAMPLE_BYTES // max(1.0, examples.source.example_bytes))
        count = min(count, max(_MIN_SAMPLE_ROWS, rows_that_fit))
    indexes = holdout.places_of_lowest(examples.digests, count)
    _, first_copies = np.unique(examples.digests[indexes], return_index=True)
    return np.sort(indexes[first_copies])


def _by_groups(examples: Examples, columns: Sequence[str], hashes: np.ndarray | None) -> Ties:
    """Joins the groups of each column, and near-duplicates, as far as that leaves enough groups."""
    keys_by_title = {f"'{name}'": _group_keys(examples, name) for name in columns}
    if hashes is not None:
        clusters = near_duplicates.find_clusters(hashes, examples.labels)
        cluster_sizes = np.bincount(clusters[np.unique(examples.digests, return_index=True)[1]])
        if count := cluster_sizes[cluster_sizes > 1].sum():
            title = f"near-duplicates ({count:,} images)"
            keys_by_title[title] = groups.merged(examples.digests, clusters)

    numbers = None
    joined_titles = []
    parted_titles = []
    for title, keys in keys_by_title.items():
        joined = keys if numbers is None else groups.merged(numbers, keys)
        if not _can_be_divided(joined, examples.labels):
            parted_titles.append(title)
        elif numbers is None or not np.array_equal(joined, numbers):
            numbers = joined
            joined_titles.append(title)

    remark = ""
    if parted_titles:
        remark = f" (too few groups would be left to keep {abridged(parted_titles)} on one side)"
    if numbers is None:
        remark = remark or ", in which no groups and no drift over time were found"
        return Ties(description=Ties.description + remark)
    with_copies = groups.merged(numbers, examples.digests)
    return Ties(
        groups=with_copies if _can_be_divided(with_copies, examples.labels) else numbers,
        columns=tuple(name for name in columns if f"'{name}'" not in parted_titles),
        description=f"whole groups of {' and of '.join(joined_titles)}{remark}",
    )


def _group_keys(examples: Examples, column: str) -> np.ndarray:
    """Returns a uint64 for each example's cell. A row without one is a group of its own."""
    values = examples.read([column])[column]
    is_missing = values == b"" if values.dtype == object else pd.isna(values)
    return np.where(is_missing, examples.digests, groups.number_cells(values))


def _can_be_divided(numbers: np.ndarray, labels: np.ndarray | None) -> bool:
    """Returns False if most examples are in a group that holds most of their class."""
    classes = np.zeros(len(numbers), np.int64) if labels is None else labels
    cells = pd.factorize(pd.factorize(numbers)[0] * (classes.max() + 1) + classes)[0]
    return bool(np.mean(2 * np.bincount(cells)[cells] > np.bincount(classes)[classes]) < 0.5)


def _by_time(examples: Examples, column: str, grouped: Ties) -> Ties:
    """Holds out the groups that begin last or, if all run side by side, the latest rows."""
    columns = examples.columns()
    numeric = [name for name in columns if columns[name].dtype != "string"]
    if column not in numeric or columns[column].shape:
        raise UserError(
            f"--holdout_by is '{column}'. Give {AUTO}, {RANDOM}, or a column of dates or numbers. "
            f"{suggest(column, numeric)}"
        )
    times = np.nan_to_num(examples.read([column])[column].astype(np.float64), nan=-np.inf)
    if grouped.groups is not None:
        starts = pd.Series(times).groupby(grouped.groups).transform("min").to_numpy()
        if np.mean(starts > np.quantile(times, 0.5, method="lower")) >= holdout.DEFAULT_FRACTION:
            description = f"{grouped.description}: those that begin last by '{column}'"
            return dataclasses.replace(grouped, times=starts, description=description)
    return Ties(times=times, description=f"the latest rows by '{column}'")
