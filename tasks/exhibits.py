"""What a task can show in the run report. These hold plain data: the report does the HTML."""

import dataclasses
from collections.abc import Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | int | float | None]]
    shaded: bool = False  # Colours each count by its share of the row.


@dataclasses.dataclass(frozen=True)
class Gallery:
    title: str
    pictures: Sequence[tuple[np.ndarray, str]]  # uint8 RGB pixels, and a caption.


@dataclasses.dataclass(frozen=True)
class Scatter:
    """Predicted against true values."""

    title: str
    true: np.ndarray
    predicted: np.ndarray


Exhibit = Table | Gallery | Scatter
