"""Changing a folder's files in a fixed order, where nothing can be locked, as in a bucket.

An uploader first writes a claim file, uploads all its files under hidden names, and then renames
them into place. A later uploader begins by deleting the others' claims and uploads. That clears
what a killed one left, and stops a live one at its next rename, however long it has stalled.
"""

import contextlib
import dataclasses
import os
import re
import uuid
from collections.abc import Iterator, Sequence

from data_io.base.errors import StorageError, UserError
from data_io.storage import files

HIDDEN_NAME = re.compile(r"\.lockstep-upload-[0-9a-f]{8}-(claim|\d+)")


@dataclasses.dataclass(frozen=True)
class FileChange:
    """Writing or deleting one file.

    Attributes:
        name: The file's path within the folder.
        source: The local file to move there, or None to delete the file.
    """

    name: str
    source: str | None


@contextlib.contextmanager
def taking_over(folder: str) -> Iterator["Uploader"]:
    """Yields an uploader for `folder`, after which no earlier one can put a file there."""
    uploader = Uploader(folder)
    uploader.stop_others()
    try:
        yield uploader
    except BaseException:
        # The claim stays, to show that the folder's files may be those of an unfinished export.
        with contextlib.suppress(StorageError, OSError):
            uploader.remove_uploads()
        raise
    files.remove(uploader.claim_path)


class Uploader:
    """One process's attempt to change a folder. Get it from `taking_over`."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._prefix = os.path.join(folder, f".lockstep-upload-{uuid.uuid4().hex[:8]}-")
        self.claim_path = f"{self._prefix}claim"

    def stop_others(self) -> None:
        """Claims the folder, and deletes the claims and the uploads of all other uploaders."""
        files.write_atomically(self.claim_path, "An export to this folder has not finished.\n")
        # Claims are deleted first. An uploader that still saw its claim after its last upload has
        # no more uploads to come, so the listing below has them all.
        for path in self._hidden_files():
            if path.endswith("claim") and path != self.claim_path:
                files.remove(path)
        paths = self._hidden_files()
        self._require_claim(paths)
        for path in paths:
            if not path.endswith("claim"):
                files.remove(path)

    def apply(self, changes: Sequence[FileChange]) -> None:
        """Makes the changes in order. A kill, a failure or a rival leaves only the first few made.

        Raises:
            UserError: If a later uploader has taken the folder over.
        """
        for index, change in enumerate(changes):
            if change.source:
                files.publish(change.source, self._upload_path(index))
        self._require_claim(self._hidden_files())
        for index, change in enumerate(changes):
            path = os.path.join(self._folder, change.name)
            if change.source:
                files.make_folder(os.path.dirname(path))
                try:
                    files.rename(self._upload_path(index), path)
                except FileNotFoundError:
                    raise self._overtaken_error() from None
            else:
                self._require_claim(self._hidden_files())
                files.remove(path)

    def remove_uploads(self) -> None:
        """Deletes what this uploader has uploaded and not yet renamed."""
        for path in self._hidden_files():
            if path.startswith(self._prefix) and path != self.claim_path:
                files.remove(path)

    def _upload_path(self, index: int) -> str:
        return f"{self._prefix}{index}"

    def _hidden_files(self) -> list[str]:
        names = filter(HIDDEN_NAME.fullmatch, files.list_names(self._folder))
        return [os.path.join(self._folder, name) for name in names]

    def _require_claim(self, hidden_files: Sequence[str]) -> None:
        # This goes by a listing, since TensorFlow caches whether a single object exists.
        if self.claim_path not in hidden_files:
            raise self._overtaken_error()

    def _overtaken_error(self) -> UserError:
        return UserError(
            f"Another export to {self._folder} began before this one had finished. Wait for it, "
            "or choose another folder."
        )
