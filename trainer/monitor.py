"""The validation figure that chooses the best checkpoint."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any

from data_io.base.errors import UserError, suggest

Rank = tuple[float, float]  # Higher is better.


@dataclasses.dataclass(frozen=True)
class Monitor:
    name: str
    higher_is_better: bool

    @classmethod
    def parse(cls, text: str) -> "Monitor":
        """From 'min:NAME' or 'max:NAME', as users write it and run.json holds it."""
        direction, has_name, name = text.partition(":")
        if not has_name or direction not in ("min", "max"):
            raise UserError(f"monitor is '{text}'. Write 'min:NAME' or 'max:NAME'.")
        return cls(name, direction == "max")

    def __str__(self) -> str:
        return f"{'max' if self.higher_is_better else 'min'}:{self.name}"

    def require_among(self, names: Collection[str]) -> None:
        if self.name not in names:
            raise UserError(
                f"There is no validation figure '{self.name}' to monitor. "
                f"{suggest(self.name, names)}"
            )

    def rank(self, figures: Mapping[str, Any]) -> Rank:
        """A figure without a value ranks below all others. The lower loss breaks a tie."""
        self.require_among(figures)
        value = figures[self.name]
        if not isinstance(value, numbers.Real | None):
            raise UserError(f"The monitored figure '{self.name}' is no number. Monitor another.")
        if value is None or math.isnan(value):
            return -math.inf, -figures["loss"]
        return float(value) * (1 if self.higher_is_better else -1), -figures["loss"]
