"""Writing an output folder in scratch space, and then moving it into place."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator

from data_io.base.errors import UserError
from data_io.storage import files, heartbeat, ownership, scratch_folders
from data_io.storage.failures import os_storage_errors
from trainer.store.outputs import link_swap, staged_uploads


@contextlib.contextmanager
def staged(folder: str, move_in: Callable[[str], None]) -> Iterator[str]:
    """Yields a local path at which to write a folder.

    Args:
        folder: Where the result belongs. If that is a free local path, one rename puts it there.
        move_in: Otherwise, this is called with the local path. It may write beside that path.
    """
    # Scratch space is within a folder that exists, since no rename can enter a mounted volume.
    scratch_parent = folder
    if files.is_local(folder):
        scratch_folders.clear_abandoned(os.path.dirname(folder))
        if not files.exists(folder):
            scratch_parent = os.path.dirname(folder)
    with files.scratch_folder(scratch_parent) as private_folder:
        scratch = os.path.join(private_folder, "new")
        yield scratch
        if not (files.is_local(folder) and _rename_if_absent(scratch, folder)):
            move_in(scratch)


def require_empty(folder: str) -> None:
    """Raises UserError unless the folder can be written, and is new or empty."""
    if any(list_files(folder)):
        raise UserError(f"{folder} is not empty. Choose a new folder, or delete this one.")
    ownership.require_writable(folder)


def staged_new(folder: str) -> contextlib.AbstractContextManager[str]:
    """Like `staged`, for a folder that must be new or empty."""

    def move_in(scratch: str) -> None:
        require_empty(folder)
        for path in sorted(list_files(scratch)):
            target = os.path.join(folder, os.path.relpath(path, scratch))
            files.make_folder(os.path.dirname(target))
            files.publish(path, target)

    return staged(folder, move_in)


def _rename_if_absent(scratch: str, folder: str) -> bool:
    """Returns whether `scratch` was renamed to `folder`."""
    if files.exists(folder):
        return False
    files.sync_all(scratch)
    with os_storage_errors(folder):
        try:
            os.rename(scratch, folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False  # A rival was quicker.
    return True


def list_files(folder: str) -> Iterator[str]:
    """Yields the path of each file at or below `folder`, other than locks and work in progress."""
    if not files.is_folder(folder):
        if files.exists(folder):
            yield folder
        return
    for name in files.list_names(folder):
        if not _is_work_in_progress(name):
            yield from list_files(os.path.join(folder, name))


def _is_work_in_progress(name: str) -> bool:
    patterns = (scratch_folders.NAME, staged_uploads.HIDDEN_NAME, heartbeat.MARKER)
    if name in (".lock", link_swap.WORK_FOLDER) or name.startswith(files.PARTIAL):
        return True
    return any(pattern.fullmatch(name) for pattern in patterns)
