"""Make a new run that is another as it stood at some step.

The step need have no checkpoint. Continue the new run with `train`, with any settings changed.

Example:
  lockstep branch --model_dir=run --step=120 --output=other_run
"""

from absl.flags import FlagValues

from trainer.cli import define, from_flags


def define_flags(flags: FlagValues) -> None:
    define.string(flags, "model_dir", "The folder of the run to branch from.", required=True)
    define.integer(flags, "step", "The last step that the two runs share.", required=True)
    define.string(flags, "output", "The folder of the new run.", required=True)
    define.string(flags, "data", "The run's data, if it has moved.")
    define.repeated(
        flags, "eval_data", "Its validation data as `train` takes it, if that has moved."
    )
    define.hardware_flags(flags)
    define.trust_flag(flags)


def run(flags: FlagValues) -> None:
    from trainer.cluster.strategy import connect
    from trainer.jobs.rewind import branching
    from trainer.store import record

    folder = record.resolve_model_dir(flags.model_dir)
    from_flags.fix_threads_as_the_run_did(folder)
    hardware = from_flags.connect_hardware(flags)
    config = from_flags.stored_config(flags, folder)
    branching.branch(
        config.task(),
        folder,
        flags.step,
        flags.output,
        data=flags.data,
        eval_data=from_flags.eval_data(flags),
        settings=config.settings(),
        hooks=config.hooks(),
        hardware=hardware,
        configuration=config,
    )
    if connect(hardware).is_chief:
        print(f"{flags.output} is at step {flags.step:,}. Continue it with `lockstep train`.")
