"""What the masks of a source hold. They are read once, and the result is cached."""

from typing import Any, NamedTuple

import numpy as np

from data_io import images
from data_io.base.console import progress
from data_io.base.errors import BadExample, UserError
from data_io.schema import IGNORED, MASK
from data_io.sources.source import Source
from data_io.storage import cache


class Survey(NamedTuple):
    sizes: np.ndarray  # [examples, (height, width)]
    pixels: np.ndarray  # [examples, classes], up to the last class that any has.

    @property
    def is_marked(self) -> np.ndarray:
        return self.pixels[:, 1:].sum(axis=1) > 0


def on_host(mask: Any) -> np.ndarray:
    """[height, width], from a PNG or an array."""
    values = np.asarray(images.load(mask) if isinstance(mask, bytes) else mask)
    return values[..., 0] if values.shape[2:] == (1,) else values


def of(source: Source) -> Survey:
    def row(nth: int, mask: Any) -> np.ndarray:
        try:
            values = on_host(mask)
            if values.ndim != 2 or not np.array_equal(values, values.astype(np.uint8)):
                raise BadExample(f"it must hold a class index from 0 to {IGNORED} for each pixel")
        except BadExample as cause:
            raise UserError(f"The mask of {source.names([nth])[0]}: {cause}.") from None
        return np.r_[values.shape, np.bincount(values[values != IGNORED].astype(int), minlength=1)]

    def of_all() -> np.ndarray:
        masks = progress(source.select([MASK]).examples(), "Counting pixels", len(source), "masks")
        rows = [row(nth, example[MASK]) for nth, example in enumerate(masks)]
        longest = max(map(len, rows))
        return np.array([np.pad(one, (0, longest - len(one))) for one in rows])

    table = cache.numbers("digests", ["pixels", source.fingerprint(), len(source)], of_all)
    return Survey(table[:, :2], table[:, 2:])
