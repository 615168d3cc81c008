"""What Lockstep derives from users' data, whose own folders may be read-only.

Every entry can be made again, so any may be deleted while nothing is using it. Each
is stored with checksums, and one that no longer matches them is made again.
"""

import contextlib
import dataclasses
import json
import os
import re
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any

import google_crc32c
import numpy as np

from data_io.storage import files, spill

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
# Part of the keys. Raise it when a reader is corrected, and its entries are made again.
READERS = 2
_ENTRY = re.compile(r"[0-9a-f]{20}(-[0-9a-f]{20}|\.np[yz]|\.so)?")
_ORIGIN, _MANIFEST = "origin.txt", "manifest.npy"
_CHECKSUM = struct.Struct("<I")
_CHUNK_BYTES = 1 << 18  # It stays in the processor's cache between being read and being summed.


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
    with contextlib.suppress(FileNotFoundError), files.open_binary(path) as file:
        size = file.seek(0, os.SEEK_END) - _CHECKSUM.size
        file.seek(0)
        if size > 0 and _CHECKSUM.pack(_checksum(file, size)) == file.read():
            file.seek(0)
            return spill.load(file)
    return None


def save_numbers(path: str, values: np.ndarray) -> None:
    """A .npy file, followed by its checksum."""
    with files.staged(path) as scratch, files.open_binary(scratch, "w+b") as file:
        np.save(file, values)
        size = file.tell()
        file.seek(0)
        file.write(_CHECKSUM.pack(_checksum(file, size)))


@contextlib.contextmanager
def folder_entry(
    kind: str,
    key: object,
    make: Callable[[str], Any],
    is_current: Callable[[Any], bool] = lambda facts: True,
) -> Iterator[tuple[str, Any]]:
    """Yields a local folder of sound files, and the facts about them. Open them within the block.

    Args:
        kind: One of KINDS.
        key: All that the files depend on.
        make: Writes the files, each atomically, into the folder that it is given, and returns any
            facts as JSON can hold them. It is called if the entry is missing, damaged or stale.
        is_current: Whether stored facts still hold.
    """
    folder = entry(kind, key, on_disk=True)
    manifest_path = os.path.join(folder, _MANIFEST)
    with files.locked(folder) as alone:
        stored = load_numbers(manifest_path)
        manifest = None if stored is None else json.loads(stored.tobytes())
        if not (manifest and is_current(manifest["facts"]) and _is_sound(folder, manifest)):
            if alone:
                files.remove_partial(folder)
            files.remove(manifest_path)
            facts = make(folder)
            names = set(files.list_names(folder)) - {_ORIGIN, _MANIFEST}
            checksums = {x: _of_file(folder, x) for x in names if not x.startswith(".")}
            manifest = {"facts": facts, "checksums": checksums}
            save_numbers(manifest_path, np.frombuffer(json.dumps(manifest).encode(), np.uint8))
        yield folder, manifest["facts"]


def _is_sound(folder: str, manifest: dict[str, Any]) -> bool:
    try:
        return all(_of_file(folder, name) == x for name, x in manifest["checksums"].items())
    except FileNotFoundError:
        return False


def _of_file(folder: str, name: str) -> list[int]:
    """Its size and its checksum."""
    with files.open_binary(os.path.join(folder, name)) as file:
        size = os.fstat(file.fileno()).st_size
        return [size, _checksum(file, size)]


def _checksum(file: IO[bytes], size: int) -> int:
    """The CRC-32C of the next `size` bytes."""
    checksum = 0
    for start in range(0, size, _CHUNK_BYTES):
        checksum = google_crc32c.extend(checksum, file.read(min(_CHUNK_BYTES, size - start)))
    return checksum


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
