"""Train and evaluate. Run it again to resume.

Example:
  lockstep train --gin_file=classify_small.gin --data=photos --model_dir=run
"""

import dataclasses
import re
import time

from absl.flags import FlagValues

from data_io.base.errors import UserError
from trainer.cli import define, from_flags
from trainer.cli.commands import launched_at


def define_flags(flags: FlagValues) -> None:
    define.config_flags(flags)
    define.string(flags, "data", define.DATA_HELP)
    define.string(flags, "model_dir", "The folder in which the run is kept.", required=True)
    define.repeated(
        flags,
        "eval_data",
        "Validate on this data, as PATH or NAME=PATH, and not on a split of --data.",
    )
    define.comma_list(flags, "train_splits", "The splits to train on, as in train,validation.")
    define.repeated(
        flags, "mix", "More data to train on, with its fraction of the examples, as in PATH:0.3."
    )
    define.holdout_flag(flags)
    define.switch(
        flags, "score_trained_examples", "Also score validation examples that are trained on."
    )
    define.group_flag(flags)
    define.skipping_flags(flags)
    define.layout_flags(flags)
    define.hardware_flags(flags)
    define.string(flags, "data_service", "Preprocess on the tf.data service at HOST:PORT.")
    define.string(flags, "profile", "Capture a profiler trace of these steps, as in 100:120.")
    define.trust_flag(flags)


def run(flags: FlagValues) -> None:
    started_at = launched_at.get(time.monotonic())  # Importing TensorFlow is a part of starting.
    profile_steps = _parse_profile(flags.profile) if flags.profile else None
    if flags.holdout and flags.eval_data:
        from_flags.refuse_unused(flags, ["holdout"], "with --eval_data")

    from trainer.cli.config import asks_for_bitwise, parse
    from trainer.cluster import service
    from trainer.cluster.strategy import connect
    from trainer.engine import determinism
    from trainer.jobs.train import training

    if asks_for_bitwise(flags.gin_file, flags.gin_bindings):
        determinism.fix_thread_count()  # Connecting starts the threads.
    hardware = from_flags.connect_hardware(flags)
    with connect(hardware).watching_peers():  # A worker may fail on its own gin file or task.
        config = parse(
            flags.gin_file, flags.gin_bindings, flags.task, flags.model_dir, is_trusted=flags.trust
        )
        settings = from_flags.settings(flags, config)
        task = config.task()
        hooks = config.hooks()
        if profile_steps:
            settings = dataclasses.replace(settings, profile_steps=profile_steps)
        if flags.data_service:
            address = service.checked_url(flags.data_service)
            input_options = dataclasses.replace(settings.input, service=address)
            settings = dataclasses.replace(settings, input=input_options)
    training.train(
        task,
        flags.data,
        flags.model_dir,
        settings,
        eval_data=from_flags.eval_data(flags),
        hardware=hardware,
        hooks=hooks,
        configuration=dataclasses.replace(config, started_at=started_at),
    )


def _parse_profile(text: str) -> tuple[int, int]:
    """Returns the first and the last step of --profile."""
    match = re.fullmatch(r"(?P<first>[1-9]\d*)[:,-](?P<last>\d+)", text)
    if not match or int(match["first"]) > int(match["last"]):
        raise UserError(f"--profile is '{text}'. Give the first and last step, as in 100:120.")
    return int(match["first"]), int(match["last"])
