"""Find whether input or the model limits a run, and what would help most.

Example:
  lockstep diagnose --gin_file=classify_resnet50.gin --data=packed --target=5000
"""

import json

from trainer.cli.commands import shared


def define_flags(values: shared.Values) -> None:
    shared.define_config(values)
    shared.text(values, "data", shared.DATA_HELP)
    shared.number(values, "target", "Examples a second that an accelerator will need.")
    shared.text(values, "write_gin", "A gin file to write, with the settings that helped.")
    shared.number(values, "seconds", "How long to measure each thing.", 3)
    shared.switch(values, "json", "Print JSON.")
    shared.define_skipping(values)
    shared.define_layout(values)
    shared.define_group(values)
    shared.define_hardware(values)


def run(values: shared.Values) -> None:
    from data_io.storage import files, ownership
    from trainer.jobs.diagnose import diagnosis, wording

    hardware, config = shared.hardware(values), shared.config(values)
    settings = shared.settings(values, config)
    output = values.write_gin and ownership.claim(
        values.write_gin,
        "--write_gin",
        lambda path: wording.is_our_gin(files.read_bytes(path)),
        inputs=config.files,
    )
    found = diagnosis.diagnose(
        config.task(), values.data, settings, hardware, values.seconds, values.target
    )
    if output:
        output.write(wording.as_gin(found).encode())
    print(json.dumps(found) if values.json else wording.readable(found))
