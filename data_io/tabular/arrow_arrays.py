"""Views of Arrow arrays as NumPy arrays."""

import numpy as np
import pyarrow as pa

_TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def offsets_and_bytes(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each text starts and the last one ends, and the bytes of all, uncopied."""
    _, offset_buffer, content = texts.buffers()
    dtype = np.int64 if pa.types.is_large_binary(texts.type) else np.int32
    offsets = np.frombuffer(offset_buffer, dtype)[texts.offset :][: len(texts) + 1]
    return offsets - offsets[0], np.frombuffer(content or b"", np.uint8)[offsets[0] : offsets[-1]]


def to_seconds(times: pa.Array) -> np.ndarray:
    """Converts timestamps, durations or times of day to seconds, rounded to the millisecond."""
    ticks = times.view(pa.int32() if times.type.bit_width == 32 else pa.int64())
    ticks = ticks.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.round(ticks / _TICKS_PER_SECOND[times.type.unit], 3)
