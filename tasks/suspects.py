"""The report's list of the training examples that are most likely to be mislabelled."""

from collections.abc import Callable

import numpy as np

from data_io.schema import Example
from data_io.sources.source import Source
from tasks.exhibits import Exhibit, Gallery, Table

_FRACTION_LISTED = 0.05
_PICTURES_SHOWN = 24


def exhibits(
    suspicion: np.ndarray,
    source: Source,
    explain: Callable[[int], str],
    draw: Callable[[int, Example], np.ndarray],
) -> list[Exhibit]:
    """Makes a gallery of the most suspect examples, and a longer table of them.

    Args:
        suspicion: A number for each example of `source`. The highest comes first.
        source: The examples that were scored.
        explain: Says why the example with this index is suspect.
        draw: Returns uint8 RGB pixels for an index and its example.
    """
    count = max(_PICTURES_SHOWN, int(np.ceil(_FRACTION_LISTED * len(suspicion))))
    worst = np.argsort(-suspicion, kind="stable")[:count].tolist()
    rows = [[name, explain(index)] for index, name in zip(worst, source.names(worst), strict=True)]
    examples = source.examples(worst[:_PICTURES_SHOWN])
    pictures = [
        (draw(index, example), f"{reason}\n{name}")
        for index, example, (name, reason) in zip(worst, examples, rows, strict=False)
    ]
    title = f"The {len(rows):,} likeliest of {len(suspicion):,}, in order"
    return [
        Gallery("Training examples most likely to be mislabelled", pictures),
        Table(title, ["example", "why"], rows),
    ]
