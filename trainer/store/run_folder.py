"""Whose the files in a run's folder are. It may hold any others of the user's."""

import itertools
import os
from collections.abc import Iterator

from data_io.base.errors import UserError
from data_io.base.splits import VALIDATION
from data_io.storage import files, ownership
from trainer.store.checkpoints import Checkpoints
from trainer.store.examples import EXAMPLES, Examples
from trainer.store.metrics import METRICS, read_lines
from trainer.store.record import RECORD, RunRecord

REPORT = "report.html"
_IN_OUR_REPORT = b" - Lockstep</title>"
_EARLIER = "earlier"


def not_ours(path: str) -> UserError:
    return UserError(
        f"{path} was not written by Lockstep, and a run needs that name. Choose another model_dir, "
        "or move the file."
    )


def require_ours(folder: str) -> None:
    """Refuses a folder in which a run would replace or delete a file of the user's."""
    for name in ("", "checkpoints", "tensorboard"):
        ownership.require_writable(os.path.join(folder, name).rstrip("/"))
    for path in _foreign_files(folder):
        raise not_ours(path)


def _foreign_files(folder: str) -> Iterator[str]:
    record, log, examples = (os.path.join(folder, name) for name in (RECORD, METRICS, EXAMPLES))
    logged = {line["step"] for line in read_lines(folder)}
    if not ownership.has_content(record):  # A run writes that first.
        yield from filter(ownership.has_content, [log])
    elif not logged and b'"starts": [' not in files.read_bytes(record):
        yield record
    if ownership.has_content(examples) and not Examples.load(folder):
        is_damaged = (
            ownership.has_content(record) and RunRecord.load(folder).rules.holds_out_by_content
        )
        yield from [examples] * (not is_damaged)
    yield from foreign_report(folder)
    yield from Checkpoints(folder).foreign_files(logged)


def foreign_report(folder: str) -> Iterator[str]:
    path = os.path.join(folder, REPORT)
    if ownership.has_content(path) and _IN_OUR_REPORT not in files.read_range(path, 0, 4096):
        yield path


def without_its_checkpoints(folder: str) -> RunRecord | None:
    """The record of a run that had come far enough to save, in a folder with no checkpoint."""
    if not (lines := read_lines(folder)):
        return None
    run = RunRecord.load(folder)
    first_save = min(run.total_steps, run.settings["checkpoint_every"] or run.total_steps)
    had_saved = any(x["split"] == VALIDATION or x["step"] > first_save for x in lines)
    return run if had_saved or files.exists(os.path.join(folder, REPORT)) else None


def set_aside(folder: str) -> str:
    """Keeps what is left of a run that starts again. Returns where."""
    places = (os.path.join(folder, _EARLIER, str(nth)) for nth in itertools.count(1))
    place = next(path for path in places if not files.exists(path))
    for name in (RECORD, "config.gin", METRICS, REPORT):
        if files.exists(path := os.path.join(folder, name)):
            files.write_atomically(os.path.join(place, name), files.read_bytes(path))
    files.remove(os.path.join(folder, REPORT))
    return place
