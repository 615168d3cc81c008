"""A hook that lowers the learning rate when a validation metric has stopped improving."""

import dataclasses
import math

from data_io.base.console import say
from data_io.base.typed import NonNegativeFloat, PositiveInt, ProportionBelowOne, check_fields
from trainer.engine.hooks.events import EVALUATION, Event
from trainer.monitor import Monitor


@dataclasses.dataclass(frozen=True)
class ReduceOnPlateau:
    """A hook that lowers the learning rate when a validation metric has stopped improving.

    Its count is saved with the run, so a resume does not change when the rate falls.

    Args:
        monitor: The metric to watch, as 'min:loss' or 'max:accuracy'.
        factor: What to multiply the learning rate by.
        patience: How many evaluations in a row may pass without a gain.
        min_delta: The largest improvement that still counts as no gain.
        min_learning_rate: The rate is never lowered beyond this.

    Raises:
        UserError: If an argument has the wrong type or range.
    """

    kind = EVALUATION

    monitor: str = "min:loss"
    factor: ProportionBelowOne = 0.1
    patience: PositiveInt = 3
    min_delta: NonNegativeFloat = 0.0
    min_learning_rate: NonNegativeFloat = 0.0

    def __post_init__(self) -> None:
        check_fields(self)
        Monitor.parse(self.monitor)

    def __call__(self, event: Event) -> None:
        if event.kind != self.kind:
            return
        score = Monitor.parse(self.monitor).rank(event)[0]  # Higher is always better.
        if score > event.state.get("best", -math.inf) + self.min_delta:
            event.state.update(best=score, waited=0)
            return
        event.state["waited"] = event.state.get("waited", 0) + 1
        if event.state["waited"] < self.patience:
            return

        event.state["waited"] = 0
        rate = event.learning_rate()
        if rate > self.min_learning_rate:
            event.scale_learning_rate(max(self.factor, self.min_learning_rate / rate))
            say(f"step {event.step:,}: no gain, so the rate falls to {event.learning_rate():.3g}")
