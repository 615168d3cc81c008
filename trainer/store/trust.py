"""Whether a stored run or export may import the modules that it names. Importing runs their code.

Lockstep notes what this user's own commands stored, outside the folder, where no one who sends a
run can write. The notes hold no path of the run, so it may move.
"""

import contextlib
import os
import shlex
import sys
from collections.abc import Sequence

from data_io.base import json_values
from data_io.base.errors import StorageError, UserError, abridged
from data_io.storage import files

_PACKAGES = ("data_io", "tasks", "trainer")


def note(modules: Sequence[str], folders: Sequence[str]) -> None:
    """Notes that this user made a run or an export that imports `modules` from `folders`.

    If the note cannot be written, opening it will need --trust.
    """
    if users_modules := user_modules(modules):
        with contextlib.suppress(UserError, StorageError, OSError):
            files.write_atomically(_note_path(users_modules, folders), "")


def require(
    origin: str,
    modules: Sequence[str],
    folders: Sequence[str],
    *,
    is_trusted: bool,
    predates_notes: bool,
) -> None:
    """Call it before `origin` imports its `modules`, or puts its `folders` on Python's path.

    Args:
        origin: The folder of the run or the export.
        modules: Their full names.
        folders: Where `origin` says that they are.
        is_trusted: Whether the user has passed --trust.
        predates_notes: Whether it was stored without a note. The user's own files then pass.

    Raises:
        UserError: If it names code that is neither Lockstep's nor known to be this user's.
    """
    users_modules = user_modules(modules)
    if not users_modules or is_trusted or files.exists(_note_path(users_modules, folders)):
        return
    if predates_notes and all(_is_users_file(origin, name, folders) for name in users_modules):
        return
    place = f" from {abridged(map(shlex.quote, folders))}" if folders else ""
    raise UserError(
        f"{origin} would import {abridged(users_modules)}{place}, which runs that code, and it "
        "was not made by you on this machine. If you trust the code, pass --trust."
    )


def user_modules(modules: Sequence[str]) -> list[str]:
    """The modules that are not Lockstep's own."""
    return sorted({name for name in modules if name.partition(".")[0] not in _PACKAGES})


def _note_path(modules: Sequence[str], folders: Sequence[str]) -> str:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(
        home, "lockstep", "trusted", json_values.json_digest([modules, sorted(folders)])
    )


def _is_users_file(origin: str, module: str, folders: Sequence[str]) -> bool:
    """Whether the module is a file of this user's, outside `origin`, in `folders` or on the path.

    Whoever sends a run can ship a file with it, but does not know where it will be unpacked.
    """
    within_origin = os.path.join(os.path.realpath(origin), "")
    for folder in folders:
        if os.path.realpath(folder) != folder or f"{folder}/".startswith(within_origin):
            return False
    if module.partition(".")[0] in sys.stdlib_module_names:
        return False
    on_path = [folder for folder in sys.path if os.path.abspath(folder) != os.getcwd()]
    paths = (os.path.join(folder, *module.split(".")) + ".py" for folder in (*folders, *on_path))
    return any(os.path.isfile(path) and os.stat(path).st_uid == os.getuid() for path in paths)
