"""Protecting users' files: a command replaces only what Lockstep wrote, and never an input.

The cache keeps a note for each output path, with the SHA-256 of everything written there. A file
that does not match its note has been edited, and so is the user's.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator

from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.storage import cache, files

UNFINISHED = ".unfinished"  # Ends the name of work that a command will carry on from.
_REPLACED = ".replaced"  # Ends the name of a copy that `keep_copy` made.
_SHA256 = re.compile(r"[0-9a-f]{64}")
_CHUNK_BYTES = 1 << 20
# The names that mark a folder as a run or an export, and the other names that Lockstep puts there.
_OTHER_NAMES_BY_MARKERS = {
    ("run.json", "metrics.jsonl"): {
        "config.gin",
        "report.html",
        "trained_on.npz",
        "checkpoints",
        "tensorboard",
        "earlier",
    },
    ("saved_model.pb", "assets.extra"): {"fingerprint.pb", "variables", "assets"},
}


def written_by_lockstep(names: Collection[str]) -> set[str]:
    """Returns the names that are Lockstep's in a folder, as when a run is kept among its data."""
    ours = {name for name in names if name.endswith((UNFINISHED, _REPLACED))}
    for markers, other_names in _OTHER_NAMES_BY_MARKERS.items():
        if all(marker in names for marker in markers):
            ours |= {*markers, *other_names}
    return ours


def has_content(path: files.AnyPath) -> bool:
    """Returns whether `path` is a folder, or a file that is not empty."""
    return files.exists(path) and (files.is_folder(path) or files.stamp(path).size > 0)


def resolved(path: files.AnyPath) -> str:
    """Returns the absolute path that symbolic links lead to. Writing there keeps the links."""
    path = files.absolute(path)
    return os.path.realpath(path) if files.is_local(path) else path


def require_writable(folder: files.AnyPath) -> None:
    """Raises UserError unless a local folder can be written to, or could be made."""
    folder = files.absolute(folder)
    if not files.is_local(folder):
        return
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise UserError(f"{folder} is not a folder that you can write to. Choose another path.")


@dataclasses.dataclass(frozen=True)
class OutputFile:
    """A file that a command may write. Get one from `reserve_output`.

    Attributes:
        name: The path as the user gave it, which may be a symbolic link.
        is_unverified: Whether the file that is there now looks like Lockstep's, but has no note.
    """

    name: str
    is_unverified: bool = False

    @property
    def path(self) -> str:
        return resolved(self.name)

    @contextlib.contextmanager
    def staged(self) -> Iterator[str]:
        """Yields a local scratch path, which replaces the file if all goes well.

        Unlike `files.staged`, this also deletes what a killed command left beside the file.
        """
        folder, name = os.path.split(self.path)
        files.make_folder(folder)
        with files.scratch_folder(folder) as private_folder:
            scratch = os.path.join(private_folder, f"new-{name}")
            yield scratch
            new_digest = _sha256(scratch)
            digests = [new_digest]
            if self.is_unverified and files.exists(self.path):
                old_digest = _sha256(self.path)
                digests.append(old_digest)
                if old_digest != new_digest:
                    keep_copy(self.path)
            _add_to_note(self.path, digests)
            _copy_permissions(self.path, scratch)
            files.publish(scratch, self.path)

    def write(self, content: bytes) -> None:
        """Replaces the file atomically."""
        with self.staged() as scratch, files.open_binary(scratch, "wb") as file:
            file.write(content)


def reserve_output(
    path: files.AnyPath,
    flag: str,
    looks_ours: Callable[[str], bool],
    inputs: Iterable[files.AnyPath] = (),
) -> OutputFile:
    """Checks that an output may be written. Call it before doing any work.

    Args:
        path: Where the user asked for the output.
        flag: The flag that gave `path`, for messages.
        looks_ours: Returns whether the file at a path looks like this command's output. It decides
            when the cache has no note of the file, and a copy of the file is then kept.
        inputs: The command's input files.

    Raises:
        UserError: If the path is not writable, or holds a folder, an input or the user's own file.
    """
    path = files.as_string(path)
    target = resolved(path)
    fix = f"Choose another {flag}"
    if files.is_folder(target):
        raise UserError(f"{path} is a folder, and {flag} names a file. {fix}.")
    require_writable(os.path.dirname(target))
    if files.exists(target) and target in map(resolved, inputs):
        raise UserError(f"{flag} would replace the input {path}. {fix}.")
    if not has_content(target):
        return OutputFile(path)
    noted_digests = _read_note(target)
    is_ours = _sha256(target) in noted_digests if noted_digests else looks_ours(target)
    if not is_ours:
        raise UserError(
            f"{path} exists, and is not as Lockstep wrote it. {fix}, or delete that file."
        )
    return OutputFile(path, is_unverified=not noted_digests)


def keep_copy(path: str) -> None:
    """Copies a file that is about to be replaced and may hold the user's work, and says so."""
    candidates = (f"{path}.{number}{_REPLACED}" for number in itertools.count(1))
    copy = next(candidate for candidate in candidates if not files.exists(candidate))
    with files.staged(copy) as scratch:
        files.fetch(path, scratch)
        _copy_permissions(path, scratch)
    say(f"{path} may have held work of yours, so what it held is kept as {copy}.")


def _copy_permissions(path: str, scratch: str) -> None:
    """Gives `scratch` the permissions of `path`, so that a private file stays private."""
    if files.is_local(path):
        with contextlib.suppress(OSError):  # There is no file yet, or the disk has no modes.
            shutil.copymode(path, scratch)


def _note_path(output_path: str) -> str:
    return cache.entry_path("outputs", output_path, on_disk=True)


def _read_note(output_path: str) -> list[str]:
    """Returns the digests noted for an output, or none if the note is missing or damaged."""
    with contextlib.suppress(OSError):
        digests = files.read_bytes(_note_path(output_path)).decode(errors="replace").split()
        if all(map(_SHA256.fullmatch, digests)):
            return digests
    return []


def _add_to_note(output_path: str, digests: Iterable[str]) -> None:
    """Appends to the note, since a kill or another writer may leave an earlier output in place."""
    note_path = _note_path(output_path)
    lines = "".join(f"\n{digest}" for digest in digests)
    # If this fails, the next command goes by what the file looks like.
    with contextlib.suppress(UserError, OSError):
        files.make_folder(os.path.dirname(note_path))
        if files.exists(note_path) and not _read_note(output_path):
            files.remove(note_path)
        with files.open_binary(note_path, "ab") as note:
            note.write(lines.encode())


def _sha256(path: str) -> str:
    digest = hashlib.sha256()
    with files.open_binary(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
