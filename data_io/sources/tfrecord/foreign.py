"""Other people's TFRecords, read in place. Their indexes go to the cache."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from data_io.base.console import progress, say
from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.parallel import ordered_map
from data_io.base.splits import TEST, TRAIN, split_of_path, splits_of_folders
from data_io.hints import Hints
from data_io.images import depth
from data_io.schema import BOX_LABEL, ID, IMAGE, LABEL, Field, Schema
from data_io.sources.tfrecord import box_cleaning, examples, forms, framing, schemas, shard_sets
from data_io.sources.tfrecord.classes import class_files
from data_io.sources.tfrecord.index import INDEX_VERSION, Index, Shard, merge_shapes, scan_file
from data_io.sources.tfrecord.source import TFRecordSource
from data_io.storage import cache, files

_RECORD_NAME = re.compile(r"\.(tfrecords?|tfrec|records?)\b|-\d+-of-\d+$", re.IGNORECASE)
_SMALL_SHARD = 10  # Records. A writer whose shards have fewer may well leave some empty.
_RECORDS_TO_RECOGNISE, _SAMPLE_BYTES = 100, 64 << 20


def is_record_file(path: str) -> bool:
    """By its content, or by its name, so that a damaged shard is reported and not passed over."""
    name = os.path.basename(path)
    if name.startswith("events.out.") or name.endswith((".index", ".idx", ".json", ".npy")):
        return False
    if _RECORD_NAME.search(name):
        return True
    return files.stamp(path)[1] > 0 and framing.compression_of(path) is not None


def open_records(
    root: str,
    paths: Sequence[str],
    mapping: schemas.RecordFields,
    faults: Faults,
    hints: Hints = Hints(),  # noqa: B008
    pattern: str | None = None,
) -> dict[str, TFRecordSource]:
    """A source for each split that the paths below `root` name. `pattern` chose them, if any."""
    by_split, beside = by_splits(root, paths), class_files.beside(root, paths)
    stated = {} if not hints.cross_checks else class_files.shard_lengths(beside)
    require_all_shards(paths, pattern, hints)
    # Each split is recognised alone, since test files often have no labels.
    fields = {x: _recognise(group, mapping, x == TEST, hints) for x, group in by_split.items()}
    indexes = index_all(by_split, fields, faults)
    for split, group in by_split.items():  # Its first records may all have been of backgrounds.
        dtypes = {key: dtype for path in group for key, (dtype, _) in indexes[path].shapes.items()}
        if (
            schemas.has_boxes(dtypes)
            and fields[split].keys().isdisjoint([LABEL, BOX_LABEL])
            and IMAGE in fields[split]
            and hints.cross_checks
        ):
            late = schemas.recognise(group[0], dtypes, mapping)
            fields[split] |= {name: late[name] for name in schemas.BOX_FIELDS if name in late}
            indexes |= index_all({split: group}, fields, faults)
    report(indexes, faults)
    require_records(by_split, indexes, hints)
    for path, index in indexes.items():
        if index.empty_boxes:
            say(f"{path}: dropped {index.empty_boxes:,} boxes without area.")
    drops_boxes = any(index.empty_boxes for index in indexes.values())
    counts = {path: len(index.offsets) + len(index.faults) for path, index in indexes.items()}
    require_whole(shard_sets.miscounted(stated, counts), not faults.skip)
    labelled = next((f for f in fields.values() if LABEL in f or BOX_LABEL in f), {})
    names = schemas.name_classes(
        root, labelled, list(indexes.values()), mapping, beside, hints.cross_checks
    )
    extremes = [value for index in indexes.values() for value in index.extremes]
    classes = Schema({}, tuple(names.values()), tuple(names), depth.rule(extremes, hints))
    sources = {}
    for split, group in by_split.items():
        shards = [Shard(x, _without_unknown_labels(x, indexes[x], names, faults)) for x in group]
        unwanted = {LABEL} if labelled and split == TEST else set()
        own = _with_extras(fields[split], shards, unwanted, drops_boxes)
        sources[split] = TFRecordSource(shards, dataclasses.replace(classes, fields=own))
        if classes.pixel_range and any(shard.index.extremes for shard in shards):
            values = depth.in_words(classes.pixel_range)
            sources[split].needs_packing = f"{group[0]} has pixel {values}, which must be scaled"
    return sources


def require_whole(lacks: Iterable[str], is_strict: bool) -> None:
    for lack in lacks:
        if is_strict:
            raise UserError(f"{lack}. Copy the data again, or give a glob of only the whole files.")
        say(f"{lack}.")


def require_all_shards(paths: Sequence[str], pattern: str | None, hints: Hints) -> None:
    """All of a folder's, or all that the glob `pattern` asks for."""
    if pattern is None:
        require_whole(shard_sets.missing(paths), is_strict=hints.cross_checks)
        return
    for lack in shard_sets.missing(paths, pattern):
        hints.refuse_unless_settled(lack, "Copy the data again", "tfrecords")


def require_records(
    by_split: Mapping[str, Sequence[str]], indexes: Mapping[str, Index], hints: Hints
) -> None:
    """A copy that failed leaves an empty file, whose examples would be lost."""
    counts = {path: len(index.offsets) + len(index.faults) for path, index in indexes.items()}
    if not any(counts.values()):  # Data without any example is refused as such.
        return
    for paths in by_split.values():
        are_small = any(0 < counts[path] < _SMALL_SHARD for path in paths)
        for path in (path for path in paths if not counts[path]):
            if are_small:
                say(f"{path} holds no records.")
            else:
                fix = "Copy it again, or remove it"
                hints.refuse_unless_settled(f"{path} holds no records", fix, "tfrecords")


def index_all(
    by_split: Mapping[str, Sequence[str]], fields: Mapping[str, Mapping[str, Field]], faults: Faults
) -> dict[str, Index]:
    jobs = {path: fields[split] for split, group in by_split.items() for path in group}
    with files.locked(cache.entry("locks", sorted(jobs))):
        made = ordered_map(lambda path: _cached_index(path, jobs[path], faults.skip), jobs)
        return dict(zip(jobs, progress(made, "Indexing", len(jobs), "files"), strict=True))


def by_splits(root: str, paths: Sequence[str]) -> dict[str, list[str]]:
    names = {path: path[len(root) :].lstrip("/") for path in paths}
    by_folder = splits_of_folders(map(os.path.dirname, names.values()))
    splits = {
        x: split_of_path(name) or by_folder[os.path.dirname(name)] for x, name in names.items()
    }
    unnamed = [path for path, split in splits.items() if split is None]
    if unnamed and TRAIN in splits.values():
        raise UserError(
            f"The name of {unnamed[0]} says no split, while others here do. Rename it to include "
            "train, validation or test, or choose files with a glob."
        )
    groups = collections.defaultdict(list)
    for path, split in splits.items():
        groups[split or TRAIN].append(path)
    return groups


def _recognise(
    paths: Sequence[str], mapping: schemas.RecordFields, is_test: bool, hints: Hints
) -> dict[str, Field]:
    records = (r for path in paths for r in framing.scan(path, framing.compression_of(path) or ""))
    dtypes: dict[str, str] = {}
    ids_everywhere, sample, size = set(schemas.ID_KEYS), list[examples.Values](), 0
    for record in itertools.islice((r for r in records if not r.fault), _RECORDS_TO_RECOGNISE):
        with contextlib.suppress(BadExample):  # The scan reports it.
            values, found = examples.deserialize(record.payload)
            if not sample and hints.cross_checks:
                forms.refuse_sequences(paths[0], record.payload)
            sample += [values] * (size < _SAMPLE_BYTES)
            dtypes, size = found | dtypes, size + len(record.payload)
            ids_everywhere &= found.keys()
    if not dtypes:
        return {}
    for key in set(schemas.ID_KEYS) - ids_everywhere - {mapping.id}:
        dtypes.pop(key, None)
    fields = schemas.recognise(paths[0], dtypes, mapping)
    if IMAGE in fields:
        fields[IMAGE] = forms.of_image(paths[0], fields[IMAGE].key, sample, mapping.image_shape)
    if LABEL in fields:
        if label := forms.of_label(paths[0], fields[LABEL], sample, is_test):
            fields[LABEL] = label
        else:
            del fields[LABEL]
    return fields


def _cached_index(path: str, fields: Mapping[str, Field], decode_images: bool) -> Index:
    key = [
        INDEX_VERSION,
        cache.READERS,
        files.stamp(path),
        decode_images,
        {n: vars(f) for n, f in fields.items()},
    ]
    cached = cache.entry("indexes", key, ".npz")
    if files.exists(cached):
        with contextlib.suppress(UserError):  # A damaged cache entry is made again.
            return Index.load(cached)
    text_key = schemas.BOX_TEXT_KEY if BOX_LABEL in fields else schemas.LABEL_TEXT_KEY
    index = scan_file(path, fields, text_key, decode_images)
    index.save(cached)
    return index


def report(indexes: Mapping[str, Index], faults: Faults) -> None:
    found, good = [], sum(len(index.offsets) for index in indexes.values())
    for path, index in indexes.items():
        if not len(index.offsets) and index.faults and framing.compression_of(path) is None:
            found.append(
                f"{path}: not a TFRecord file (it starts with {files.read_range(path, 0, 12)!r})"
            )
            continue
        for number, cause in index.faults:
            if cause.endswith(framing.ALL_IS_LOST) and good:
                faults.add_uncounted(f"{path}, record {number}", cause, good)
            else:
                found.append(f"{path}, record {number}: {cause}")
    faults.add_all(found, good, "TFRecords of tf.train.Example")


def _without_unknown_labels(
    path: str, index: Index, names: Mapping[int | str, str], faults: Faults
) -> Index:
    unknown = [nth for nth, label in enumerate(index.stored_labels) if label not in names]
    if not unknown:
        return index
    known = f"the {len(names)} classes run from {min(names)!r} to {max(names)!r}"
    if not len(index.labels):
        label = index.stored_labels[unknown[0]]
        raise UserError(f"{path} has the label {label!r}, but {known}. Correct the class list.")
    bad = np.isin(index.labels, unknown)
    for number, place in zip(index.numbers[bad], index.labels[bad], strict=True):
        faults.add(
            f"{path}, record {number}", f"its label is {index.stored_labels[place]!r}, but {known}"
        )
    return index.without(bad)


def _with_extras(
    fields: dict[str, Field], shards: Sequence[Shard], unwanted: set[str], drops_boxes: bool
) -> dict[str, Field]:
    """Adds every other key under its own name: fixed-size if all records agree, else a list."""
    seen = [shard.index.shapes for shard in shards if shard.index.shapes]
    taken = {field.key for field in fields.values()} | fields.keys() | {ID} | unwanted
    extras = {
        key: Field(dtype, () if count == 1 else (count or None,), key)
        for key, (dtype, count) in functools.reduce(
            merge_shapes, seen, seen[0] if seen else {}
        ).items()
        if dtype and key not in taken
    }
    for key, field in extras.items():
        if drops_boxes and key.startswith(box_cleaning.PER_BOX_PREFIX):  # Then their counts differ.
            extras[key] = dataclasses.replace(field, shape=(None,))
    return fields | extras
