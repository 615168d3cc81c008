"""Who may read the cache. It holds copies of the data, whose own files may be private."""

import os
import shlex
import stat
from pathlib import Path

from data_io.base.console import say

# Once this is there, the folder's permissions are its owner's choice.
_MARKER = ".permissions-set"
# All that a cache held, and the modes that usual umasks gave it, before caches were made private.
_EARLIER_NAMES = {
    *("arrays", "digests", "images", "indexes", "kernels"),
    *("locks", "outputs", "packed", "surveys", "tables"),
}
_EARLIER_MODES = (0o755, 0o775)


def prepare(root: str) -> None:
    """Makes the folder for its owner alone. One that the user made stays as they made it."""
    marker = Path(root, _MARKER)
    if marker.exists():
        return
    os.makedirs(root, 0o700, exist_ok=True)
    mode = stat.S_IMODE(os.stat(root).st_mode)
    if mode in _EARLIER_MODES and _was_made_by_earlier_release(Path(root)):
        os.chmod(root, 0o700)
        undo = shlex.join(["chmod", f"{mode:o}", root])
        say(f"Other users could read the cache, and now cannot. To share it, run: {undo}")
    marker.mkdir(exist_ok=True)


def _was_made_by_earlier_release(root: Path) -> bool:
    """It holds entries and nothing else, and no other user has added one."""
    names = {path.name for path in root.iterdir() if not path.name.startswith("tmp")}
    if not names or not names <= _EARLIER_NAMES:
        return False
    paths = [root, *root.glob("*"), *root.glob("*/*")]
    return all(path.lstat().st_uid == os.geteuid() for path in paths)
