"""Ways for a run to end early that are not the user's mistake."""

from data_io.base.errors import RunFailed


class Diverged(RunFailed):
    """The run's numbers are no longer finite, so its state is not worth saving."""


class Stopped(BaseException):
    """A signal stopped the run, after it saved. Like KeyboardInterrupt, it is no Exception."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by signal {signal_number} after saving")
        self.exit_status = 128 + signal_number
