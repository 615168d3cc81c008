"""Waiting for the checkpoints of a run that another process is training."""

import time
from collections.abc import Iterator

from trainer.store.checkpoints import Checkpoint, Checkpoints, DamagedCheckpoint, only_weights
from trainer.store.progress import Progress
from trainer.store.record import RunRecord

_POLL_SECONDS = 1.0


def wait_for_first_checkpoint(folder: str, timeout_seconds: float) -> None:
    """Returns once the run in `folder` has a checkpoint, or the time is up."""
    deadline = time.monotonic() + timeout_seconds
    while not Checkpoints(folder).steps() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def follow_checkpoints(folder: str, timeout_seconds: float) -> Iterator[Checkpoint]:
    """Yields the newest checkpoint whenever there is a new one.

    It ends with the run's last checkpoint, or once none has come for `timeout_seconds`.
    """
    store = Checkpoints(folder)
    last_step = 0
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        newest_step = max(store.steps(), default=0)
        try:
            is_new = newest_step != last_step
            checkpoint = store.read(newest_step, only_weights) if is_new else None
        except DamagedCheckpoint:  # The trainer may have just replaced it. A later one will come.
            checkpoint = None
        if checkpoint is not None:
            yield checkpoint
            last_step = newest_step
            deadline = time.monotonic() + timeout_seconds
        if last_step and final_progress(folder, last_step):
            return
        if checkpoint is None:
            time.sleep(_POLL_SECONDS)


def final_progress(folder: str, step: int) -> Progress | None:
    """Returns the run's progress if it ends with this checkpoint.

    That can become so after the save, as when a hook then stops the run.
    """
    try:
        progress = Checkpoints(folder).read_progress(step)
    except DamagedCheckpoint:
        return None
    run = RunRecord.load(folder)
    return progress if progress.is_final(run.total_steps, run.settings["patience"]) else None
