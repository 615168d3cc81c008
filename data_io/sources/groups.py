"""Examples that belong together, as the photos of one part do, and so must stay in one split."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from data_io.base import grouping
from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.hints import Hints
from data_io.schema import GROUP
from data_io.sources import digests, holdout
from data_io.sources.source import Indexes, Source
from data_io.storage import cache

KEY = "image/group/"  # In a record, followed by the rule that gave the group.


def marked(splits: Mapping[str, Source], hints: Hints) -> dict[str, Source]:
    """Sources that know their groups, if there are any."""
    found = {name: _marked(source, hints) for name, source in splits.items()}
    if not hints.is_other_data:
        for pair in itertools.combinations(found.items(), 2):
            require_apart(dict(pair), hints)
    return found


def with_numbers(source: Source, numbers: np.ndarray | None) -> Source:
    other = copy.copy(source)
    other.known_groups = numbers
    return other


def numbered(names: Iterable[str]) -> np.ndarray:
    return np.fromiter((digests.of_bytes(name.encode()) for name in names), np.uint64)


def _marked(source: Source, hints: Hints) -> Source:
    column, rule = _column(source, hints.group), hints.group or ""
    if column is None and not (grouping.is_pattern(rule) or (rule and not hints.is_other_data)):
        return source
    if not column:
        return with_numbers(source, _cached(source, hints))
    if (schema := source.schema).is_table:  # A group's name is no input either.
        ids = tuple(dict.fromkeys([*schema.ids, column]))
        source = source.with_schema(dataclasses.replace(schema, ids=ids))
    # A folder of arrays may hold others of another length.
    return with_numbers(source, _cached(source.select([column]), hints))


def _cached(source: Source, hints: Hints) -> np.ndarray:
    key = ["groups", source.fingerprint(), len(source), hints.group, hints.is_other_data]
    if (column := _column(source, hints.group)) is None:  # Its names may be those of its files.
        key.append(source.where(0))
    elif source.schema.is_table:
        return cache.numbers("digests", key, lambda: _of_a_table(source, column))
    return cache.numbers("digests", key, lambda: numbered(_names(source, hints, None)))


def _of_a_table(source: Source, column: str) -> np.ndarray:
    found = np.zeros(len(source), np.uint64)
    for indexes, chunk in source.scan():
        values, places = np.unique(chunk[column], return_inverse=True)
        texts = (x.decode("utf-8", "replace") if isinstance(x, bytes) else x for x in values)
        names = (grouping.spelt(str(text).removesuffix(".0")) for text in texts)
        found[indexes] = numbered(names)[places]
    return found


def _column(source: Source, rule: str | None) -> str | None:
    stored = source.schema.fields.get(GROUP)
    if stored and stored.key.startswith(KEY) and rule in (None, stored.key.removeprefix(KEY)):
        return GROUP
    return rule if rule in source.schema.fields else None


def _names(source: Source, hints: Hints, indexes: Indexes | None) -> list[str]:
    if column := _column(source, hints.group):
        values = (np.asarray(x[column], object) for x in source.select([column]).examples(indexes))
        return [
            " ".join(
                x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in one.flat
            )
            for one in values
        ]
    pattern = grouping.require_pattern(hints.group or "", source.schema.fields, "the data")
    names = source.names(range(len(source)) if indexes is None else indexes)
    return [grouping.found_in(name, pattern, not hints.is_other_data) for name in names]


def require_apart(pair: Mapping[str, Source], hints: Hints) -> None:
    first, second = (source.group_numbers() for source in pair.values())
    if first is None or second is None or not len(shared := np.intersect1d(first, second)):
        return
    places = [[int(np.argmax(numbers == shared[0]))] for numbers in (first, second)]
    (one, source), (other, others) = pair.items()
    raise UserError(
        f"{len(shared):,} groups lie in both {one} and {other}. One is "
        f"'{_names(source, hints, places[0])[0]}', with {source.names(places[0])[0]} and "
        f"{others.names(places[1])[0]}. Move each group into one split, or give the data no "
        "splits, and Lockstep will hold out whole groups."
    )


def among(source: Source, others: Iterable[Source | None]) -> np.ndarray:
    """Whether each of its examples is of a group that any of the others has."""
    own, each = source.group_numbers(), (x.group_numbers() for x in others if x is not None)
    theirs = np.concatenate([np.zeros(0, np.uint64), *(x for x in each if x is not None)])
    return np.zeros(len(source), bool) if own is None else np.isin(own, theirs)


def apart_from(source: Source, unseen: Iterable[Source | None], called: str) -> Source:
    """Without the groups that must not be trained on."""
    if not (is_shared := among(source, unseen)).any():
        return source
    if is_shared.all():
        raise UserError(f"Every group of {called} is one that is kept for scoring. Drop it.")
    say(f"Left out of {called}: {is_shared.sum():,} examples of groups that are kept for scoring.")
    return holdout.picked(source, np.flatnonzero(~is_shared))
