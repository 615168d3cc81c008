"""Turning a `Listing` of loose images, with their labels, boxes or masks, into records."""

import collections
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from data_io.base import json_values
from data_io.base.console import say
from data_io.base.errors import BadExample, Faults, UserError
from data_io.formats import boxes
from data_io.formats.listing import Box, Item, Listing
from data_io.formats.segmentation import masks
from data_io.hints import PixelRange
from data_io.images import depth, image_files
from data_io.images.perceptual_hash import WORDS
from data_io.packing.conversion import ConvertedRecord, ImageOptions, SplitToPack, make_record
from data_io.packing.workers import Job, convert_all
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
from data_io.sources import digests, groups, protocols, subsets
from data_io.sources.tfrecord import schemas
from data_io.sources.tfrecord.examples import Values
from data_io.splitting import near_duplicates
from data_io.splitting.inputs import HoldoutInputs
from data_io.storage import files

_ITEMS_MEASURED = 1000
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def in_packing_order(listing: Listing) -> dict[str, list[Item]]:
    """Returns each split's items, shuffled in a way that depends on their names alone."""
    items_by_split = collections.defaultdict(list)
    for item in sorted(listing.items, key=lambda item: (item.split, item.name)):
        items_by_split[item.split].append(item)
    return {
        split: [items[index] for index in subsets.shuffled_indexes(len(items), len(items))]
        for split, items in items_by_split.items()
    }


def digest_of_stamps(items: Sequence[Item]) -> str:
    """Returns a hash that changes with any item's labels, or the size or the time of its files."""
    item_digests = []
    for item in items:
        mask_stamp = isinstance(item.mask, str) and _stamp_if_present(item.mask)
        item_digests.append(
            json_values.json_digest([item, _stamp_if_present(item.path), mask_stamp])
        )
    return json_values.json_digest(item_digests)


def _stamp_if_present(path: str) -> object:
    return files.exists(path) and files.stamp(path)


def split_from_listing(
    listing: Listing,
    items: Sequence[Item],
    pixel_range: PixelRange | None,
    image_options: ImageOptions,
    faults: Faults,
) -> SplitToPack:
    """Prepares to pack `items`, one split of a listing, in order. `faults` is told of bad ones."""
    converter = _ItemConverter(listing, pixel_range, image_options)

    def records(indexes: np.ndarray) -> Iterator[tuple[int, ConvertedRecord]]:
        jobs = (_job_for(index, items[index]) for index in indexes)
        covers_all_data = len(indexes) >= len(listing.items)
        return convert_all(converter.convert, jobs, faults, covers_all_data=covers_all_data)

    def holdout_inputs() -> HoldoutInputs:
        labels = None
        if LABEL in converter.schema.fields:
            labels = np.array([converter.label_by_name[item.label or ""] for item in items])
        hashes = _from_files(items, near_duplicates.hash_image_file, (WORDS,))
        return HoldoutInputs(file_digests(items), labels, metadata(listing, items, hashes))

    def example_bytes() -> float:
        return float(np.mean([_job_for(0, item).size for item in items[:_ITEMS_MEASURED]]))

    group_numbers = None
    if listing.has_groups:
        group_numbers = groups.number_groups(item.group or "" for item in items)
    return SplitToPack(
        schema=converter.schema,
        size=len(items),
        example_bytes=example_bytes,
        fingerprint=lambda: json_values.json_digest([digest_of_stamps(items), repr(listing.hints)]),
        groups=group_numbers,
        holdout_inputs=holdout_inputs,
        records=records,
    )


class _ItemConverter:
    """Makes the record for each image of a listing."""

    def __init__(
        self, listing: Listing, pixel_range: PixelRange | None, image_options: ImageOptions
    ) -> None:
        self._listing = listing
        self._image_options = image_options
        first_label = 1 if listing.has_boxes else 0  # As the Object Detection API and TF-slim do.
        self.label_by_name = {
            name: label for label, name in enumerate(listing.classes, first_label)
        }
        self.schema = Schema(
            fields=_record_fields(listing),
            classes=tuple(self.label_by_name),
            stored_labels=tuple(self.label_by_name.values()),
            pixel_range=pixel_range,
            legend=listing.mask_palette,
        )

    def convert(self, item: Item) -> ConvertedRecord:
        """Reads one image, and returns its record, or raises BadExample."""
        listing = self._listing
        fields = self.schema.fields
        original = image_files.read_image_file(item.path)
        image = self._store_image(original)
        if listing.hints.checks_all_pixels:
            image_files.require_one_picture(original)
        values: dict[str, Any] = {
            fields[IMAGE].key: [image.content],
            fields[ID].key: [item.name.encode()],
        }
        if listing.mask_palette:
            mask = masks.make_class_mask(
                item, image, listing.mask_palette, listing.hints.checks_all_pixels
            )
            values[fields[MASK].key] = [masks.encode_mask(mask, image.content)]
        if listing.has_groups:
            values[fields[GROUP].key] = [(item.group or "").encode()]
        note_counts: collections.Counter[str] = collections.Counter()
        if listing.has_boxes:
            kept_boxes, note_counts = boxes.in_upright_fractions(
                item, image, listing.in_fractions, listing.hints
            )
            values |= _box_values(kept_boxes, self.label_by_name)
        elif item.label is not None:
            values[fields[LABEL].key] = [self.label_by_name[item.label]]
            values[schemas.LABEL_TEXT_KEY] = [item.label.encode()]
        record = make_record(values, digests.digest_bytes(original))
        return record._replace(
            note_counts=[note_counts[note] for note in boxes.NOTES],
            perceptual_hash=image.perceptual_hash,
        )

    def _store_image(self, original: bytes) -> image_files.StoredImage:
        hints = self._listing.hints
        pixel_range = self.schema.pixel_range
        if pixel_range and hints.is_other_data:
            depth.require_within(original, pixel_range)
        max_side, decoded = self._image_options
        image = image_files.to_stored_image(original, max_side, decoded, pixel_range)
        if image.became_black and pixel_range and not hints.pixel_range:
            raise BadExample(
                f"it becomes all black, since other images have "
                f"{depth.describe_range(pixel_range)}. "
                "DataOptions.pixel_range sets another range"
            )
        return image


def _record_fields(listing: Listing) -> dict[str, Field]:
    fields = {IMAGE: Field("string", (), schemas.IMAGE_KEYS[0])}
    if listing.has_boxes:
        fields |= schemas.BOX_FIELDS
    elif listing.classes or not listing.mask_palette:  # Images with masks need have no class.
        fields[LABEL] = Field("int64", (), schemas.LABEL_KEYS[0])
    fields[ID] = Field("string", (), schemas.ID_KEYS[0])
    if listing.mask_palette:
        fields[MASK] = Field("string", (), schemas.MASK_KEY)
    if listing.has_groups:
        fields[GROUP] = Field("string", (), f"{groups.RECORD_KEY_PREFIX}{listing.hints.group}")
    return fields


def _box_values(kept_boxes: Sequence[Box], label_by_name: Mapping[str, int]) -> Values:
    crowd, difficult = BOX_FLAGS
    values_by_field: dict[str, list[Any]] = {
        edge: [box.edges[place] for box in kept_boxes] for place, edge in enumerate(BOX_EDGES)
    }
    values_by_field[BOX_LABEL] = [label_by_name[box.label] for box in kept_boxes]
    values_by_field[crowd] = [int(box.crowd) for box in kept_boxes]
    values_by_field[difficult] = [int(box.difficult) for box in kept_boxes]
    values = {schemas.BOX_FIELDS[name].key: items for name, items in values_by_field.items()}
    values[schemas.BOX_TEXT_KEY] = [box.label.encode() for box in kept_boxes]
    return values


def say_box_notes(counts: Iterable[int]) -> None:
    """Prints what was done to boxes, from a count for each of `boxes.NOTES`."""
    for note, count in zip(boxes.NOTES, counts, strict=True):
        if count:
            say(f"{count:,} {note}.")


def pixel_extremes(items: Iterable[Item]) -> np.ndarray:
    """Returns the least and the greatest value of each image of over 8 bits, one after another."""
    extremes = []
    for item in items:
        if item.path.lower().endswith((".jpg", ".jpeg")):
            continue
        with contextlib.suppress(OSError, BadExample):  # Converting the image reports the fault.
            if depth.may_have_high_depth(files.read_range(item.path, 0, depth.HEADER_BYTES)):
                extremes += depth.extremes(image_files.read_image_file(item.path))
    return np.array(extremes, np.int64)


def choose_pixel_range(listing: Listing, extremes: np.ndarray) -> PixelRange | None:
    """Returns the range from which to scale images of over 8 bits, given their `pixel_extremes`.

    Raises:
        UserError: If the user has set no range, and a few bright images would darken the rest.
    """
    if len(extremes) and not listing.hints.pixel_range:
        usual_range = depth.typical_range(extremes)
        if usual_range:
            highest = extremes.max()
            brightest = next(item for item in listing.items if highest in pixel_extremes([item]))
            raise UserError(
                f"{brightest.path} has the value {highest:,}, and most images have "
                f"{depth.describe_range(usual_range)}, so they would be nearly black. "
                "To clip what lies "
                f"beyond, set DataOptions.pixel_range = {usual_range}."
            )
    pixel_range = depth.choose_range(extremes.tolist(), listing.hints)
    if pixel_range:
        say(
            f"{len(extremes) // 2:,} images have over 8 bits. "
            f"Their {depth.describe_range(pixel_range)} "
            "become 0 to 255."
        )
    return pixel_range


def metadata(listing: Listing, items: Sequence[Item], hashes: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the items' perceptual hashes and unused columns, as `protocols.metadata` does."""
    columns = {protocols.IMAGE_HASHES: hashes}
    for title, cells in listing.unused_columns.items():
        texts = [cells.get(item.name, "") for item in items]
        if all(not text or _ISO_DATE.match(text) for text in cells.values()):
            dates = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
            columns[title] = (dates - pd.Timestamp(0, tz="UTC")).total_seconds().to_numpy()
        else:
            columns[title] = np.array([text.encode() for text in texts], object)
    return columns


def file_digests(items: Sequence[Item]) -> np.ndarray:
    """Returns the digest of each image's file, or 0 if it cannot be read."""
    return _from_files(items, digests.digest_bytes, ())


def _from_files(
    items: Sequence[Item], hash_content: Callable[[bytes], Any], shape: tuple[int, ...]
) -> np.ndarray:
    def hash_file(item: Item) -> Any:
        return hash_content(image_files.read_image_file(item.path))

    result = np.zeros((len(items), *shape), np.uint64)
    jobs = (_job_for(index, item) for index, item in enumerate(items))
    ignored_faults = Faults(skip=True)  # Converting the image reports the fault.
    for index, value in convert_all(hash_file, jobs, ignored_faults):
        result[index] = value
    return result


def _job_for(index: int, item: Item) -> Job:
    try:
        _, size, _ = files.stamp(item.path)
    except OSError:  # Reading the file reports the fault.
        size = 0
    return Job(index, lambda: item.path, size, item)
