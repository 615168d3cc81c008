"""Changing a folder's files in a fixed order, where nothing can be locked, as in a bucket.

A writer first uploads all its files under hidden names, and then renames them into place. A later
writer begins by deleting the others' uploads. That clears what a killed writer left, and stops one
that is still alive at its next rename, however long it has stalled.
"""

import contextlib
import dataclasses
import os
import re
import uuid
from collections.abc import Iterator, Sequence

from data_io.base.errors import StorageError, UserError
from data_io.storage import files

NAME = re.compile(r"\.lockstep-upload-[0-9a-f]{8}-(claim|\d+)")


@dataclasses.dataclass(frozen=True)
class Change:
    name: str  # Within the folder.
    source: str | None  # The local file that is moved there. None deletes it.


@contextlib.contextmanager
def taking_over(folder: str) -> Iterator["Writer"]:
    """Within the block, no earlier writer can put a file in `folder`."""
    writer = Writer(folder)
    writer.stop_the_others()
    try:
        yield writer
    except BaseException:
        # The claim stays, to show that the folder's files may be an unfinished writer's.
        with contextlib.suppress(StorageError, OSError):
            writer.remove_uploads()
        raise
    files.remove(writer.claim)


class Writer:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._prefix = os.path.join(folder, f".lockstep-upload-{uuid.uuid4().hex[:8]}-")
        self.claim = f"{self._prefix}claim"

    def stop_the_others(self) -> None:
        files.write_atomically(self.claim, "An export to this folder has not finished.\n")
        # Claims go first. A writer that saw its claim after its last upload has no more to come.
        for path in self._hidden_files():
            if path.endswith("claim") and path != self.claim:
                files.remove(path)
        paths = self._hidden_files()
        self._require_claim(paths)
        for path in paths:
            if not path.endswith("claim"):
                files.remove(path)

    def apply(self, changes: Sequence[Change]) -> None:
        """A kill, a failure or a rival leaves the first few changes made, and none of the rest."""
        for nth, change in enumerate(changes):
            if change.source:
                files.publish(change.source, f"{self._prefix}{nth}")
        self._require_claim(self._hidden_files())
        for nth, change in enumerate(changes):
            path = os.path.join(self._folder, change.name)
            if change.source:
                files.make_folder(os.path.dirname(path))
                try:
                    files.rename(f"{self._prefix}{nth}", path)
                except FileNotFoundError:
                    raise self._overtaken() from None
            else:
                self._require_claim(self._hidden_files())
                files.remove(path)

    def remove_uploads(self) -> None:
        for path in self._hidden_files():
            if path.startswith(self._prefix) and path != self.claim:
                files.remove(path)

    def _hidden_files(self) -> list[str]:
        names = filter(NAME.fullmatch, files.list_names(self._folder))
        return [os.path.join(self._folder, name) for name in names]

    def _require_claim(self, hidden_files: Sequence[str]) -> None:
        """It goes by a listing, since TensorFlow caches whether a single object exists."""
        if self.claim not in hidden_files:
            raise self._overtaken()

    def _overtaken(self) -> UserError:
        return UserError(
            f"Another export to {self._folder} began before this one had finished. Wait for it, "
            "or choose another folder."
        )
