"""Ways for a run to end early that are not the user's mistake, and how to look into one."""

import shlex

from data_io.base.errors import RunFailed


class Diverged(RunFailed):
    """The run's numbers are no longer finite, so its state is not worth saving."""


class Stopped(BaseException):
    """A signal stopped the run, after it saved. Like KeyboardInterrupt, it is no Exception."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by signal {signal_number} after saving")
        self.exit_status = 128 + signal_number


def replay_advice(model_dir: str, step: int) -> str:
    """The sentence that ends a message about one step."""
    return f"To see why: lockstep replay --model_dir={shlex.quote(model_dir)} --step={step}"
