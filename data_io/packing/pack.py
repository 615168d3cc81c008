"""`lockstep pack`: turning images, arrays or other people's records into packed data."""

import dataclasses
import os
import shlex
from collections.abc import Iterator, Mapping

import numpy as np

from data_io.base.console import progress, say
from data_io.base.errors import Faults, UserError
from data_io.base.splits import TRAIN, VALIDATION
from data_io.formats.boxes import NOTES
from data_io.formats.listing import Listing
from data_io.packing import listings
from data_io.packing.conversion import ImageOptions, SplitToPack, split_from_source
from data_io.sources import groups
from data_io.sources.source import Source
from data_io.sources.tfrecord import packed
from data_io.sources.tfrecord.examples import Values
from data_io.splitting import choosing, plan
from data_io.splitting.columns import is_named_for_groups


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


def pack(
    data: Mapping[str, Source] | Listing,
    folder: str | os.PathLike[str],
    options: PackOptions,
    faults: Faults,
) -> None:
    """Writes a source for each split, or a listing of loose images, as indexed TFRecord shards.

    The folder must be new, empty or half packed. Its manifest lists the examples that were skipped.

    Raises:
        UserError: If the folder is in use, or too many examples are bad.
    """
    folder = os.fspath(folder)
    outputs = _plan_output_splits(_input_splits(data, options, faults), options)
    note_counts = np.zeros(len(NOTES), int)

    def records(
        name: str, split: SplitToPack, indexes: np.ndarray
    ) -> Iterator[tuple[bytes, Values]]:
        converted = progress(split.records(indexes), f"Packing {name}", len(indexes), "examples")
        for _, record in converted:
            note_counts[:] += record.note_counts
            yield record.payload, record.values

    with packed.packing_into(folder) as manifest:
        for name, (split, indexes) in outputs.items():
            split_records = records(name, split, indexes)
            entry = packed.write_split(
                folder, name, split.schema, split_records, len(indexes), options.shard_bytes
            )
            if entry["examples"]:
                manifest["splits"][name] = entry
        faults.check_budget(sum(entry["examples"] for entry in manifest["splits"].values()))
        if not manifest["splits"]:
            raise UserError(f"No example is usable. {''.join(faults.descriptions[:1])}")
        manifest["skipped"] = faults.descriptions
    listings.say_box_notes(note_counts.tolist())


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


def _plan_output_splits(
    splits: Mapping[str, SplitToPack], options: PackOptions
) -> dict[str, tuple[SplitToPack, np.ndarray]]:
    """Returns for each split to write the input that it comes from, and its indexes there."""
    outputs = {name: (split, np.arange(split.size)) for name, split in splits.items()}
    if TRAIN not in splits or VALIDATION in splits or not options.holdout:
        return outputs
    train = splits[TRAIN]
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
