"""Saving the pictures of `predict --draw` and `--masks`, without replacing any of the user's.

Each file's name starts with the index of its input, which keeps inputs of equal names apart.
"""

import os
import re
import zlib
from collections.abc import Callable

import numpy as np

from data_io.base.errors import BadExample, UserError
from data_io.images import image_files, pixel_arrays
from data_io.input_batches import Input
from data_io.storage import files, ownership
from tasks.exhibits import Answers, Row

_FILE_NAME = re.compile(r"(?P<index>\d{5,})-.*(?P<extension>\.\w+)")
_MAX_STEM_LENGTH = 100
# A JPEG's bytes up to its size tell its encoder and quality, and so whether Lockstep made it.
_JPEG_PREFIX_BYTES = 158
_PNG_HEADER_BYTES = 33


def _png_chunk(kind: bytes, content: bytes) -> bytes:
    checksum = zlib.crc32(kind + content)
    return len(content).to_bytes(4, "big") + kind + content + checksum.to_bytes(4, "big")


# Lockstep's masks have this right after their header.
_PNG_SIGNATURE = _png_chunk(b"tEXt", b"Software\0Lockstep")


def save_drawing(folder: str, index: int, item: Input, row: Row, answers: Answers) -> None:
    """Saves the task's picture of one prediction, as a JPEG."""
    try:
        pixels = answers.draw(item.fields, row)
    except BadExample as cause:
        raise UserError(f"{item.id}: {cause}.") from cause
    content = _encode_jpeg(pixels)
    files.write_atomically(_path_for(folder, index, item, ".jpg"), content)


def save_mask(folder: str, index: int, item: Input, png: bytes) -> str:
    """Saves a PNG that the export returned, and returns its path."""
    path = _path_for(folder, index, item, ".png")
    files.write_atomically(path, png[:_PNG_HEADER_BYTES] + _PNG_SIGNATURE + png[_PNG_HEADER_BYTES:])
    return path


def require_free_for_drawings(folder: str, input_count: int) -> None:
    """Raises UserError if `save_drawing` could replace a file of the user's."""
    our_jpeg = _encode_jpeg(np.zeros((1, 1, 3), np.uint8))
    _require_free(folder, "--draw", input_count, ".jpg", is_ours=our_jpeg.startswith)


def require_free_for_masks(folder: str, input_count: int) -> None:
    """Raises UserError if `save_mask` could replace a file of the user's."""

    def is_signed(prefix: bytes) -> bool:
        return prefix.startswith(_PNG_SIGNATURE, _PNG_HEADER_BYTES)

    _require_free(folder, "--masks", input_count, ".png", is_ours=is_signed)


def _require_free(
    folder: str, flag: str, input_count: int, extension: str, is_ours: Callable[[bytes], bool]
) -> None:
    """Calls `is_ours` with the first bytes of each file whose name could be written."""
    ownership.require_writable(files.absolute(folder))
    for name in files.list_names(folder):
        match = _FILE_NAME.fullmatch(name)
        if not match or int(match["index"]) >= input_count or match["extension"] != extension:
            continue
        path = os.path.join(folder, name)
        if not is_ours(files.read_range(path, 0, _JPEG_PREFIX_BYTES)):
            raise UserError(f"{path} is not a drawing of Lockstep's. Choose another {flag}.")


def _encode_jpeg(pixels: np.ndarray) -> bytes:
    return image_files.encode_image(pixel_arrays.image_from_array(pixels), "JPEG")


def _path_for(folder: str, index: int, item: Input, extension: str) -> str:
    stem, _ = os.path.splitext(os.path.basename(str(item.id)))
    safe_stem = re.sub(r"[^\w.-]", "_", stem)[-_MAX_STEM_LENGTH:]
    return os.path.join(files.absolute(folder), f"{index:05d}-{safe_stem}{extension}")
