"""A split as the packer sees it, whatever it comes from, and how a `Source` becomes one.

`listings` does the same for loose images.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from data_io.base.errors import BadExample, Faults
from data_io.base.optional import with_defaults
from data_io.formats import boxes
from data_io.formats.segmentation import masks
from data_io.images import image_files
from data_io.packing.workers import Job, convert_all
from data_io.schema import IMAGE, MASK, Schema
from data_io.sources import digests, protocols
from data_io.sources.source import Source
from data_io.sources.tfrecord import packed
from data_io.sources.tfrecord.examples import Values
from data_io.sources.tfrecord.indexing import ORIGINAL_DIGEST
from data_io.splitting.inputs import HoldoutInputs


class ImageOptions(NamedTuple):
    """How to store images. By default they are left as they are, where that is possible."""

    max_side: int | None = None
    decoded: bool = False


class ConvertedRecord(NamedTuple):
    """One example, ready to be written."""

    payload: bytes
    values: Values  # What the payload holds, and the digest of the original image.
    note_counts: Sequence[int] = (0,) * len(boxes.NOTES)  # How often each of those notes applies.
    perceptual_hash: Sequence[int] = ()


@dataclasses.dataclass(frozen=True)
class SplitToPack:
    """One split of any kind of input.

    Attributes:
        schema: What its records will hold.
        size: The number of its examples, bad ones included.
        example_bytes: Returns roughly what an example takes.
        fingerprint: Returns a hash that changes with the examples.
        records: From sorted indexes to (index, record) for each of them that is not bad.
        groups: Each example's group, if there are groups.
        holdout_inputs: Returns what a holdout is chosen from, which may take reading them all. None
            if nothing may be held out.
    """

    schema: Schema
    size: int
    example_bytes: Callable[[], float]
    fingerprint: Callable[[], str]
    records: Callable[[np.ndarray], Iterator[tuple[int, ConvertedRecord]]]
    groups: np.ndarray | None = None
    holdout_inputs: Callable[[], HoldoutInputs] | None = None


def make_record(values: Values, original_digest: int) -> ConvertedRecord:
    """Serialises an example, and notes for the index the digest that its image had at first."""
    payload, _ = packed.to_record(values)
    return ConvertedRecord(payload, {**values, ORIGINAL_DIGEST: [original_digest]})


def split_from_source(source: Source, image_options: ImageOptions, faults: Faults) -> SplitToPack:
    """Prepares to pack a source. `faults` is told of each bad example as the records are made."""
    source.check()
    packable = with_defaults(source, protocols.Packable)
    schema = protocols.stored_schema(source)
    has_image = digests.has_image(schema.fields)
    is_listable = not protocols.unlisted_parts(source)
    source_digests = functools.cache(source.digests)

    def convert(stored: tuple[Values | BadExample, int]) -> ConvertedRecord:
        values, original_digest = stored
        if isinstance(values, BadExample):
            raise values
        return make_record(_store_images(values, schema, image_options), original_digest)

    def jobs(indexes: np.ndarray) -> Iterator[Job]:
        size = int(source.example_bytes)
        for index, values in packable.stored(indexes):
            original_digest = 0
            if has_image and is_listable:
                original_digest = int(source_digests()[index])
            elif has_image and not isinstance(values, BadExample):
                original_digest = digests.digest_bytes(values[schema.fields[IMAGE].key][0])
            yield Job(
                index, functools.partial(source.where, index), size, (values, original_digest)
            )

    def holdout_inputs() -> HoldoutInputs:
        protocols.require_listable(source)
        if not packable.needs_packing:
            return HoldoutInputs(source_digests(), source.labels(), {}, source)
        if has_image:
            return HoldoutInputs(source_digests(), source.labels(), {})
        # TensorFlow cannot read this source, so the digests are of the records as they are stored.
        contents = (repr(values).encode() for _, values in packable.stored())
        stored_digests = np.fromiter(map(digests.digest_bytes, contents), np.uint64)
        return HoldoutInputs(stored_digests, source.labels(), {})

    return SplitToPack(
        schema=schema,
        size=len(source),
        example_bytes=lambda: source.example_bytes,
        fingerprint=source.fingerprint,
        groups=protocols.group_numbers(source),
        holdout_inputs=holdout_inputs,
        records=lambda indexes: convert_all(convert, jobs(indexes), faults),
    )


def _store_images(values: Values, schema: Schema, options: ImageOptions) -> Values:
    """Returns a record's values with its images, and any mask, as `options` ask to store them."""
    replaced = {}
    if digests.has_image(schema.fields):
        key = schema.fields[IMAGE].key
        image_files.require_one_picture(values[key][0])
        image = image_files.to_stored_image(
            values[key][0], options.max_side, options.decoded, schema.pixel_range
        )
        replaced[key] = [image.content]
        if schema.legend or (options.max_side and MASK in schema.fields):
            mask_key = schema.fields[MASK].key
            replaced[mask_key] = [
                masks.encode_mask(image_files.load_image(values[mask_key][0]), image.content)
            ]
    for field in schema.fields.values():
        if field.kind == "image" and values[field.key][0]:  # A table's cell may be empty.
            image = image_files.to_stored_image(
                values[field.key][0], options.max_side, options.decoded
            )
            replaced[field.key] = [image.content]
    return {**values, **replaced}
