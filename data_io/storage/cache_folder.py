"""Where the cache is, and who may read it.

The cache holds copies of the data, whose own files may be private. So its folder is private too.
"""

import contextlib
import os
import shlex
import stat
from pathlib import Path

from data_io.base.console import say
from data_io.base.json_values import json_digest
from data_io.storage import files

# Once this marker is in the folder, the folder's permissions are its owner's choice.
_PERMISSIONS_MARKER = ".permissions-set"
# The signs of a cache that Lockstep made without the marker: its names, and the usual umasks.
_UNMARKED_CACHE_NAMES = {
    *("arrays", "digests", "images", "indexes", "kernels"),
    *("locks", "outputs", "packed", "surveys", "tables"),
}
_UNMARKED_CACHE_MODES = (0o755, 0o775)


def cache_root(on_disk: bool = False) -> str:
    """Returns the cache's folder: LOCKSTEP_CACHE, or else one in the user's cache directory.

    With `on_disk` the folder must be local, so a LOCKSTEP_CACHE in a bucket is ignored.
    """
    configured = os.environ.get("LOCKSTEP_CACHE")
    if configured and (files.is_local(configured) or not on_disk):
        return configured
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(user_cache, "lockstep")


def cache_path(kind: str, key: object, on_disk: bool = False) -> str:
    """Returns the path in the cache for a kind of entry and a key, which is any JSON value."""
    return os.path.join(_prepared_root(on_disk), kind, json_digest(key))


def spill_folder() -> str:
    """Returns a folder for temporary files that grow with the data. /tmp may be in memory."""
    root = _prepared_root(on_disk=True)
    files.make_folder(root)
    return root


def _prepared_root(on_disk: bool) -> str:
    root = cache_root(on_disk)
    if files.is_local(root):
        with contextlib.suppress(OSError):  # Whatever then needs to write there says why it cannot.
            _make_private(root)
    return root


def _make_private(root: str) -> None:
    """Makes the folder for its owner alone. A folder that the user made keeps its permissions."""
    marker = Path(root, _PERMISSIONS_MARKER)
    if marker.exists():
        return
    os.makedirs(root, 0o700, exist_ok=True)
    mode = stat.S_IMODE(os.stat(root).st_mode)
    if mode in _UNMARKED_CACHE_MODES and _is_unshared_cache(Path(root)):
        os.chmod(root, 0o700)
        undo = shlex.join(["chmod", f"{mode:o}", root])
        say(f"Other users could read the cache, and now cannot. To share it, run: {undo}")
    marker.mkdir(exist_ok=True)


def _is_unshared_cache(root: Path) -> bool:
    """Returns whether a folder holds cache entries and nothing else, all of them this user's."""
    names = {path.name for path in root.iterdir() if not path.name.startswith("tmp")}
    if not names or not names <= _UNMARKED_CACHE_NAMES:
        return False
    paths = [root, *root.glob("*"), *root.glob("*/*")]
    return all(path.lstat().st_uid == os.geteuid() for path in paths)
