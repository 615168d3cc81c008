"""Groups: examples that belong together, as the photos of one part do, and must share a split.

`--group` names either a column, or a pattern that finds the group in each example's name.
"""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array, csgraph

from data_io.base import grouping
from data_io.base.errors import UserError
from data_io.hints import Hints
from data_io.schema import GROUP, Schema
from data_io.sources import digests
from data_io.sources.protocols import Indexes, group_numbers, require_listable
from data_io.sources.source import Source
from data_io.storage import cache

# A packed record's key for its group is this, followed by the rule that gave the group.
RECORD_KEY_PREFIX = "image/group/"


def attach_groups(splits: Mapping[str, Source], hints: Hints) -> dict[str, Source]:
    """Returns the splits as sources that know their groups, if there are any.

    Raises:
        UserError: If the rule gives no groups, or a group of training data lies in two splits.
    """
    grouped = {name: _attach_groups(source, hints) for name, source in splits.items()}
    if not hints.is_other_data:
        for pair in itertools.combinations(grouped.items(), 2):
            require_apart(dict(pair), hints)
    return grouped


def with_group_numbers(source: Source, numbers: np.ndarray | None) -> Source:
    """Returns a copy of the source whose examples are in these groups."""
    grouped: Any = copy.copy(source)
    grouped.known_groups = numbers
    return grouped


def with_metadata(source: Source, metadata: Mapping[str, np.ndarray]) -> Source:
    """Returns a copy of the source that has these values for its examples."""
    described: Any = copy.copy(source)
    described.known_metadata = metadata
    return described


def with_ids(schema: Schema, columns: Iterable[str]) -> Schema:
    """Returns a table's schema in which these columns are ids too, and so no input by default."""
    if not schema.is_table:
        return schema
    return dataclasses.replace(schema, ids=tuple(dict.fromkeys([*schema.ids, *columns])))


def number_groups(names: Iterable[str]) -> np.ndarray:
    """Returns the uint64 that stands for each group's name."""
    return np.fromiter((digests.digest_bytes(name.encode()) for name in names), np.uint64)


def _number_cells(cells: np.ndarray) -> np.ndarray:
    """Does as `number_groups` for a column of a table, whatever the letter case of its cells."""
    places, distinct = pd.factorize(cells, use_na_sentinel=False)
    names = (_as_text(cell).removesuffix(".0") for cell in distinct.tolist())
    return number_groups(map(grouping.normalize_group, names))[places]


def merged(numbers: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Joins the groups whose examples share a key. Each gets the least number of those in it."""
    group_of_example, distinct = pd.factorize(numbers)
    key_of_example = pd.factorize(keys)[0] + len(distinct)
    # The graph's nodes are the groups, then the keys. Each example is an edge.
    components = connected_components(key_of_example.max() + 1, group_of_example, key_of_example)
    least = pd.Series(distinct).groupby(components[: len(distinct)]).transform("min")
    return least.to_numpy()[group_of_example]


def connected_components(node_count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns a number for each node, which it shares with all that edges connect it to."""
    graph = coo_array((np.ones(len(first), bool), (first, second)), (node_count, node_count))
    return csgraph.connected_components(graph, directed=False)[1]


def require_apart(pair: Mapping[str, Source], hints: Hints) -> None:
    """Raises UserError if any group lies in both of two sources, which are given by name."""
    (first_name, first), (second_name, second) = pair.items()
    first_groups = group_numbers(first)
    second_groups = group_numbers(second)
    if first_groups is None or second_groups is None:
        return
    shared = np.intersect1d(first_groups, second_groups)
    if not len(shared):
        return
    in_first = int(np.argmax(first_groups == shared[0]))
    in_second = int(np.argmax(second_groups == shared[0]))
    raise UserError(
        f"{len(shared):,} groups lie in both {first_name} and {second_name}. One is "
        f"'{_group_names(first, hints, [in_first])[0]}', with {first.names([in_first])[0]} and "
        f"{second.names([in_second])[0]}. Move each group into one split, or give the data no "
        "splits, and Lockstep will hold out whole groups."
    )


def shares_group_with(source: Source, others: Iterable[Source | None]) -> np.ndarray:
    """Returns a mask of the source's examples whose group occurs in any of the other sources."""
    groups = group_numbers(source)
    groups_of_others = [group_numbers(other) for other in others if other is not None]
    if groups is None:
        return np.zeros(len(source), bool)
    known = [numbers for numbers in groups_of_others if numbers is not None]
    return np.isin(groups, np.concatenate([np.zeros(0, np.uint64), *known]))


def _attach_groups(source: Source, hints: Hints) -> Source:
    column = _group_column(source, hints.group)
    if not column:
        rule = hints.group or ""
        # Data to evaluate on may lack the column that grouped the training data.
        must_apply = grouping.is_pattern(rule) or (rule and not hints.is_other_data)
        if column is None and not must_apply:
            return source
        return with_group_numbers(source, _cached_group_numbers(source, hints))
    source = source.with_schema(with_ids(source.schema, [column]))
    # The column is selected because a folder of arrays may hold others of another length.
    return with_group_numbers(source, _cached_group_numbers(source.select([column]), hints))


def _cached_group_numbers(source: Source, hints: Hints) -> np.ndarray:
    require_listable(source)
    key = ["groups", source.fingerprint(), len(source), hints.group, hints.is_other_data]
    column = _group_column(source, hints.group)
    if column is None:  # The examples' names may be those of the source's files.
        key.append(source.where(0))
    elif source.schema.is_table:
        return cache.cached_array("digests", key, lambda: _table_group_numbers(source, column))
    return cache.cached_array(
        "digests", key, lambda: number_groups(_group_names(source, hints, None))
    )


def _table_group_numbers(source: Source, column: str) -> np.ndarray:
    return np.concatenate([_number_cells(chunk[column]) for _, chunk in source.scan()])


def _group_column(source: Source, rule: str | None) -> str | None:
    """Returns the field that holds the groups: one that `pack` stored, or the one `rule` names."""
    packed = source.schema.fields.get(GROUP)
    if packed and packed.key.startswith(RECORD_KEY_PREFIX):
        packed_rule = packed.key.removeprefix(RECORD_KEY_PREFIX)
        if rule in (None, packed_rule):
            return GROUP
    return rule if rule in source.schema.fields else None


def _group_names(source: Source, hints: Hints, indexes: Indexes | None) -> list[str]:
    if column := _group_column(source, hints.group):
        examples = source.select([column]).examples(indexes)
        cells = (np.asarray(example[column], object) for example in examples)
        return [" ".join(map(_as_text, cell.flat)) for cell in cells]
    pattern = grouping.require_pattern(hints.group or "", source.schema.fields, "the data")
    names = source.names(range(len(source)) if indexes is None else indexes)
    must_match = not hints.is_other_data
    return [grouping.group_in_name(name, pattern, must_match) for name in names]


def _as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
