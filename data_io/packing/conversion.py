"""Turning one split of images, arrays or other people's records into Lockstep's records."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from data_io import images
from data_io.base.console import say
from data_io.base.errors import BadExample, Faults, UserError, none_usable
from data_io.base.parallel import ordered_map
from data_io.formats import boxes
from data_io.formats.listing import Box, Item, Listing
from data_io.formats.segmentation import masks
from data_io.hints import PixelRange
from data_io.images import depth
from data_io.schema import (
    BOX_EDGES,
    BOX_FLAGS,
    BOX_LABEL,
    GROUP,
    ID,
    IMAGE,
    LABEL,
    MASK,
    Field,
    Schema,
)
from data_io.sources import digests, groups, holdout
from data_io.sources.source import Source
from data_io.sources.tfrecord import examples, packed, schemas
from data_io.sources.tfrecord.index import ORIGINAL_DIGEST
from data_io.storage import files

T = TypeVar("T")
R = TypeVar("R")
_ALL_ALIKE = 20  # So many failures before any success point to the format.
_JOB_BYTES = 1 << 20  # Small images go to a thread several at a time.


class Converted(NamedTuple):
    payload: bytes
    values: examples.Values
    notes: Sequence[int] = (0,) * len(boxes.NOTES)  # A count for each.


@dataclasses.dataclass(frozen=True)
class Split:
    """One split of any kind of input, as the packer sees it."""

    schema: Schema
    size: int
    labels: np.ndarray | None
    digests: Callable[[], np.ndarray]
    # (index, record) for sorted indexes. Bad ones are left out.
    records: Callable[[np.ndarray], Iterator[tuple[int, Converted]]]
    groups: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Converter:
    faults: Faults
    max_side: int | None = None
    decoded: bool = False

    def listed(
        self, listing: Listing, items: Sequence[Item], pixel_range: PixelRange | None = None
    ) -> Split:
        first = 1 if listing.has_boxes else 0  # As the Object Detection API and TF-slim count.
        numbers = {name: number for number, name in enumerate(listing.classes, first)}
        fields = {IMAGE: Field("string", (), schemas.IMAGE_KEYS[0])}
        label_field = {LABEL: Field("int64", (), schemas.LABEL_KEYS[0])}
        has_labels = not listing.has_boxes and (bool(numbers) or not listing.legend)
        fields |= schemas.BOX_FIELDS if listing.has_boxes else label_field if has_labels else {}
        fields[ID] = Field("string", (), schemas.ID_KEYS[0])
        if listing.legend:
            fields[MASK] = Field("string", (), schemas.MASK_KEY)
        if listing.has_groups:
            fields[GROUP] = Field("string", (), f"{groups.KEY}{listing.hints.group}")

        def convert(item: Item) -> Converted:
            content = images.read_file(item.path)
            if pixel_range and listing.hints.is_other_data:
                depth.require_within(content, pixel_range)
            image = images.store(content, self.max_side, self.decoded, pixel_range)
            if image.is_lost and pixel_range and not listing.hints.pixel_range:
                raise BadExample(
                    f"it becomes all black, since other images have {depth.in_words(pixel_range)}. "
                    "DataOptions.pixel_range sets another range"
                )
            values: dict[str, Any] = {
                fields[IMAGE].key: [image.content],
                fields[ID].key: [item.name.encode()],
            }
            counts: collections.Counter[str] = collections.Counter()
            if listing.legend:
                mask = masks.of_item(item, image, listing.legend)
                values[fields[MASK].key] = [masks.stored(mask, image.content)]
            if listing.has_groups:
                values[fields[GROUP].key] = [(item.group or "").encode()]
            if listing.has_boxes:
                kept, counts = boxes.in_upright_fractions(
                    item, image, listing.in_fractions, listing.hints
                )
                values |= _box_values(kept, numbers)
            elif item.label is not None:
                values |= {
                    fields[LABEL].key: [numbers[item.label]],
                    schemas.LABEL_TEXT_KEY: [item.label.encode()],
                }
            record = _record(values, digests.of_bytes(content))
            return record._replace(notes=[counts[note] for note in boxes.NOTES])

        def records(indexes: np.ndarray) -> Iterator[tuple[int, Converted]]:
            jobs = ((n, items[n].path, _size_of(items[n].path), items[n]) for n in indexes)
            return _convert_all(convert, jobs, self.faults, len(indexes) < len(listing.items))

        labels = np.array([numbers[x.label or ""] for x in items]) if has_labels else None
        schema = Schema(
            fields, tuple(numbers), tuple(numbers.values()), pixel_range, listing.legend
        )
        together = groups.numbered(x.group or "" for x in items) if listing.has_groups else None
        return Split(schema, len(items), labels, lambda: file_digests(items), records, together)

    def stored(self, source: Source) -> Split:
        source.check()
        schema, originals = source.stored_schema, functools.cache(source.digests)
        image_key = schema.fields[IMAGE].key if digests.has_image(schema.fields) else None
        image_columns = [field.key for field in schema.fields.values() if field.kind == "image"]

        def convert(job: tuple[examples.Values | BadExample, int]) -> Converted:
            values, original = job
            if isinstance(values, BadExample):
                raise values
            if image_key:
                stored = images.store(
                    values[image_key][0], self.max_side, self.decoded, schema.pixel_range
                )
                values = {**values, image_key: [stored.content]}
                if schema.legend:
                    mask = images.load(values[schema.fields[MASK].key][0])
                    values[schema.fields[MASK].key] = [masks.stored(mask, stored.content)]
            for key in image_columns:
                if content := values[key][0]:
                    smaller = images.store(content, self.max_side, self.decoded).content
                    values = {**values, key: [smaller]}
            return _record(values, original)

        def records(indexes: np.ndarray) -> Iterator[tuple[int, Converted]]:
            size = int(source.example_bytes)
            jobs = (
                (n, source.where(n), size, (values, int(originals()[n]) if image_key else 0))
                for n, values in source.stored(indexes)
            )
            return _convert_all(convert, jobs, self.faults)

        def digests_of_all() -> np.ndarray:
            if image_key or not source.needs_packing:
                return originals()
            # TensorFlow cannot read it, so it goes by the records as they are stored.
            payloads = (repr(values).encode() for _, values in source.stored())
            return np.fromiter(map(digests.of_bytes, payloads), np.uint64)

        return Split(
            schema, len(source), source.labels(), digests_of_all, records, source.group_numbers()
        )


def say_notes(counts: Iterable[int]) -> None:
    for note, count in zip(boxes.NOTES, counts, strict=True):
        if count:
            say(f"{count:,} {note}.")


def in_packing_order(listing: Listing) -> dict[str, list[Item]]:
    """Each split's items, shuffled in a way that depends on their names alone."""
    splits = collections.defaultdict(list)
    for item in sorted(listing.items, key=lambda item: (item.split, item.name)):
        splits[item.split].append(item)
    return {
        split: [items[index] for index in holdout.shuffled(len(items), len(items))]
        for split, items in splits.items()
    }


def extremes_of(items: Iterable[Item]) -> np.ndarray:
    """The least and the greatest value of each image that has more than 8 bits."""

    def of_file(path: str) -> list[int]:
        with contextlib.suppress(OSError, BadExample):  # Converting it reports the fault.
            if depth.may_be_deep(files.read_range(path, 0, depth.HEAD_BYTES)):
                return depth.extremes(images.read_file(path))
        return []

    paths = (item.path for item in items if not item.path.lower().endswith((".jpg", ".jpeg")))
    return np.array([value for path in paths for value in of_file(path)], np.int64)


def pixel_range_of(listing: Listing, extremes: np.ndarray) -> PixelRange | None:
    is_free = len(extremes) and not listing.hints.pixel_range
    if is_free and (usual := depth.usual_range(extremes)):
        brightest = next(x for x in listing.items if extremes.max() in extremes_of([x]))
        raise UserError(
            f"{brightest.path} has the value {extremes.max():,}, and most images have "
            f"{depth.in_words(usual)}, so they would be nearly black. To clip what lies beyond, "
            f"set DataOptions.pixel_range = {usual}."
        )
    if rule := depth.rule(extremes.tolist(), listing.hints):
        say(
            f"{len(extremes) // 2:,} images have over 8 bits. Their {depth.in_words(rule)} become "
            "0 to 255."
        )
    return rule


def file_digests(items: Sequence[Item]) -> np.ndarray:
    """A file that cannot be read gets 0. Converting it reports the fault."""
    found = np.zeros(len(items), np.uint64)
    jobs = ((nth, item.path, _size_of(item.path), item.path) for nth, item in enumerate(items))
    read = _convert_all(lambda path: digests.of_bytes(images.read_file(path)), jobs, Faults(True))
    for nth, digest in read:
        found[nth] = digest
    return found


def _record(values: examples.Values, original: int) -> Converted:
    return Converted(packed.to_record(values)[0], {**values, ORIGINAL_DIGEST: [original]})


def _box_values(kept: Sequence[Box], numbers: Mapping[str, int]) -> examples.Values:
    columns: dict[str, list[float] | list[int]] = {
        **{name: [box.edges[nth] for box in kept] for nth, name in enumerate(BOX_EDGES)},
        BOX_LABEL: [numbers[box.label] for box in kept],
        BOX_FLAGS[0]: [int(box.crowd) for box in kept],
        BOX_FLAGS[1]: [int(box.difficult) for box in kept],
    }
    texts = {schemas.BOX_TEXT_KEY: [box.label.encode() for box in kept]}
    return {**{schemas.BOX_FIELDS[name].key: values for name, values in columns.items()}, **texts}


def _size_of(path: str) -> int:
    try:
        return files.stamp(path)[1]
    except OSError:
        return 0  # Reading it reports the fault.


def _convert_all(
    convert: Callable[[T], R],
    jobs: Iterable[tuple[int, str, int, T]],
    faults: Faults,
    is_part: bool = True,
) -> Iterator[tuple[int, R]]:
    """Converts (index, where, bytes, input) jobs on all cores, in order, passing faults on.

    Unless they are only `is_part` of the data, it is no use to skip them if all fail.
    """

    def attempt(index: int, where: str, value: T) -> tuple[int, R] | _Failure:
        try:
            return index, convert(value)
        except BadExample as cause:
            return _Failure(getattr(cause, "where", where), cause)

    def groups() -> Iterator[list[tuple[int, str, T]]]:
        group, size = [], 0
        for index, where, length, value in jobs:
            group.append((index, where, value))
            size += max(length, _JOB_BYTES // 64)
            if size >= _JOB_BYTES:
                yield group
                group, size = [], 0
        yield group

    results = itertools.chain.from_iterable(
        ordered_map(lambda group: [attempt(*job) for job in group], groups())
    )
    first: list[tuple[int, R] | _Failure] = []
    while len(first) < _ALL_ALIKE and (result := next(results, None)):
        first.append(result)
        if not isinstance(result, _Failure):
            break
    failures = [f"{one.where}: {one.cause}" for one in first if isinstance(one, _Failure)]
    if len(failures) == len(first) > is_part * (_ALL_ALIKE - 1) and not faults.skip:
        raise none_usable(failures, "images")
    for result in itertools.chain(first, results):
        if isinstance(result, _Failure):
            faults.add(result.where, result.cause)
        else:
            yield result


@dataclasses.dataclass(frozen=True)
class _Failure:
    where: str
    cause: BadExample
