"""Describes a table's columns, and finds columns that leak a target. Both work on a sample."""

import collections
import shlex
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from data_io.base.errors import abridged
from data_io.schema import Example, Field
from data_io.sources import holdout
from data_io.sources.source import Source

_MIN_SAMPLE_ROWS = 1000
_MAX_SAMPLE_ROWS = 100_000
_MAX_SAMPLE_BYTES = 32 << 20
_COMMONEST_SHOWN = 5

_MIN_ROWS_TO_COMPARE = 40
_MAX_ROWS_TO_COMPARE = 5000
_MAX_COLUMNS_TO_PAIR = 60  # Without known targets, every pair of columns is tried.
_MAX_BINS = 64
_MIN_UNUSUAL_TARGETS = 10  # With fewer mistakes to avoid, avoiding them all proves nothing.
_LEAK_THRESHOLD = 0.98  # The fraction of the error that a leaking column removes.


def sample_rows(source: Source) -> Example:
    """Returns all rows by column or, of a large table, a fixed sample from all over it."""
    rows_that_fit = _MAX_SAMPLE_BYTES // max(1.0, source.example_bytes)
    count = int(np.clip(rows_that_fit, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS))
    chunks = [chunk for _, chunk in holdout.sample(source, count).scan()]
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
    ranks = {name: np.unique(sample[name][rows], return_inverse=True)[1] for name in names}

    leaks = collections.defaultdict(list)
    for target in names:
        if known_targets and target not in known_targets:
            continue
        has_target = ~missing_rows(sample[target][rows])
        if has_target.sum() < _MIN_ROWS_TO_COMPARE:
            continue
        for name in names:
            if name == target or name in known_targets:
                continue
            explained = _fraction_explained(
                ranks[name][has_target],
                ranks[target][has_target],
                input_is_numeric=fields[name].dtype != "string",
                target_is_numeric=fields[target].dtype != "string",
            )
            if explained >= _LEAK_THRESHOLD:
                leaks[target].append(name)
    return dict(leaks)


def leak_warning(target: str, names: Sequence[str]) -> str:
    """Returns the warning that the columns `names` leak `target`."""
    flag = "--column=" + shlex.quote(f"{names[0]}:id")
    return (
        f"Warning: '{target}' is all but given away by {abridged(map(repr, names))}. Leave out "
        f"what is not known when you predict, as with {flag}."
    )


def _fraction_explained(
    inputs: np.ndarray, targets: np.ndarray, input_is_numeric: bool, target_is_numeric: bool
) -> float:
    """Returns how much of a constant guess's error is removed by a lookup table on `inputs`.

    Both columns come as the ranks of their values. The lookup table is fitted to half of the rows
    and scored on the other half, so that chance explains nothing.
    """
    half = len(inputs) // 2
    commonest_target = np.bincount(targets).argmax()
    if np.sum(targets[half:] != commonest_target) < _MIN_UNUSUAL_TARGETS:
        return 0.0
    bin_count = min(_MAX_BINS, half // 4)
    if input_is_numeric and inputs.max() >= bin_count:  # Pool neighbouring numbers.
        inputs = np.searchsorted(np.quantile(inputs, np.linspace(0, 1, bin_count)), inputs)
    is_regression = target_is_numeric and targets.max() > 1

    def best_guess(values: np.ndarray) -> float:
        return float(np.mean(values) if is_regression else np.bincount(values).argmax())

    def test_error(guesses: np.ndarray | float) -> float:
        errors = targets[half:] - guesses
        return float(np.mean(errors**2 if is_regression else errors != 0))

    train_inputs = inputs[:half]
    train_targets = targets[:half]
    constant_guess = best_guess(train_targets)
    guess_by_input = np.full(inputs.max() + 1, constant_guess)
    for value in np.unique(train_inputs):
        guess_by_input[value] = best_guess(train_targets[train_inputs == value])
    return 1 - test_error(guess_by_input[inputs[half:]]) / test_error(constant_guess)
