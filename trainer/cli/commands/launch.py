"""Run a command as several worker processes on this machine.

Example:
  lockstep launch --workers=2 -- train --gin_file=arrays.gin --data=arrays --model_dir=run
"""

from absl.flags import FlagValues

from data_io.base.errors import UserError
from trainer.cli import define
from trainer.cluster import launcher

ARGUMENTS = "-- train ..."


def define_flags(flags: FlagValues) -> None:
    define.integer(flags, "workers", "How many worker processes to start.", default=2)
    define.integer(
        flags,
        "max_restarts",
        "How many times to start again after a worker is killed.",
        default=3,
        minimum=0,
    )


def run(flags: FlagValues, *command: str) -> int:
    if not command or command[0] not in ("train", "evaluate", "predict", "pack"):
        raise UserError(
            "Give a train, evaluate, predict or pack command after `--`. See `lockstep launch "
            "--help`."
        )
    return launcher.launch(command, flags.workers, flags.max_restarts)
