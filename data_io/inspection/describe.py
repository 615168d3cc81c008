"""What `inspect` says about data: counts, sizes, duplicates, leaks and faults."""

import collections
import hashlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from data_io import images
from data_io.base.console import progress
from data_io.base.errors import BadExample
from data_io.base.splits import TRAIN
from data_io.schema import BOX_LABEL, IMAGE, LABEL
from data_io.sources import statistics
from data_io.sources.source import Source
from data_io.sources.tfrecord import examples
from data_io.tabular import profile


def describe(splits: Mapping[str, Source], targets: Collection[str] = ()) -> dict[str, Any]:
    """`targets` are the columns of a table that are to be predicted, if that is known."""
    classes = max((list(source.schema.classes) for source in splits.values()), key=len, default=[])
    summary = {name: _describe_split(source) for name, source in splits.items()}
    digests = {}
    for name, source in splits.items():
        digests[name], sizes = _survey(name, source)
        if sizes:
            summary[name]["image_sizes"] = {
                "smallest": min(sizes, key=np.prod),
                "largest": max(sizes, key=np.prod),
                "commonest": sizes.most_common(1)[0][0],
                "distinct": len(sizes),
            }
    for name in (x for x in splits if splits[x].schema.is_table):
        summary[name] |= profile.describe(splits[name], sample := profile.sample_of(splits[name]))
        if name == TRAIN:
            summary[name]["giveaways"] = profile.giveaways(splits[name], sample, targets)
    groups = list(_equal_examples(splits, digests))
    return {
        "splits": summary,
        "classes": classes
        or max((list(s.get("class_counts", ())) for s in summary.values()), key=len, default=[]),
        "duplicates": [group for group in groups if len({e["split"] for e in group}) == 1],
        "leaks": [group for group in groups if len({e["split"] for e in group}) > 1],
    }


def verify(splits: Mapping[str, Source]) -> Iterator[str]:
    """Every fault of the files as they are now. Opening them has found those known before."""
    for source in splits.values():
        yield from source.faults()


def _describe_split(source: Source) -> dict[str, Any]:
    fields = source.schema.fields
    summary: dict[str, Any] = {
        "examples": len(source),
        "fields": {name: str(field) for name, field in fields.items()},
        **source.storage(),
    }
    if (groups := source.group_numbers()) is not None:
        summary["groups"] = len(np.unique(groups))
    if source.schema.is_table:
        return summary
    if legend := source.schema.legend:
        summary["mask_classes"] = list(legend.names)
    if source.schema.classes and fields.keys() & {LABEL, BOX_LABEL}:
        summary["class_counts"] = source.class_counts()
    elif LABEL in fields and "int" in fields[LABEL].dtype and not fields[LABEL].shape:
        counts = statistics.class_counts(source, LABEL).tolist()
        summary["class_counts"] = {str(label): count for label, count in enumerate(counts)}
    if BOX_LABEL in fields:
        summary["boxes"] = sum(summary.get("class_counts", {}).values())
    return summary


def _survey(split: str, source: Source) -> tuple[np.ndarray, collections.Counter[tuple[int, int]]]:
    """A 128-bit hash of each example's image (or of all of it), and the images' sizes."""
    sizes: collections.Counter[tuple[int, int]] = collections.Counter()
    if (schema := source.schema).is_table:  # Rows that differ in their ids alone are the same.
        told = source.select([x for x in schema.fields if x not in schema.ids] or schema.fields)
        return told.digests().view("S8"), sizes
    digests = np.zeros(len(source), "S16")
    image = source.schema.fields.get(IMAGE)
    for index, content in progress(_contents(source), f"Reading {split}", len(source), "examples"):
        digests[index] = hashlib.blake2b(content, digest_size=16).digest()
        if image and image.dtype == "string":
            try:
                sizes[images.open_header(content).size] += 1
            except BadExample:
                continue  # `verify` reports it.
    return digests, sizes


def _contents(source: Source) -> Iterator[tuple[int, bytes]]:
    image = source.stored_schema.fields.get(IMAGE)
    for index, values in (source.select([IMAGE]) if image else source).stored():
        if not isinstance(values, BadExample):
            yield index, values[image.key][0] if image else examples.serialize(values)


def _equal_examples(
    splits: Mapping[str, Source], digests: Mapping[str, np.ndarray]
) -> Iterator[list[dict[str, str]]]:
    values, counts = np.unique(
        np.concatenate([np.zeros(0, "S16"), *digests.values()]), return_counts=True
    )
    repeated = values[(counts > 1) & (values != b"")]
    groups = collections.defaultdict(list)
    for split, own in digests.items():
        indexes = np.flatnonzero(np.isin(own, repeated))
        for index, name in zip(
            indexes, splits[split].names(indexes) if len(indexes) else (), strict=True
        ):
            groups[own[index]].append({"split": split, "id": name})
    yield from groups.values()
