"""The `lockstep` command. It turns flags and gin files into the arguments of `trainer.jobs`."""
