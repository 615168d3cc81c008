"""Writing a SavedModel export, so that its folder holds the old model or the new at every moment.

Only the export's own files are ever replaced. On a disk with symbolic links, `link_swap` does that
at no cost. Elsewhere `export_bridge` does it, and writes the new variables four times.
"""

import contextlib
import os
from collections.abc import Iterator

from data_io.base.errors import UserError
from data_io.storage import files, locks, ownership
from trainer.store.outputs import (
    export_bridge,
    export_files,
    link_swap,
    output_folders,
    staged_uploads,
)


def require_free(folder: files.AnyPath) -> None:
    """Raises UserError unless the folder can be written, and is new, empty or an export."""
    folder = ownership.resolved(folder)
    metadata = os.path.join(folder, export_files.METADATA)
    is_occupied = not files.exists(metadata) and any(output_folders.list_files(folder))
    if is_occupied and not files.exists(metadata):  # A rival's export may have just appeared.
        raise UserError(f"{folder} exists and is not an export. Choose a new folder.")
    ownership.require_writable(folder)


@contextlib.contextmanager
def staged(folder: files.AnyPath) -> Iterator[str]:
    """Yields a local path at which to write an export, which then replaces any in `folder`.

    Raises:
        UserError: If that would replace a file of the user's, or another export is being written.
    """
    target = ownership.resolved(folder)
    with output_folders.staged(target, lambda scratch: _replace(target, scratch)) as scratch:
        yield scratch


def _replace(folder: str, new_export: str) -> None:
    refusal = f"Another export is writing {folder}. Wait for it, or choose another folder."
    with locks.locked(folder, refusal) as is_locked:
        if is_locked:  # Clears up after an export that was killed.
            link_swap.settle(folder)
            files.remove_partial(folder)
        require_free(folder)
        old_names = export_files.own_files(folder)
        _require_no_users_file(folder, set(export_files.own_files(new_export)) - set(old_names))
        if is_locked and link_swap.is_possible(os.path.dirname(new_export)):
            link_swap.replace(folder, old_names, new_export)
        else:
            with staged_uploads.taking_over(folder) as uploader:
                uploader.apply(export_bridge.plan_changes(folder, new_export))


def _require_no_users_file(folder: str, names: set[str]) -> None:
    for name in sorted(names):
        path = os.path.join(folder, name)
        # The export's files are listed again, since in a bucket a rival may have just written it.
        if ownership.has_content(path) and name not in export_files.own_files(folder):
            raise UserError(f"The export would replace your file {path}. Choose a new folder.")
