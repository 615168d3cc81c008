"""The segmenter's pictures in the report: its masks, and labels that may be wrong."""

import functools

import numpy as np
import tensorflow as tf

from data_io.images import decode, drawing
from data_io.schema import IMAGE, MASK, Example
from data_io.sources.source import Source
from tasks import suspects
from tasks.exhibits import Exhibit, Gallery
from tasks.protocols import Observed
from tasks.segmentation import mask_statistics, scoring

_IMAGES_SHOWN = 12


def best_to_worst(observed: Observed, source: Source) -> list[Exhibit]:
    """Returns a gallery of images evenly spaced in rank by Dice, unless none has a mark."""
    dice = scoring.dice_per_image(observed)
    ranked = np.argsort(-dice, kind="stable")[: np.isfinite(dice).sum()]  # NaN sorts last.
    if not len(ranked):
        return []
    ranks = np.unique(np.linspace(0, len(ranked) - 1, _IMAGES_SHOWN).astype(int))
    indexes = ranked[ranks]
    examples = source.examples(indexes)
    pictures = [
        (_draw(observed, index, example), f"Dice {dice[index]:.2f}\n{name}")
        for index, example, name in zip(indexes, examples, source.names(indexes), strict=True)
    ]
    title = "From the best to the worst. Predictions are tinted, and labels outlined in yellow"
    return [Gallery(title, pictures)]


def suspect_labels(observed: Observed, source: Source) -> list[Exhibit]:
    """Lists the training images whose masks disagree most with the model's."""
    dice = np.nan_to_num(scoring.dice_per_image(observed), nan=1)
    wrong = scoring.wrong_pixels(observed)

    def explain(index: int) -> str:
        return f"Dice {dice[index]:.2f}, with {wrong[index]:,} pixels at odds"

    suspicion = (1 - dice) * np.log1p(wrong)
    return suspects.exhibits(suspicion, source, explain, functools.partial(_draw, observed))


def _draw(observed: Observed, index: int, example: Example) -> np.ndarray:
    pixels = decode.decode(tf.constant(example[IMAGE])).numpy()
    labelled = mask_statistics.decode_mask(example[MASK])
    return drawing.draw_mask(pixels, observed["small_mask"][index], labelled)
