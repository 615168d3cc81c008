"""How `predict` writes and draws a segmenter's masks."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from data_io.images import decode, drawing, image_files
from tasks.exhibits import Answers, Row

_PER_CLASS_OUTPUTS = ("pixels", "scores")


class Masks(Answers):
    """Writes each class's count of pixels and highest probability, and draws the mask."""

    png_output = "mask"

    def row(self, outputs: Row) -> Row:
        """Keys `pixels` and `scores` by the names of the classes, and leaves out the background."""
        row = dict(outputs)
        for output in _PER_CLASS_OUTPUTS:
            row[output] = dict(zip(self.classes[1:], outputs[output][1:], strict=True))
        return row

    def lines(self, row: Row) -> Iterator[Row]:
        """Yields one line, with columns such as `crack_pixels` and `crack_scores`."""
        line: Row = {name: row[name] for name in ("id", "mask") if name in row}
        for output in _PER_CLASS_OUTPUTS:
            for class_name, value in row[output].items():
                line[f"{class_name}_{output}"] = value
        yield line

    def draw(self, inputs: Mapping[str, Any], row: Row) -> np.ndarray:
        """Tints the input image with its predicted mask."""
        pixels = decode.decode_bytes(next(iter(inputs.values()))).numpy()
        return drawing.draw_mask(pixels, np.asarray(image_files.load_image(row["mask"])))
