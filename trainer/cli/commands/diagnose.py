"""Find whether the input or the model limits a run's speed, and what would help most.

Example:
  lockstep diagnose --gin_file=classify_resnet50.gin --data=packed --target=5000
"""

import json

from absl.flags import FlagValues

from trainer.cli import define, from_flags


def define_flags(flags: FlagValues) -> None:
    define.config_flags(flags)
    define.string(flags, "data", define.DATA_HELP)
    define.integer(flags, "target", "How many examples per second the accelerator will need.")
    define.string(flags, "write_gin", "Write the settings that helped to this gin file.")
    define.integer(flags, "seconds", "How long each measurement takes.", default=3)
    define.switch(flags, "json", "Print JSON.")
    define.skipping_flags(flags)
    define.layout_flags(flags)
    define.group_flag(flags)
    define.hardware_flags(flags)


def run(flags: FlagValues) -> None:
    from data_io.storage import files, ownership
    from trainer.jobs.diagnose import diagnosis, formatting

    hardware = from_flags.connect_hardware(flags)
    config = from_flags.parse_config(flags)
    settings = from_flags.settings(flags, config)
    gin_output = None
    if flags.write_gin:
        gin_output = ownership.reserve_output(
            flags.write_gin,
            "--write_gin",
            lambda path: formatting.is_diagnosis_gin_file(files.read_bytes(path)),
            inputs=config.files,
        )
    result = diagnosis.diagnose(
        config.task(), flags.data, settings, hardware, flags.seconds, flags.target
    )
    if gin_output:
        gin_output.write(formatting.format_gin_file(result).encode())
    print(json.dumps(result) if flags.json else formatting.format_diagnosis(result))
