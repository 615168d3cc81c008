"""Turn images, annotations, arrays or TFRecords into indexed TFRecord shards.

Example:
  lockstep pack --input=photos --output=packed --max_side=320
"""

import os

from absl.flags import FlagValues

from data_io.base.errors import UserError
from trainer.cli import define, from_flags


def define_flags(flags: FlagValues) -> None:
    define.string(flags, "input", define.DATA_HELP, required=True)
    define.string(
        flags, "output", "The folder to write, which must be new or empty.", required=True
    )
    define.integer(flags, "max_side", "Shrink images whose longer side is over this many pixels.")
    define.switch(flags, "decoded", "Store pixels uncompressed: far larger, but faster to read.")
    define.holdout_flag(flags)
    define.group_flag(flags)
    define.skipping_flags(flags)
    define.layout_flags(flags)
    define.record_fields_flag(flags)


def run(flags: FlagValues) -> None:
    from data_io import dataset, discover
    from data_io.packing import pack
    from data_io.sources import groups
    from data_io.sources.tfrecord import packed
    from data_io.storage import files
    from trainer.cluster import strategy, workers

    options = from_flags.data_options(flags)
    output = files.absolute(flags.output)
    _require_usable_output(output, flags.input)
    faults = options.faults()
    pack_options = pack.PackOptions(
        flags.max_side, flags.decoded, options.holdout, holdout_by=options.holdout_by
    )
    cluster = strategy.connect(strategy.Hardware(cpu_replicas=1))
    with cluster.watching_peers():
        with workers.sharing_data_work(cluster):
            data = discover.discover(flags.input, options.fields, faults, options.hints())
            if isinstance(data, dict):  # It is a source for each split, and not loose images.
                data = groups.attach_groups(data, options.hints())
            planned = pack.plan_packing(data, pack_options, faults)
        if len(set(workers.from_all(cluster, planned.digest))) > 1:
            raise UserError(
                f"The workers differ in their flags, or in the files of {flags.input}. Give all "
                "the same command, and one copy of the data."
            )
        refusal = f"Another process is packing into {output}. Wait for it."
        with workers.locking(cluster, output, refusal), workers.sharing_data_work(cluster):
            pack.write(planned, output, faults)
    cluster.wait_before_exit()
    if not cluster.is_chief:
        return

    dataset.report_skipped(faults)
    for name, source in packed.open_packed(output)[0].items():
        size = len(source) * source.example_bytes / 1e6
        print(f"{name}: {len(source):,} examples, {size:,.1f} MB in {len(source.shards)} shard(s)")


def _require_usable_output(output: str, input_path: str) -> None:
    from data_io.sources.tfrecord import packed
    from data_io.storage import ownership

    ownership.require_writable(output)
    packed.require_free(output)
    # With a slash at the end of each, `photos_2` does not seem to lie within `photos`.
    output_prefix = os.path.join(ownership.resolved(output), "")
    if os.path.join(ownership.resolved(input_path), "").startswith(output_prefix):
        raise UserError(f"--input is within {output}. Choose another --output.")
