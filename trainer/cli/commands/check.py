"""Rehearse a job on this machine, before renting hardware for it.

Example:
  lockstep check --gin_file=classify_small.gin --data=photos --gpus=2 --tpu_type=v5e
"""

import dataclasses
import json
import textwrap
from typing import TYPE_CHECKING

from absl.flags import FlagValues

from data_io.base.errors import UserError
from trainer.cli import define, from_flags

if TYPE_CHECKING:
    from trainer.jobs.check.checks import Check

_STATUS_WORDS = {True: "ok", False: "FAILED", None: "n/a"}


def define_flags(flags: FlagValues) -> None:
    define.config_flags(flags)
    define.string(flags, "data", define.DATA_HELP)
    define.repeated(flags, "eval_data", "What the job validates on, as for `train`.")
    define.string(flags, "tpu", "As for `train`. It is not used, but the job must then suit a TPU.")
    define.string(flags, "tpu_type", "Also compile the step for this TPU. Only v5e is supported.")
    define.integer(flags, "gpus", "Also rehearse the job as this many GPUs would run it.")
    define.switch(flags, "json", "Print JSON.")
    define.holdout_flag(flags)
    define.skipping_flags(flags)
    define.layout_flags(flags)
    define.group_flag(flags)


def run(flags: FlagValues) -> None:
    from trainer.jobs.check.checks import check, prepare_devices

    def print_result(name: str, result: "Check") -> None:
        if not flags.json:
            label = f"{_STATUS_WORDS[result.ok]:<9}{name:<14}"
            text = textwrap.fill(label + result.detail, width=100, subsequent_indent=" " * 23)
            print(text, flush=True)

    prepare_devices(flags.gpus)  # This must come before the user's modules can run an op.
    config = from_flags.parse_config(flags)
    settings = from_flags.settings(flags, config)
    report = check(
        config.task,
        flags.data,
        settings,
        eval_data=from_flags.eval_data(flags),
        tpu=bool(flags.tpu),
        tpu_type=flags.tpu_type,
        gpus=flags.gpus,
        on_check=print_result,
    )
    if flags.json:
        print(json.dumps({"ok": report.ok, **dataclasses.asdict(report)}))
    if failed := [name for name, result in report.checks.items() if result.ok is False]:
        raise UserError(f"These checks failed: {', '.join(failed)}.")
