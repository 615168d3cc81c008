"""Whether all of a set's record files are there."""

import collections
import fnmatch
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from data_io.base.errors import abridged

_NUMBERED = re.compile(r"(.*?)(\d+)([-_]of[-_])(\d+)(\D*)")


def missing(paths: Sequence[str], pattern: str = "*") -> Iterator[str]:
    """A sentence for each set whose names, such as train-00001-of-00004, show a gap.

    A shard that the glob `pattern` would not match was left out on purpose.
    """
    sets = collections.defaultdict(set)
    for match in filter(None, map(_NUMBERED.fullmatch, paths)):
        sets[match[1], len(match[2]), match[3], match[4], match[5]].add(int(match[2]))
    for (start, digits, of, count, end), present in sets.items():
        first = int(int(count) in present)
        numbers = sorted(set(range(first, first + min(int(count), 1 << 20))) - present)
        absent = (f"{start}{number:0{digits}}{of}{count}{end}" for number in numbers)
        if lacking := fnmatch.filter(absent, pattern):
            names = map(os.path.basename, lacking)
            yield f"{os.path.dirname(start)} lacks {abridged(names, 3)}, of {int(count)} shards"


def miscounted(
    stated: Mapping[str, tuple[str, Sequence[int]]], counts: Mapping[str, int]
) -> Iterator[str]:
    """A sentence for each of TFDS's shards that has not as many records as its metadata says."""
    for path, count in counts.items():
        match = re.search(r"-(\w+)\.tfrecord-(\d+)-of-\d+$", path)
        if match and match[1] in stated:
            info, lengths = stated[match[1]]
            if (due := lengths[int(match[2]) :][:1]) and due[0] != count:
                yield f"{path} has {count:,} records, and {info} says that it has {due[0]:,}"
