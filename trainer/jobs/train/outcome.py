"""What `train` returns."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What `train` returns.

    Attributes:
        model: The Keras model, with the best checkpoint's weights. `export` writes the same ones.
        step: The last step that was trained.
        best_step: The step of the best checkpoint, or None if none was evaluated.
        metrics: The best checkpoint's validation metrics. It is empty without validation data.
    """

    model: Any
    step: int
    best_step: int | None
    metrics: dict[str, Any]
