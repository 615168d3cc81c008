"""Writing a SavedModel export. Its folder holds the old model or the new one at every moment.

Only the export's own files are ever replaced. On a disk with symbolic links, `link_swap` does that
at no cost. Elsewhere `export_bridge` does, and writes the new variables four times.
"""

import contextlib
import os
from collections.abc import Iterator

from data_io.base.errors import UserError
from data_io.storage import files, ownership
from trainer.store.outputs import (
    export_bridge,
    export_files,
    link_swap,
    output_folders,
    staged_uploads,
)
from trainer.store.outputs.export_files import METADATA

__all__ = ["METADATA", "require_free", "staged"]


def require_free(folder: files.AnyPath) -> None:
    folder = ownership.resolved(folder)
    metadata = os.path.join(folder, METADATA)
    is_occupied = not files.exists(metadata) and any(output_folders.contents(folder))
    if is_occupied and not files.exists(metadata):  # A rival's export may have just appeared.
        raise UserError(f"{folder} exists and is not an export. Choose a new folder.")
    ownership.require_writable(folder)


@contextlib.contextmanager
def staged(folder: files.AnyPath) -> Iterator[str]:
    """Yields a local folder to write an export in, which then takes the place of any earlier."""
    target = ownership.resolved(folder)
    with output_folders.staged(target, lambda scratch: _replace(target, scratch)) as scratch:
        yield scratch


def _replace(folder: str, scratch: str) -> None:
    refusal = f"Another export is writing {folder}. Wait for it, or choose another folder."
    with files.locked(folder, refusal) as is_locked:
        if is_locked:
            link_swap.settle(folder)
            files.remove_partial(folder)
        require_free(folder)
        old_names = export_files.own_files(folder)
        for name in sorted(set(export_files.own_files(scratch)) - set(old_names)):
            path = os.path.join(folder, name)
            # Asked again, since in a bucket it may be one that a rival has just written.
            if ownership.has_content(path) and name not in export_files.own_files(folder):
                raise UserError(f"The export would replace your file {path}. Choose a new folder.")
        if is_locked and link_swap.is_possible(os.path.dirname(scratch)):
            link_swap.replace(folder, old_names, scratch)
        else:
            with staged_uploads.taking_over(folder) as writer:
                writer.apply(export_bridge.plan(folder, scratch))
