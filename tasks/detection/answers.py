"""How `predict` writes and draws detections."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from data_io.base.errors import UserError
from data_io.images import decode, drawing, pixel_arrays
from tasks.detection.boxes import fractions_to_pixels
from tasks.exhibits import Answers, Row

_EDGES = ("xmin", "ymin", "xmax", "ymax")
# Boxes with no larger coordinate are taken for fractions. No real box lies within the first pixel.
_MAX_FRACTION = 1.5


class Detections(Answers):
    """Serves any export with the outputs `boxes`, `labels` and `scores`, and perhaps `count`."""

    def row(self, outputs: Row) -> Row:
        """Drops the padding that follows the first `count` detections."""
        if np.size(outputs.get("count", ())) != 1 or not isinstance(outputs["scores"], list):
            return outputs
        count = int(np.ravel(outputs["count"])[0])
        padded_count = len(outputs["scores"])
        return {
            name: value[:count] if np.shape(value)[:1] == (padded_count,) else value
            for name, value in outputs.items()
            if name != "count"
        }

    def lines(self, row: Row) -> Iterator[Row]:
        """Yields a line for each box, or one line with blanks for an image that has none."""
        boxes, labels, scores = _parse(row)
        # These, such as the id, are repeated on each line. A list has no place on one box's line.
        image_cells = {
            name: value
            for name, value in row.items()
            if name not in ("labels", "scores") and not isinstance(value, list)
        }
        if not scores:
            yield {**image_cells, **dict.fromkeys(("label", "score", *_EDGES))}
        for label, score, box in zip(labels, scores, boxes.tolist(), strict=True):
            edges = dict(zip(_EDGES, box, strict=True))
            yield {**image_cells, "label": label, "score": score, **edges}

    def draw(self, inputs: Mapping[str, Any], row: Row) -> np.ndarray:
        """Draws the boxes on the export's input image."""
        pixels = _find_image(inputs)
        boxes, labels, scores = _parse(row)
        if boxes.max(initial=0) <= _MAX_FRACTION:
            boxes = fractions_to_pixels(boxes, pixels)
        return drawing.draw_boxes(pixels, boxes, labels, self.classes, scores)


class _ImageDetections(NamedTuple):
    boxes: np.ndarray  # [detections, 4]
    labels: list[Any]
    scores: list[float]


def _parse(row: Row) -> _ImageDetections:
    """Reads a row's detections. A model that finds one object may have no axis for them."""
    boxes = np.asarray(row["boxes"], float)
    labels = np.ravel(row["labels"]).tolist()
    scores = np.ravel(row["scores"]).tolist()
    if boxes.size != 4 * len(scores) or len(labels) != len(scores):
        names = ("boxes", "labels", "scores")
        shapes = ", ".join(f"{name} {list(np.shape(row[name]))}" for name in names)
        raise UserError(
            f"The export answers an image with {shapes}. Have `postprocess` give four edges, a "
            "label and a score for each box, or give the task an `answer_format` of its own."
        )
    return _ImageDetections(boxes.reshape(-1, 4), labels, scores)


def _find_image(inputs: Mapping[str, Any]) -> np.ndarray:
    """Returns the first input that is an image, as uint8 RGB pixels."""
    for value in inputs.values():
        if isinstance(value, bytes):
            return decode.decode_bytes(value).numpy()
        if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim in (2, 3):
            return np.asarray(pixel_arrays.image_from_array(value).convert("RGB"))
    raise UserError("The export takes no 8-bit image to draw its boxes on. Drop --draw.")
