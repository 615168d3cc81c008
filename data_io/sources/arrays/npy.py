"""`.npy` and `.npz` files as memory maps. Nothing here unpickles."""

import math
import os
import shutil
import struct
import zipfile
import zlib
from typing import Literal

import numpy as np

from data_io.base.errors import UserError
from data_io.storage import cache, files

_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
    (3, 0): np.lib.format.read_array_header_2_0,  # The same but for UTF-8 in field names.
}
_UNPACKED_FILE = "array.npy"
_ZIP_HEADER = struct.Struct("<26xHH")  # Ends with the lengths of the name and the extra field.


def map_npy(path: str, label: str | None = None, start: int = 0) -> np.ndarray:
    """Returns a read-only memory map of the array at the offset `start`, which `label` names.

    Raises:
        UserError: If the header is damaged, the array holds objects, or the file is cut off.
    """
    label = label or path
    with open(path, "rb") as file:
        file.seek(start)
        try:
            read_header = _HEADER_READERS[np.lib.format.read_magic(file)]
            shape, fortran_order, dtype = read_header(file)
        except Exception as error:  # NumPy's header parser raises many types.
            raise UserError(f"{label} has no valid .npy header. Save it with np.save.") from error
        offset = file.tell()
    if dtype.hasobject:
        raise UserError(
            f"{label} is an object array, which would have to be unpickled. Save it with a "
            "numeric dtype and rows of one shape."
        )
    available = os.path.getsize(path) - offset
    needed = math.prod(shape) * dtype.itemsize
    if available < needed:
        where = "" if fortran_order or not shape else f" at row {available * shape[0] // needed:,}"
        raise UserError(
            f"{label} is cut off{where}: shape {shape} needs {needed:,} bytes, and it has "
            f"{available:,}. Copy or save it again."
        )
    if not needed:
        return np.zeros(shape, dtype)
    memory_order: Literal["F", "C"] = "F" if fortran_order else "C"
    return np.memmap(path, dtype, mode="r", offset=offset, shape=shape, order=memory_order)


def map_npz(path: str) -> dict[str, np.ndarray]:
    """Returns a memory map of each array in an .npz file, by its name.

    Raises:
        UserError: If the file is damaged, or `map_npy` refuses one of its arrays.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                member.filename.removesuffix(".npy"): _map_member(path, archive, member)
                for member in archive.infolist()
                if member.filename.endswith(".npy")
            }
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(
            f"{path} is cut off or damaged ({error}). Copy or save it again."
        ) from error


def _map_member(path: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    label = f"{path}:{member.filename.removesuffix('.npy')}"
    if member.compress_type == zipfile.ZIP_STORED:
        with open(path, "rb") as file:
            file.seek(member.header_offset)
            name_bytes, extra_bytes = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
        start = member.header_offset + _ZIP_HEADER.size + name_bytes + extra_bytes
        return map_npy(path, label, start)
    # A compressed member cannot be mapped, so it is unpacked into the cache, once.
    key = [member.filename, member.CRC, member.file_size, member.compress_size]

    def unpack(folder: str) -> None:
        cache.note_origin(folder, path)
        target = os.path.join(folder, _UNPACKED_FILE)
        with files.staged(target) as scratch, files.open_binary(scratch, "wb") as output:
            shutil.copyfileobj(archive.open(member), output)

    with cache.folder_entry("arrays", key, unpack) as (folder, _):
        return map_npy(os.path.join(folder, _UNPACKED_FILE), label)
