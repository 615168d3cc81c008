"""Opening TFRecords that Lockstep did not write. They are read in place, with cached indexes."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from data_io.base.console import say
from data_io.base.errors import BadExample, Faults, UserError, abridged
from data_io.base.splits import TEST, TRAIN, split_of_path, splits_of_folders
from data_io.hints import Hints, MaskPalette, refuse_ambiguity
from data_io.images import depth, image_files
from data_io.schema import (
    BOX_FLAGS,
    BOX_LABEL,
    ID,
    IGNORED_PIXEL,
    IMAGE,
    LABEL,
    MASK,
    Field,
    Schema,
)
from data_io.sources.tfrecord import box_cleaning, examples, forms, framing, schemas, shard_sets
from data_io.sources.tfrecord.classes import class_files, class_names
from data_io.sources.tfrecord.index import Index, Shard
from data_io.sources.tfrecord.index_cache import index_files
from data_io.sources.tfrecord.indexing import merge_shapes
from data_io.sources.tfrecord.schemas import RecordFields
from data_io.sources.tfrecord.source import TFRecordSource
from data_io.storage import files

_RECORD_FILE_NAME = re.compile(r"\.(tfrecords?|tfrec|records?)\b|-\d+-of-\d+$", re.IGNORECASE)
_TFDS_NAMES = re.compile(r"/(label\.labels\.txt|features\.json)$")
_MAX_SAMPLE_RECORDS = 100
_MAX_SAMPLE_BYTES = 64 << 20
_MAX_SAMPLE_MASKS = 40
_QUOTED_BYTES = 12
# Keys that could make a box something else than an ordinary object of its class.
_MEANINGFUL_BOX_KEY = re.compile(
    r"(crowd|group|difficult|ignore|weight|angle|rotat|label|class)\w*$"
)
_MAX_RECORDS_COMPARED = 2000


def is_record_file(path: str) -> bool:
    """Returns whether a file is a TFRecord file, by its name or else by its content.

    The name is enough, so that a damaged shard is reported and not passed over.
    """
    name = os.path.basename(path)
    if name.startswith("events.out.") or name.endswith((".index", ".idx", ".json", ".npy")):
        return False
    if _RECORD_FILE_NAME.search(name):
        return True
    return files.stamp(path).size > 0 and framing.compression_of(path) is not None


def open_records(
    root: str,
    paths: Sequence[str],
    mapping: RecordFields,
    faults: Faults,
    hints: Hints = Hints(),  # noqa: B008
    pattern: str | None = None,
) -> dict[str, TFRecordSource]:
    """Indexes TFRecord files, works out their fields and classes, and returns each split's source.

    The files' names and folders give the splits. `pattern` is the glob that chose them, if one did.

    Raises:
        UserError: If the set is incomplete, its schema is not recognised, or its records and its
            metadata files disagree.
    """
    paths_by_split = group_by_split(root, paths)
    metadata_files = class_files.find_metadata_files(root, paths)
    tfds_splits = class_files.read_tfds_splits(metadata_files) if hints.cross_checks else {}
    shard_sets.require_all_shards(paths, pattern, hints)

    fields_by_split, indexes = _recognise_and_index(paths_by_split, mapping, faults, hints)
    report_bad_records(indexes, faults)
    shard_sets.check_empty_shards(paths_by_split, indexes, hints)
    for path, index in indexes.items():
        if index.empty_boxes:
            say(f"{path}: dropped {index.empty_boxes:,} boxes without area.")
    shard_sets.check_tfds_counts(tfds_splits, indexes, is_error=not faults.skip)

    if mapping.label not in (None, LABEL) and any(LABEL in indexes[path].shapes for path in paths):
        # The names that TFDS wrote are those of `label`, and the user chose another key.
        metadata_files = [path for path in metadata_files if not _TFDS_NAMES.search(path)]
    labelled_fields = next(filter(_has_labels, fields_by_split.values()), {})
    names = class_names.name_classes(
        root, labelled_fields, list(indexes.values()), mapping, metadata_files, hints
    )
    extremes = [value for index in indexes.values() for value in index.extremes]
    pixel_range = depth.choose_range(extremes, hints)
    drops_boxes = any(index.empty_boxes for index in indexes.values())

    sources = {}
    legend = None
    for split, split_paths in paths_by_split.items():
        shards = [
            _shard_of_known_labels(path, indexes[path], names, faults) for path in split_paths
        ]
        fields = fields_by_split[split]
        extra_fields = _extra_fields(fields, shards, drops_boxes=drops_boxes)
        if labelled_fields and split == TEST:  # A placeholder must not pass for a label.
            extra_fields.pop(LABEL, None)
        schema = Schema(fields | extra_fields, tuple(names.values()), tuple(names), pixel_range)
        if MASK in schema.fields and schema.fields[MASK].dtype == "string" and not names:
            legend = legend or _name_mask_classes(
                schema.fields[MASK], indexes, mapping, metadata_files
            )
            schema = dataclasses.replace(schema, legend=legend)
        if MASK in schema.fields and hints.mask_ignore not in (None, IGNORED_PIXEL):
            refuse_ambiguity(
                f"DataOptions.mask_ignore does not apply to the masks in {split_paths[0]}",
                f"Write them with {IGNORED_PIXEL} in place of {hints.mask_ignore}, and unset it",
            )
        source = TFRecordSource(shards, schema)
        _explain_other_box_keys(source, hints)
        if pixel_range and any(shard.index.extremes for shard in shards):
            values = depth.describe_range(pixel_range)
            source.needs_packing = f"{split_paths[0]} has pixel {values}, which must be scaled"
        sources[split] = source
    return sources


def group_by_split(root: str, paths: Sequence[str]) -> dict[str, list[str]]:
    """Returns each split's files, by their names below `root`. Unnamed ones are for training.

    Raises:
        UserError: If some files are named for training, and others for no split.
    """
    names = {path: path[len(root) :].lstrip("/") for path in paths}
    split_by_folder = splits_of_folders(map(os.path.dirname, names.values()))
    split_by_path = {
        path: split_of_path(name) or split_by_folder[os.path.dirname(name)]
        for path, name in names.items()
    }
    unnamed = [path for path, split in split_by_path.items() if split is None]
    if unnamed and TRAIN in split_by_path.values():
        raise UserError(
            f"The name of {unnamed[0]} says no split, while others here do. Rename it to include "
            "train, validation or test, or choose files with a glob."
        )
    paths_by_split = collections.defaultdict(list)
    for path, split in split_by_path.items():
        paths_by_split[split or TRAIN].append(path)
    return paths_by_split


def report_bad_records(indexes: Mapping[str, Index], faults: Faults) -> None:
    """Tells `faults` of the bad records that indexing found, which raises unless it skips them."""
    good_records = sum(index.size for index in indexes.values())
    messages = []
    for path, index in indexes.items():
        if not index.size and index.faults and framing.compression_of(path) is None:
            start = files.read_range(path, 0, _QUOTED_BYTES)
            messages.append(f"{path}: not a TFRecord file (it starts with {start!r})")
            continue
        for number, cause in index.faults:
            if cause.endswith(framing.ALL_IS_LOST) and good_records:
                faults.add_uncounted(f"{path}, record {number}", cause, good_records)
            else:
                messages.append(f"{path}, record {number}: {cause}")
    faults.add_all(messages, good_records, "TFRecords of tf.train.Example")


def _has_labels(fields: Mapping[str, Field]) -> bool:
    return LABEL in fields or BOX_LABEL in fields


def _recognise_and_index(
    paths_by_split: Mapping[str, Sequence[str]], mapping: RecordFields, faults: Faults, hints: Hints
) -> tuple[dict[str, dict[str, Field]], dict[str, Index]]:
    """Returns each split's recognised fields, and each file's index."""
    fields_by_split = {}
    indexes: dict[str, Index] = {}
    for split, paths in paths_by_split.items():  # Each alone, since tests often have no labels.
        fields = _recognise_from_sample(paths, mapping, hints, is_test=split == TEST)
        indexes |= index_files(paths, fields, faults)
        # Compare the sample with the whole: the first records may have lacked boxes, or flags.
        dtypes = {key: dtype for path in paths for key, (dtype, _) in indexes[path].shapes.items()}
        if hints.cross_checks and IMAGE in fields and LABEL not in fields and dtypes:
            all_fields = _as_the_run_did(schemas.recognise_fields(paths[0], dtypes, mapping), hints)
            boxes = {name: all_fields[name] for name in schemas.BOX_FIELDS if name in all_fields}
            if not boxes.items() <= fields.items():
                fields |= boxes
                indexes |= index_files(paths, fields, faults)
        fields_by_split[split] = fields
    return fields_by_split, indexes


def _undamaged_payloads(paths: Sequence[str]) -> Iterator[bytes]:
    for path in paths:
        for record in framing.scan(path, framing.compression_of(path) or ""):
            if not record.fault:
                yield record.payload


def _recognise_from_sample(
    paths: Sequence[str], mapping: RecordFields, hints: Hints, *, is_test: bool
) -> dict[str, Field]:
    """Returns the fields that the first records of a split show."""
    dtypes: dict[str, str] = {}
    sample: list[examples.Values] = []
    sample_bytes = 0
    incomplete_id_keys = set()
    for payload in itertools.islice(_undamaged_payloads(paths), _MAX_SAMPLE_RECORDS):
        try:
            values, record_dtypes = examples.deserialize(payload)
        except BadExample:  # Indexing reports it.
            continue
        if hints.cross_checks and not sample:
            forms.refuse_sequence_example(paths[0], payload)
        if sample_bytes < _MAX_SAMPLE_BYTES:
            sample.append(values)
        sample_bytes += len(payload)
        dtypes = record_dtypes | dtypes
        incomplete_id_keys |= set(schemas.ID_KEYS) - record_dtypes.keys()
    if not dtypes:
        return {}
    for key in incomplete_id_keys - {mapping.id}:  # A key that some records lack cannot name them.
        dtypes.pop(key, None)
    fields = schemas.recognise_fields(paths[0], dtypes, mapping)
    if IMAGE in fields:
        fields[IMAGE] = forms.image_field(paths[0], fields[IMAGE].key, sample, mapping)
    if LABEL in fields:
        fields |= forms.label_fields(paths[0], fields.pop(LABEL), sample, is_test=is_test)
    return _as_the_run_did(fields, hints)


def _as_the_run_did(fields: dict[str, Field], hints: Hints) -> dict[str, Field]:
    """Returns the fields with a stored run's own names for keys, flags of boxes and pixels."""
    stored = hints.stored_schema.fields if hints.stored_schema else {}
    pinnable = [*BOX_FLAGS, IMAGE] if IMAGE in fields and fields[IMAGE].raw else BOX_FLAGS
    pinned = {name: stored[name] for name in pinnable if name in stored and name in fields}
    if IMAGE in pinned and pinned[IMAGE] != fields[IMAGE]:
        say(f"The run goes on reading pixels as {pinned[IMAGE]}, and not as {fields[IMAGE]}.")
    own_names = {name for name, field in stored.items() if name == field.key} - fields.keys()
    return {name: field for name, field in fields.items() if field.key not in own_names} | pinned


def _name_mask_classes(
    field: Field, indexes: Mapping[str, Index], mapping: RecordFields, metadata_files: Sequence[str]
) -> MaskPalette | None:
    """Names the class indexes of encoded masks, if the user or a file gives names."""

    def sample_masks() -> Iterator[np.ndarray]:
        for path in list(indexes)[:: 1 + len(indexes) // _MAX_SAMPLE_MASKS]:
            records = framing.scan(path, indexes[path].compression)
            for record in itertools.islice(records, 1 + _MAX_SAMPLE_MASKS // len(indexes)):
                with contextlib.suppress(BadExample, LookupError):  # It is reported when used.
                    values, _ = examples.deserialize(record.payload)
                    yield np.asarray(image_files.load_image(values[field.key][0]))

    names = mapping.classes or class_files.read_names_by_index(metadata_files, sample_masks())
    return MaskPalette(tuple(map(str, names))) if names else None


def _explain_other_box_keys(source: TFRecordSource, hints: Hints) -> None:
    """Names the keys of boxes that are not read, and refuses one that says more than the others."""
    fields = source.schema.fields
    if BOX_LABEL not in fields:
        return
    used = {field.key for name, field in fields.items() if name != field.key}
    used.add(schemas.text_key(fields))
    keys = {key for shard in source.shards for key in shard.index.shapes} - used
    unread = sorted(key for key in keys if key.startswith(box_cleaning.PER_BOX_PREFIX))
    if unread:
        say(f"{source.shards[0].path}: boxes are read without {abridged(unread)}.")
    if fields[BOX_LABEL].dtype == "string":  # The names stand in for the numbers.
        unread = [key for key in unread if not key.endswith("/label")]
    meaningful = list(filter(_MEANINGFUL_BOX_KEY.search, unread))
    for index, record in itertools.islice(
        source.records(), _MAX_RECORDS_COMPARED if meaningful else 0
    ):
        values, _ = examples.deserialize(record.payload)
        for key in meaningful:
            items = list(values.get(key, ()))
            # Some writers store a key twice, as class/label and bbox/label.
            twins = [list(values.get(x, ())) for x in used if key.endswith(os.path.basename(x))]
            if set(items) - {1 if "weight" in key else 0} and items not in twins:
                hints.refuse_unless_settled(
                    f"{source.where(index)}: '{key}' is {items[:8]}, and it is not read",
                    "If it marks boxes that do not count, store it as image/object/is_crowd",
                    "tfrecords",
                )
                return


def _shard_of_known_labels(
    path: str, index: Index, names: class_names.NameByLabel, faults: Faults
) -> Shard:
    """Returns the shard without the records whose label is not a class. Each is a fault."""
    unknown = [place for place, label in enumerate(index.stored_labels) if label not in names]
    if not unknown:
        return Shard(path, index)
    classes = f"the {len(names)} classes run from {min(names)!r} to {max(names)!r}"
    if not index.has_labels:  # The labels are those of boxes, and no record is known for them.
        label = index.stored_labels[unknown[0]]
        raise UserError(f"{path} has the label {label!r}, but {classes}. Correct the class list.")
    entries = index.entries_at()
    is_bad = np.isin(entries["label"], unknown)
    for entry in entries[is_bad]:
        label = index.stored_labels[entry["label"]]
        faults.add(f"{path}, record {entry['number']}", f"its label is {label!r}, but {classes}")
    return Shard(path, index.without(is_bad))


def _extra_fields(
    fields: Mapping[str, Field], shards: Sequence[Shard], *, drops_boxes: bool
) -> dict[str, Field]:
    """Returns a field for every other key: of fixed size if all records agree, or else a list."""
    shapes_by_shard = [shard.index.shapes for shard in shards if shard.index.shapes]
    if not shapes_by_shard:
        return {}
    # The first shard is merged with itself too, which sorts the keys even if it is the only one.
    shapes = functools.reduce(merge_shapes, shapes_by_shard, shapes_by_shard[0])
    taken = {field.key for field in fields.values()} | fields.keys() | {ID}
    extra_fields = {}
    for key, (dtype, count) in shapes.items():
        if not dtype:
            say(f"{shards[0].path}: '{key}' is not read, since its type differs between records.")
        if not dtype or key in taken:
            continue
        shape: tuple[int | None, ...] = () if count == 1 else (count or None,)
        if drops_boxes and key.startswith(box_cleaning.PER_BOX_PREFIX):
            shape = (None,)  # The counts differ once boxes have been dropped.
        extra_fields[key] = Field(dtype, shape, key)
    return extra_fields
