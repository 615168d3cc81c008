"""The cache of what Lockstep derives from users' data, whose own folders may be read-only.

Every entry can be made again, so any may be deleted while nothing is using it. Entries are stored
with checksums, and one that does not match them is made again.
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

from data_io.base import job_workers
from data_io.storage import cache_folder, files, locks, spill

# What each kind of entry holds. The kinds are the names of the cache's subfolders.
KINDS = {
    "images": "loose images, packed",
    "arrays": "arrays, unpacked or downloaded",
    "tables": "tables, with their columns read",
    "documents": "text, cut into documents",
    "sequences": "sequences, tokenized and put into rows",
    "indexes": "indexes of TFRecords",
    "surveys": "checksums of arrays",
    "digests": "digests of examples",
    "outputs": "digests of what commands wrote",
    "kernels": "the native image kernel, where installing could not build it",
    "locks": "locks",
    "packed": "loose images, as earlier versions packed them",
}
# Part of the keys. Raise it after correcting a reader, so that the entries are made again.
READERS_VERSION = 3

_ENTRY_NAME = re.compile(r"[0-9a-f]{20}(-[0-9a-f]{20}|\.np[yz]|\.entries|\.so)?")
_ORIGIN_FILE = "origin.txt"
_MANIFEST_FILE = "manifest.npy"
_CHECKSUM = struct.Struct("<I")
_CHUNK_BYTES = 1 << 18  # A chunk stays in the processor's cache between being read and summed.


def entry_path(kind: str, key: object, suffix: str = "", on_disk: bool = False) -> str:
    """Returns the path of an entry, which need not exist yet, and marks the entry as used.

    Args:
        kind: One of KINDS.
        key: A JSON value with everything that the entry depends on.
        suffix: The extension of the entry's file.
        on_disk: Whether the entry must be local, even if the cache is in a bucket.
    """
    return mark_used(cache_folder.cache_path(kind, key, on_disk) + suffix)


def mark_used(path: str) -> str:
    """Records that a local entry was used now, and returns its path.

    An entry in a bucket keeps the time at which it was made.
    """
    if files.is_local(path):
        with contextlib.suppress(OSError):
            os.utime(path)
    return path


def note_origin(folder: str, origin: str) -> None:
    """Records which data an entry was made from, for `lockstep cache` to show."""
    files.write_atomically(os.path.join(folder, _ORIGIN_FILE), os.fsencode(origin))


def cached_array(kind: str, key: object, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Returns the array that is cached under a kind and key, calling `compute` if there is none."""
    path = entry_path(kind, key, ".npy")
    array = load_array(path)
    if array is None:
        with chief_first_if_remote():
            array = load_array(path)  # Another worker may have stored it by now.
            if array is None:
                array = compute()
                save_array(path, array)
    return array


def chief_first_if_remote() -> contextlib.AbstractContextManager[None]:
    """Returns a context for filling a cache in a bucket, where no lock makes other workers wait."""
    if files.is_local(cache_folder.cache_root()):
        return contextlib.nullcontext()
    return job_workers.first_worker_first()


def load_array(path: str) -> np.ndarray | None:
    """Returns the array that `save_array` wrote, or None if the file is missing or damaged."""
    with contextlib.suppress(FileNotFoundError), files.open_binary(path) as file:
        size = file.seek(0, os.SEEK_END) - _CHECKSUM.size
        file.seek(0)
        if size > 0 and _CHECKSUM.pack(_checksum(file, size)) == file.read():
            file.seek(0)
            return spill.load(file)
    return None


def save_array(path: str, values: np.ndarray) -> None:
    """Atomically writes an array in the .npy format, followed by its checksum."""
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
    """Locks an entry that is a local folder of files, and makes it if need be.

    Args:
        kind: One of KINDS.
        key: A JSON value with everything that the files depend on.
        make: Writes the files, each atomically, into the folder that it is given, and returns any
            facts about them as JSON. It is called if the entry is missing, damaged or stale.
        is_current: Returns whether the stored facts still hold.

    Yields:
        The folder and the facts. Open the files within the block, while the lock is held.
    """
    folder = entry_path(kind, key, on_disk=True)
    manifest_path = os.path.join(folder, _MANIFEST_FILE)
    with locks.locked(folder) as is_only_writer:
        encoded = load_array(manifest_path)
        manifest = {} if encoded is None else json.loads(encoded.tobytes())
        if not (manifest and is_current(manifest["facts"]) and _is_intact(folder, manifest)):
            if is_only_writer:
                files.remove_partial(folder)
            files.remove(manifest_path)
            facts = make(folder)
            manifest = {"facts": facts, "checksums": _checksums_of_folder(folder)}
            save_array(manifest_path, np.frombuffer(json.dumps(manifest).encode(), np.uint8))
        yield folder, manifest["facts"]


def _checksums_of_folder(folder: str) -> dict[str, list[int]]:
    names = set(files.list_names(folder)) - {_ORIGIN_FILE, _MANIFEST_FILE}
    return {name: _size_and_checksum(folder, name) for name in names if not name.startswith(".")}


def _is_intact(folder: str, manifest: dict[str, Any]) -> bool:
    checksums = manifest["checksums"]
    try:
        return all(_size_and_checksum(folder, name) == checksums[name] for name in checksums)
    except FileNotFoundError:
        return False


def _size_and_checksum(folder: str, name: str) -> list[int]:
    with files.open_binary(os.path.join(folder, name)) as file:
        size = os.fstat(file.fileno()).st_size
        return [size, _checksum(file, size)]


def _checksum(file: IO[bytes], size: int) -> int:
    """Returns the CRC-32C of the file's next `size` bytes."""
    checksum = 0
    for start in range(0, size, _CHUNK_BYTES):
        checksum = google_crc32c.extend(checksum, file.read(min(_CHUNK_BYTES, size - start)))
    return checksum


@dataclasses.dataclass(frozen=True)
class Entry:
    """An entry of the cache, as `lockstep cache` lists it."""

    kind: str
    path: str
    bytes: int
    used_at: float  # In seconds since 1970.
    origin: str | None  # The data that the entry was made from, if that was noted.


def entries() -> Iterator[Entry]:
    """Yields Lockstep's entries, and ignores anything else that the cache's folder holds."""
    roots = [cache_folder.cache_root(), cache_folder.cache_root(on_disk=True)]
    for root in dict.fromkeys(roots):
        for kind in KINDS:
            for name in files.list_names(os.path.join(root, kind)):
                if _ENTRY_NAME.fullmatch(name):
                    yield _describe_entry(kind, os.path.join(root, kind, name))


def _describe_entry(kind: str, path: str) -> Entry:
    stamps = [files.stamp(file) for file in _walk_files(path)]
    if files.is_local(path):
        used_at = os.path.getmtime(path)
    else:
        used_at = max((stamp.changed_ns for stamp in stamps), default=0) / 1e9
    origin_path = os.path.join(path, _ORIGIN_FILE)
    origin = None
    if files.exists(origin_path):
        origin = files.read_bytes(origin_path).decode(errors="replace")
    return Entry(kind, path, sum(stamp.size for stamp in stamps), used_at, origin)


def _walk_files(path: str) -> Iterator[str]:
    if not files.is_folder(path):
        yield path
        return
    for name in files.list_names(path):
        yield from _walk_files(os.path.join(path, name))
