"""Whose file it is. A command replaces only what Lockstep wrote, and never one of its inputs."""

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
_REPLACED = ".replaced"
_SHA256 = re.compile(r"[0-9a-f]{64}")
# What Lockstep writes into a folder, by the names that show such a folder.
_WRITTEN = {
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
    """Those of a folder's names that are no data, as when a run is kept among its arrays."""
    ours = {name for name in names if name.endswith((UNFINISHED, _REPLACED))}
    for signs, others in _WRITTEN.items():
        if all(sign in names for sign in signs):
            ours |= {*signs, *others}
    return ours


def has_content(path: files.AnyPath) -> bool:
    return files.exists(path) and (files.is_folder(path) or files.stamp(path)[1] > 0)


def resolved(path: files.AnyPath) -> str:
    """An output goes through a symbolic link, which stays."""
    path = files.absolute(path)
    return os.path.realpath(path) if files.is_local(path) else path


def require_writable(folder: files.AnyPath) -> None:
    """Whether or not it exists yet."""
    folder = files.absolute(folder)
    while files.is_local(folder) and not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    if files.is_local(folder) and not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise UserError(f"{folder} is not a folder that you can write to. Choose another path.")


@dataclasses.dataclass(frozen=True)
class Output:
    """A file that may be written. Get one from `claim`."""

    name: str  # As it was given, which may be a link.
    is_doubtful: bool = False  # What is there now only looks like Lockstep's.

    @property
    def path(self) -> str:
        return resolved(self.name)

    @contextlib.contextmanager
    def staged(self) -> Iterator[str]:
        """As `files.staged`, and it clears what a killed command left beside the file."""
        folder, name = os.path.split(self.path)
        files.make_folder(folder)
        with files.scratch_folder(folder) as private:
            scratch = os.path.join(private, f"new-{name}")
            yield scratch
            digests = [_digest(scratch)]
            if self.is_doubtful and files.exists(self.path):
                digests.append(_digest(self.path))
                if digests[0] != digests[1]:
                    keep_copy(self.path)
            self._note(digests)
            _copy_permissions(self.path, scratch)
            files.publish(scratch, self.path)

    def write(self, content: bytes) -> None:
        with self.staged() as scratch, files.open_binary(scratch, "wb") as file:
            file.write(content)

    def _note(self, digests: Iterable[str]) -> None:
        """Adds to the note, since a kill or a rival may leave an earlier output in place."""
        path, lines = _note_path(self.path), "".join(f"\n{digest}" for digest in digests)
        # Without a note, the next command goes by what the file looks like.
        with contextlib.suppress(UserError, OSError):
            files.make_folder(os.path.dirname(path))
            if files.exists(path) and not _noted(self.path):
                files.remove(path)
            with files.open_binary(path, "ab") as note:
                note.write(lines.encode())


def claim(
    path: files.AnyPath,
    flag: str,
    looks_ours: Callable[[str], bool],
    inputs: Iterable[files.AnyPath] = (),
) -> Output:
    """Refuses, before any work, an output that would replace a file of the user's.

    The cache notes what was written at each path, so an edit makes a file the user's. Without
    a note, as for what an earlier release wrote, `looks_ours` decides, and a copy is kept.
    """
    path = files.as_string(path)
    target, fix = resolved(path), f"Choose another {flag}"
    if files.is_folder(target):
        raise UserError(f"{path} is a folder, and {flag} names a file. {fix}.")
    require_writable(os.path.dirname(target))
    if files.exists(target) and any(resolved(one) == target for one in inputs):
        raise UserError(f"{flag} would replace the input {path}. {fix}.")
    if not has_content(target):
        return Output(path)
    noted = _noted(target)
    if not (_digest(target) in noted if noted else looks_ours(target)):
        raise UserError(
            f"{path} exists, and is not as Lockstep wrote it. {fix}, or delete that file."
        )
    return Output(path, is_doubtful=not noted)


def keep_copy(path: str) -> None:
    """Of a file that is about to be replaced, and may hold the user's work."""
    names = (f"{path}.{nth}{_REPLACED}" for nth in itertools.count(1))
    copy = next(name for name in names if not files.exists(name))
    with files.staged(copy) as scratch:
        files.fetch(path, scratch)
        _copy_permissions(path, scratch)
    say(f"{path} may have held work of yours, so what it held is kept as {copy}.")


def _copy_permissions(path: str, scratch: str) -> None:
    """A file that its owner made private stays so."""
    if files.is_local(path):
        with contextlib.suppress(OSError):  # There is none yet, or the file system has no modes.
            shutil.copymode(path, scratch)


def _note_path(path: str) -> str:
    return cache.entry("outputs", path, on_disk=True)


def _noted(path: str) -> list[str]:
    """Nothing if the note is missing or damaged."""
    with contextlib.suppress(OSError):
        digests = files.read_bytes(_note_path(path)).decode(errors="replace").split()
        if all(map(_SHA256.fullmatch, digests)):
            return digests
    return []


def _digest(path: str) -> str:
    digest = hashlib.sha256()
    with files.open_binary(path) as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
