"""`lockstep pack`: turning images, arrays or other people's records into packed data."""

import dataclasses
import itertools
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from data_io.base import job_workers, json_values
from data_io.base.console import say
from data_io.base.errors import Faults, UserError
from data_io.base.splits import TRAIN, VALIDATION
from data_io.formats.boxes import NOTES
from data_io.formats.listing import Listing
from data_io.packing import listings, parts
from data_io.packing.conversion import ImageOptions, SplitToPack, split_from_source
from data_io.sources import groups
from data_io.sources.source import Source
from data_io.sources.tfrecord import packed
from data_io.splitting import choosing, plan
from data_io.splitting.columns import is_named_for_groups
from data_io.storage import cache

_JPEG_BYTES_PER_PIXEL = 0.25
# For each split to write, the input that it comes from, and its indexes there.
_OutputSplits = dict[str, tuple[SplitToPack, parts.Indexes]]


@dataclasses.dataclass(frozen=True)
class PackOptions:
    """How to pack.

    Attributes:
        max_side: Larger images are shrunk until their longer side has this many pixels.
        decoded: Whether to store pixels uncompressed, as BMP.
        holdout: The fraction to make a validation split of, if the data has none.
        shard_bytes: The smallest and the largest that a shard should be.
        holdout_by: As in `DataOptions`.
    """

    max_side: int | None = None
    decoded: bool = False
    holdout: float = choosing.DEFAULT_FRACTION
    shard_bytes: tuple[int, int] = packed.SHARD_BYTES
    holdout_by: str = plan.AUTO


class PackPlan(NamedTuple):
    """What is to be written.

    Attributes:
        parts: Those of each split.
        digest: Changes with the data and the options.
    """

    parts: dict[str, list[parts.Part]]
    digest: str


def pack(
    data: Mapping[str, Source] | Listing,
    folder: str | os.PathLike[str],
    options: PackOptions,
    faults: Faults,
) -> None:
    """Writes a source for each split, or a listing of loose images, as indexed TFRecord shards."""
    write(plan_packing(data, options, faults), os.fspath(folder), faults)


def plan_packing(
    data: Mapping[str, Source] | Listing, options: PackOptions, faults: Faults
) -> PackPlan:
    """Chooses any holdout, which may take reading all of the data, and cuts the work into parts."""
    splits = _input_splits(data, options, faults)
    return plan_for_splits(splits, options, faults, are_loose=isinstance(data, Listing))


def plan_for_splits(
    splits: Mapping[str, SplitToPack], options: PackOptions, faults: Faults, are_loose: bool = False
) -> PackPlan:
    """Like `plan_packing`, for splits of any kind. `are_loose` means image files."""
    outputs = _plan_output_splits(splits, options)
    parts_by_split = {}
    for name, (split, indexes) in outputs.items():
        record_bytes = _expected_record_bytes(split, options) if len(indexes) else 0
        parts_by_split[name] = parts.cut_into_parts(
            name, split, indexes, record_bytes, options.shard_bytes, are_loose
        )
    contents = {
        name: [split.fingerprint(), split.schema.to_json(), len(indexes)]
        for name, (split, indexes) in outputs.items()
    }
    versions = [packed.PACKED_VERSION, cache.READERS_VERSION]
    digest = json_values.json_digest([versions, contents, vars(options), faults.skip])
    return PackPlan(parts_by_split, digest)


def write(planned: PackPlan, folder: str, faults: Faults) -> None:
    """Writes the shards, into a folder that is new, empty or half packed.

    Its manifest lists the examples that were skipped. A job's workers share the work, and what a
    killed job had finished is not done again.

    Raises:
        UserError: If the folder is in use, or too many examples are bad.
    """
    note_counts = np.zeros(len(NOTES), int)

    def pack_parts(chosen: Sequence[parts.Part]) -> list[parts.Receipt]:
        with job_workers.alone():  # A wait within a part would be taken for one of those here.
            return [part.pack(folder, faults) for part in chosen]

    with packed.packing_into(folder, planned.digest) as manifest:
        job_workers.do_own_share(list(itertools.chain(*planned.parts.values())), pack_parts)
        for name, split_parts in planned.parts.items():
            receipts = pack_parts(split_parts)
            for receipt in receipts:
                faults.descriptions += receipt.skipped
                note_counts += receipt.note_counts
            entry = parts.manifest_entry(split_parts, receipts)
            if entry["examples"]:
                manifest["splits"][name] = entry
        faults.check_budget(sum(entry["examples"] for entry in manifest["splits"].values()))
        if not manifest["splits"]:
            raise UserError(f"No example is usable. {''.join(faults.descriptions[:1])}")
        manifest["skipped"] = faults.descriptions
    listings.say_box_notes(note_counts.tolist())


def _expected_record_bytes(split: SplitToPack, options: PackOptions) -> float:
    """A part ends its last shard, so images that shrink a lot need parts with more of them."""
    if options.max_side and not options.decoded:
        return min(split.example_bytes(), _JPEG_BYTES_PER_PIXEL * options.max_side**2)
    return split.example_bytes()


def _input_splits(
    data: Mapping[str, Source] | Listing, options: PackOptions, faults: Faults
) -> dict[str, SplitToPack]:
    image_options = ImageOptions(options.max_side, options.decoded)
    if not isinstance(data, Listing):
        return {
            name: split_from_source(source, image_options, faults) for name, source in data.items()
        }
    items_by_split = listings.in_packing_order(data)
    is_held_out_later = not (options.holdout or data.has_groups or VALIDATION in items_by_split)
    column = next(filter(is_named_for_groups, data.unused_columns), None)
    if column and is_held_out_later and options.holdout_by == plan.AUTO:
        raise UserError(
            f"'{column}' seems to name groups, which a later holdout could not keep together. Pass "
            f"--group={shlex.quote(column)} to pack it too, or --holdout_by=random."
        )
    pixel_range = listings.choose_pixel_range(data, listings.pixel_extremes(data.items))
    return {
        name: listings.split_from_listing(data, items, pixel_range, image_options, faults)
        for name, items in items_by_split.items()
    }


def _plan_output_splits(splits: Mapping[str, SplitToPack], options: PackOptions) -> _OutputSplits:
    outputs: _OutputSplits = {name: (split, range(split.size)) for name, split in splits.items()}
    train = splits.get(TRAIN)
    if not (train and train.holdout_inputs and options.holdout) or VALIDATION in splits:
        return outputs
    inputs = train.holdout_inputs()
    planned = plan.plan_holdout(inputs, options.holdout, options.holdout_by, train.groups)
    held_out = planned.indexes
    if held_out is None:
        held_out = choosing.choose_by_content(inputs.digests, options.holdout, inputs.labels)
    if len(held_out):
        say(f"The validation split is {planned.description}.")
        train = dataclasses.replace(train, schema=groups.with_ids(train.schema, planned.ids))
        outputs[TRAIN] = (train, np.delete(np.arange(train.size), held_out))
        outputs[VALIDATION] = (train, held_out)
    return outputs
