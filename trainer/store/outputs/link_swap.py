"""Replacing several files of a folder at one instant, without moving the folder's other files.

Each file first becomes a symbolic link to itself, by way of one link named `current`. Pointing
that at the new files changes them all. Then each becomes a plain file again. It needs only links
and `rename`, so it also works on NFS and in a mounted volume, where no folder can be exchanged.

Hold the folder's lock around these functions.
"""

import errno
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from data_io.storage import files
from data_io.storage.failures import os_storage_errors

WORK_FOLDER = ".lockstep-replacing"
_NO_LINK_ERRORS = (errno.EPERM, errno.EACCES, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)


def is_possible(scratch: str) -> bool:
    """Returns whether the file system of that local folder has symbolic links."""
    probe = Path(scratch, "link")
    with os_storage_errors(scratch):
        try:
            probe.symlink_to("nothing")
        except OSError as error:
            if error.errno in _NO_LINK_ERRORS:
                return False
            raise
        probe.unlink()
    return True


def replace(folder: str, old_names: Collection[str], new_folder: str) -> None:
    """Replaces some files of a folder with others, at one instant.

    Args:
        folder: The folder to change.
        old_names: The files to remove or replace, as paths within `folder`.
        new_folder: Holds the new files, on the same file system. They are moved out of it.
    """
    root = Path(folder)
    work = root / WORK_FOLDER
    try:
        with os_storage_errors(folder):
            (work / "old").mkdir(parents=True)
            for name in old_names:
                _duplicate(root / name, work / "old" / name)
            files.sync_all(new_folder)
            os.rename(new_folder, work / "new")
            _set_link(work / "current", "old", work)
            for name in _old_and_new_names(work):  # A new name is a dangling link at first.
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                parent = (root / name).parent.resolve()
                _set_link(root / name, os.path.relpath(work / "current" / name, parent), work)
            _set_link(work / "current", "new", work)
    finally:
        settle(folder)


def settle(folder: str) -> None:
    """Ends a replacement, even a killed one: each link becomes the file that it points at."""
    root = Path(folder)
    work = root / WORK_FOLDER
    with os_storage_errors(folder):
        for name in _old_and_new_names(work):
            path = root / name
            if not path.is_symlink() or WORK_FOLDER not in path.readlink().parts:
                continue
            if path.exists():
                os.replace(work / "current" / name, path)
            else:
                path.unlink()
            files.sync(path.parent)
    files.remove(work)


def _old_and_new_names(work: Path) -> list[str]:
    names = set()
    for side in (work / "old", work / "new"):
        names |= {str(path.relative_to(side)) for path in side.rglob("*") if path.is_file()}
    return sorted(names)


def _duplicate(path: Path, duplicate: Path) -> None:
    duplicate.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(path.resolve(), duplicate)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(path, duplicate)
        files.sync(duplicate)


def _set_link(link: Path, target: str, work: Path) -> None:
    """Atomically makes the path `link` a symbolic link to `target`."""
    (work / "link").symlink_to(target)
    os.replace(work / "link", link)
    files.sync(link.parent)
