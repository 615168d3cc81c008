"""What Lockstep derives from users' data, whose own folders may be read-only.

Every entry can be made again, so any may be deleted while nothing is using it.
"""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterator

import numpy as np

from data_io import files, spill

# What each kind of entry holds.
KINDS = {
    "images": "loose images, packed",
    "arrays": "compressed arrays, unpacked",
    "tables": "tables, with their columns read",
    "indexes": "indexes of TFRecords",
    "surveys": "checksums of arrays",
    "digests": "digests of examples",
    "outputs": "digests of what commands wrote",
    "kernels": "the native image kernel, where installing could not build it",
    "locks": "locks",
    "packed": "loose images, as earlier versions packed them",
}
READERS = (
    2  # Part of the keys. Raise it when a reader is corrected, and its entries are made again.
)
_ENTRY = re.compile(r"[0-9a-f]{20}(-[0-9a-f]{20}|\.np[yz]|\.so)?")
_ORIGIN = "origin.txt"


def entry(kind: str, key: object, suffix: str = "", on_disk: bool = False) -> str:
    """The path of an entry, which need not exist yet."""
    return mark_used(files.cache_path(kind, key, on_disk) + suffix)


def mark_used(path: str) -> str:
    """In a bucket, an entry's age is that of its making."""
    if files.is_local(path):
        with contextlib.suppress(OSError):
            os.utime(path)
    return path


def note_origin(folder: str, origin: str) -> None:
    files.write_atomically(os.path.join(folder, _ORIGIN), os.fsencode(origin))


def numbers(kind: str, key: object, work_out: Callable[[], np.ndarray]) -> np.ndarray:
    """What `work_out` gives, once."""
    path = entry(kind, key, ".npy")
    if (found := load_numbers(path)) is None:
        save_numbers(path, found := work_out())
    return found


def load_numbers(path: str) -> np.ndarray | None:
    """None if they are missing or damaged."""
    with contextlib.suppress(FileNotFoundError, ValueError), files.open_binary(path) as file:
        return spill.load(file)
    return None


def save_numbers(path: str, values: np.ndarray) -> None:
    with files.staged(path) as scratch, files.open_binary(scratch, "wb") as file:
        np.save(file, values)


@dataclasses.dataclass(frozen=True)
class Entry:
    kind: str
    path: str
    bytes: int
    used_at: float  # In seconds since 1970.
    origin: str | None


def entries() -> Iterator[Entry]:
    """Only Lockstep's own, whatever else the cache's folder holds."""
    for root in dict.fromkeys([files.cache_root(), files.cache_root(on_disk=True)]):
        for kind in KINDS:
            for name in filter(_ENTRY.fullmatch, files.list_names(os.path.join(root, kind))):
                yield _describe(kind, os.path.join(root, kind, name))


def _describe(kind: str, path: str) -> Entry:
    stamps = [files.stamp(file) for file in _files_at(path)]
    made_at = max((nanoseconds for _, _, nanoseconds in stamps), default=0) / 1e9
    note = os.path.join(path, _ORIGIN)
    return Entry(
        kind,
        path,
        sum(size for _, size, _ in stamps),
        os.path.getmtime(path) if files.is_local(path) else made_at,
        files.read_bytes(note).decode(errors="replace") if files.exists(note) else None,
    )


def _files_at(path: str) -> Iterator[str]:
    if not files.is_folder(path):
        yield path
    for name in files.list_names(path) if files.is_folder(path) else ():
        yield from _files_at(os.path.join(path, name))
