"""Serve preprocessing to trainers, with TensorFlow's tf.data service.

It has no authentication, and runs whatever it is sent: keep it on a trusted network.

Examples:
  lockstep data_service --workers=2       then train with --data_service=127.0.0.1:5050
  lockstep data_service --host=10.0.0.7 --dispatcher=10.0.0.2:5050       on a further machine
"""

from absl.flags import FlagValues

from trainer.cli import define


def define_flags(flags: FlagValues) -> None:
    define.integer(flags, "workers", "How many worker processes to start.", default=1, minimum=0)
    define.integer(
        flags, "port", "The dispatcher's port. 0 picks a free one.", default=5050, minimum=0
    )
    define.string(
        flags, "host", "The address at which other machines reach this one.", default="127.0.0.1"
    )
    define.string(flags, "dispatcher", "Join the dispatcher at HOST:PORT, instead of starting one.")


def run(flags: FlagValues) -> int:
    from trainer.cluster import service

    return service.serve(flags.host, flags.port, flags.workers, flags.dispatcher)
