"""Passing one worker's failure to the others, so that all end at once and name the cause."""

import contextlib
import re
import textwrap
import time

import tensorflow as tf

from data_io.base.errors import RunFailed, UserError
from trainer.internals import tf_runtime

LOST_CONNECTION_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.DeadlineExceededError,
    tf.errors.CancelledError,
)
# A report is tagged, since TensorFlow puts text of its own around it.
_REPORT = re.compile(r"<lockstep (refusal|failure)>(.*?)</lockstep>", re.DOTALL)
_MAX_REPORT_LENGTH = 2000  # gRPC limits the size of an error.
_SECONDS_TO_ARRIVE = 1  # The chief passes reports on, so it must not exit at once.


def report_to_peers(role: str, error: Exception) -> None:
    """Sends this worker's error to the others, whose next collective then fails with it."""
    kind = "refusal" if isinstance(error, UserError) else "failure"
    cause = getattr(error, "message", None) or f"{type(error).__name__}: {error}"
    text = f"The job failed on {role}: {cause}"[:_MAX_REPORT_LENGTH]
    with contextlib.suppress(tf.errors.OpError):  # Another worker's report came first.
        tf_runtime.report_to_cluster(tf.errors.ABORTED, f"<lockstep {kind}>{text}</lockstep>")
    time.sleep(_SECONDS_TO_ARRIVE)


def explain_nccl_failure(error: Exception) -> RunFailed | None:
    """Returns what to raise in place of `error`, if it comes from the library that links GPUs."""
    if not isinstance(error, tf.errors.OpError):
        return None
    # The text around it is TensorFlow's stack trace, and other lines may name an op "Nccl...".
    cause = re.search(r"NCCL\b.*", error.message)
    if cause is None or _REPORT.search(error.message):
        return None
    return RunFailed(
        f"The GPUs could not exchange values ({textwrap.shorten(cause[0], 400)}). Unless another "
        "worker has died, run the command again with NCCL_DEBUG=INFO, and NCCL prints the cause. "
        "The usual ones are a small /dev/shm, and a network interface that NCCL_SOCKET_IFNAME "
        "must name."
    )


def explain_peer_failure(error: tf.errors.OpError) -> UserError | RunFailed | None:
    """Returns what to raise in place of `error`, or None if this worker itself caused it."""
    if reported := _REPORT.search(error.message):
        kind, text = reported.groups()
        return UserError(text) if kind == "refusal" else RunFailed(text)
    # "ollective" matches the word with or without a capital.
    is_input_error = "Iterator" in error.message and "ollective" not in error.message
    if is_input_error or not isinstance(error, LOST_CONNECTION_ERRORS):
        return None
    cause = f"{type(error).__name__}: {textwrap.shorten(error.message, 400)}"
    return RunFailed(
        "Another worker died or failed. Start all workers again with the same command, to carry on "
        f"from the last checkpoint. ({cause})"
    )
