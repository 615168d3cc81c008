"""What a table's columns hold, and which of them tell another outright. Both go by a sample."""

import collections
import itertools
import shlex
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from data_io.base.errors import abridged
from data_io.schema import Example, Field
from data_io.sources import holdout
from data_io.sources.source import Source

_MOST_ROWS, _MOST_BYTES = 100_000, 32 << 20
_ROWS_TO_COMPARE, _FEWEST_ROWS, _MOST_PAIRED = 5000, 40, 60
_BINS, _TOLD = 64, 0.98


def sample_of(source: Source) -> Example:
    """All rows, or always the same ones from all over a large table."""
    count = int(np.clip(_MOST_BYTES // max(1.0, source.example_bytes), 1000, _MOST_ROWS))
    chunks = [chunk for _, chunk in holdout.sample(source, count).scan()]
    return {name: np.concatenate([x[name] for x in chunks]) for name in source.schema.fields}


def gaps_in(values: np.ndarray) -> np.ndarray:
    if values.dtype == object:
        return values == b""
    return np.isnan(values).reshape(len(values), -1).any(axis=1)


def describe(source: Source, sample: Example) -> dict[str, Any]:
    schema, columns = source.schema, {}
    for name, field in schema.fields.items():
        is_gap = gaps_in(sample[name])
        facts = {"kind": "id" if name in schema.ids else str(field), "gaps": float(is_gap.mean())}
        columns[name] = facts | _of_values(sample[name][~is_gap], field)
        if fault := next(source.select([name]).faults(), None):
            columns[name]["fault"] = fault
    return {"columns": columns, "rows_described": len(next(iter(sample.values())))}


def _of_values(values: np.ndarray, field: Field) -> dict[str, Any]:
    if not len(values) or field.family == "image":
        return {}
    if field.family in ("category", "boolean"):
        names = (field.words[int(x)] if field.words else x.decode(errors="replace") for x in values)
        counts = collections.Counter(names)
        return {"distinct": len(counts), "commonest": dict(counts.most_common(5))}
    points = np.quantile(values, [0, 0.5, 1], method="lower")
    if field.family == "date":
        points = np.datetime_as_string(points.astype("int64").astype("datetime64[s]"), "auto")
    return dict(zip(("least", "median", "greatest"), points.tolist(), strict=True))


def giveaways(
    source: Source, sample: Example, targets: Collection[str] = ()
) -> dict[str, list[str]]:
    """For each target, the columns that alone all but tell it. With no targets, any may be one."""
    fields, ids = source.schema.fields, source.schema.ids
    names = [x for x in fields if x not in ids and fields[x].family not in ("list", "image")]
    size = len(next(iter(sample.values())))
    rows = np.random.RandomState(0).permutation(size)[:_ROWS_TO_COMPARE]
    codes = {name: np.unique(sample[name][rows], return_inverse=True)[1] for name in names}
    targets, found = fields.keys() & targets, collections.defaultdict(list)
    wanted = [x for x in names if x in targets] if targets else names * (len(names) <= _MOST_PAIRED)
    for target, name in itertools.product(wanted, names):
        known = ~gaps_in(sample[target][rows])
        if name != target and name not in targets and known.sum() >= _FEWEST_ROWS:
            are_numbers = [fields[x].dtype != "string" for x in (name, target)]
            if _share_told(codes[name][known], codes[target][known], *are_numbers) >= _TOLD:
                found[target].append(name)
    return dict(found)


def warning(target: str, names: Sequence[str]) -> str:
    return (
        f"Warning: '{target}' is all but given away by {abridged(map(repr, names))}. Leave out "
        f"what is not known when you predict, as with --column={shlex.quote(f'{names[0]}:id')}."
    )


def _share_told(given: np.ndarray, wanted: np.ndarray, is_ordered: bool, is_amount: bool) -> float:
    """Learnt from half of the rows and tried on the others, so that chance tells nothing.

    Values come as their ranks. Neighbouring numbers are pooled.
    """
    half = len(given) // 2
    if is_ordered and given.max() >= (bins := min(_BINS, half // 4)):
        given = np.searchsorted(np.quantile(given, np.linspace(0, 1, bins)), given)
    groups = [wanted[:half][given[:half] == value] for value in np.unique(given[:half])]
    is_amount &= wanted.max() > 1

    def usual(values: Sequence[int] | np.ndarray) -> float:
        return float(np.mean(values) if is_amount else np.bincount(values).argmax())

    def error(guesses: np.ndarray | float) -> float:
        misses = wanted[half:] - guesses
        return float(np.mean(misses**2 if is_amount else misses != 0))

    guesses = np.full(given.max() + 1, blind := usual(wanted[:half]))
    guesses[np.unique(given[:half])] = list(map(usual, groups))
    # With a handful of mistakes to avoid, avoiding them all proves nothing.
    is_telling = np.sum(wanted[half:] != np.bincount(wanted).argmax()) >= 10
    return 1 - error(guesses[given[half:]]) / error(blind) if is_telling else 0.0
