"""The validation metric by which the best checkpoint is chosen."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any

from data_io.base.errors import UserError, suggest

Rank = tuple[float, float]  # Of one evaluation. A greater one is better.


@dataclasses.dataclass(frozen=True)
class Monitor:
    """A metric's name, and in which direction it improves."""

    name: str
    higher_is_better: bool

    @classmethod
    def parse(cls, text: str) -> "Monitor":
        """From 'min:NAME' or 'max:NAME', as users write it and run.json holds it."""
        direction, colon, name = text.partition(":")
        if not colon or direction not in ("min", "max"):
            raise UserError(f"monitor is '{text}'. Write 'min:NAME' or 'max:NAME'.")
        return cls(name, higher_is_better=direction == "max")

    def __str__(self) -> str:
        return f"{'max' if self.higher_is_better else 'min'}:{self.name}"

    def require_among(self, metric_names: Collection[str]) -> None:
        if self.name not in metric_names:
            raise UserError(
                f"There is no validation metric '{self.name}' to monitor. "
                f"{suggest(self.name, metric_names)}"
            )

    def rank(self, metrics: Mapping[str, Any]) -> Rank:
        """Ranks an evaluation. One without a value comes last, and the lower loss breaks a tie.

        Raises:
            UserError: If the monitored metric is missing, or is not a number.
        """
        self.require_among(metrics)
        value = metrics[self.name]
        if not isinstance(value, numbers.Real | None):
            raise UserError(f"The monitored metric '{self.name}' is not a number. Monitor another.")
        if value is None or math.isnan(value):
            score = -math.inf
        else:
            score = float(value) if self.higher_is_better else -float(value)
        return score, -metrics["loss"]
