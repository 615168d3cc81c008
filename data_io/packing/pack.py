"""Turning images, arrays or other people's records into packed data."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from data_io.base.console import progress
from data_io.base.errors import Faults, UserError
from data_io.base.splits import TRAIN, VALIDATION
from data_io.formats.boxes import NOTES
from data_io.formats.listing import Listing
from data_io.packing.conversion import (
    Converted,
    Converter,
    extremes_of,
    in_packing_order,
    pixel_range_of,
    say_notes,
)
from data_io.sources import holdout
from data_io.sources.source import Source
from data_io.sources.tfrecord import packed
from data_io.sources.tfrecord.examples import Values


@dataclasses.dataclass(frozen=True)
class PackOptions:
    max_side: int | None = None
    decoded: bool = False  # Store pixels uncompressed, as BMP.
    holdout: float = holdout.DEFAULT_FRACTION  # For data without a validation split.
    shard_bytes: tuple[int, int] = packed.SHARD_BYTES


def pack(
    data: Mapping[str, Source] | Listing,
    folder: str | os.PathLike[str],
    options: PackOptions,
    faults: Faults,
) -> None:
    """Writes `data` into `folder`."""
    folder = os.fspath(folder)
    converter = Converter(faults, options.max_side, options.decoded)
    if isinstance(data, Listing):
        listed = in_packing_order(data).items()
        scale = pixel_range_of(data, extremes_of(data.items))
        splits = {name: converter.listed(data, items, scale) for name, items in listed}
    else:
        splits = {name: converter.stored(source) for name, source in data.items()}
    jobs = {name: (split, np.arange(split.size)) for name, split in splits.items()}
    if TRAIN in splits and VALIDATION not in splits and options.holdout:
        whole = splits[TRAIN]
        parts = holdout.divide(
            whole.size, options.holdout, whole.labels, whole.digests(), whole.groups
        )
        jobs |= {name: (whole, indexes) for name, indexes in parts.items()}
    notes = np.zeros(len(NOTES), int)

    def counted(made: Iterable[tuple[int, Converted]]) -> Iterator[tuple[bytes, Values]]:
        for _, record in made:
            notes[:] += record.notes
            yield record.payload, record.values

    with packed.packing_into(folder) as manifest:
        for name, (split, indexes) in jobs.items():
            made = progress(split.records(indexes), f"Packing {name}", len(indexes), "examples")
            entry = packed.write_split(
                folder, name, split.schema, counted(made), len(indexes), options.shard_bytes
            )
            if entry["examples"]:
                manifest["splits"][name] = entry
        faults.check_budget(sum(entry["examples"] for entry in manifest["splits"].values()))
        if not manifest["splits"]:
            raise UserError(f"No example is usable. {''.join(faults.found[:1])}")
        manifest["skipped"] = faults.found
    say_notes(notes.tolist())
