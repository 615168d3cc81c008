"""Gathering what `inspect` reports about data: counts, sizes, duplicates, leaks and faults."""

import collections
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from data_io.base.console import progress
from data_io.base.errors import BadExample
from data_io.base.optional import with_defaults
from data_io.base.splits import TRAIN
from data_io.images import image_files
from data_io.schema import BOX_LABEL, IMAGE, LABEL
from data_io.sources import digests, protocols
from data_io.sources.source import Source
from data_io.sources.tfrecord import examples
from data_io.tabular import profile

_UNREADABLE = 0  # In place of the digest of a bad example.


class _Scan(NamedTuple):
    """What one pass over a split finds."""

    digests: np.ndarray  # A uint64 for each example.
    image_sizes: collections.Counter[tuple[int, int]]  # By (width, height).


def describe(splits: Mapping[str, Source], targets: Collection[str] = ()) -> dict[str, Any]:
    """Reads all the data, and returns the summary that `inspect --json` prints.

    `targets` are the columns of a table that are to be predicted, if that is known.
    """
    summaries = {name: _describe_split(source) for name, source in splits.items()}
    scans = {name: _scan(name, source) for name, source in splits.items()}
    for name, source in splits.items():
        if scans[name].image_sizes:
            summaries[name]["image_sizes"] = _describe_sizes(scans[name].image_sizes)
        if source.schema.is_table:
            sample = profile.sample_rows(source)
            summaries[name] |= profile.describe_columns(source, sample)
            if name == TRAIN:
                summaries[name]["giveaways"] = profile.find_target_leaks(source, sample, targets)

    duplicates = []  # Equal examples within one split.
    leaks = []  # Equal examples in different splits.
    for group in _groups_of_equal_examples(splits, scans):
        if len({example["split"] for example in group}) == 1:
            duplicates.append(group)
        else:
            leaks.append(group)
    classes = _class_names(splits, summaries)
    return {"splits": summaries, "classes": classes, "duplicates": duplicates, "leaks": leaks}


def verify(splits: Mapping[str, Source]) -> Iterator[str]:
    """Reads the files again, and yields the faults that were not found as they were opened."""
    for source in splits.values():
        yield from source.faults()


def _describe_split(source: Source) -> dict[str, Any]:
    schema = source.schema
    summary: dict[str, Any] = {
        "examples": len(source),
        "fields": {name: str(field) for name, field in schema.fields.items()},
        **with_defaults(source, protocols.Storage).storage(),
    }
    groups = protocols.group_numbers(source)
    if groups is not None:
        summary["groups"] = len(np.unique(groups))
    if schema.is_table:
        return summary
    if schema.legend:
        summary["mask_classes"] = list(schema.legend.names)
    label = schema.fields.get(LABEL)
    has_numbered_classes = label is not None and "int" in label.dtype and not label.shape
    if has_numbered_classes or (schema.classes and schema.fields.keys() & {LABEL, BOX_LABEL}):
        summary["class_counts"] = protocols.class_counts(source)
    if BOX_LABEL in schema.fields:
        summary["boxes"] = sum(summary.get("class_counts", {}).values())
    return summary


def _describe_sizes(sizes: collections.Counter[tuple[int, int]]) -> dict[str, Any]:
    commonest, _ = sizes.most_common(1)[0]
    return {
        "smallest": min(sizes, key=np.prod),
        "largest": max(sizes, key=np.prod),
        "commonest": commonest,
        "distinct": len(sizes),
    }


def _class_names(splits: Mapping[str, Source], summaries: Mapping[str, Any]) -> list[str]:
    """Returns the longest list of classes that a split names, or else that its labels show."""
    named = [list(source.schema.classes) for source in splits.values()]
    counted = [list(summary.get("class_counts", ())) for summary in summaries.values()]
    return max(named, key=len, default=[]) or max(counted, key=len, default=[])


def _scan(split: str, source: Source) -> _Scan:
    """Finds each example's digest, and counts the sizes of the images.

    Only tables use `Source.digests` here. For other data it would stop at a damaged record, which
    `inspect` must get past, and it would hash the label along with an array of pixels.
    """
    schema = source.schema
    sizes: collections.Counter[tuple[int, int]] = collections.Counter()
    if schema.is_table:  # Rows that differ only in their ids count as equal.
        columns = [name for name in schema.fields if name not in schema.ids]
        return _Scan(source.select(columns or schema.fields).digests(), sizes)

    image_field = schema.fields.get(IMAGE)
    has_image_files = image_field is not None and image_field.dtype == "string"
    example_digests = np.full(len(source), _UNREADABLE, np.uint64)
    for index, content in progress(_contents(source), f"Reading {split}", len(source), "examples"):
        example_digests[index] = digests.digest_bytes(content)
        if has_image_files:
            try:
                sizes[image_files.open_header(content).size] += 1
            except BadExample:
                continue  # `verify` reports it.
    return _Scan(example_digests, sizes)


def _contents(source: Source) -> Iterator[tuple[int, bytes]]:
    """Yields each readable example's index, and the bytes of its image or else of its fields."""
    image_field = protocols.stored_schema(source).fields.get(IMAGE)
    if image_field:
        source = source.select([IMAGE])
    for index, values in with_defaults(source, protocols.Packable).stored():
        if isinstance(values, BadExample):
            continue
        content = values[image_field.key][0] if image_field else examples.serialize(values)
        yield index, content


def _groups_of_equal_examples(
    splits: Mapping[str, Source], scans: Mapping[str, _Scan]
) -> list[list[dict[str, str]]]:
    all_digests = [np.zeros(0, np.uint64), *(scan.digests for scan in scans.values())]
    distinct, counts = np.unique(np.concatenate(all_digests), return_counts=True)
    repeated = distinct[(counts > 1) & (distinct != _UNREADABLE)]
    examples_by_digest = collections.defaultdict(list)
    for split, scan in scans.items():
        indexes = np.flatnonzero(np.isin(scan.digests, repeated))
        if not len(indexes):
            continue
        for index, name in zip(indexes, splits[split].names(indexes), strict=True):
            examples_by_digest[scan.digests[index]].append({"split": split, "id": name})
    return list(examples_by_digest.values())
