"""The classifier's pictures in the report: its worst mistakes, and labels that may be wrong."""

from collections.abc import Callable, Sequence

import numpy as np

from data_io.schema import Example
from data_io.sources.source import Source
from tasks import suspects
from tasks.exhibits import Exhibit, Gallery
from tasks.protocols import Observed

_MISTAKES_SHOWN = 24
DecodePicture = Callable[[Example], np.ndarray]


def mistakes(
    observed: Observed, source: Source, classes: Sequence[str], decode_picture: DecodePicture
) -> list[Exhibit]:
    """Returns a gallery of the most confident wrong predictions, unless all were right."""
    true = observed["true"]
    predicted = observed["predicted"]
    score = observed["score"]
    wrong = np.flatnonzero(true != predicted)
    worst = wrong[np.argsort(-score[wrong], kind="stable")][:_MISTAKES_SHOWN].tolist()
    if not worst:
        return []
    pictures = []
    for i, example, name in zip(worst, source.examples(worst), source.names(worst), strict=True):
        caption = f"{classes[true[i]]}, taken for {classes[predicted[i]]} ({score[i]:.0%})\n{name}"
        pictures.append((decode_picture(example), caption))
    return [Gallery("The most confident mistakes", pictures)]


def suspect_labels(
    observed: Observed, source: Source, classes: Sequence[str], decode_picture: DecodePicture
) -> list[Exhibit]:
    """Lists the training examples whose labels get the lowest probabilities from the model."""

    def explain(index: int) -> str:
        true = classes[observed["true"][index]]
        predicted = classes[observed["predicted"][index]]
        reason = f"labelled {true} ({observed['true_score'][index]:.0%})"
        if predicted != true:
            reason += f", more like {predicted} ({observed['score'][index]:.0%})"
        return reason

    return suspects.exhibits(
        -observed["true_score"], source, explain, lambda _, example: decode_picture(example)
    )
