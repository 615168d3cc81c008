"""The TFRecord container: length, its checksum, payload, its checksum.

TensorFlow's own reader cannot give offsets or go on after damage, and names no file in its errors.
"""

import dataclasses
import io
import re
import struct
import zlib
from collections.abc import Iterator
from typing import IO

import google_crc32c

from data_io.base.limits import MAX_RECORD_BYTES
from data_io.storage import files

HEADER_BYTES, FOOTER_BYTES = 12, 4
ALL_IS_LOST = "all from here on is lost"
_CHUNK_BYTES = 1 << 20
_WINDOW_BITS = {"GZIP": 31, "ZLIB": 15}
_PLAUSIBLE_HEADER = re.compile(rb"(?=(?!\0{4}).{4}\0{4}.{4})", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Record:
    number: int  # From 1.
    offset: int  # In the uncompressed stream.
    payload: bytes
    fault: str | None = None


def checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return b"".join((length, checksum(length), payload, checksum(payload)))


def _is_header(header: bytes) -> bool:
    return len(header) == HEADER_BYTES and checksum(header[:8]) == header[8:]


def compression_of(path: str) -> str | None:
    """'', 'GZIP' or 'ZLIB' by the file's content, or None if it does not start as a TFRecord."""
    head = files.read_range(path, 0, 4096)
    if not head or _is_header(head[:HEADER_BYTES]):
        return ""
    for compression, bits in _WINDOW_BITS.items():
        inflater = zlib.decompressobj(bits)
        try:
            start = inflater.decompress(head, HEADER_BYTES)
        except zlib.error:
            continue
        if _is_header(start) or (inflater.eof and not start):
            return compression
    return None


class _Stream:
    """Uncompressed bytes with look-ahead. Memory follows the bytes found, not those asked for."""

    def __init__(self, file: IO[bytes], compression: str) -> None:
        raw = iter(lambda: file.read(_CHUNK_BYTES), b"")
        self._chunks = _inflated(raw, _WINDOW_BITS[compression]) if compression else raw
        self._buffer = bytearray()
        self.offset = 0

    def peek(self, count: int) -> bytes:
        while len(self._buffer) < count and (chunk := next(self._chunks, None)) is not None:
            self._buffer += chunk
        return bytes(self._buffer[:count])

    def take(self, count: int) -> bytes:
        content = self.peek(count)
        del self._buffer[:count]
        self.offset += len(content)
        return content

    def skip_to_next_header(self) -> None:
        self.take(1)
        while len(ahead := self.peek(_CHUNK_BYTES)) >= HEADER_BYTES:
            for match in _PLAUSIBLE_HEADER.finditer(ahead):
                if _is_header(ahead[match.start() : match.start() + HEADER_BYTES]):
                    self.take(match.start())
                    return
            self.take(len(ahead) - HEADER_BYTES + 1)
        self.take(HEADER_BYTES)


def _inflated(chunks: Iterator[bytes], window_bits: int) -> Iterator[bytes]:
    inflater = zlib.decompressobj(window_bits)
    for chunk in chunks:
        while chunk:
            if inflater.eof:  # Files joined with `cat` hold several streams.
                inflater = zlib.decompressobj(window_bits)
            yield inflater.decompress(chunk, _CHUNK_BYTES)
            chunk = inflater.unconsumed_tail or inflater.unused_data
    yield inflater.flush()
    if not inflater.eof:
        raise zlib.error("it is cut short")


def scan(path: str, compression: str) -> Iterator[Record]:
    """Every record of a file. A damaged one comes with its fault, and costs no other."""
    with files.open_binary(path) as file:
        yield from _records(_Stream(file, compression))


def record_at(path: str, offset: int, length: int) -> Record:
    """One record of an uncompressed file, whose framed size is `length`."""
    records = _records(_Stream(io.BytesIO(files.read_range(path, offset, length)), ""))
    return next(records, Record(1, offset, b"", "the file ends before this record"))


def _records(stream: _Stream) -> Iterator[Record]:
    number = 1
    try:
        while stream.peek(1):
            offset = stream.offset
            yield Record(number, offset, *_next_payload(stream))
            number += 1
    except zlib.error as error:
        fault = f"the compressed stream is damaged ({error}), so {ALL_IS_LOST}"
        yield Record(number, stream.offset, b"", fault)


def _next_payload(stream: _Stream) -> tuple[bytes, str | None]:
    header = stream.peek(HEADER_BYTES)
    length = int.from_bytes(header[:8], "little")
    if not _is_header(header):
        stream.skip_to_next_header()
        whole = len(header) == HEADER_BYTES
        return b"", "its length field is damaged" if whole else "the file is cut short"
    if length > MAX_RECORD_BYTES:
        stream.skip_to_next_header()
        return b"", f"it claims {length:,} bytes, over the limit of {MAX_RECORD_BYTES:,}"
    stream.take(HEADER_BYTES)
    payload, footer = stream.take(length), stream.take(FOOTER_BYTES)
    if len(footer) < FOOTER_BYTES:
        return b"", "the file is cut short"
    return (payload, None) if footer == checksum(payload) else (b"", "its checksum is wrong")
