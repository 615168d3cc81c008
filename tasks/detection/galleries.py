"""The detector's pictures in the report: its detections, and labels that may be wrong."""

from collections.abc import Sequence

import numpy as np

from data_io.images import decode, drawing
from data_io.schema import BOX_LABEL, IMAGE, Example
from data_io.sources.source import Source
from tasks import suspects
from tasks.detection import scoring
from tasks.detection.boxes import fractions_to_pixels
from tasks.exhibits import Exhibit, Gallery
from tasks.protocols import Observed

_IMAGES_SHOWN = 12


def detections(observed: Observed, source: Source, classes: Sequence[str]) -> Gallery:
    """Draws what the model found in the first few images."""
    indexes = range(min(_IMAGES_SHOWN, len(source)))
    examples = source.examples(indexes)
    pictures = []
    for index, example, name in zip(indexes, examples, source.names(indexes), strict=True):
        pixels = decode.decode_bytes(example[IMAGE]).numpy()
        boxes = fractions_to_pixels(observed["boxes"][index], pixels)
        labels = [classes[label] for label in observed["classes"][index]]
        scores = observed["scores"][index]
        pictures.append((drawing.draw_boxes(pixels, boxes, labels, classes, scores), name))
    return Gallery(f"Detections that score {drawing.MIN_DRAWN_SCORE} or more", pictures)


def suspect_labels(observed: Observed, source: Source, classes: Sequence[str]) -> list[Exhibit]:
    """Lists the training images whose labels disagree most with the model's detections."""
    unlabelled_scores, missed_counts = scoring.disagreements(observed, source, classes)

    def explain(index: int) -> str:
        return (
            f"{missed_counts[index]:.0f} labels not found; an unlabelled object scores "
            f"{unlabelled_scores[index]:.2f}"
        )

    def draw_labels(_: int, example: Example) -> np.ndarray:
        pixels = decode.decode_bytes(example[IMAGE]).numpy()
        boxes = fractions_to_pixels(scoring.true_boxes(example), pixels)
        labels = [classes[label] for label in example[BOX_LABEL]]
        return drawing.draw_boxes(pixels, boxes, labels, classes)

    # A score is at most 1, so this ranks by the missed boxes, and then by the score.
    return suspects.exhibits(unlabelled_scores + missed_counts, source, explain, draw_labels)
