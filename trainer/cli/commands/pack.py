"""Turn images, annotations, arrays or TFRecords into indexed TFRecord shards.

Example:
  lockstep pack --input=photos --output=packed --max_side=320
"""

import os

from data_io.base.errors import UserError
from trainer.cli.commands import shared


def define_flags(values: shared.Values) -> None:
    shared.text(values, "input", shared.DATA_HELP, required=True)
    shared.text(values, "output", "A new or empty folder.", required=True)
    shared.number(values, "max_side", "Shrink images whose longer side is over this many pixels.")
    shared.switch(values, "decoded", "Store pixels uncompressed: far larger, and faster to read.")
    shared.define_holdout(values)
    shared.define_group(values)
    shared.define_skipping(values)
    shared.define_layout(values)
    shared.define_mapping(values)


def run(values: shared.Values) -> None:
    from data_io import dataset, discover
    from data_io.packing import pack
    from data_io.sources import groups
    from data_io.sources.tfrecord import packed
    from data_io.storage import files, ownership

    options, output = shared.data_options(values), files.absolute(values.output)
    ownership.require_writable(output)
    packed.require_free(output)
    inside = os.path.join(ownership.resolved(output), "")
    if os.path.join(ownership.resolved(values.input), "").startswith(inside):
        raise UserError(f"--input is within {output}. Choose another --output.")
    faults = options.faults()
    found = discover.discover(values.input, options.fields, faults, options.hints())
    if isinstance(found, dict):
        found = groups.marked(found, options.hints())
    with files.locked(output, f"Another process is packing into {output}. Wait for it."):
        pack.pack(
            found,
            output,
            pack.PackOptions(values.max_side, values.decoded, options.holdout),
            faults,
        )
    dataset.report_skipped(faults)
    for name, source in packed.open_packed(output)[0].items():
        size = len(source) * source.example_bytes / 1e6
        print(f"{name}: {len(source):,} examples, {size:,.1f} MB in {len(source.shards)} shard(s)")
