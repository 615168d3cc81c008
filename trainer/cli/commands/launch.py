"""Run a command as several worker processes on this machine.

Example:
  lockstep launch --workers=2 -- train --gin_file=arrays.gin --data=arrays --model_dir=run
"""

from data_io.base.errors import UserError
from trainer.cli.commands import shared
from trainer.cluster import launcher

ARGUMENTS = "-- train ..."


def define_flags(values: shared.Values) -> None:
    shared.number(values, "workers", "How many.", 2)
    shared.number(
        values, "max_restarts", "How often to start again after a worker is killed.", 3, least=0
    )


def run(values: shared.Values, *command: str) -> int:
    if not command or command[0] not in ("train", "evaluate"):
        raise UserError(
            "Give a train or evaluate command after `--`. See `lockstep launch --help`."
        )
    return launcher.launch(command, values.workers, values.max_restarts)
