"""Checks that a set of TFRecord files is complete, since a copy that fails loses examples."""

import collections
import fnmatch
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from data_io.base.console import say
from data_io.base.errors import UserError, abridged
from data_io.hints import Hints
from data_io.sources.tfrecord.classes.class_files import TfdsSplit
from data_io.sources.tfrecord.index import Index

_NUMBERED_NAME = re.compile(r"(.*?)(\d+)([-_]of[-_](\d+)\D*)")
_TFDS_NAME = re.compile(r"-(?P<split>\w+)\.tfrecord-(?P<number>\d+)-of-\d+$")
_MAX_SHARDS_TO_EXPECT = 1 << 20
_SMALL_SHARD_RECORDS = 10  # A writer whose shards have fewer may well leave some empty.


def require_all_shards(paths: Sequence[str], pattern: str | None, hints: Hints) -> None:
    """Checks that no shard is missing from sets with names such as `train-00001-of-00004`.

    `pattern` is the glob that chose the files, or None if they are all of a folder's. A shard that
    the glob would not match was left out on purpose.

    Raises:
        UserError: If a shard is missing, unless the hints accept that.
    """
    for problem in _describe_missing_shards(paths, pattern or "*"):
        if pattern is None:
            _report(problem, is_error=hints.cross_checks)
        else:
            hints.refuse_unless_settled(problem, "Copy the data again", "tfrecords")


def check_empty_shards(
    paths_by_split: Mapping[str, Sequence[str]], indexes: Mapping[str, Index], hints: Hints
) -> None:
    """Refuses an empty file among full ones, which is what a failed copy leaves."""
    counts = {path: index.record_count for path, index in indexes.items()}
    if not any(counts.values()):  # Data without any example is refused as such, elsewhere.
        return
    for paths in paths_by_split.values():
        has_small_shards = any(0 < counts[path] < _SMALL_SHARD_RECORDS for path in paths)
        for path in paths:
            if counts[path]:
                continue
            if has_small_shards:
                say(f"{path} holds no records.")
            else:
                fix = "Copy it again, or remove it"
                hints.refuse_unless_settled(f"{path} holds no records", fix, "tfrecords")


def check_tfds_counts(
    tfds_splits: Mapping[str, TfdsSplit], indexes: Mapping[str, Index], *, is_error: bool
) -> None:
    """Refuses, or only mentions, each TFDS shard that has not as many records as TFDS states."""
    for path, index in indexes.items():
        match = _TFDS_NAME.search(path)
        if not match or match["split"] not in tfds_splits:
            continue
        info_path, shard_lengths = tfds_splits[match["split"]]
        number = int(match["number"])
        if number < len(shard_lengths) and shard_lengths[number] != index.record_count:
            problem = f"{path} has {index.record_count:,} records, and {info_path} says that it has"
            _report(f"{problem} {shard_lengths[number]:,}", is_error=is_error)


def _report(problem: str, *, is_error: bool) -> None:
    if is_error:
        raise UserError(f"{problem}. Copy the data again, or give a glob of only the whole files.")
    say(f"{problem}.")


def _describe_missing_shards(paths: Sequence[str], pattern: str) -> Iterator[str]:
    numbers_by_set = collections.defaultdict(set)
    for path in paths:
        if match := _NUMBERED_NAME.fullmatch(path):
            prefix, number, ending, total = match.groups()
            numbers_by_set[prefix, len(number), ending, int(total)].add(int(number))
    for (prefix, digits, ending, count), present in numbers_by_set.items():
        first = 1 if count in present else 0
        expected = range(first, first + min(count, _MAX_SHARDS_TO_EXPECT))
        absent = (
            f"{prefix}{number:0{digits}}{ending}" for number in expected if number not in present
        )
        if missing := fnmatch.filter(absent, pattern):
            names = abridged(map(os.path.basename, missing), 3)
            yield f"{os.path.dirname(prefix)} lacks {names}, of {count} shards"
