"""Describes a table's columns, and finds columns that leak a target. Both work on a sample."""

import collections
import shlex
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from data_io.base.errors import abridged
from data_io.schema import Example, Field
from data_io.sources import subsets
from data_io.sources.source import Source

_MIN_SAMPLE_ROWS = 1000
_MAX_SAMPLE_ROWS = 100_000
_MAX_SAMPLE_BYTES = 32 << 20
_COMMONEST_SHOWN = 5

_MIN_ROWS_TO_COMPARE = 30
_MAX_ROWS_TO_COMPARE = 5000
_MAX_COLUMNS_TO_PAIR = 60  # Without known targets, every pair of columns is tried.
_MAX_NUMBERED_CLASSES = 20
_VALUES_PER_BIN = 4
_MIN_FRACTION_FOR_OWN_BIN = 0.02
_MIN_UNUSUAL_TARGETS = 5  # With fewer mistakes to avoid, avoiding them all proves nothing.
_LEAK_THRESHOLD = 0.975  # The fraction of the error that a leaking column removes.


def sample_rows(source: Source, max_rows: int = _MAX_SAMPLE_ROWS) -> Example:
    """Returns all rows by column or, of a large table, a fixed sample from all over it."""
    rows_that_fit = _MAX_SAMPLE_BYTES // max(1.0, source.example_bytes)
    count = int(np.clip(rows_that_fit, _MIN_SAMPLE_ROWS, max_rows))
    indexes = subsets.sample_indexes(len(source), count)
    chunks = [chunk for _, chunk in source.scan(indexes)]
    return {
        name: np.concatenate([chunk[name] for chunk in chunks]) for name in source.schema.fields
    }


def missing_rows(values: np.ndarray) -> np.ndarray:
    """Returns whether each row of a column is missing: empty text, or with any NaN."""
    if values.dtype == object:
        return values == b""
    return np.isnan(values).reshape(len(values), -1).any(axis=1)


def describe_columns(source: Source, sample: Example) -> dict[str, Any]:
    """Returns what `inspect` shows of each column: its kind, typical values and any fault."""
    schema = source.schema
    columns = {}
    for name, field in schema.fields.items():
        is_missing = missing_rows(sample[name])
        columns[name] = {
            "kind": "id" if name in schema.ids else str(field),
            "gaps": float(is_missing.mean()),
            **_describe_values(sample[name][~is_missing], field),
        }
        if fault := next(source.select([name]).faults(), None):
            columns[name]["fault"] = fault
    return {"columns": columns, "rows_described": _row_count(sample)}


def _row_count(sample: Example) -> int:
    return len(next(iter(sample.values())))


def _describe_values(values: np.ndarray, field: Field) -> dict[str, Any]:
    if not len(values) or field.family == "image":
        return {}
    if field.family in ("category", "boolean"):
        if field.words:
            counts = collections.Counter(field.words[int(value)] for value in values)
        else:
            counts = collections.Counter(value.decode(errors="replace") for value in values)
        return {"distinct": len(counts), "commonest": dict(counts.most_common(_COMMONEST_SHOWN))}
    quantiles = np.quantile(values, [0, 0.5, 1], method="lower")
    if field.family == "date":
        quantiles = np.datetime_as_string(quantiles.astype("int64").astype("datetime64[s]"), "auto")
    least, median, greatest = quantiles.tolist()
    return {"least": least, "median": median, "greatest": greatest}


def find_target_leaks(
    source: Source, sample: Example, targets: Collection[str] = ()
) -> dict[str, list[str]]:
    """Returns, for each target, the columns that each predict it almost perfectly.

    Args:
        source: The table.
        sample: Its rows, from `sample_rows`.
        targets: The columns to be predicted. If the table has none of them, all are tried.
    """
    fields = source.schema.fields
    names = [
        name
        for name, field in fields.items()
        if name not in source.schema.ids and field.family not in ("list", "image")
    ]
    known_targets = fields.keys() & targets
    if not known_targets and len(names) > _MAX_COLUMNS_TO_PAIR:
        return {}
    rows = np.random.RandomState(0).permutation(_row_count(sample))[:_MAX_ROWS_TO_COMPARE]
    leaks = collections.defaultdict(list)
    for target in names:
        if known_targets and target not in known_targets:
            continue
        known_rows = rows[~missing_rows(sample[target][rows])]
        for name in names:
            if name == target or name in known_targets:
                continue
            if determines(sample[name][known_rows], sample[target][known_rows]):
                leaks[target].append(name)
    return dict(leaks)


def leak_warning(target: str, names: Sequence[str]) -> str:
    """Returns the warning that the columns `names` leak `target`."""
    flag = "--column=" + shlex.quote(f"{names[0]}:id")
    return (
        f"Warning: '{target}' is all but given away by {abridged(map(repr, names))}. Leave out "
        f"what is not known when you predict, as with {flag}."
    )


def is_quantity(values: np.ndarray) -> bool:
    """Returns whether a column holds numbers, and too many different ones to stand for classes."""
    return values.dtype != object and len(np.unique(values)) > _MAX_NUMBERED_CLASSES


def determines(inputs: np.ndarray, targets: np.ndarray) -> bool:
    """Returns whether a lookup table on one column removes nearly all of a constant guess's error.

    Being missing counts as a value of `inputs`. None of `targets` may be missing.
    """
    if len(targets) < _MIN_ROWS_TO_COMPARE:
        return False
    ranks, target_counts = _ranks_and_counts(targets)
    unusual_count = len(targets) - target_counts.max()
    if unusual_count < _MIN_UNUSUAL_TARGETS:
        return False
    bins = _bins(inputs)
    if is_quantity(targets):
        means = np.bincount(bins, ranks) / np.maximum(np.bincount(bins), 1)
        return 1 - np.var(ranks - means[bins]) / np.var(ranks) >= _LEAK_THRESHOLD
    pairs, pair_counts = np.unique(bins * len(target_counts) + ranks, return_counts=True)
    right_by_bin = np.zeros(bins.max() + 1, int)
    np.maximum.at(right_by_bin, pairs // len(target_counts), pair_counts)
    return 1 - (len(targets) - right_by_bin.sum()) / unusual_count >= _LEAK_THRESHOLD


def _ranks_and_counts(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's place among the distinct values, and how often each of those occurs."""
    if values.dtype == object:  # Text has no order that matters, and hashing it is faster.
        ranks = pa.array(values).dictionary_encode().indices.to_numpy().astype(int)
    else:
        ranks = np.unique(values, return_inverse=True)[1]
    return ranks, np.bincount(ranks)


def _bins(values: np.ndarray) -> np.ndarray:
    """Gives each row a bin. Rare values share one, or a lookup table would learn them by heart."""
    ranks, counts = _ranks_and_counts(values)
    if values.dtype == object:
        return np.where(counts[ranks] > 1, ranks + 1, 0)
    is_common = counts[ranks] >= max(_VALUES_PER_BIN, _MIN_FRACTION_FOR_OWN_BIN * len(values))
    has_own_bin = is_common | np.isnan(values) | (len(counts) <= _MAX_NUMBERED_CLASSES)
    return np.where(has_own_bin, ranks, len(counts) + ranks // _VALUES_PER_BIN)
