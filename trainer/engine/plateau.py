"""A hook that lowers the learning rate when a validation figure has stopped improving."""

import dataclasses
import math

from data_io.base.console import say
from data_io.base.typed import Amount, Count, Fraction, check_fields
from trainer.engine.hooks import EVALUATION, Event
from trainer.monitor import Monitor


@dataclasses.dataclass(frozen=True)
class ReduceOnPlateau:
    kind = EVALUATION

    monitor: str = "min:loss"
    factor: Fraction = 0.1
    patience: Count = 3  # Evaluations in a row without a gain.
    min_delta: Amount = 0.0  # The most that is still no gain.
    min_learning_rate: Amount = 0.0

    def __post_init__(self) -> None:
        check_fields(self)
        Monitor.parse(self.monitor)

    def __call__(self, event: Event) -> None:
        if event.kind != self.kind:
            return
        score, state = Monitor.parse(self.monitor).rank(event)[0], event.state
        if score > state.get("best", -math.inf) + self.min_delta:
            state.update(best=score, waited=0)
            return
        state["waited"] = (state.get("waited", 0) + 1) % self.patience
        if not state["waited"] and (rate := event.learning_rate()) > self.min_learning_rate:
            event.scale_learning_rate(max(self.factor, self.min_learning_rate / rate))
            say(f"step {event.step:,}: no gain, so the rate falls to {event.learning_rate():.3g}")
