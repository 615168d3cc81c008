"""The TFRecord container, in which a record is: length, its checksum, payload, its checksum.

Lockstep has its own reader because TensorFlow's cannot give offsets or go on after damage, and
names no file in its errors.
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

_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
_HEADER_BYTES = _LENGTH_BYTES + _CHECKSUM_BYTES
FRAMING_BYTES = _HEADER_BYTES + _CHECKSUM_BYTES  # What a record takes besides its payload.
ALL_IS_LOST = "all from here on is lost"  # Ends the fault of a record past which none can be read.

_CRC_MASK_DELTA = 0xA282EAD8
_CHUNK_BYTES = 1 << 20
_SNIFF_BYTES = 4096
_WINDOW_BITS = {"GZIP": 31, "ZLIB": 15}
# A length that is above zero and below 4 GB, then room for its checksum.
_PLAUSIBLE_HEADER = re.compile(rb"(?=(?!\0{4}).{4}\0{4}.{4})", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Record:
    """One record of a file, or the place of a damaged one."""

    number: int  # From 1.
    offset: int  # In the uncompressed stream.
    payload: bytes
    fault: str | None = None


def checksum(content: bytes) -> bytes:
    """Returns the masked CRC-32C that TFRecord files use."""
    crc = google_crc32c.value(content)
    rotated = (crc >> 15) | (crc << 17)
    return struct.pack("<I", (rotated + _CRC_MASK_DELTA) & 0xFFFFFFFF)


def checksum_number(content: bytes) -> int:
    return int.from_bytes(checksum(content), "little")


def frame(payload: bytes) -> bytes:
    """Returns the bytes that stand for one record in a file."""
    length = struct.pack("<Q", len(payload))
    return b"".join((length, checksum(length), payload, checksum(payload)))


def compression_of(path: str) -> str | None:
    """Returns '', 'GZIP' or 'ZLIB' by the file's content, or None if it starts as no TFRecord."""
    head = files.read_range(path, 0, _SNIFF_BYTES)
    if not head or _is_header(head[:_HEADER_BYTES]):
        return ""
    for compression, window_bits in _WINDOW_BITS.items():
        inflater = zlib.decompressobj(window_bits)
        try:
            start = inflater.decompress(head, _HEADER_BYTES)
        except zlib.error:
            continue
        is_empty = inflater.eof and not start
        if _is_header(start) or is_empty:
            return compression
    return None


def scan(path: str, compression: str) -> Iterator[Record]:
    """Yields every record of a file. A damaged one comes with its fault, and costs no other."""
    with files.open_binary(path) as file:
        yield from _read_records(_ByteStream(file, compression))


def record_at(path: str, offset: int, length: int) -> Record:
    """Reads one record of an uncompressed file. `length` includes the framing."""
    records = records_in(path, offset, length)
    return next(records, Record(1, offset, b"", "the file ends before this record"))


def records_in(path: str, offset: int, length: int) -> Iterator[Record]:
    """Reads a range of an uncompressed file in one request. Offsets count from its start."""
    content = io.BytesIO(files.read_range(path, offset, length))
    return _read_records(_ByteStream(content, compression=""))


class _ByteStream:
    """Uncompressed bytes with look-ahead.

    Its memory follows the bytes that are there, and not those that a damaged length asks for.
    """

    def __init__(self, file: IO[bytes], compression: str) -> None:
        chunks = iter(lambda: file.read(_CHUNK_BYTES), b"")
        self._chunks = _inflate(chunks, _WINDOW_BITS[compression]) if compression else chunks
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
        """Moves past damage, to the next valid header or to the end."""
        self.take(1)
        while len(ahead := self.peek(_CHUNK_BYTES)) >= _HEADER_BYTES:
            for match in _PLAUSIBLE_HEADER.finditer(ahead):
                if _is_header(ahead[match.start() : match.start() + _HEADER_BYTES]):
                    self.take(match.start())
                    return
            self.take(len(ahead) - _HEADER_BYTES + 1)  # A header may straddle two chunks.
        self.take(_HEADER_BYTES)


def _is_header(header: bytes) -> bool:
    if len(header) != _HEADER_BYTES:
        return False
    return checksum(header[:_LENGTH_BYTES]) == header[_LENGTH_BYTES:]


def _inflate(chunks: Iterator[bytes], window_bits: int) -> Iterator[bytes]:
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


def _read_records(stream: _ByteStream) -> Iterator[Record]:
    number = 1
    try:
        while stream.peek(1):
            offset = stream.offset
            payload, fault = _read_payload(stream)
            yield Record(number, offset, payload, fault)
            number += 1
    except zlib.error as error:
        fault = f"the compressed stream is damaged ({error}), so {ALL_IS_LOST}"
        yield Record(number, stream.offset, b"", fault)


def _read_payload(stream: _ByteStream) -> tuple[bytes, str | None]:
    """Moves past one record, and returns (its payload, None) or (b"", its fault)."""
    header = stream.peek(_HEADER_BYTES)
    if not _is_header(header):
        stream.skip_to_next_header()
        if len(header) < _HEADER_BYTES:
            return b"", "the file is cut short"
        return b"", "its length field is damaged"
    length = int.from_bytes(header[:_LENGTH_BYTES], "little")
    if length > MAX_RECORD_BYTES:
        stream.skip_to_next_header()
        return b"", f"it claims {length:,} bytes, over the limit of {MAX_RECORD_BYTES:,}"
    stream.take(_HEADER_BYTES)
    payload = stream.take(length)
    stored_checksum = stream.take(_CHECKSUM_BYTES)
    if len(stored_checksum) < _CHECKSUM_BYTES:
        return b"", "the file is cut short"
    if stored_checksum != checksum(payload):
        return b"", "its checksum is wrong"
    return payload, None
