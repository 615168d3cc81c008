"""The size of each mask of a source, and its count of pixels in each class."""

from typing import Any, NamedTuple

import numpy as np

from data_io.base.console import progress
from data_io.base.errors import BadExample, UserError
from data_io.images import decode, image_files
from data_io.schema import IGNORED_PIXEL, IMAGE, MASK
from data_io.sources.source import Source
from data_io.storage import cache


class MaskStatistics(NamedTuple):
    """A row for each example of a source."""

    sizes: np.ndarray  # [examples, (height, width)]
    pixel_counts: np.ndarray  # [examples, classes], up to the last class that any mask has.

    @property
    def is_marked(self) -> np.ndarray:
        """Whether each mask has a pixel of any class but the background."""
        return self.pixel_counts[:, 1:].sum(axis=1) > 0


def measure(source: Source) -> MaskStatistics:
    """Returns the statistics of a source's masks. They are read once, and the result is cached.

    Raises:
        UserError: If a mask is damaged, or does not hold class indexes.
    """
    key = ["pixels", source.fingerprint(), len(source)]
    table = cache.cached_array("digests", key, lambda: _measure_all(source))
    return MaskStatistics(sizes=table[:, :2], pixel_counts=table[:, 2:])


def decode_mask(mask: Any) -> np.ndarray:
    """Returns the [height, width] class indexes of a PNG or of an array, on the host."""
    values = np.asarray(image_files.load_image(mask) if isinstance(mask, bytes) else mask)
    return values[..., 0] if values.shape[2:] == (1,) else values


def _measure_all(source: Source) -> np.ndarray:
    examples = progress(
        source.select([IMAGE, MASK]).examples(), "Counting pixels", len(source), "masks"
    )
    rows = []
    for index, example in enumerate(examples):
        try:
            if isinstance(example[MASK], bytes):
                _check_mask_file(example[MASK], example[IMAGE])
            rows.append(_measure_one(example[MASK]))
        except BadExample as cause:
            raise UserError(f"The mask of {source.names([index])[0]}: {cause}.") from None
    longest = max(map(len, rows))
    return np.array([np.pad(row, (0, longest - len(row))) for row in rows])


def _check_mask_file(content: bytes, image: Any) -> None:
    """Raises BadExample unless training would decode the file to an index for each pixel."""
    mask = image_files.open_header(content)
    if (mask.format, mask.mode) != ("PNG", "L"):  # TensorFlow turns a palette into levels of grey.
        raise BadExample(
            f"it is a {mask.format} of mode {mask.mode}. Store its class indexes as an 8-bit "
            "greyscale PNG, or give the images and the masks as files"
        )
    height, width = decode.size_of(image)
    if mask.size != (width, height):
        raise BadExample(f"it is {mask.width}x{mask.height}, and its image is {width}x{height}")


def _measure_one(mask: Any) -> np.ndarray:
    """Returns the mask's height and width, followed by its count of pixels in each class."""
    values = decode_mask(mask)
    if values.ndim != 2 or not np.array_equal(values, values.astype(np.uint8)):
        raise BadExample(f"it must hold a class index from 0 to {IGNORED_PIXEL} for each pixel")
    pixel_counts = np.bincount(values[values != IGNORED_PIXEL].astype(int), minlength=1)
    return np.concatenate([values.shape, pixel_counts])
