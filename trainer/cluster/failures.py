"""When one worker fails, every worker ends at once and names the cause."""

import contextlib
import re
import textwrap
import time

import tensorflow as tf

from data_io.base.errors import RunFailed, UserError
from trainer import internals

LOST_CONNECTION = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.DeadlineExceededError,
    tf.errors.CancelledError,
)
# TensorFlow puts text of its own around a report.
_REPORT = re.compile(r"<lockstep (refusal|failure)>(.*?)</lockstep>", re.DOTALL)
_MOST_CHARACTERS = 2000  # gRPC limits the size of an error.
_SECONDS_TO_ARRIVE = 1  # The chief passes reports on, so it must not exit at once.


def report(role: str, error: Exception) -> None:
    """Tells the other workers, whose next collective then fails."""
    kind = "refusal" if isinstance(error, UserError) else "failure"
    cause = getattr(error, "message", None) or f"{type(error).__name__}: {error}"
    text = f"The job failed on {role}: {cause}"[:_MOST_CHARACTERS]
    with contextlib.suppress(tf.errors.OpError):  # Another worker's report came first.
        internals.report_to_cluster(tf.errors.ABORTED, f"<lockstep {kind}>{text}</lockstep>")
    time.sleep(_SECONDS_TO_ARRIVE)


def of_another_worker(error: tf.errors.OpError) -> UserError | RunFailed | None:
    """What to raise in place of `error`. None if its cause lies with this worker."""
    if reported := _REPORT.search(error.message):
        kind, text = reported.groups()
        return UserError(text) if kind == "refusal" else RunFailed(text)
    is_of_own_input = "Iterator" in error.message and "ollective" not in error.message
    if is_of_own_input or not isinstance(error, LOST_CONNECTION):
        return None
    cause = f"{type(error).__name__}: {textwrap.shorten(error.message, 400)}"
    return RunFailed(
        "Another worker died or failed. Start all workers again with the same command, to carry on "
        f"from the last checkpoint. ({cause})"
    )
