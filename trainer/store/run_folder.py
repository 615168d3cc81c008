"""Tells Lockstep's files in a run's folder from the user's, which may lie there too."""

import contextlib
import itertools
import os
import shlex
from collections.abc import Iterator

from data_io.base.errors import StorageError, UserError
from data_io.storage import files, ownership
from trainer.store import time_spent
from trainer.store.checkpoints import Checkpoints
from trainer.store.examples import EXAMPLES, RunExamples
from trainer.store.metrics import METRICS, is_validation, read_lines
from trainer.store.record import RECORD, RunRecord
from trainer.store.time_spent import TIME_SPENT

CONFIG = "config.gin"
REPORT = "report.html"
_REPORT_MARKER = b" - Lockstep</title>"
_REPORT_HEAD_BYTES = 4096
_RECORD_MARKER = b'"starts": ['
_EARLIER_RUNS = "earlier"


def foreign_file_error(path: str) -> UserError:
    return UserError(
        f"{path} was not written by Lockstep, and a run needs that name. Choose another model_dir, "
        "or move the file."
    )


def replay_advice(folder: str, step: int) -> str:
    """The sentence that ends a message about one step. The command needs a config.gin."""
    with contextlib.suppress(StorageError):  # An outage is no reason to lose the message.
        if not files.exists(os.path.join(folder, CONFIG)):
            return f"To see why, call trainer.replay with this run and step={step}"
    return f"To see why: lockstep replay --model_dir={shlex.quote(folder)} --step={step}"


def require_ours(folder: str) -> None:
    """Raises UserError if a run in `folder` would replace or delete a file of the user's."""
    ownership.require_writable(folder.rstrip("/"))
    for name in ("checkpoints", "tensorboard"):
        ownership.require_writable(os.path.join(folder, name))
    if path := next(_foreign_files(folder), None):
        raise foreign_file_error(path)


def _foreign_files(folder: str) -> Iterator[str]:
    record_path = os.path.join(folder, RECORD)
    log_path = os.path.join(folder, METRICS)
    examples_path = os.path.join(folder, EXAMPLES)
    logged_steps = {line["step"] for line in read_lines(folder)}
    has_record = ownership.has_content(record_path)

    if not has_record and ownership.has_content(log_path):  # A run writes its record first.
        yield log_path
    if has_record and not logged_steps and _RECORD_MARKER not in files.read_bytes(record_path):
        yield record_path
    if ownership.has_content(examples_path) and not RunExamples.load(folder):
        # If the run writes such a file, this one is merely damaged.
        is_written_by_run = has_record and RunRecord.load(folder).rules.holds_out_by_content
        if not is_written_by_run:
            yield examples_path
    if time_spent.is_foreign(times_path := os.path.join(folder, TIME_SPENT)):
        yield times_path
    yield from foreign_report(folder)
    yield from Checkpoints(folder).foreign_files(logged_steps)


def foreign_report(folder: str) -> Iterator[str]:
    """Yields the path of report.html, if that is a page of the user's own."""
    path = os.path.join(folder, REPORT)
    if not ownership.has_content(path):
        return
    if _REPORT_MARKER not in files.read_range(path, 0, _REPORT_HEAD_BYTES):
        yield path


def run_that_lost_its_checkpoints(folder: str) -> RunRecord | None:
    """Returns the record in a folder with no checkpoint, if its run came far enough to save."""
    lines = read_lines(folder)
    if not lines:
        return None
    run = RunRecord.load(folder)
    first_save = min(run.total_steps, run.settings["checkpoint_every"] or run.total_steps)
    had_saved = any(is_validation(line) or line["step"] > first_save for line in lines)
    return run if had_saved or files.exists(os.path.join(folder, REPORT)) else None


def set_aside(folder: str) -> str:
    """Copies what is left of a run that starts again into a new folder, and returns that."""
    candidates = (os.path.join(folder, _EARLIER_RUNS, str(number)) for number in itertools.count(1))
    destination = next(path for path in candidates if not files.exists(path))
    for name in (RECORD, CONFIG, METRICS, REPORT, TIME_SPENT):
        path = os.path.join(folder, name)
        if files.exists(path):
            files.write_atomically(os.path.join(destination, name), files.read_bytes(path))
    for name in (REPORT, TIME_SPENT):
        files.remove(os.path.join(folder, name))
    return destination
