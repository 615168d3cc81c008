"""Train and evaluate. Run it again to resume.

Example:
  lockstep train --gin_file=classify_small.gin --data=photos --model_dir=run
"""

import dataclasses
import re

from absl import flags

from data_io.base.errors import UserError
from trainer.cli.commands import shared


def define_flags(values: shared.Values) -> None:
    shared.define_config(values)
    shared.text(values, "data", shared.DATA_HELP)
    shared.text(values, "model_dir", "Where the run is kept.", required=True)
    shared.text(values, "eval_data", "Validate on this, instead of on a split of --data.")
    flags.DEFINE_list(
        "train_splits", None, "The splits to train on, as in train,validation.", flag_values=values
    )
    help_text = "Other data to train on, with its share, as in PATH:0.3. May be repeated."
    flags.DEFINE_multi_string("mix", [], help_text, flag_values=values)
    shared.define_holdout(values)
    shared.define_group(values)
    shared.define_skipping(values)
    shared.define_layout(values)
    shared.define_hardware(values)
    shared.text(values, "data_service", "Preprocess on this tf.data service, as HOST:PORT.")
    shared.text(values, "profile", "Capture a profiler trace of these steps, as in 100:120.")


def run(values: shared.Values) -> None:
    steps = re.fullmatch(r"([1-9]\d*)[:,-](\d+)", values.profile or "")
    if values.profile and not (steps and int(steps[1]) <= int(steps[2])):
        raise UserError(
            f"--profile is '{values.profile}'. Give the first and last step, as in 100:120."
        )
    if values.holdout and values.eval_data:
        shared.refuse_unused(values, ["holdout"], "with --eval_data")

    from trainer.cluster import service
    from trainer.cluster.strategy import connect
    from trainer.jobs.train import training

    hardware = shared.hardware(values)
    with connect(hardware).watching_peers():  # A worker may fail on its own gin file or task.
        config = shared.config(values, values.model_dir)
        settings, task, hooks = shared.settings(values, config), config.task(), config.hooks()
        if steps:
            settings = dataclasses.replace(settings, profile_steps=(int(steps[1]), int(steps[2])))
        if values.data_service:
            address = service.reach(values.data_service)
            options = dataclasses.replace(settings.input, service=address)
            settings = dataclasses.replace(settings, input=options)
    training.train(
        task,
        values.data,
        values.model_dir,
        settings,
        eval_data=values.eval_data,
        hardware=hardware,
        hooks=hooks,
        on_start=lambda _: config.mention_unread(),
        configuration=config,
    )
