"""A detector's answers, for people. It serves any export with `boxes`, `labels` and `scores`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from data_io import images
from data_io.base.errors import UserError
from data_io.images import decode, drawing
from tasks.exhibits import Answers, Row

_EDGES = ("xmin", "ymin", "xmax", "ymax")
_LARGEST_FRACTION = 1.5  # No real box lies within the first pixel.


class Detections(Answers):
    def row(self, outputs: Row) -> Row:
        """Without the padding, which follows the first `count` detections."""
        if np.size(outputs.get("count", ())) != 1 or not isinstance(outputs["scores"], list):
            return outputs
        count, padded_count = int(np.ravel(outputs["count"])[0]), len(outputs["scores"])
        return {
            name: value[:count] if np.shape(value)[:1] == (padded_count,) else value
            for name, value in outputs.items()
            if name != "count"
        }

    def lines(self, row: Row) -> Iterator[Row]:
        """A line for each box, or one blank line."""
        boxes, labels, scores = _detections(row)
        found: list[Any] = list(zip(labels, scores, boxes.tolist(), strict=True))
        # Such as the id. A list has no place in one box's line.
        of_the_image = {
            name: value
            for name, value in row.items()
            if name not in ("labels", "scores") and not isinstance(value, list)
        }
        for label, score, box in found or [(None, None, [None] * 4)]:
            edges = dict(zip(_EDGES, box, strict=True))
            yield {**of_the_image, "label": label, "score": score, **edges}

    def draw(self, inputs: Mapping[str, Any], row: Row) -> np.ndarray:
        pixels = _image_among(inputs)
        boxes, labels, scores = _detections(row)
        if boxes.max(initial=0) <= _LARGEST_FRACTION:
            boxes = boxes * np.tile(pixels.shape[1::-1], 2)
        return drawing.draw_boxes(pixels, boxes, labels, self.classes, scores)


def _detections(row: Row) -> tuple[np.ndarray, list[Any], list[float]]:
    """Boxes, labels and scores. A model that finds one object may have no axis for them."""
    boxes = np.asarray(row["boxes"], float)
    labels, scores = np.ravel(row["labels"]).tolist(), np.ravel(row["scores"]).tolist()
    if boxes.size != 4 * len(scores) or len(labels) != len(scores):
        shapes = ", ".join(f"{x} {list(np.shape(row[x]))}" for x in ("boxes", "labels", "scores"))
        raise UserError(
            f"The export answers an image with {shapes}. Have `postprocess` give four edges, a "
            "label and a score for each box, or give the task an `answer_format` of its own."
        )
    return boxes.reshape(-1, 4), labels, scores


def _image_among(inputs: Mapping[str, Any]) -> np.ndarray:
    """As uint8 RGB pixels."""
    for value in inputs.values():
        if isinstance(value, bytes):
            return decode.decode_bytes(value).numpy()
        if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim in (2, 3):
            return np.asarray(images.from_array(value).convert("RGB"))
    raise UserError("The export takes no 8-bit image to draw its boxes on. Drop --draw.")
